"""Lightning's checkpoints, saved atomically and loaded without running their code."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from lightning.fabric.plugins import TorchCheckpointIO

from tensorkeep import _api
from tensorkeep._io import _files
from tensorkeep._trust._resolver import package_names

__all__ = ["CheckpointIO"]


class CheckpointIO(TorchCheckpointIO):
    """For `Trainer(plugins=[CheckpointIO()])`. Its files are ordinary `.ckpt` files.

    Args:
        trusted: As in `tk.load`, for what a checkpoint holds besides data and modules.
        imports: As in `tk.load`.
    """

    def __init__(self, trusted: Iterable[object] = (), imports: Iterable[str] = ()) -> None:
        self._trusted, self._imports = list(trusted), package_names(imports)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        if not _files.is_url(path):
            os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
        _api.save(checkpoint, path, format="torch", storage_options=storage_options)

    def load_checkpoint(
        self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> dict[str, Any]:
        checkpoint: dict[str, Any] = _api.load(
            path,
            map_location,
            trusted=self._trusted,
            imports=self._imports,
            weights_only=weights_only,
        )
        return checkpoint
