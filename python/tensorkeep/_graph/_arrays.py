"""NumPy's plain arrays of numbers, which the core treats as tensors. None of this needs torch."""

from __future__ import annotations

import functools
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


def read_arrays(nodes: list[_core.Node]) -> dict[int, np.ndarray[Any, Any]]:
    """By node id."""
    arrays, reads = {}, []
    for node in nodes:
        info = node.tensor
        assert info is not None
        shape, strides = info.shape, info.strides
        arrays[node.id] = array = _empty(shape, strides, info.dtype)
        reads.append(_core.DenseRead(node, strides, array.__array_interface__["data"][0]))
    _core.read_into(reads)
    return arrays


def _empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> np.ndarray[Any, Any]:
    """The core has checked that the strides are dense."""
    if (order := _outermost_first(strides)) is None:
        return np.empty(shape, dtype)
    return np.empty([shape[axis] for axis in order], dtype).transpose(np.argsort(order))


@functools.lru_cache
def _outermost_first(strides: tuple[int, ...]) -> list[int] | None:
    """None if that is the order which the axes have."""
    axes = sorted(range(len(strides)), key=strides.__getitem__, reverse=True)
    return None if axes == sorted(axes) else axes
