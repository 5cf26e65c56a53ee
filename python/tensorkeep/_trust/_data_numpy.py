"""NumPy's part of the table of data types, for files from NumPy 1 and 2.

NumPy's own unpickling believes what it is told about sizes and flags. Here dtypes are made by their
public constructor, and sizes and positions are checked first.
"""

from __future__ import annotations

import math
from datetime import date, datetime, timedelta
from typing import Any

import numpy as np
import numpy.random

from tensorkeep._names import MISSING, is_class
from tensorkeep._trust._recipe import (
    SCALARS,
    Recipe,
    expect,
    expect_plain,
    leaves,
    python2_bytes,
    taking,
)

_ENGINES: dict[str, Any] = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}


def recipe(name: str) -> Recipe | None:
    return _RECIPES.get(name.replace("numpy.core.", "numpy._core.", 1))


def constant(name: str) -> Any:
    module, _, qualname = name.rpartition(".")
    if module.startswith("numpy.random."):
        others = {"SeedSequence": np.random.SeedSequence, "__bit_generator_ctor": _engine}
        return (_ENGINES | others).get(qualname, MISSING)
    value = vars(np).get(qualname) if module in ("numpy", "numpy.rec") else None
    is_data = value in (np.ndarray, np.recarray) if is_class(value) else False
    return value if is_data or (is_class(value) and issubclass(value, np.generic)) else MISSING


def _expect_dtype(value: Any) -> np.dtype[Any]:
    if not issubclass(type(value), np.dtype):
        raise TypeError(f"expected a dtype, but the file has {type(value).__name__}")
    dtype: np.dtype[Any] = value
    return dtype


def _expect_element(value: Any) -> np.dtype[Any]:
    """The dtype of an array or scalar. NumPy makes a subarray part of the shape instead."""
    dtype = _expect_dtype(value)
    if dtype.subdtype is not None:
        raise ValueError("an array's elements are arrays themselves")
    return dtype


def _expect_numbers(value: Any, *others: type[Any]) -> Any:
    """Plain data, with arrays in which NumPy finds no object to convert."""
    for item in leaves(value):
        expect(item, *SCALARS, np.ndarray, *others)
        if type(item) is np.ndarray and item.dtype.hasobject:
            raise TypeError("expected an array of numbers, but the file has one of objects")
    return value


def _dtype(state: Any, code: Any, align: Any = False, copy: Any = True) -> Any:
    aligned_struct = 0x80
    if state is None:  # From the header of an .npy.
        return np.lib.format.descr_to_dtype(expect_plain(code))
    _, order, subarray, names, fields, size, _, flags, *rest = expect(state, tuple)
    expect_plain((order, names, size, flags, rest))
    metadata = rest[0] if rest else None
    if subarray is not None:
        base, shape = expect(subarray, tuple)
        if _expect_dtype(base).itemsize == 0:
            raise ValueError("a subarray's elements have no size")
        return np.dtype((base, expect_plain(shape)))
    if names is not None:
        entries = [expect(expect(fields, dict)[name], tuple) for name in names]
        layout: Any = {
            "names": list(names),
            "formats": [_expect_dtype(entry[0]) for entry in entries],
            "offsets": [expect(entry[1], int) for entry in entries],
            "titles": [expect_plain(entry[2]) if len(entry) > 2 else None for entry in entries],
            "itemsize": size,
            "aligned": bool(flags & aligned_struct),
        }
        return np.dtype((np.record, layout) if code is np.record else layout)
    if is_class(code) and issubclass(code, np.generic) and code.__module__ != "numpy":
        return np.dtype(code)  # Another library's, such as bfloat16, which the caller has trusted.
    if expect(code, str)[0] in "mM":
        metadata, (unit, count, *_) = rest[0]
        unit = python2_bytes(unit).decode()
        code += "" if unit == "generic" else f"[{count}{unit}]"
    dtype = np.dtype(order + ("O" if code.startswith("O") else code))
    if dtype.subdtype is not None or dtype.names is not None:
        raise ValueError("a simple dtype has the code of a structured one")
    return np.dtype(dtype, metadata=metadata) if metadata else dtype


def _empty_array(cls: Any, shape: Any, code: Any) -> Any:
    if cls is not np.ndarray and cls is not np.recarray:
        raise TypeError("arrays of a subclass need numpy's _reconstruct among the trusted names")
    return np.ndarray.__new__(cls, (0,), "b")


