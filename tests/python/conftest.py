import os

import pytest

from support.ranks import Ranks

pytest_plugins = ["support.cloud"]

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
# TCPStore asks DNS for the name of each local peer, and one lost query would stall it for 5 s.
os.environ["RES_OPTIONS"] = "attempts:0"
os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # or else it warns of each such name
os.environ["PJRT_DEVICE"] = "CPU"


@pytest.fixture(scope="session")
def ranks():
    pool = Ranks()
    yield pool
    pool.close()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ckpt"


@pytest.fixture
def hosts(tmp_path):
    """Working directories. With them, the relative path "ckpt" is private to each rank."""
    directories = [tmp_path / f"host{number}" for number in range(4)]
    for directory in directories:
        directory.mkdir()
    return directories
