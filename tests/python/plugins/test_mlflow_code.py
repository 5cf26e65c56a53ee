"""Logged models whose code has no module to be imported from."""

import json
import threading

import mlflow
import pandas as pd
import pytest
import torch
from torch import nn

import tensorkeep as tk
import tensorkeep.mlflow as flavor
from support import flip_bit, run_python
from test_mlflow import QUICK, Plain, X, save_stock, save_stock_program

SCALE = 2


def local_model(shift=0.0):
    class Net(nn.Module):
        def __init__(self, width=3):
            super().__init__()
            self.linear = nn.Linear(4, width)

        def forward(self, x):
            return self.linear(x) * SCALE + shift

    return Net()


def test_a_notebooks_classes_are_served_by_another_process(tmp_path):
    notebook = """
        import dataclasses, enum, sys, torch, tensorkeep.mlflow
        from torch import nn

        class Mode(enum.Enum):
            PLAIN, SQUARED = 1, 2

        @dataclasses.dataclass
        class Settings:
            mode: Mode

        def scaled(x):
            return 3 * x

        class Net(nn.Module):
            def __init__(self, settings):
                super().__init__()
                self.linear, self.settings = nn.Linear(4, 2), settings
                self.steps = [lambda x: x + 1, lambda x: x * 5, self.finish]

            def finish(self, x):
                return scaled(x) ** (2 if self.settings.mode is Mode.SQUARED else 1)

            def forward(self, x):
                x = self.linear(x)
                for step in self.steps:
                    x = step(x)
                return x

        model, quick = Net(Settings(Mode.SQUARED)), {"pip_requirements": []}
        tensorkeep.mlflow.save_model(model, sys.argv[1] + "/structure", **quick)
        arguments = {"settings": model.settings}
        tensorkeep.mlflow.save_model(model, sys.argv[1] + "/init", init_kwargs=arguments, **quick)
        class Net(nn.Module):  # The cell was run again.
            pass
        tensorkeep.mlflow.save_model(model, sys.argv[1] + "/older", **quick)
        print(model(torch.linspace(-1, 1, 8).reshape(2, 4)).tolist())
    """
    expected = json.loads(run_python(notebook, tmp_path).splitlines()[-1])
    for name in ("structure", "init", "older"):
        with pytest.raises(tk.UntrustedError, match="trust_code=True"):
            flavor.load_model(tmp_path / name)
        served = mlflow.pyfunc.load_model(str(tmp_path / name))
        assert served.predict(X.numpy()).tolist() == expected


def test_classes_of_one_name_from_a_function(tmp_path):
    model = nn.Sequential(local_model(1), nn.Linear(3, 4), local_model(2))
    flavor.save_model(model, tmp_path, **QUICK)
    assert torch.equal(flavor.load_model(tmp_path, trust_code=True)(X), model(X))
    assert tk.load_state_dict(tmp_path).keys() == model.state_dict().keys()


def test_loading_leaves_the_live_class_alone(tmp_path, monkeypatch):
    model = local_model()
    flavor.save_model(model, tmp_path, **QUICK)
    logged, loaded = model(X), flavor.load_model(tmp_path, trust_code=True)
    monkeypatch.setitem(globals(), "SCALE", 4)
    assert torch.equal(model(X), 2 * logged) and torch.equal(loaded(X), logged)
    assert type(flavor.load_model(tmp_path, cls=type(model))) is type(model)


def test_logged_definitions_are_verified_and_can_be_forbidden(tmp_path, monkeypatch):
    flavor.save_model(local_model(), tmp_path, **QUICK)
    file = tmp_path / "definitions.pth"
    flip_bit(file, file.read_bytes().index(b"forward"))
    with pytest.raises(tk.CorruptError):
        flavor.load_model(tmp_path, trust_code=True)
    monkeypatch.setenv("MLFLOW_ALLOW_MODEL_CODE_EXECUTION", "false")
    with pytest.raises(mlflow.MlflowException, match="disallowed"):
        flavor.load_model(tmp_path, trust_code=True)


def test_a_definition_that_cannot_be_logged_leaves_nothing(tmp_path):
    with pytest.raises(tk.UnsavableError, match="code_paths"):
        flavor.save_model(local_model(threading.Lock()), tmp_path / "model", **QUICK)
    assert list(tmp_path.iterdir()) == []


def test_a_module_that_no_server_has_is_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match="test_mlflow, which a server will not have"):
        flavor.save_model(Plain(), tmp_path, **QUICK)


def save_exported(model, folder, **options):
    flavor.save_model(model, folder, serialization_format="pt2", input_example=X[:1], **options)


