"""The one way in which files, stores and distributed checkpoints are saved in the background.

A save copies its values and returns, and a thread writes them. There is one at a time, so saves
land in order and share one copy's memory. A failure that nobody has looked at is raised by a later
call, or else at exit.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from tensorkeep import _core


class Save(Future[Any]):
    """A future that knows whether anyone has learnt how it ended."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.place, self.is_seen = _place_of(name), False
        self.thread: threading.Thread | None = None
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_seen = True
        return error

    def concerns(self, name: str) -> bool:
        """Generously, since a name may be that of a folder, a shard, an index or a step."""
        place = _place_of(name)
        return place.startswith(self.place) or self.place.startswith(place)

    def settle(self) -> BaseException | None:
        """Wait without counting as a look. A callback of its own need not wait."""
        return None if self.thread is threading.current_thread() else super().exception()


# Those that are running, or whose failure may not have been seen.
_saves: list[Save] = []
_starting = threading.RLock()  # A signal handler may save.


def start(name: str, prepare: Callable[[], Callable[[], Any]]) -> Save:
    """`prepare` copies the values, and returns what writes them."""
    with _starting:
        settle()
        with reporting_earlier():
            save, work = Save(name), [prepare()]
            settle()  # For one that a signal handler has started meanwhile.

            _launch(save, work)
    return save


def follow(name: str, work: Callable[[], Any]) -> None:
    """Do `work` once the running save has succeeded, without waiting for that here."""
    with _starting:
        earlier = list(_saves)

        def unless_failed() -> Any:
            return None if any(save.settle() for save in earlier) else work()

        _launch(Save(name), [unless_failed])


def _launch(save: Save, work: list[Callable[[], Any]]) -> None:
    def run() -> None:
        try:
            # Taken out, so that the copy's memory is free before anyone hears of the end.
            outcome = work.pop()()
        except BaseException as error:
            save.set_exception(_without_locals(error))
        else:
            save.set_result(outcome)

    if threading._SHUTTING_DOWN:  # type: ignore[attr-defined]
        run()  # Nothing would wait for a thread now.
        _saves.append(save)
        _finish_at_exit()
    else:
        _register_exit()
        save.thread = threading.Thread(target=run, name="tensorkeep-save", daemon=False)
        save.thread.start()
        _saves.append(save)


@contextlib.contextmanager
def reporting_earlier() -> Iterator[None]:
    """For a save, which is done first. A failure of its own leaves the earlier one for later."""
    earlier = [save for save in _saves if save.done()]
    yield
    _raise_unseen(earlier)


def settle(name: str | None = None) -> list[Save]:
    """Wait for the saves that concern `name`, or for all, and return them."""
    saves = [save for save in _saves if name is None or save.concerns(name)]
    for save in saves:
        save.settle()
    return saves


def wait(name: str | None = None) -> None:
    """The same, and raise a failure that nobody has seen."""
    if _saves:
        _raise_unseen(settle(name))


def _raise_unseen(saves: list[Save]) -> None:
    for save in filter(Save.done, saves):
        with contextlib.suppress(ValueError):  # Another thread may be first.
            _saves.remove(save)
        if not save.is_seen and (error := save.exception()):
            error.add_note("It is from an earlier background save, whose result nobody asked for.")
            raise error


def _place_of(name: str) -> str:
    scheme, is_url, path = name.rpartition("::")[2].partition("://")
    is_remote = is_url and scheme not in ("file", "local")
    place = path.strip("/") if is_remote else os.path.realpath(path if is_url else name)
    return os.path.splitext(place)[0]


def _without_locals(error: BaseException) -> BaseException:
    """Its frames would keep the copy alive."""
    traceback.clear_frames(error.__traceback__)
    return error


def _finish_at_exit() -> bool:
    """Returns whether any has failed."""
    failures = [error for save in settle() if not save.is_seen and (error := save.exception())]
    for error in failures:
        logging.getLogger("tensorkeep").error("a background save failed", exc_info=error)
        _core.fail_at_exit()
    return bool(failures)


@functools.cache
def _register_exit() -> None:
    import concurrent.futures.thread  # noqa: F401
    import multiprocessing

    def finish() -> None:
        # A forked worker leaves without running the C library's exit handlers.
        if _finish_at_exit() and multiprocessing.parent_process():
            raise SystemExit(1)

    # This runs before Python's thread pools, which uploads need, refuse work. atexit is too late.
    threading._register_atexit(finish)  # type: ignore[attr-defined]


def _forget_the_parents() -> None:
    global _starting
    _saves.clear()
    _starting = threading.RLock()


os.register_at_fork(after_in_child=_forget_the_parents)
