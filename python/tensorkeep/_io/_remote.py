"""A path on one of fsspec's file systems, and the rules for calling into those."""

from __future__ import annotations

import dataclasses
import errno
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, TypeVar

from tensorkeep import _core
from tensorkeep._errors import Error

T = TypeVar("T")

_ATTEMPTS = 6
_ONE_AT_A_TIME = threading.RLock()
_CODES = {
    FileExistsError: errno.EEXIST,
    IsADirectoryError: errno.EISDIR,
    PermissionError: errno.EACCES,
}
_STATUS_CODES = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 410: errno.ENOENT}


class ServerError(OSError):
    """An HTTP status that is not a success.

    Attributes:
        wait: The seconds that the server asked for before the next try, or None.
    """

    def __init__(self, status: int, wait: float | None = None) -> None:
        super().__init__(f"the server answered {status}")
        self.status, self.wait = status, wait


@dataclasses.dataclass(frozen=True)
class Remote:
    """`label` is for messages, and has no secrets. `driver_for` gives a folder's driver."""

    fs: Any
    path: str
    label: str
    has_secrets: bool
    driver_for: Callable[..., Any]

    @property
    def name(self) -> str:
        return self._bare_path().rpartition("/")[2]

    @property
    def is_concurrent(self) -> bool:
        """Other drivers share one connection or open archive, and mix up reads from two threads."""
        return bool(type(self.fs).async_impl and getattr(self.fs, "fs", self.fs).async_impl)

    def parent(self) -> Remote:
        path = self._bare_path().rpartition("/")[0]
        label = self.label.rstrip("/").rpartition("/")[0]
        return dataclasses.replace(self, path=path, label=label)

    def child(self, name: str, quoted: str | None = None) -> Remote:
        folder = self.path.rstrip("/")
        path = f"{folder}/{quoted or name}" if folder else f"{self.fs.root_marker}{quoted or name}"
        return dataclasses.replace(self, path=path, label=f"{self.label.removesuffix('/')}/{name}")

    @contextmanager
    def using_driver(self) -> Iterator[None]:
        """Every call to `fs` goes inside this."""
        with (
            failing_as_os_error(self.label, self.has_secrets),
            nullcontext() if self.is_concurrent else _ONE_AT_A_TIME,
        ):
            if type(self.fs).async_impl:
                _outlive_main_thread(self.fs.loop)
            yield

    def forget(self) -> None:
        """Drop what the driver has cached. Some answer for a file from its folder's listing."""
        self.fs.invalidate_cache(self.path)
        # On the Hub, nothing lies above a repository.
        with suppress(ValueError, NotImplementedError):
            self.fs.invalidate_cache(self.parent().path)

    def describe(self) -> Mapping[str, Any]:
        """What the server says now."""
        self.forget()
        info: Mapping[str, Any] = self.fs.info(self.path)
        return info

    def _bare_path(self) -> str:
        is_web = self.path.startswith(("http://", "https://"))
        return (self.path.partition("?")[0] if is_web else self.path).rstrip("/")


@contextmanager
def failing_as_os_error(label: str, has_secrets: bool) -> Iterator[None]:
    """Drivers raise what they like, and may quote the URL or a signed one that it led to."""
    try:
        yield
    except (Error, MemoryError, ImportError):
        raise
    except Exception as error:
        cause = error.__cause__ or error
        code, status = _error_code(error), getattr(cause, "status", None)
        detail = (
            str(status or os.strerror(code)) if has_secrets else re.sub(r"\?\S+", "", str(cause))
        )
        if type(cause) not in (OSError, ServerError):
            detail = f"{type(cause).__name__}: {detail}"
        raise OSError(code, _core.printable(" ".join(detail.split())), label) from None


def _error_code(error: Exception) -> int:
    cause = error.__cause__ or error
    if (status := getattr(cause, "status", None)) in _STATUS_CODES:
        return _STATUS_CODES[status]
    # The HTTP driver reports every failure as a missing file, with the cause behind it.
    is_masked = type(cause).__module__.startswith("aiohttp") or isinstance(cause, TimeoutError)
    if isinstance(error, FileNotFoundError) and not is_masked:
        return errno.ENOENT
    return next((code for kind, code in _CODES.items() if isinstance(error, kind)), errno.EIO)


def with_retries(request: Callable[[], T], after_failure: Callable[[], None] = lambda: None) -> T:
    """Make a request, and again if a failure may pass, after as long as the server asks."""
    for attempt in range(1, _ATTEMPTS):
        try:
            return request()
        except Error:
            raise
        except Exception as error:
            after_failure()
            if _error_code(error) != errno.EIO:
                raise
            asked_for = error.wait if isinstance(error, ServerError) else None
            time.sleep(max(0.05 * 2**attempt, asked_for or 0))
    return request()


class _LateExecutor(ThreadPoolExecutor):
    """A loop looks hosts up on one, and Python's takes no work once the main thread ends."""

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        try:
            return super().submit(function, *args, **kwargs)
        except RuntimeError:
            future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(function(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        future.set_running_or_notify_cancel()
        threading.Thread(target=run, daemon=True).start()
        return future


def _outlive_main_thread(loop: Any) -> None:
    if loop is not None and not isinstance(getattr(loop, "_default_executor", None), _LateExecutor):
        loop.set_default_executor(_LateExecutor())
