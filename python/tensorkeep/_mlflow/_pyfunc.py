"""A module behind MLflow's pyfunc interface."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

_PLAIN = (Tensor, Mapping, list, tuple, bool, int, float, str, np.ndarray)


class Predictor:
    """Runs a module, which must be in eval mode, on arrays."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        tensors = list(itertools.chain(module.parameters(), module.buffers()))
        self._device = tensors[0].device if tensors else torch.device("cpu")
        self._dtype = next((t.dtype for t in tensors if t.is_floating_point()), None)

    def get_raw_model(self) -> nn.Module:
        return self._module

    def predict(self, data: Any, params: Mapping[str, Any] | None = None) -> Any:
        """A dict's entries are keyword arguments if `forward` has those names, and else its one
        argument. So are the columns of a DataFrame that has just those. A tuple has the positional
        arguments. Anything else is one tensor. `params` are further keyword arguments."""
        if "device" in (params or {}) and "device" not in self._signature().parameters:
            raise ValueError("the device is chosen at load time, with model_config={'device': ...}")
        is_named = isinstance(data, Mapping) or self._has_a_column_for_each_argument(data)
        is_several = isinstance(data, tuple) and all(hasattr(item, "shape") for item in data)
        given = data.items() if is_named else enumerate(data if is_several else [data])
        inputs: dict[Any, Tensor] = {key: to_tensor(value) for key, value in given}

        def run(cast_integers: bool) -> Any:
            cast = {key: self._cast(tensor, cast_integers) for key, tensor in inputs.items()}
            if is_named and self._takes_keywords(cast):
                return self._module(**cast, **(params or {}))
            return self._module(*([cast] if is_named else cast.values()), **(params or {}))

        with torch.no_grad():
            try:
                outputs = run(cast_integers=False)
            except RuntimeError as error:
                # Integers may be token ids, or floats that JSON or a DataFrame spelled without a
                # point. Only the model can tell.
                if not any(map(_is_integer, inputs.values())):
                    raise
                try:
                    outputs = run(cast_integers=True)
                except RuntimeError:
                    raise error from None
        result = to_arrays(outputs)
        is_table = isinstance(result, np.ndarray) and result.ndim in (1, 2)
        if isinstance(data, pd.DataFrame) and is_table and len(result) == len(data):
            return pd.DataFrame(result, index=data.index)
        return result

    def _cast(self, tensor: Tensor, cast_integers: bool) -> Tensor:
        if cast_integers and _is_integer(tensor):
            return tensor.to(self._device, self._dtype or torch.get_default_dtype())
        return tensor.to(self._device, self._dtype if tensor.is_floating_point() else None)

    def _signature(self) -> inspect.Signature:
        forward: Any = self._module.forward
        if not isinstance(forward, torch.ScriptMethod):
            return inspect.signature(forward)
        names = [argument.name for argument in forward.schema.arguments[1:]]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        return inspect.Signature([inspect.Parameter(name, kind) for name in names])

    def _has_a_column_for_each_argument(self, data: Any) -> bool:
        if not isinstance(data, pd.DataFrame) or len(data.columns) < 2:
            return False
        others = [name for name in data.columns if name not in self._signature().parameters]
        if others and len(data.columns) - len(others) > 1:
            raise ValueError(
                f"some columns are named after arguments of forward, but {others} are not. Drop "
                "those, or pass one array"
            )
        return not others

    def _takes_keywords(self, inputs: Mapping[str, Tensor]) -> bool:
        signature = self._signature()
        try:
            bound = signature.bind_partial(**inputs)
        except TypeError:
            return False
        first = next(iter(signature.parameters.values()), None)
        is_positional = first is not None and first.kind is first.POSITIONAL_OR_KEYWORD
        return not (first and is_positional and first.default is first.empty) or (
            first.name in bound.arguments
        )


def to_arrays(value: Any) -> Any:
    """`value` with arrays for its tensors. Other objects, such as a cache, are dropped."""
    if isinstance(value, Tensor):
        has_numpy_type = not value.is_floating_point() or value.dtype in (torch.half, torch.double)
        return (value if has_numpy_type else value.float()).numpy(force=True)
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: to_arrays(item) for key, item in value.items() if isinstance(item, _PLAIN)}
    if isinstance(value, list | tuple):
        items = [to_arrays(item) if isinstance(item, _PLAIN) else None for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _is_integer(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and not tensor.is_complex()


def to_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, pd.DataFrame):  # Times are counted in their own unit, as in stock MLflow.
        value = value.astype(dict.fromkeys(value.select_dtypes(["datetime", "timedelta"]), "int64"))
    # A copy, because a model may change its input, and pandas gives read-only memory.
    array = np.array(value, order="C")
    if array.dtype == object:  # Columns of mixed types, or cells that hold arrays.
        array = np.array(array.tolist())
    # One column of arrays is a batch of those.
    if isinstance(value, pd.DataFrame) and value.shape[1] == 1 and array.ndim > 2:
        array = array[:, 0]
    if array.dtype.kind not in "biufc":
        raise TypeError(f"the model takes numbers, but the input has the type {array.dtype}")
    return torch.from_numpy(array)
