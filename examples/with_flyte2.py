"""Train, evaluate and resume, as a Flyte 2 run. Run this file to run it locally."""

import flyte
from torch import Tensor

import tensorkeep as tk
from model import Classifier, accuracy, fit, make_points
from tensorkeep.flyte2 import load_checkpoint, report, save_checkpoint

env = flyte.TaskEnvironment("circle")


@env.task(retries=2, report=True)
async def train(points: Tensor, epochs: int, start: tk.Checkpoint | None = None) -> tk.Checkpoint:
    # A retry goes on from the last epoch that was saved.
    checkpoint = fit(points, epochs, load_checkpoint() or start, save_checkpoint)
    report(checkpoint)
    return checkpoint


@env.task
async def evaluate(model: Classifier, points: Tensor) -> float:
    return accuracy(model, points)


@env.task
async def pipeline() -> tuple[float, float]:
    points, held_out = make_points(512, seed=0), make_points(512, seed=1)
    early = await train(points, epochs=1)
    late = await train(points, epochs=8, start=early)
    return (
        await evaluate(early.build(Classifier), held_out),
        await evaluate(late.build(Classifier), held_out),
    )


if __name__ == "__main__":
    flyte.init()
    scores = flyte.with_runcontext(mode="local").run(pipeline).outputs()
    print("Accuracy {:.3f} after one epoch, {:.3f} after resuming to eight.".format(*scores))
