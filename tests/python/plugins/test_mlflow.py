"""The MLflow flavor, in folders and against a real tracking server."""

import importlib
import json
import pathlib
import pickle
import re
import subprocess
import sys
import textwrap
import uuid
import zipfile

import mlflow
import mlflow.pytorch
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
import yaml
from torch import nn

import tensorkeep as tk
import tensorkeep.mlflow as flavor
import zoo
from servers import model_server
from support import BIN, command_output, pretrained, run_python

# Inferring requirements takes a new process, so only one test does it.
QUICK = {"pip_requirements": ["torch"]}
pytestmark = pytest.mark.filterwarnings("ignore:.*which a server will not have")
X = torch.linspace(-1, 1, 8).reshape(2, 4)

SOURCE = """
    import torch
    from torch import nn

    SCALE = {scale}

    def scaled(x):
        return x * SCALE

    class Net(nn.Module):
        def __init__(self, width=3):
            super().__init__()
            self.linear = nn.Linear(4, width)
            self.dropout = nn.Dropout(0.5)

        def forward(self, x):
            return scaled(self.dropout(self.linear(x)))
"""


class Plain(nn.Module):
    def __init__(self, width=3):
        super().__init__()
        self.linear = nn.Linear(4, width)
        self.dropout = nn.Dropout(0.5)

    def forward(self, x):
        return self.dropout(self.linear(x))


class Normed(Plain):
    def __init__(self, width):
        super().__init__(width)
        nn.utils.parametrizations.weight_norm(self.linear)
        self.register_buffer("shift", torch.ones(1), persistent=False)


class TwoWay(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 4)

    def forward(self, ids, x, as_tuple=False):
        outputs = {"sum": self.table(ids) + x, "ids": ids}
        return tuple(outputs.values()) if as_tuple else outputs


class TakesDict(nn.Module):
    def forward(self, batch, **options):
        return batch["a"] + batch["b"]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def code(tmp_path, monkeypatch):
    """Writes and imports one version of a module, whose name is new to this test."""
    name = f"nets_{uuid.uuid4().hex[:8]}"

    def write(scale=1):
        file = tmp_path / f"v{scale}" / f"{name}.py"
        file.parent.mkdir(exist_ok=True)
        file.write_text(textwrap.dedent(SOURCE.format(scale=scale)))
        sys.modules.pop(name, None)
        with monkeypatch.context() as patch:
            patch.syspath_prepend(file.parent)
            return importlib.import_module(name)

    monkeypatch.setattr(sys, "path", list(sys.path))
    yield write
    sys.modules.pop(name, None)


def assert_predicts_like(model, loaded):
    assert not loaded.training
    assert torch.equal(loaded(X), model.eval()(X))


def as_pyfunc(model, folder, **options):
    flavor.save_model(model, folder, **QUICK, **options)
    return mlflow.pyfunc.load_model(str(folder))


def test_state_dicts_go_both_ways(tmp_path):
    model = Plain()
    nested = {"model": model.state_dict(), "epoch": 3}
    flavor.save_state_dict(nested, tmp_path / "ours")
    zoo.assert_same(nested, mlflow.pytorch.load_state_dict(str(tmp_path / "ours")))
    described = yaml.safe_load((tmp_path / "ours" / "MLmodel").read_text())["flavors"]
    assert described["pytorch_state_dict"]["digest"] == tk.digest(nested)

    nested["best"] = np.float64(0.5)
    mlflow.pytorch.save_state_dict(nested, tmp_path / "theirs")
    zoo.assert_same(nested, flavor.load_state_dict(tmp_path / "theirs"))
    zoo.assert_same(nested, flavor.load_state_dict(tmp_path / "theirs" / "state_dict.pth"))


def test_saving_again_loses_nothing(folder, tmp_path):
    flavor.save_state_dict({"a": 1}, folder)
    with pytest.raises(tk.UnsavableError):
        flavor.save_state_dict({"a": lambda: 2}, folder)
    assert flavor.load_state_dict(folder) == {"a": 1}
    with pytest.raises(mlflow.MlflowException, match="not empty"):
        flavor.save_model(Plain(), folder)
    with pytest.raises(tk.FormatError, match="state dict, with no model"):
        flavor.load_model(folder)

    flavor.save_model(Plain(), tmp_path / "whole", **QUICK)
    with pytest.raises(FileExistsError):
        flavor.save_state_dict({}, tmp_path / "whole")


