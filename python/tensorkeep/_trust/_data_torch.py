"""torch's part of the table of data types."""

from __future__ import annotations

from typing import Any

import torch

from tensorkeep._names import MISSING, is_class
from tensorkeep._trust import _instances
from tensorkeep._trust._recipe import Recipe, expect, expect_plain, taking


def recipe(name: str) -> Recipe | None:
    module, _, qualname = name.rpartition(".")
    if module == "torch.return_types":
        cls = vars(torch.return_types).get(qualname)
        if is_class(cls) and issubclass(cls, tuple):
            return Recipe(lambda fields, extra=None: cls(expect(fields, tuple)))
    return _RECIPES.get(name)


def constant(name: str) -> Any:
    # A memory format pickles itself as "torch.torch.channels_last".
    value = vars(torch).get(name.removeprefix("torch.").removeprefix("torch."), MISSING)
    is_data = type(value) in (torch.dtype, torch.qscheme, torch.layout, torch.memory_format)
    is_tensor_type = value is torch.Tensor or type(value) is type(torch.FloatTensor)
    return value if is_data or is_tensor_type else MISSING


def _layout(name: Any) -> Any:
    return expect(constant(expect(name, str)), torch.layout)


def _set_generator_state(generator: torch.Generator, state: Any) -> None:
    seed, offset, engine = expect_plain(state, torch.Tensor)
    generator.__setstate__((seed, offset, engine.cpu()))


def _dim_range(state: Any) -> Any:
    # Some versions leave these on the tensors inside a jagged one.
    from torch._dynamo.decorators import _DimRange

    result = object.__new__(_DimRange)
    _instances.set_dataclass_state(result, expect_plain(state))
    return result


_RECIPES: dict[str, Recipe] = {
    "torch.Size": Recipe(lambda sizes: torch.Size(expect_plain(sizes))),
    "torch.device": Recipe(taking(torch.device, str, int)),
    "torch.serialization._get_layout": Recipe(_layout),
    "torch.torch_version.TorchVersion": Recipe(taking(torch.torch_version.TorchVersion, str)),
    "torch._C.Generator": Recipe(taking(torch.Generator, torch.device), _set_generator_state),
    "torch._dynamo.decorators._DimRange": Recipe(_dim_range, takes_state=True),
    "torch.nn.parameter.UninitializedParameter": Recipe(
        taking(torch.nn.UninitializedParameter, bool)
    ),
    "torch.nn.parameter.UninitializedBuffer": Recipe(taking(torch.nn.UninitializedBuffer, bool)),
    # Every module from before torch 1.3 has one, and it has meant nothing since.
    "torch.nn.backends.thnn._get_thnn_function_backend": Recipe(lambda: None),
}
