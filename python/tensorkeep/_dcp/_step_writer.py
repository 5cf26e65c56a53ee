"""torch.distributed.checkpoint's StorageWriter for a step of a store."""

from __future__ import annotations

import dataclasses
import operator
import os
from collections.abc import Mapping
from typing import Any, SupportsFloat, SupportsIndex

import torch.distributed.checkpoint as dcp

from tensorkeep import _core
from tensorkeep._dcp._writer import CheckpointId, ShardWriter
from tensorkeep._errors import UnsavableError
from tensorkeep._io import _files
from tensorkeep._store import Store, as_floats


class StepWriter(ShardWriter):
    """It goes past the Store's methods, which would wait for the very save that it is part of.

    Attributes:
        is_self_contained: Share nothing with earlier steps, so that no pruning can get in the way.
    """

    def __init__(
        self,
        store: Store,
        step: SupportsIndex,
        metrics: Mapping[str, SupportsFloat] | None,
        overwrite: bool,
    ) -> None:
        self._store, self._step = store, operator.index(step)
        self._metrics, self._overwrite = as_floats(metrics), bool(overwrite)
        self.is_self_contained = False

    def reset(self, checkpoint_id: CheckpointId = None) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[Any]) -> bool:
        return False

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return dataclasses.replace(plan, storage_data=self._step)

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        # No rank has begun to write yet.
        if len(steps := {plan.storage_data for plan in plans}) > 1:
            raise UnsavableError(
                f"the ranks differ on the step: {sorted(steps)}", file=self._name()
            )
        self._store._core.check(self._step, self._overwrite)
        return plans

    def _name(self) -> str:
        return f"{_files.name_of(self._store.directory)}@{self._step}"

    def _write_shard(
        self, rank: int, places: list[_core.PiecePlace], values: _core.Node
    ) -> tuple[str, bytes]:
        name, core = f"rank-{rank}", self._store._core
        return name, _core.write_stored_shard(core, name, places, values, self.is_self_contained)

    def _commit(self, items: list[_core.Item], receipts: list[bytes]) -> None:
        core = self._store._core
        _core.commit_step(core, self._step, items, receipts, self._metrics, self._overwrite)
