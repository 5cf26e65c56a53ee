"""Indexing a tensor that is still in its file."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Span = tuple[int, int, int]  # The first entry along a dimension, their number, and the step.


def read_index(
    shape: Sequence[int], index: Any, read: Callable[[list[list[Span]]], list[Tensor]]
) -> Tensor:
    """What `tensor[index]` would be. `read` gives parts, each with a span for every dimension."""
    spans: list[Span] = []
    rest: list[Any] = []  # What is left of the index once the spans are read.
    listed: tuple[int, list[int]] | None = None
    for item in _without_ellipsis(index if type(index) is tuple else (index,), len(shape)):
        if item is None:
            rest.append(None)
            continue
        dim = len(spans)
        item = item.tolist() if hasattr(item, "tolist") else item
        rest.append(slice(None))
        if isinstance(item, slice):
            entries = range(shape[dim])[item]
            if entries.step < 0:
                raise ValueError("step must be greater than zero")
            spans.append((entries.start if entries else 0, len(entries), entries.step))
        elif isinstance(item, list | tuple | range) and listed is None:
            listed = dim, [_position(entry, shape[dim]) for entry in item]
            spans.append((0, 0, 1))
        else:
            spans.append((_position(item, shape[dim]), 1, 1))
            rest[-1] = 0
    if listed is None or not listed[1]:
        return read([spans])[0][tuple(rest)]
    dim, positions = listed
    parts = read([[*spans[:dim], (position, 1, 1), *spans[dim + 1 :]] for position in positions])
    return torch.cat(parts, dim)[tuple(rest)]


def _without_ellipsis(items: tuple[Any, ...], rank: int) -> list[Any]:
    """With an item for each dimension, and any None in its place."""
    places = [i for i, item in enumerate(items) if item is ...]
    spare = rank - sum(item is not None and item is not ... for item in items)
    if spare < 0 or len(places) > 1:
        raise IndexError(f"too many indices for a tensor of {rank} dimensions")
    place = places[0] if places else len(items)
    return [*items[:place], *[slice(None)] * spare, *items[place + 1 :]]


def _position(item: Any, size: int) -> int:
    if isinstance(item, bool) or not hasattr(item, "__index__"):
        raise TypeError("a slice takes integers, slices, None, ... and one list of integers")
    if not -size <= (position := operator.index(item)) < size:
        raise IndexError(f"index {position} is out of bounds for a dimension of size {size}")
    return position % size
