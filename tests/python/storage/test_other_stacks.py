"""Other stacks' checkpoints on a bucket."""

import pytest
from fsspec.core import url_to_fs

import shardkeep
from support.command import report
from support.stacks import assert_has, unpack


def upload(directory, url):
    file_system, name = url_to_fs(url, use_listings_cache=False)
    files = [file for file in directory.rglob("*") if file.is_file()]
    file_system.pipe({f"{name}/{one.relative_to(directory)}": one.read_bytes() for one in files})


@pytest.mark.parametrize(
    "sample",
    [
        "deepspeed/zero3-bf16",
        "deepspeed/universal-zero2-bf16",
        "megatron/core-0.16.1",
        "orbax/v0-manager-2-processes",
        "orbax/v0-no-ocdbt",
        "per-rank/torch-checkpointing-fsdp2-tp",
    ],
)
def test_each_stack_is_read_from_a_bucket(sample, s3_url, tmp_path):
    source, expected = unpack(sample, tmp_path)
    upload(source, s3_url)
    assert_has(shardkeep.load(s3_url), expected)
    assert report("verify", s3_url)["problems"] == []


def test_a_bucket_cannot_rename_so_orbax_must_have_recorded_its_commit(s3_url, tmp_path):
    source, expected = unpack("orbax/v1-default", tmp_path)
    upload(source, f"{s3_url}/1")
    for name in ("commit_success.txt", "_CHECKPOINT_METADATA"):
        (source / name).unlink()
    upload(source, f"{s3_url}/2")
    assert report("verify", s3_url)["directory"] == "1"
    assert_has(shardkeep.load(f"{s3_url}/1/state"), expected)
    for unfinished in ("2", "2/state"):
        with pytest.raises(shardkeep.NotFoundError, match="never finished"):
            shardkeep.load(f"{s3_url}/{unfinished}")
