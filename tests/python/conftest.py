import os
import shutil
import uuid

import pytest

# Nothing in the tests may report home or look for a cloud's credentials.
os.environ.update(
    AWS_ACCESS_KEY_ID="dummy",
    AWS_SECRET_ACCESS_KEY="dummy",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    DO_NOT_TRACK="1",
    FLYTE_DISABLE_SENTRY="true",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    MLFLOW_DISABLE_TELEMETRY="true",
)
# Tests run side by side, where threads that spin as they wait would slow each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "value.pt"


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    from servers import s3_server

    folder = tmp_path_factory.mktemp("s3")
    with s3_server(folder) as server:
        yield server
    shutil.rmtree(folder)


@pytest.fixture
def url(s3):
    import fsspec
    import s3fs

    # Importing flyte puts its own driver in the place of s3fs.
    before = fsspec.get_filesystem_class("s3")
    fsspec.register_implementation("s3", s3fs.S3FileSystem, clobber=True)
    yield f"s3://bucket/{uuid.uuid4().hex}/value"
    fsspec.register_implementation("s3", before, clobber=True)


@pytest.fixture(scope="session")
def mlflow_url(tmp_path_factory):
    from servers import mlflow_server

    with mlflow_server(tmp_path_factory.mktemp("mlflow")) as url:
        yield url


@pytest.fixture
def server(mlflow_url):
    """An MLflow tracking server, which this process uses."""
    import mlflow

    mlflow.set_tracking_uri(mlflow_url)
    yield mlflow_url
    mlflow.set_tracking_uri(None)
