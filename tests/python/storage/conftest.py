"""Every test in this folder runs against local servers, in an empty working directory."""

import pytest

from support.ranks import Ranks


def pytest_itemcollected(item):
    item.add_marker("storage")


@pytest.fixture(autouse=True)
def _in_an_empty_directory(cloud, tmp_path, monkeypatch):
    """No URL may turn into a local folder."""
    (place := tmp_path / "cwd").mkdir()
    monkeypatch.chdir(place)
    yield
    assert list(place.iterdir()) == []


@pytest.fixture(scope="session")
def ranks(cloud):
    pool = Ranks()
    yield pool
    pool.close()
