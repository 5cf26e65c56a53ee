"""Train, evaluate and resume, as a flytekit workflow. Run this file to run it locally."""

from flytekit import task, workflow
from torch import Tensor

import tensorkeep as tk
from model import Classifier, accuracy, fit, make_points
from tensorkeep.flyte import Hashed, load_checkpoint, save_checkpoint


@task
def sample(count: int, seed: int) -> Hashed[Tensor]:
    return make_points(count, seed)


@task(retries=2, enable_deck=True)
def train(points: Tensor, epochs: int, start: tk.Checkpoint | None = None) -> tk.Checkpoint:
    # A retry goes on from the last epoch that was saved.
    return fit(points, epochs, load_checkpoint() or start, save_checkpoint)


@task
def export(checkpoint: tk.Checkpoint) -> Classifier:
    return checkpoint.build(Classifier)


@task
def evaluate(model: Classifier, points: Tensor) -> float:
    return accuracy(model, points)


@workflow
def pipeline() -> tuple[float, float]:
    points, held_out = sample(count=512, seed=0), sample(count=512, seed=1)
    early = train(points=points, epochs=1)
    late = train(points=points, epochs=8, start=early)
    return (
        evaluate(model=export(checkpoint=early), points=held_out),
        evaluate(model=export(checkpoint=late), points=held_out),
    )


if __name__ == "__main__":
    print("Accuracy {:.3f} after one epoch, {:.3f} after resuming to eight.".format(*pipeline()))
