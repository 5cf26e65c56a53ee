"""Runs one task as a cluster would: through its engine's entry point, with all data on S3."""

import subprocess
import textwrap
import uuid

from flyteidl.core import errors_pb2, literals_pb2
from flyteidl2.task import common_pb2

from servers import free_ports
from support import BIN, child_environment


class Cluster:
    """Paths are laid out as Flyte's own back end does, with a folder for each attempt."""

    def __init__(self, s3, folder, sources, **environment):
        self.fs, self.folder, self.scratch = s3.fs, folder, folder / "scratch"
        self.root = f"s3://bucket/{uuid.uuid4().hex}"
        self.scratch.mkdir()
        for name, source in sources.items():
            (folder / f"{name}.py").write_text(textwrap.dedent(source))
        self.environment = child_environment(
            PYTHONPATH=str(folder), TMPDIR=str(self.scratch), **s3.environment, **environment
        )

    def run(self, module, task, after=None, attempt=0, node=None):
        """`after` is the result of the task whose output is this one's input, `o0`.

        Returns the folder of the attempt's results.
        """
        node = f"{self.root}/{node or f'{module}-{task}'}"
        self.fs.pipe(f"{node}/inputs.pb", self.fs.cat(f"{after}/outputs.pb") if after else b"")

        def raw(attempt):
            return f"{self.root}/raw/{uuid.uuid5(uuid.NAMESPACE_URL, f'{node}-{attempt}').hex}"

        previous = f"{raw(attempt - 1)}/_flytecheckpoints" if attempt else '""'
        command = [
            *self.entry_point(node, f"{node}/{attempt}", raw(attempt)),
            *("--inputs", f"{node}/inputs.pb", "--prev-checkpoint", previous),
            *("--checkpoint-path", f"{raw(attempt)}/_flytecheckpoints"),
            *self.resolver(module, task),
        ]
        options = {"stderr": subprocess.PIPE, "text": True, "timeout": 280}
        self.log = subprocess.run(command, env=self.environment, cwd=self.folder, **options).stderr
        return f"{node}/{attempt}"

    def output(self, results):
        assert self.fs.exists(f"{results}/outputs.pb"), self.error(results)
        return self.first_literal(self.fs.cat(f"{results}/outputs.pb")).scalar

    def error(self, results):
        # Flyte 2 writes no file for an input that it cannot convert. The container just fails.
        if not self.fs.exists(f"{results}/error.pb"):
            return self.log
        return errors_pb2.ErrorDocument.FromString(self.fs.cat(f"{results}/error.pb")).error.message

    def leftovers(self):
        return [path for path in self.scratch.rglob("*") if path.is_file() and path.suffix != ".pb"]


class FlytekitCluster(Cluster):
    header = "from flytekit import task\nfrom tensorkeep.flyte import *\n"

    def entry_point(self, node, results, raw):
        return BIN / "pyflyte-execute", "--output-prefix", results, "--raw-output-data-prefix", raw

    def resolver(self, module, task):
        name = "flytekit.core.python_auto_container.default_task_resolver"
        return "--resolver", name, "--", "task-module", module, "task-name", task

    def first_literal(self, data):
        return literals_pb2.LiteralMap.FromString(data).literals["o0"]


class Flyte2Cluster(Cluster):
    header = (
        "import flyte\nfrom tensorkeep.flyte2 import *\n"
        "env = flyte.TaskEnvironment(__name__)\ntask = env.task\n"
    )

    def entry_point(self, node, results, raw):
        # A task that calls no other never speaks to the control plane.
        self.environment["_U_EP_OVERRIDE"] = f"localhost:{free_ports(1)[0]}"
        return (
            *(BIN / "a0", "--outputs-path", results, "--raw-data-path", raw),
            *("--run-base-dir", self.root, "--name", node.rpartition("/")[2], "--run-name", "run"),
            *("--org", "org", "--project", "project", "--domain", "domain", "--version", "1"),
        )

    def resolver(self, module, task):
        name = "flyte._internal.resolvers.default.DefaultTaskResolver"
        return "--resolver", name, "mod", module, "instance", task

    def first_literal(self, data):
        return common_pb2.Outputs.FromString(data).literals[0].value


def start(kind, s3, folder, sources, **environment):
    """Each source has `task` and the plugin's names."""
    whole = {name: kind.header + textwrap.dedent(source) for name, source in sources.items()}
    return kind(s3, folder, whole, **environment)
