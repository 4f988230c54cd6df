"""Fixtures for the tests that are marked `storage`."""

import os
import uuid

import pytest

from support import servers
from support.servers import BUCKET

_CLOUD_VARIABLES = ("AWS_", "GOOGLE_", "AZURE_", "CLOUDSDK_", "FSSPEC_", "STORAGE_EMULATOR_HOST")


@pytest.fixture(scope="session")
def cloud(tmp_path_factory):
    """Starts the servers, and points this process and its later children at them."""
    servers.require_isolation()
    gcs = servers.Gcs()
    with (
        servers.minio(tmp_path_factory.mktemp("minio")) as endpoint,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name in [name for name in os.environ if name.startswith(_CLOUD_VARIABLES)]:
            patch.delenv(name)
        for name, value in servers.environment(
            gcs, endpoint, tmp_path_factory.mktemp("home")
        ).items():
            patch.setenv(name, value)
        yield gcs
    gcs.shutdown()


@pytest.fixture
def gcs(cloud):
    cloud.calm()
    yield cloud
    cloud.calm()
    cloud.multipart.clear()
    cloud.buckets[BUCKET].clear()


@pytest.fixture
def gs_url(gcs):
    return f"gs://{BUCKET}/{uuid.uuid4().hex}/ckpt"


@pytest.fixture
def s3_url(cloud):
    return f"s3://{BUCKET}/{uuid.uuid4().hex}/ckpt"


@pytest.fixture(params=["gs", "s3"])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture(params=[(), servers.INFINITE_CACHE], ids=["default cache", "infinite cache"])
def mounts(request, gcs, tmp_path):
    """Two hosts' mounts of one bucket."""
    with servers.gcsfuse(gcs, [tmp_path / "m0", tmp_path / "m1"], *request.param) as points:
        yield points