def test_a_state_dict_is_logged_and_registered(server):
    weights = Plain().state_dict()
    with mlflow.start_run() as run:
        flavor.log_state_dict(weights, "weights")
    uri = f"runs:/{run.info.run_id}/weights"
    version = mlflow.register_model(uri, "weights").version
    zoo.assert_same(weights, flavor.load_state_dict(f"models:/weights/{version}"))
    zoo.assert_same(weights, mlflow.pytorch.load_state_dict(uri))


def test_a_model_is_logged_registered_and_loaded(server):
    model = Plain()
    with mlflow.start_run() as run:
        info = flavor.log_model(
            model,
            name="net",
            input_example=X,
            registered_model_name="net",
            metadata={"a": 1},
            **QUICK,
        )
    assert model.training and info.metadata == {"a": 1}
    assert mlflow.get_logged_model(info.model_id).tags["tensorkeep.parameters"] == "15"
    assert info.flavors["tensorkeep"]["parameters"] == 15
    assert "linear.weight" in mlflow.artifacts.load_text(f"{info.artifact_path}/summary.html")
    assert info.signature.outputs.inputs[0].shape == (-1, 3)
    mlflow.MlflowClient().set_registered_model_alias("net", "best", info.registered_model_version)
    for uri in (f"runs:/{run.info.run_id}/net", "models:/net/1", "models:/net@best"):
        assert_predicts_like(model, flavor.load_model(uri))
        zoo.assert_same(model.state_dict(), flavor.load_state_dict(uri))
        predicted = mlflow.pyfunc.load_model(uri).predict(X[:1].numpy())
        assert np.array_equal(predicted, model(X[:1]).detach())
    zoo.assert_same(model.state_dict(), mlflow.pytorch.load_state_dict("models:/net/1"))


def test_serving_in_a_process_without_the_class(server, code, tmp_path):
    module = code(scale=2)
    model = module.Net()
    model.finish = module.scaled
    with mlflow.start_run():
        info = flavor.log_model(model, name="served", code_paths=[module.__file__], input_example=X)
    required = mlflow.artifacts.load_text(f"{info.artifact_path}/requirements.txt")
    assert "tensorkeep==" not in required and "torch==" in required

    options = "--env-manager", "local"
    with model_server(
        info.model_uri, tmp_path / "log", *options, MLFLOW_TRACKING_URI=server
    ) as ask:
        assert torch.equal(torch.tensor(ask(inputs=X.tolist())), model.eval()(X))
        table = ask(dataframe_split={"data": X.tolist()})
    assert table == model(X).tolist()


def test_resnet_takes_no_more_than_its_weights(server, tmp_path):
    model = pretrained(transformers.ResNetForImageClassification, "microsoft/resnet-50")
    model.double().float()  # Out of the mapped file, whose odd alignment changes the rounding.
    with mlflow.start_run():
        info = flavor.log_model(model, name="resnet", **QUICK)
    images = torch.rand(1, 3, 64, 64)
    loaded = flavor.load_model(info.model_uri, tmp_path)
    assert torch.equal(loaded(images).logits, model(images).logits)
    size = sum(file.stat().st_size for file in tmp_path.rglob("*.pth"))
    ratio = size / sum(tensor.nbytes for tensor in model.state_dict().values())
    print(f"resnet-50 takes {ratio:.4f} of its weights")
    assert ratio < 1.01


@pytest.mark.parametrize("name", ["lstm", "mlp", "lazy", "hooks", "custom_state", "fx_graph"])
def test_the_structure_is_kept(name, folder):
    model = zoo.CASES[f"module/{name}"]().eval()
    flavor.save_model(model, folder, **QUICK)
    zoo.assert_same(model, flavor.load_model(folder, trust_code=True))


def test_ties_and_frozen_weights_are_kept(folder):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    flavor.save_model(nn.DataParallel(model), folder, **QUICK)
    loaded = flavor.load_model(folder)
    zoo.assert_same(model.eval(), loaded)
    assert loaded[1].weight is loaded[0].weight
    with zipfile.ZipFile(folder / "structure.pth") as archive:
        assert not [name for name in archive.namelist() if "/data/" in name]


