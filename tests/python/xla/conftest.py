"""Marks these tests, and gives them ranks that are each one of two XLA hosts."""

import importlib.util
import os
import sys

import pytest
from spmd import prepare

from support.ranks import Ranks
from support.tools import unavailable


def pytest_itemcollected(item):
    item.add_marker("xla")


@pytest.fixture(autouse=True)
def _torch_xla_is_installed():
    if importlib.util.find_spec("torch_xla") is None:
        unavailable("needs torch_xla; scripts/test makes an environment that has it")


@pytest.fixture(scope="session")
def ranks():
    pool = Ranks(prepare)
    yield pool
    pool.close()


@pytest.fixture
def import_path():
    """The environment for a program that imports the tests' helpers."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
