"""A local Flyte workflow trains a model and logs it to MLflow. A new process predicts from it."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_LOGGING_LEVEL": "WARNING"}

import mlflow
import torch
from flytekit import task, workflow
from with_flytekit import evaluate, export, sample, train

import model as model_code
import tensorkeep as tk
import tensorkeep.mlflow
from model import Classifier, make_points

# It imports neither the model's class nor anything else of this folder.
PREDICT = """
import mlflow, tensorkeep as tk, torch
expected = tk.load("expected.pt")
served = mlflow.pyfunc.load_model("models:/circle/1")
outputs = torch.from_numpy(served.predict(expected["inputs"].numpy()))
assert torch.equal(outputs, expected["outputs"]), "The outputs differ."
print("Identical outputs from models:/circle/1.")
"""


@task
def publish(model: Classifier) -> str:
    with mlflow.start_run():
        info = tensorkeep.mlflow.log_model(
            model,
            name="circle",
            registered_model_name="circle",
            code_paths=[model_code.__file__],
            input_example=make_points(2, seed=2),
            pip_requirements=tensorkeep.mlflow.get_default_pip_requirements(),
        )
    return info.model_uri


@workflow
def pipeline() -> tuple[Classifier, float, str]:
    model = export(checkpoint=train(points=sample(count=512, seed=0), epochs=8))
    score = evaluate(model=model, points=sample(count=512, seed=1))
    return model, score, publish(model=model)


def main() -> None:
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{Path('mlflow.db').absolute()}"
    model, score, uri = pipeline()
    print(f"\nThe workflow trained a model to an accuracy of {score:.3f}, and logged it.\n")

    points = make_points(16, seed=3)
    with torch.no_grad():
        tk.save({"inputs": points, "outputs": model.eval()(points)}, "expected.pt")
    weights = Path(mlflow.artifacts.download_artifacts(uri), "state_dict.pth")
    print("$ tensorkeep show state_dict.pth", flush=True)
    subprocess.run([Path(sys.executable).with_name("tensorkeep"), "show", weights], check=True)
    print("\nIn a new process:", flush=True)
    subprocess.run([sys.executable, "-c", PREDICT], check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