def test_weights_that_do_not_fit_the_structure(folder):
    flavor.save_model(Plain(3), folder, **QUICK)
    tk.save(Plain(5).state_dict(), folder / "state_dict.pth")
    with pytest.raises(tk.CorruptError, match=r"'linear\.weight'"):
        flavor.load_model(folder)


def test_a_parametrized_module_goes_by_its_constructor(folder):
    model = Normed(2).bfloat16()
    with pytest.raises(tk.UnsavableError, match="Pass init_kwargs"):
        flavor.save_model(model, folder, **QUICK)
    with pytest.raises(TypeError, match="width"):
        flavor.save_model(model, folder, init_kwargs={}, **QUICK)
    assert not folder.exists()

    flavor.save_model(model, folder, init_kwargs={"width": 2}, **QUICK)
    with pytest.raises(tk.UntrustedError, match="cls=") as refused:
        flavor.load_model(folder)
    assert refused.value.names == ["test_mlflow.Normed"]
    for options in ({"cls": Normed}, {"trusted": [Normed]}, {"trust_code": True}):
        loaded = flavor.load_model(folder, **options)
        assert torch.equal(loaded(X.bfloat16()), model.eval()(X.bfloat16()))
        assert loaded.shift.dtype == torch.bfloat16


def test_only_a_modules_constructor_is_called(folder):
    flavor.save_model(Plain(), folder, init_kwargs={}, **QUICK)
    described = folder / "MLmodel"
    described.write_text(described.read_text().replace("test_mlflow.Plain", "os.getcwd"))
    with pytest.raises(tk.MismatchError, match=r"not a subclass of nn\.Module"):
        flavor.load_model(folder, trusted=["os.getcwd"])


def save_stock(model, folder, **options):
    mlflow.pytorch.save_model(model, folder, serialization_format="pickle", **options)


def save_by_constructor(model, folder, **options):
    flavor.save_model(model, folder, init_kwargs={"width": 3}, **options)


SAVERS = pytest.mark.parametrize("save", [flavor.save_model, save_by_constructor, save_stock])


@SAVERS
def test_a_class_that_has_moved(save, code, folder):
    module = code()
    model = module.Net()
    save(model, folder, code_paths=[module.__file__], **QUICK)
    del sys.modules[module.__name__]

    zoo.assert_same(dict(model.state_dict()), dict(flavor.load_state_dict(folder)))
    with pytest.raises(tk.UntrustedError):
        flavor.load_model(folder)
    assert_predicts_like(model, flavor.load_model(folder, cls=Plain))
    assert module.__name__ not in sys.modules
    assert_predicts_like(model, flavor.load_model(folder, trust_code=True))
    assert sys.modules[module.__name__].__file__.startswith(str(folder))


@SAVERS
def test_an_imported_module_that_differs_is_an_error(save, code, folder):
    module = code(scale=1)
    model = module.Net()
    save(model, folder, code_paths=[module.__file__], **QUICK)
    with open(module.__file__, "a") as file:
        file.write("# A comment changes nothing.\n")
    assert_predicts_like(model, flavor.load_model(folder, trust_code=True))

    changed = code(scale=2)
    for options in ({}, {"trust_code": True}):
        with pytest.raises(tk.MismatchError, match=f"{module.__name__} differs"):
            flavor.load_model(folder, **options)
    if save is not save_stock:
        with pytest.raises(tk.MismatchError):
            mlflow.pyfunc.load_model(str(folder))
    assert torch.equal(flavor.load_model(folder, cls=changed.Net)(X), 2 * model.eval()(X))


