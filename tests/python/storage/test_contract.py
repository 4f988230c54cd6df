"""The contract of Store (tests/core/store/store_contract.h), on every store that takes a server.

The contract is C++ and is not in the wheel. So it is compiled here into a small library, which is
handed the address of a Store that shardkeep._core has made.
"""

import ctypes
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from shardkeep._runtime.paths import locate
from shardkeep._storage import open_store
from support.azure_server import Azure
from support.gcs_test_server import HttpError
from support.servers import BUCKET, gcsfs_options

REPOSITORY = Path(__file__).parents[3]
SOURCES = [
    "tests/python/storage/contract_entry.cc",
    "tests/core/store/store_contract.cc",
    "core/store/store.cc",
    *(f"core/base/{name}.cc" for name in ("clock", "error", "poll", "threads", "task_queue")),
]


@pytest.fixture(scope="module")
def broken_clauses(tmp_path_factory):
    """A function that runs the contract at a path, and returns the clauses that do not hold."""
    library = tmp_path_factory.mktemp("contract") / "contract.so"
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", "-Wl,-z,defs"]
    folders = ["-Icore", "-Iinclude", "-Itests/core"]
    subprocess.run(
        [*compiler, "-pthread", *folders, "-o", library, "-x", "c++", "-"],
        input="".join(f'#include "{source}"\n' for source in SOURCES).encode(),
        cwd=REPOSITORY,
        check=True,
    )
    entry = ctypes.CDLL(library).broken_clauses
    entry.argtypes, entry.restype = [ctypes.c_void_p], ctypes.c_char_p

    def check(path, options=None, *, through_fsspec=False):
        location = locate(path)
        if through_fsspec:
            location = replace(location, url=replace(location.url, through_fsspec=True))
        store = open_store(location, options)
        return entry(store.address).decode().splitlines()

    return check


def test_a_server_that_refuses_deletions_breaks_the_contract(broken_clauses, gcs, gs_url):
    def refuse(request):
        if request.method == "DELETE":
            raise HttpError(403, "no")

    gcs.before = refuse
    assert broken_clauses(gs_url)[0].startswith("removal")


def test_obstore(broken_clauses, url):
    assert broken_clauses(url) == []


def test_obstore_at_the_top_of_a_bucket_with_paged_listings(broken_clauses, gcs):
    gcs.page_size = 1
    assert broken_clauses(f"gs://{BUCKET}") == []


def test_obstore_on_a_model_of_azure(broken_clauses):
    server = Azure()
    options = {"account_name": "me", "account_key": "c2VjcmV0", "endpoint": server.url}
    assert broken_clauses(f"az://{BUCKET}/ckpt", options) == []
    assert {seen.headers["authorization"][:12] for seen in server.seen} == {"SharedKey me"}
    server.shutdown()


def test_gcsfs_and_s3fs(broken_clauses, url):
    options = gcsfs_options() if url.startswith("gs") else {}
    assert broken_clauses(url, options, through_fsspec=True) == []


@pytest.mark.parametrize("prefix", ["memory://", "dir::file://"])
def test_other_file_systems_of_fsspec(broken_clauses, prefix, tmp_path):
    assert broken_clauses(f"{prefix}{tmp_path}/ckpt") == []


def test_gcsfuse(broken_clauses, mounts):
    assert broken_clauses(mounts[0] / "not/there/yet") == []
