"""NumPy's plain arrays of numbers, which the core treats as tensors. None of this needs torch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorkeep import _core

_CODES = ("b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16")
_NAMES = {code: np.dtype(code).name for code in _CODES}
_IS_NUMPY_2 = not np.__version__.startswith("1.")


def describe_array(array: np.ndarray[Any, Any]) -> _core.ArrayForm | None:
    """None if it has more to it than numbers."""
    name = _NAMES.get(array.dtype.str[1:])
    if name is None or array.dtype.metadata is not None or array.dtype.names is not None:
        return None
    dense = np.asarray(array, name, order="F" if array.flags.f_contiguous else "C")
    return _core.ArrayForm(dense.data, name, _IS_NUMPY_2)


def allocator_for(layout: _core.BufferLayout) -> Callable[[], np.ndarray[Any, Any]]:
    """The core has checked that the strides are dense."""
    shape, dtype = layout.shape, np.dtype(layout.dtype)
    outermost_first = sorted(range(len(shape)), key=layout.strides.__getitem__, reverse=True)
    if outermost_first == sorted(outermost_first):
        return functools.partial(np.empty, shape, dtype)
    stored_shape, axes = [shape[axis] for axis in outermost_first], np.argsort(outermost_first)
    return lambda: np.empty(stored_shape, dtype).transpose(axes)