def test_classes_of_a_script(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        textwrap.dedent(SOURCE.format(scale=1))
        + textwrap.dedent("""
            if __name__ == "__main__":
                import mlflow.pytorch, tensorkeep.mlflow, tensorkeep as tk
                model, options = Net(), {"pip_requirements": ["torch"]}
                tk.save(model.eval()(torch.linspace(-1, 1, 8).reshape(2, 4)), "expected.pt")
                mlflow.pytorch.save_model(model, "stock", serialization_format="pickle", **options)
                tensorkeep.mlflow.save_model(model, "ours", code_paths=[__file__], **options)
                assert type(tensorkeep.mlflow.load_model("ours", trust_code=True)) is Net
        """)
    )
    run_python(
        "import os, runpy, sys; os.chdir(sys.argv[1])\n"
        "runpy.run_path(sys.argv[2], run_name='__main__')",
        tmp_path,
        script,
    )
    expected = tk.load(tmp_path / "expected.pt")
    assert list(flavor.load_state_dict(tmp_path / "stock")) == ["linear.weight", "linear.bias"]
    with pytest.raises(tk.UntrustedError) as refused:
        flavor.load_model(tmp_path / "stock")
    assert refused.value.names == ["__main__.Net"]
    assert torch.equal(flavor.load_model(tmp_path / "stock", cls=Plain)(X), expected)
    try:
        assert torch.equal(flavor.load_model(tmp_path / "ours", trust_code=True)(X), expected)
    finally:
        sys.modules.pop("train", None)


def save_stock_program(model, folder, **options):
    mlflow.pytorch.save_model(model.eval(), folder, input_example=X.numpy(), **options)


@pytest.mark.parametrize("save", [flavor.save_model, save_stock, save_stock_program])
def test_a_models_folder_opens_anywhere(save, folder):
    save(model := Plain(), folder, **QUICK)
    for weights in (tk.load_state_dict(folder), flavor.load_state_dict(folder)):
        zoo.assert_same(dict(model.state_dict()), dict(weights))
    assert "[3, 4]" in command_output("show", folder)
    assert command_output("verify", folder).endswith("intact\n")


def test_a_newer_flavor_is_refused(folder):
    flavor.save_model(Plain(), folder, **QUICK)
    described = folder / "MLmodel"
    described.write_text(described.read_text().replace(" version: 2", " version: 3"))
    with pytest.raises(tk.FormatError, match="upgrade"):
        flavor.load_model(folder)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_pyfunc_casts_its_inputs(dtype, folder):
    model = Plain().to(dtype)
    served = as_pyfunc(model, folder)
    rows = torch.arange(8).reshape(2, 4)
    expected = model.eval()(rows.to(dtype)).detach().double().numpy()
    for data in (rows.double().numpy(), rows.numpy(), rows.float(), rows.tolist()):
        assert np.array_equal(served.predict(data), expected)
    table = served.predict(pd.DataFrame(rows.numpy(), index=["a", "b"]).astype({0: float}))
    assert list(table.index) == ["a", "b"] and np.array_equal(table, expected)
    with pytest.raises(TypeError, match="takes numbers"):
        served.predict(pd.DataFrame({"a": ["text"]}))


def test_pyfunc_takes_and_gives_dicts_and_tuples(tmp_path):
    model, data = TwoWay(), {"ids": np.array([1, 8]), "x": X.double().numpy()}
    served = as_pyfunc(model, tmp_path / "a", input_example=(data, {"as_tuple": False}))
    expected = (model.table(torch.tensor([1, 8])) + X).detach().numpy()
    named = served.predict(data)
    assert np.array_equal(named["sum"], expected) and named["ids"].dtype == np.int64
    first, _ = served.predict(data, {"as_tuple": True})
    assert np.array_equal(first, expected)
    assert as_pyfunc(TakesDict(), tmp_path / "b").predict({"a": [1.0], "b": [2.0]}) == [3]


def test_pyfunc_takes_columns_of_arrays(tmp_path):
    model, images = nn.Conv1d(2, 1, 4), X.reshape(1, 2, 4)
    served = as_pyfunc(model, tmp_path / "a")
    assert served.predict(pd.DataFrame({"image": list(images.numpy())})) == model(images).item()
    model = TwoWay()
    table = pd.DataFrame({"x": list(X.numpy()), "ids": [1, 8]})
    expected = model(torch.tensor([1, 8]), X)["sum"].detach()
    assert np.array_equal(as_pyfunc(model, tmp_path / "b").predict(table)["sum"], expected)


