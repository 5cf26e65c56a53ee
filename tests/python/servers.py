"""Real servers, started on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request

from support import BIN, HERE, ROOT, child_environment, unavailable

WEED = ROOT / ".venv-s3" / "bin" / "weed"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [bound.getsockname()[1] for bound in sockets]


@contextlib.contextmanager
def running(command, log, is_ready, patience=180, **options):
    """Run a server and its children for the length of the block."""
    with open(log, "wb") as output:
        process = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=output, start_new_session=True, **options
        )
    try:
        deadline = time.monotonic() + patience
        while True:
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
            with contextlib.suppress(OSError):
                is_ready()
                break
            time.sleep(0.2)
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def request(url, payload=None):
    data = None if payload is None else json.dumps(payload).encode()
    call = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with urllib.request.urlopen(call, timeout=60) as response:
        return response.read()


@contextlib.contextmanager
def mlflow_server(home):
    (port,) = free_ports(1)
    url = f"http://127.0.0.1:{port}"
    command = [
        *(BIN / "mlflow", "server", "--host", "127.0.0.1", "--port", port, "--workers", 1),
        *("--backend-store-uri", f"sqlite:///{home}/mlflow.db", "--artifacts-destination", home),
    ]
    environment = child_environment(MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
    with running(command, home / "log", lambda: request(f"{url}/health"), env=environment):
        yield url


@contextlib.contextmanager
def model_server(uri, log, *options, **environment):
    """Yields a function that sends it inputs, and returns its predictions."""
    (port,) = free_ports(1)
    url = f"http://127.0.0.1:{port}"
    command = [BIN / "mlflow", "models", "serve", "-m", uri, "-h", "127.0.0.1", "-p", port]
    environment = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"} | environment
    with running([*command, *options], log, lambda: request(f"{url}/ping"), 900, env=environment):
        yield lambda **payload: json.loads(request(f"{url}/invocations", payload))["predictions"]


class S3:
    """A running S3 server, which has the bucket "bucket"."""

    def __init__(self, port):
        import s3fs  # A machine with a GPU may lack it.

        self.port = port
        self.endpoint = f"http://127.0.0.1:{port}"
        self.options = {"endpoint_url": self.endpoint, "key": "dummy", "secret": "dummy"}
        self.fs = s3fs.S3FileSystem(use_listings_cache=False, **self.options)
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "FLYTE_AWS_ENDPOINT": self.endpoint,
            "FLYTE_AWS_ACCESS_KEY_ID": "dummy",
            "FLYTE_AWS_SECRET_ACCESS_KEY": "dummy",
        }


@contextlib.contextmanager
def s3_server(folder):
    if not WEED.exists():
        unavailable("needs SeaweedFS: run scripts/install-s3-server.sh")
    services = [
        f"{name}.port{kind}"
        for name in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = free_ports(len(services))
    command = [
        *(WEED, "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0", "-master.telemetry=false"),
        *("-volume.max=200", "-master.volumeSizeLimitMB=1024", "-volume.minFreeSpace=0"),
        *(f"-{service}={port}" for service, port in zip(services, ports, strict=True)),
    ]
    server = S3(ports[0])

    def is_ready():
        socket.create_connection(("127.0.0.1", server.port)).close()
        server.fs.makedirs("bucket", exist_ok=True)
        server.fs.pipe("bucket/ready", b"x" * 5000)

    # The server takes its one user from these.
    keys = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
    with running(command, folder / "log", is_ready, cwd=folder, env=os.environ | keys):
        yield server


def torchrun(ranks, action, checkpoint, reference, options):
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
        *("--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}", HERE / "dcp_job.py"),
        *(action, checkpoint, reference, json.dumps(options)),
    ]
    environment = child_environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
