"""A progress bar for transfers, drawn only on a terminal."""

from __future__ import annotations

import sys
import threading
import time

from tensorkeep import _core

_FIRST_DRAW_SECONDS, _REDRAW_SECONDS = 0.5, 0.1


class Progress:
    """Counts bytes from any thread. It draws only inside its `with` block."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._done = self._total = 0
        self._next_draw: float | None = None
        self._is_drawn = False

    def expect(self, size: int) -> None:
        with self._lock:
            self._total += size

    def advance(self, size: int) -> None:
        with self._lock:
            self._done += size
            if self._next_draw is not None and self._total and time.monotonic() >= self._next_draw:
                # load_into reads the file twice.
                done = (self._done - 1) % self._total + 1
                print(_core.progress_line(done, self._total), end="", file=sys.stderr, flush=True)
                self._next_draw, self._is_drawn = time.monotonic() + _REDRAW_SECONDS, True

    def __enter__(self) -> None:
        if sys.stderr is not None and sys.stderr.isatty():
            self._next_draw = time.monotonic() + _FIRST_DRAW_SECONDS

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._next_draw = None
            if self._is_drawn:
                print("\r\x1b[K", end="", file=sys.stderr, flush=True)
