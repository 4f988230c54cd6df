"""The core's one conformance suite, on every Store that takes a server."""

from dataclasses import replace

import pytest

from shardkeep._runtime.paths import locate
from shardkeep._storage import open_store
from support.azure_server import Azure
from support.servers import BUCKET, gcsfs_options


def broken_clauses(path, options=None):
    return open_store(locate(path), options).check_contract()


def test_obstore(url):
    assert broken_clauses(url) == []


def test_obstore_at_the_top_of_a_bucket_with_paged_listings(gcs):
    gcs.page_size = 1
    assert broken_clauses(f"gs://{BUCKET}") == []


def test_obstore_on_a_model_of_azure():
    server = Azure()
    options = {"account_name": "me", "account_key": "c2VjcmV0", "endpoint": server.url}
    assert broken_clauses(f"az://{BUCKET}/ckpt", options) == []
    assert {seen.headers["authorization"][:12] for seen in server.seen} == {"SharedKey me"}
    server.shutdown()


def test_gcsfs_and_s3fs(url):
    location = locate(url)
    location = replace(location, url=replace(location.url, through_fsspec=True))
    options = gcsfs_options() if url.startswith("gs") else {}
    assert open_store(location, options).check_contract() == []


@pytest.mark.parametrize("prefix", ["memory://", "dir::file://"])
def test_other_file_systems_of_fsspec(prefix, tmp_path):
    assert broken_clauses(f"{prefix}{tmp_path}/ckpt") == []


def test_gcsfuse(mounts):
    assert broken_clauses(mounts[0] / "not/there/yet") == []
