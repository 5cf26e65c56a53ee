"""The last step from filled buffers to tensors of every layout."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tensorkeep import _core
from tensorkeep._errors import CorruptError, FormatError, UnsavableError
from tensorkeep._torch import _devices
from tensorkeep._torch._buffers import dtype_named, view_of
from tensorkeep._trust._opaque import Opaque, opaque_object

Parts = dict[str, Any]


def make_tensor(
    info: _core.TensorInfo,
    buffer: Tensor | None,
    parts: Parts,
    subclass: type[Tensor] | Opaque | None,
    map_location: _devices.MapLocation,
) -> object:
    """The tensor that `info` describes. No code of `subclass` runs."""
    if info.layout == "unknown":
        raise FormatError(
            f"it has a tensor of the dtype {_core.printable(info.dtype)}, which is unknown",
            remedy="Leave it out with exclude=, or read the other tensors with tk.open",
        )
    if info.layout == "wrapper":
        return _wrapper(info, parts, subclass, map_location)
    if buffer is None:
        tensor = _COMPOSED[info.layout](info, parts)
    elif info.layout == "storage":
        return _raw_storage(info, buffer.untyped_storage())
    elif parts:
        tensor = _quantized(info, buffer.untyped_storage(), parts)
    else:
        dtype = dtype_named(info.dtype)
        tensor = view_of(buffer.untyped_storage(), dtype, info.shape, info.strides, info.offset)
    if info.conjugated:
        torch._C._set_conj(tensor, True)
    if info.negated:
        torch._C._set_neg(tensor, True)

    if isinstance(subclass, Opaque):
        reduced = tensor.requires_grad_(info.requires_grad)._reduce_ex_internal(2)
        return opaque_object("tensor", subclass, reduced)
    if subclass is not None:
        return Tensor._make_subclass(subclass, tensor, info.requires_grad)
    if info.is_parameter:
        return torch.nn.Parameter(tensor, info.requires_grad)
    return tensor.requires_grad_() if info.requires_grad else tensor


def _raw_storage(info: _core.TensorInfo, storage: torch.UntypedStorage) -> object:
    dtype = dtype_named(info.dtype)
    begin, size = info.offset * dtype.itemsize, info.shape[0] * dtype.itemsize
    if size != storage.nbytes():
        storage = storage[begin : begin + size]
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _quantized(info: _core.TensorInfo, storage: torch.UntypedStorage, parts: Parts) -> Tensor:
    dtype, device = dtype_named(info.dtype), storage.device
    scale, zero_point = parts["scale"], parts["zero_point"]
    # Made empty, so that the data is not allocated a second time.
    if "axis" not in parts:
        if type(scale) is not float or type(zero_point) is not int:
            raise CorruptError("a quantized tensor's scale or zero point is not a number")
        tensor = torch._empty_affine_quantized(
            (0,), scale=scale, zero_point=zero_point, dtype=dtype, device=device
        )
    else:
        axis = parts["axis"]
        as_floats = parts["scheme"].endswith("float_qparams")
        scale = _channel_values(scale, torch.float if as_floats else torch.double, device)
        zero_point = _channel_values(zero_point, torch.float if as_floats else torch.long, device)
        if not (
            0 <= axis < len(info.shape) and scale.shape == zero_point.shape == (info.shape[axis],)
        ):
            raise CorruptError("a quantized tensor does not have one scale for each channel")
        tensor = torch._empty_per_channel_affine_quantized(
            (0,), scales=scale, zero_points=zero_point, axis=axis, dtype=dtype, device=device
        )
    typed = torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
    return tensor.set_(typed, info.offset, info.shape, info.strides)


def _channel_values(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    if type(values) is not list:
        tensor: Tensor = values
        return tensor
    if any(type(value) not in (int, float) for value in values):
        raise CorruptError("a quantized tensor's scales or zero points are not numbers")
    return torch.tensor(values, dtype=dtype, device=device)


def _meta(info: _core.TensorInfo, parts: Parts) -> Tensor:
    dtype = dtype_named(info.dtype)
    return torch.empty_strided(info.shape, info.strides, dtype=dtype, device="meta")


# torch trusts the indices and offsets of the next layouts, so a wrong one would reach outside the
# tensor's memory at first use.


def _require(condition: Tensor | bool, problem: str) -> None:
    if not (condition if isinstance(condition, bool) else condition.is_meta or condition.all()):
        raise CorruptError(problem)


def require_loadable(tensor: Tensor) -> None:
    """torch lets a sparse tensor be made with indices that a load would refuse."""
    try:
        _check_indices(tensor)
    except (RuntimeError, CorruptError) as error:
        raise UnsavableError(f"it is not a valid sparse tensor: {error}") from None


def _check_indices(tensor: Tensor) -> None:
    if tensor.layout == torch.sparse_coo:
        _checked_coo(tensor.shape, tensor._indices(), tensor._values())
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        indices = tensor.crow_indices(), tensor.col_indices()
        _checked_compressed(tensor.layout, tensor.shape, *indices, tensor.detach().values())
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        indices = tensor.ccol_indices(), tensor.row_indices()
        _checked_compressed(tensor.layout, tensor.shape, *indices, tensor.detach().values())


def _sparse_coo(info: _core.TensorInfo, parts: Parts) -> Tensor:
    tensor = _checked_coo(info.shape, parts["indices"], parts["values"])
    return tensor._coalesced_(bool(parts.get("is_coalesced", tensor.is_coalesced())))


def _checked_coo(shape: Sequence[int], indices: Tensor, values: Tensor) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, tuple(shape), device=values.device, check_invariants=not values.is_meta
    )


def _sparse_compressed(info: _core.TensorInfo, parts: Parts) -> Tensor:
    return _checked_compressed(vars(torch)[info.layout], info.shape, *parts.values())


def _checked_compressed(
    layout: torch.layout, shape: Sequence[int], compressed: Tensor, plain: Tensor, values: Tensor
) -> Tensor:
    def make(check: bool) -> Tensor:
        return torch.sparse_compressed_tensor(
            compressed,
            plain,
            values,
            tuple(shape),
            layout=layout,
            device=values.device,
            check_invariants=check,
        )

    try:
        return make(not values.is_meta)
    except RuntimeError as error:
        if "sorted and distinct" not in str(error):
            raise
    # SciPy does not sort indices, and torch works with its matrices all the same. torch has checked
    # the shapes by now, but stopped short of the values.
    dim = compressed.dim() - 1 + (layout in (torch.sparse_csr, torch.sparse_bsr))
    block = values.shape[dim + 1] if layout in (torch.sparse_bsr, torch.sparse_bsc) else 1
    problem = "a sparse tensor has an index outside its shape"
    _require((plain >= 0) & (plain < shape[dim] // block), problem)
    _require((compressed >= 0) & (compressed <= plain.shape[-1]), problem)
    _require(compressed.diff() >= 0, problem)
    return make(False)


def _nested(info: _core.TensorInfo, parts: Parts) -> Tensor:
    buffer = parts["buffer"]
    sizes, strides, offsets = (parts[name].cpu() for name in ("sizes", "strides", "offsets"))
    if sizes.dim() == 2:
        problem = "a nested tensor has a component outside its buffer"
        _require(strides.shape == sizes.shape and offsets.shape == sizes.shape[:1], problem)
        _require((sizes >= 0).all() & (strides >= 0).all() & (offsets >= 0).all(), problem)
        last = offsets + ((sizes - 1).double() * strides).sum(1)
        _require((last < buffer.numel()) | (sizes == 0).any(1), problem)
    return torch._nested_view_from_buffer(buffer, sizes, strides, offsets)


def _jagged(info: _core.TensorInfo, parts: Parts) -> Tensor:
    from torch.nested._internal.nested_tensor import NestedTensor

    values, offsets, lengths = parts["values"], parts["offsets"], parts.get("lengths")
    ragged, cache = parts.get("_ragged_idx", 1), parts.get("_metadata_cache") or {}
    problem = "a jagged tensor has a component outside its values"
    _require(type(ragged) is int and type(cache) is dict, problem)
    _require(all(t is None or type(t) is Tensor for t in (lengths, *cache.values())), problem)
    rows = values.shape[ragged - 1]
    _require((offsets >= 0) & (offsets <= rows), problem)
    spans = offsets.diff() if lengths is None else lengths
    _require((spans >= 0) & (spans <= rows - offsets[:-1]), problem)
    return NestedTensor(
        values,
        offsets,
        lengths=lengths,
        _ragged_idx=ragged,
        _metadata_cache=cache,
        requires_grad=parts.get("requires_grad") is True,
    )


def _wrapper(
    info: _core.TensorInfo, parts: Parts, subclass: Any, map_location: _devices.MapLocation
) -> object:
    dtype, layout = dtype_named(info.dtype), vars(torch).get(parts["layout"])
    if not isinstance(layout, torch.layout):
        raise CorruptError("a tensor has an unknown layout")
    device = _devices.choose(info.device, map_location)
    if isinstance(subclass, Opaque):
        args = (dtype, info.shape, info.strides, info.offset, layout, device, info.requires_grad)
        reduced = torch._utils._rebuild_wrapper_subclass, (subclass, *args)
        return opaque_object("tensor", subclass, reduced)
    return Tensor._make_wrapper_subclass(
        subclass,
        info.shape,
        strides=info.strides,
        storage_offset=info.offset,
        dtype=dtype,
        layout=layout,
        device=device,
        requires_grad=info.requires_grad,
    )


_COMPOSED: dict[str, Callable[[_core.TensorInfo, Parts], Tensor]] = {
    "strided": _meta,
    "sparse_coo": _sparse_coo,
    **dict.fromkeys(("sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc"), _sparse_compressed),
    "nested": _nested,
    "jagged": _jagged,
}
