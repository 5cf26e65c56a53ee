"""The store in a run's artifacts."""

from __future__ import annotations

import functools
import posixpath

import mlflow
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

from tensorkeep import _core
from tensorkeep._io import _files
from tensorkeep._mlflow._artifacts import ArtifactDirectory
from tensorkeep._store import KeepBest, Store


def open_store(
    run_id: str, path: str, keep_last: int | None = None, keep_best: KeepBest | None = None
) -> Store:
    path = posixpath.normpath(path)
    if path.startswith(("/", ".")):
        raise ValueError(f"artifact_path must be a folder inside the run's artifacts, not {path!r}")
    uri = mlflow.get_tracking_uri()
    repository = get_artifact_repository(mlflow.get_run(run_id).info.artifact_uri, tracking_uri=uri)
    if isinstance(repository, LocalArtifactRepository):
        folder = _files.resolve_now(f"{repository.artifact_dir}/{path}/")
    else:
        folder = _core.Address(ArtifactDirectory(repository, path, f"runs:/{run_id}"), "")
    return Store._at(folder, f"mlflow://{run_id}/{path}", keep_last, keep_best)


@functools.lru_cache(4)
def writer_for(
    tracking_uri: str, run_id: str, path: str, keep_last: int | None, keep_best: KeepBest | None
) -> Store:
    """It is kept, since it remembers what the next step builds on."""
    return open_store(run_id, path, keep_last, keep_best)
