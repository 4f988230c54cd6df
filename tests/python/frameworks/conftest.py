"""Keeps the frameworks offline, and gives their tests processes of their own."""

import os

import pytest

from support.ranks import Ranks

os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(scope="package")
def ranks():
    """Processes of their own, as frameworks keep global state."""
    pool = Ranks()
    yield pool
    pool.close()
