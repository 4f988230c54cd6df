import os

import pytest

from shardkeep._runtime import pending_saves
from support.ranks import Ranks

pytest_plugins = ["support.cloud"]

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
# TCPStore asks DNS for the name of each local peer, and one lost query would stall it for 5 s.
os.environ["RES_OPTIONS"] = "attempts:0"
os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # or else it warns of each such name
os.environ["PJRT_DEVICE"] = "CPU"


@pytest.fixture(autouse=True)
def no_unseen_failure():
    """Fails a test that leaves a failed background save which nobody has looked at.

    Otherwise all tests would pass, and pytest would exit with status 1 without saying why.
    """
    yield
    ended = [entry.future for entry in pending_saves._entries if entry.future.done()]
    assert [failure for save in ended if (failure := save._take_unseen_failure())] == []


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
