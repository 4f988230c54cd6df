"""Gives JAX four CPU devices, and the tests jobs of several JAX processes."""

import contextlib
import importlib.util
import os

import pytest

from support.tools import unavailable

# Or JAX asks the cloud whether this is a TPU.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"

if not all(map(importlib.util.find_spec, ("jax", "flax", "optax"))):
    collect_ignore_glob = ["test_*.py"]

    def pytest_collection_finish():
        unavailable("needs JAX, Flax and Optax, which need Python 3.11; scripts/test installs them")


def _job(processes, devices):
    from jax_job import Job

    return contextlib.closing(Job(processes, devices))


@pytest.fixture(scope="session")
def two_by_four():
    with _job(2, 4) as job:
        yield job


@pytest.fixture(scope="session")
def three_by_two():
    with _job(3, 2) as job:
        yield job
