"""What holds for the checkpoints of every other stack."""

import shutil

import pytest
import torch

import shardkeep
from support.command import report, run
from support.stacks import SAMPLES, as_bits, assert_has, flatten, truncate, unpack
from support.tools import Shard, distribute, python

# One sample for each way of storing.
KINDS = [
    "deepspeed/zero2-aligned",
    "deepspeed/zero3-bf16",
    "deepspeed/universal-zero3-bf16",
    "megatron/core-0.16.1",
    "orbax/v0-no-ocdbt",
    "orbax/v1-default",
    "per-rank/verl-hsdp",
]


def test_all_samples_are_there():
    assert len(SAMPLES) == 19


@pytest.mark.parametrize("sample", SAMPLES)
def test_load_open_and_the_tools_give_the_right_values(sample, tmp_path):
    source, expected = unpack(sample, tmp_path)
    assert_has(shardkeep.load(source), expected)

    opened = shardkeep.open(source)
    name = max(expected, key=lambda one: expected[one].size * (expected[one].ndim == 2))
    assert as_bits(opened[name][1:-1, 2:5]).tobytes() == expected[name][1:-1, 2:5].tobytes()

    listed = report("inspect", source, "*")
    assert listed["format"] == sample.partition("/")[0]
    assert expected.keys() <= {entry["key"] for entry in listed["entries"]}
    assert report("verify", source, "--finite")["problems"] == []

    report("convert", source, tmp_path / "native", "--to", "shardkeep")
    assert_has(shardkeep.load(tmp_path / "native"), expected)
    assert report("diff", source, tmp_path / "native")["shared_keys"] >= len(expected)


@pytest.mark.parametrize("sample", KINDS)
def test_any_ranks_load_any_shards(sample, tmp_path, ranks):
    source, expected = unpack(sample, tmp_path)
    whole = {k: v for k, v in flatten(shardkeep.load(source)).items() if k in expected}
    dtypes = {name: getattr(torch, str(leaf.dtype).removeprefix("torch."))
              for name, leaf in whole.items() if getattr(leaf, "ndim", 0) > 1}  # fmt: skip

    def work(rank):
        target = {
            name: distribute(torch.zeros(expected[name].shape, dtype=dtype), (2,), Shard(1))
            for name, dtype in dtypes.items()
        }
        for share_reads in (False, True):
            shardkeep.load(source, target, partial=True, share_reads=share_reads)
            assert_has(target, {name: expected[name] for name in target})
            for tensor in target.values():
                tensor.zero_()

    ranks.run(2, work)


@pytest.mark.parametrize("sample", KINDS)
def test_a_checkpoint_that_only_one_host_has_is_fetched_from_there(sample, tmp_path, ranks, hosts):
    source, expected = unpack(sample, tmp_path)
    shutil.copytree(source, hosts[1] / "ckpt")
    ranks.run(2, lambda _: assert_has(shardkeep.load("ckpt"), expected), directories=hosts)


def test_no_stack_and_no_framework_is_needed(tmp_path):
    sources = [unpack(sample, tmp_path)[0] for sample in KINDS]
    code = """
        import sys, shardkeep
        for source in sys.argv[1:]:
            print(len(shardkeep.load(source, exclude="args" if "megatron" in source else ())))
    """
    without = ("torch", "jax", "orbax", "tensorstore", "deepspeed", "megatron")
    assert all(int(keys) > 2 for keys in python(code, *sources, without=without).split())


@pytest.mark.parametrize("sample", ["deepspeed/zero3-bf16", "orbax/v1-default", KINDS[-1]])
def test_an_average_of_a_checkpoint_and_its_conversion_is_itself(sample, tmp_path):
    source, expected = unpack(sample, tmp_path)
    prefix = "params" if sample.startswith("orbax") else "model"
    shardkeep.convert(source, tmp_path / "native", to="shardkeep", from_rank="lowest")
    options = ("--prefix", prefix, "--to", "shardkeep")
    report("average", source, tmp_path / "native", tmp_path / "mean", *options)
    weights = {name: right for name, right in expected.items() if name.startswith(prefix)}
    assert_has({prefix: shardkeep.load(tmp_path / "mean")}, weights)


@pytest.mark.parametrize("damage", [truncate, lambda file: file.unlink()], ids=["cut", "lost"])
@pytest.mark.parametrize("sample", KINDS)
def test_each_damaged_file_is_named_unless_it_is_not_needed(sample, damage, tmp_path):
    source, expected = unpack(sample, tmp_path)
    named = 0
    for file in sorted(one for one in source.rglob("*") if one.is_file()):
        if file.name in (".metadata", "latest", "latest_universal"):
            continue  # other tests have these
        contents = file.read_bytes()
        damage(file)
        try:
            assert_has(shardkeep.load(source), expected)
        except shardkeep.DamagedError as error:
            assert file.name in str(error)  # noqa: PT017
            assert file.name in (found := run("verify", source)).out + found.err
            assert found.status == 1
            named += 1
        file.write_bytes(contents)
    assert named >= 3


@pytest.mark.parametrize("sample", KINDS)
def test_a_folder_above_a_checkpoint_points_to_it(sample, tmp_path):
    source, _ = unpack(sample, tmp_path)
    step = next(source.glob("global_step*"), source)
    (tmp_path / "above").mkdir()
    step.rename(tmp_path / "above" / "final")
    with pytest.raises(shardkeep.NotFoundError, match="did you mean final/"):
        shardkeep.load(tmp_path / "above")