def test_a_dataframe_as_the_example(folder):
    model, table = Plain(), pd.DataFrame(X.double().numpy(), columns=list("abcd"))
    served = as_pyfunc(model, folder, input_example=table)
    assert served.metadata.get_input_schema().input_names() == list("abcd")
    assert np.array_equal(served.predict(table[list("dcba")]), model.eval()(X).detach())


def test_the_arguments_of_mlflows_own_flavor(folder, tmp_path):
    (extra := tmp_path / "labels.txt").write_text("cat")
    options = {"pickle_module": pickle, "serialization_format": "pickle", "pickle_protocol": 4}
    environment = flavor.get_default_conda_env()
    flavor.save_model(model := Plain(), folder, environment, extra_files=[str(extra)], **options)
    assert (folder / "extra_files" / "labels.txt").read_text() == "cat"
    assert_predicts_like(model, flavor.load_model(folder, device="cpu", weights_only=False))
    assert flavor.load_model(folder, device="meta").linear.weight.is_meta
    for wrong in ({"serialization_format": "onnx"}, {"export_model": True}):
        with pytest.raises(mlflow.MlflowException, match="serialization_format"):
            flavor.save_model(model, tmp_path / "other", **wrong)


@pytest.mark.parametrize(
    "listed", [[], ["tensorkeep-extras"], ["tensorkeep @ https://a.test/b.whl"]]
)
def test_a_model_carries_our_wheel_unless_told_where_it_is(listed, folder):
    flavor.save_model(Plain(), folder, pip_requirements=listed)
    required = (folder / "requirements.txt").read_text().splitlines()
    conda = yaml.safe_load((folder / "conda.yaml").read_text())
    assert conda["dependencies"][-1]["pip"] == required
    wheels = [str(file.relative_to(folder)) for file in folder.glob("wheels/*")]
    assert required[1 + len(listed) :] == wheels and len(wheels) == ("@" not in str(listed))


def test_the_extension_needs_only_the_c_and_cpp_runtimes():
    linked = subprocess.check_output(["ldd", tk._core.__file__], text=True)
    paths = [pathlib.Path(path) for path in re.findall(r"=> (\S+)", linked)]
    package = pathlib.Path(tk.__file__).parent
    outside = {path.name.partition(".")[0] for path in paths if package not in path.parents}
    assert outside <= {"libc", "libm", "libdl", "libpthread", "libgcc_s", "libstdc++"}


def test_pyfunc_device(folder):
    flavor.save_model(Plain(), folder, init_kwargs={}, **QUICK)
    with pytest.raises(RuntimeError, match="cuda:99"):
        mlflow.pyfunc.load_model(str(folder), model_config={"device": "cuda:99"})
    served = mlflow.pyfunc.load_model(str(folder), model_config={"device": "cpu"})
    assert served.get_raw_model().linear.weight.is_cpu


def test_torchserve_recipe(code, folder, tmp_path):
    module = code()
    model = module.Net()
    flavor.save_model(model, folder, code_paths=[module.__file__], **QUICK)
    script = """
        import json, subprocess, sys, zipfile
        from ts.context import Context
        from ts.torch_handler.base_handler import BaseHandler

        archiver, model_file, weights, out, inputs = sys.argv[1:]
        subprocess.run([
            archiver, "--model-name", "net", "--version", "1", "--model-file", model_file,
            "--serialized-file", weights, "--handler", "base_handler", "--export-path", out,
        ], check=True)
        zipfile.ZipFile(f"{out}/net.mar").extractall(f"{out}/served")
        sys.path.insert(0, f"{out}/served")
        manifest = json.load(open(f"{out}/served/MAR-INF/MANIFEST.json"))
        handler = BaseHandler()
        context = Context("net", f"{out}/served", manifest, 1, None, "0.12", model_yaml_config={})
        handler.initialize(context)
        print(handler.postprocess(handler.inference(handler.preprocess(json.loads(inputs)))))
    """
    model_file = folder / "code" / pathlib.Path(module.__file__).name
    arguments = BIN / "torch-model-archiver", model_file, folder / "state_dict.pth", tmp_path
    output = run_python(script, *arguments, json.dumps(X.tolist()))
    assert json.loads(output.splitlines()[-1]) == model.eval()(X).tolist()