@pytest.mark.parametrize(
    ("prepare", "save"),
    [
        (torch.jit.script, flavor.save_model),
        (lambda model: torch.jit.trace(model.eval(), X), flavor.save_model),
        (torch.jit.script, save_stock),
        (lambda model: model, save_exported),
        (lambda model: model, save_stock_program),
    ],
)
def test_programs_run_only_with_trust(prepare, save, tmp_path):
    model = Plain()
    save(prepare(model), tmp_path, **QUICK)
    expected = model.eval()(X)
    assert torch.equal(flavor.load_state_dict(tmp_path)["linear.bias"], model.linear.bias)
    with pytest.raises(tk.UntrustedError, match="trust_code=True"):
        flavor.load_model(tmp_path)
    assert torch.equal(flavor.load_model(tmp_path, trust_code=True)(X), expected)
    assert mlflow.pyfunc.load_model(str(tmp_path)).predict(X.numpy()).tolist() == expected.tolist()

    (program,) = [*tmp_path.glob("program.*"), *tmp_path.glob("data/model.*")]
    flip_bit(program, program.read_bytes().index(model.linear.bias.detach().numpy().tobytes()))
    with pytest.raises(tk.CorruptError, match="checksum"):
        flavor.load_model(tmp_path, trust_code=True)


def test_a_frozen_module(tmp_path):
    model = Plain().eval()
    flavor.save_model(torch.jit.freeze(torch.jit.script(model)), tmp_path, input_example=X, **QUICK)
    served = mlflow.pyfunc.load_model(str(tmp_path))
    assert torch.allclose(torch.tensor(served.predict(X.numpy())), model(X))


def test_a_part_that_the_code_reaches_past_self_is_refused(tmp_path):
    encoder = nn.Linear(4, 1)

    class Net(nn.Module):
        def forward(self, x):
            return encoder(x)

    model = Net()
    model.encoder = encoder
    with pytest.raises(tk.MismatchError, match=r"model\.encoder .* through self"):
        flavor.save_model(model, tmp_path / "model", **QUICK)


def test_a_module_that_a_definition_needs_is_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match="support, which a server will not have"):
        flavor.save_model(local_model(flip_bit), tmp_path, **QUICK)


def test_an_exported_model_takes_the_sizes_that_its_signature_leaves_open(tmp_path):
    model, longer = nn.Linear(4, 1), torch.rand(3, 7, 4)
    spec = mlflow.types.TensorSpec(X.numpy().dtype, (-1, -1, 4))
    signature = mlflow.models.ModelSignature(mlflow.types.Schema([spec]))
    options = {"input_example": X[None, :1], "signature": signature, "serialization_format": "pt2"}
    flavor.save_model(model, tmp_path, **options, **QUICK)
    assert torch.equal(flavor.load_model(tmp_path, trust_code=True)(longer), model(longer))


def test_an_exported_model_of_two_arguments(tmp_path):
    model = nn.Bilinear(4, 4, 1)
    flavor.save_model(model, tmp_path, input_example=(X, X), serialization_format="pt2", **QUICK)
    served = mlflow.pyfunc.load_model(str(tmp_path))
    assert served.predict((X.numpy(), -X.numpy())).tolist() == model(X, -X).tolist()


@pytest.mark.long
def test_an_exported_model_with_a_librarys_output_loads_in_a_new_process(tmp_path):
    from transformers.modeling_outputs import BaseModelOutput

    class Net(nn.Linear):
        def forward(self, x):
            return BaseModelOutput(super().forward(x))

    save_exported(Net(4, 3), tmp_path)
    code = """
        import sys, mlflow, numpy
        print(mlflow.pyfunc.load_model(sys.argv[1]).predict(numpy.ones((5, 4), "f4")).keys())
    """
    assert "last_hidden_state" in run_python(code, tmp_path)
    requirements = (tmp_path / "requirements.txt").read_text()
    assert "transformers==" in requirements and "+" not in requirements


def test_columns_are_never_taken_for_the_wrong_argument(tmp_path):
    class Masked(nn.Module):
        def forward(self, x, mask=None):
            return x if mask is None else x * mask

    flavor.save_model(Masked(), tmp_path, **QUICK)
    served = mlflow.pyfunc.load_model(str(tmp_path))
    with pytest.raises(ValueError, match=r"\['id'\] are not"):
        served.predict(pd.DataFrame({"x": [1.0], "mask": [0.0], "id": [7]}))
    frame = pd.DataFrame({"when": pd.to_datetime([5], unit="s").as_unit("s"), "value": [1.0]})
    assert served.predict(frame).to_numpy().tolist() == [[5, 1]]


def test_a_secret_from_the_environment_is_not_logged(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token := "hf_not_a_real_token")
    with pytest.raises(tk.UnsavableError, match="HF_TOKEN") as refused:
        flavor.save_model(local_model(shift=token), tmp_path / "model", **QUICK)
    assert token not in str(refused.value) and not list(tmp_path.rglob("*.pth"))