def _check_element(value: Any, dtype: np.dtype[Any]) -> None:
    """NumPy converts and broadcasts what it is given for a field, so that must need neither."""
    if dtype.subdtype is not None:
        base, shape = dtype.subdtype
        if (expect(value, np.ndarray).dtype, value.shape) != (base, shape):
            raise ValueError("a field of a structured array does not have its dtype and shape")
    elif dtype.names is not None:
        for name, member in zip(dtype.names, expect(value, tuple), strict=True):
            _check_element(member, dtype[name])
    elif dtype.kind != "O":
        expect(value, *SCALARS, complex, dtype.type, date, datetime, timedelta)


def _set_array_state(array: Any, state: Any) -> None:
    shape, dtype, fortran, data = expect(state, tuple)[-4:]
    count = math.prod(expect(size, int) for size in expect(shape, tuple))
    if _expect_element(dtype).hasobject:
        if len(expect(data, list)) != count:
            raise ValueError("an array has the wrong number of elements for its shape")
        for record in data if dtype.names else ():
            _check_element(record, dtype)
    else:
        data = expect(python2_bytes(data), bytes)
        if len(data) != count * dtype.itemsize:
            raise ValueError("an array has the wrong number of bytes for its shape")
    array.__setstate__((1, shape, dtype, bool(expect(fortran, bool, int)), data))


def _from_buffer(data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> Any:
    flat = np.frombuffer(expect(data, bytes, bytearray), _expect_element(dtype))
    expect_plain((shape, order, axes))
    if order == "K" and axes is not None:
        return flat.reshape(shape).transpose(axes)
    return flat.reshape(shape, order=order)


def _scalar(dtype: Any, data: Any) -> Any:
    if _expect_element(dtype).itemsize == 0:
        return np.zeros((), dtype)[()]
    return np.frombuffer(bytearray(expect(python2_bytes(data), bytes)), dtype, count=1)[0]


def _engine(kind: Any = "MT19937") -> Any:
    """A bit generator, from its name, its class or itself."""
    if type(kind) in _ENGINES.values():
        return kind
    cls = _ENGINES[kind] if type(kind) is str else kind
    if not any(cls is engine for engine in _ENGINES.values()):
        raise TypeError("expected one of NumPy's bit generators")
    return cls(0)


def check_random_state(state: Any) -> Any:
    _expect_numbers(state, np.random.SeedSequence)
    fields = expect(state[0] if type(state) is tuple else state, dict, str)
    # These index fixed buffers, and NumPy does not check them.
    position = state[2] if type(fields) is str else fields["state"].get("pos", 0)
    buffered = 0 if type(fields) is str else fields.get("buffer_pos", 0)
    if not (0 <= expect(position, int) <= 624 and 0 <= expect(buffered, int) <= 4):
        raise ValueError("a random generator's position is outside its state")
    return state


def _set_random_state(generator: Any, state: Any) -> None:
    generator.__setstate__(check_random_state(state))


def _seed_sequence(state: Any, cls: Any, checksum: Any, early_state: Any) -> Any:
    fields = expect(early_state if state is None else state, tuple)
    entropy, children, _, pool_size, key = _expect_numbers(fields)[:5]
    if expect(pool_size, int) > 1024:
        raise ValueError("a SeedSequence has an implausible pool size")
    return np.random.SeedSequence(
        entropy, spawn_key=key, pool_size=pool_size, n_children_spawned=children
    )


_RECIPES: dict[str, Recipe] = {
    "numpy.dtype": Recipe(_dtype, takes_state=True),
    "numpy._core.multiarray._reconstruct": Recipe(_empty_array, _set_array_state),
    "numpy._core.multiarray.scalar": Recipe(_scalar),
    "numpy._core.numeric._frombuffer": Recipe(_from_buffer),
    "numpy.random._pickle.__bit_generator_ctor": Recipe(_engine, _set_random_state),
    "numpy.random._pickle.__generator_ctor": Recipe(
        lambda kind="MT19937", constructor=None: np.random.Generator(_engine(kind)),
        _set_random_state,
    ),
    "numpy.random._pickle.__randomstate_ctor": Recipe(
        lambda kind="MT19937", constructor=None: np.random.RandomState(_engine(kind)),
        _set_random_state,
    ),
    "numpy.random.__RandomState_ctor": Recipe(taking(np.random.RandomState), _set_random_state),
    "numpy.random.bit_generator.__pyx_unpickle_SeedSequence": Recipe(
        _seed_sequence, takes_state=True
    ),
}
