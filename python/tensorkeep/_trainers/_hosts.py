"""Ways into a host that has no extension point for its files."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

_replacing = threading.RLock()


def require_version(host: ModuleType, least: tuple[int, int], below: tuple[int, int]) -> None:
    """For a plugin that overrides the host's private methods."""
    if not least <= tuple(map(int, host.__version__.split(".")[:2])) < below:
        wanted = "{}.{} or later, and below {}.{}".format(*least, *below)
        raise ImportError(f"this needs {host.__name__} {wanted}, not {host.__version__}")


@contextlib.contextmanager
def replacing(module: ModuleType, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Within the block, this thread's calls to `module.name` go to `function`."""
    with _replacing:
        original, owner = getattr(module, name), threading.current_thread()

        @functools.wraps(original)
        def either(*args: Any, **kwargs: Any) -> Any:
            return (function if threading.current_thread() is owner else original)(*args, **kwargs)

        setattr(module, name, either)
        try:
            yield
        finally:
            setattr(module, name, original)
