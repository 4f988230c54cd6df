"""`shardkeep average` and shardkeep.average."""

import pytest
import safetensors.torch
import torch

import shardkeep
from support.command import flip_element, refused, report
from support.tools import Shard, assert_same, distribute, files_in, python


def weights(seed, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"w": (700, 500), "b": (5,), "scalar": ()}
    return {k: torch.randn(shape, generator=generator).to(dtype) for k, shape in shapes.items()}


def mean(seeds, shares=None, dtype=torch.bfloat16):
    shares = shares or [1] * len(seeds)
    terms = [
        {k: v.double() * x for k, v in weights(s).items()}
        for s, x in zip(seeds, shares, strict=True)
    ]
    return {key: (sum(one[key] for one in terms) / sum(shares)).to(dtype) for key in terms[0]}


@pytest.mark.parametrize("target", ["safetensors", "torch", "shardkeep"])
def test_any_layouts_and_formats_are_summed_in_higher_precision(target, ranks, tmp_path):
    sources = [tmp_path / name for name in ("sharded", "file.pt", "file.safetensors")]
    ranks.run(
        2,
        lambda _: shardkeep.save(
            sources[0], weights(0) | {"w": distribute(weights(0)["w"], (2,), Shard(1))}
        ),
    )
    torch.save(weights(1), sources[1])
    safetensors.torch.save_file(weights(2), sources[2])
    out = tmp_path / "out"
    report(
        "average",
        *sources,
        out,
        "--to",
        target,
        "--weights",
        "5,2,1",
        "--memory",
        "1MB",
        "--dtype",
        "fp64",
    )
    assert_same(dict(shardkeep.load(out)), mean([0, 1, 2], [5, 2, 1], torch.float64))


def test_the_last_steps_of_the_live_line_without_torch(path, tmp_path):
    with shardkeep.Manager(path) as manager:
        for step in (1, 2, 3, 9):
            optimizer = {"state": {0: {"m": torch.ones(2)}}, "param_groups": [{"params": [0]}]}
            manager.save(step, {"model": weights(step), "optimizer": optimizer, "step": step})
    with shardkeep.Manager(path) as manager:
        manager.restore(step=3)
        manager.save(4, {"model": weights(4), "optimizer": optimizer, "step": 4})
    code = "import sys, shardkeep; shardkeep.average(*sys.argv[1:], to='shardkeep', last=2)"
    python(code, path, tmp_path / "out", without=["torch"])
    assert_same(shardkeep.load(tmp_path / "out"), {"model": mean([3, 4]), "step": 4})
    with pytest.warns(
        UserWarning, match="the result (lacks 'optimizer'|has the last source's 'step')"
    ):
        shardkeep.average(path, tmp_path / "all", to="torch", last=4)
    refused(
        "average", path, tmp_path / "x", "--to", "torch", "--last", "5", saying=["only 4 of the 5"]
    )


def test_tensors_stay_tied_only_if_they_are_in_every_source(tmp_path):
    one, three = torch.ones(2), torch.full((2,), 3.0)
    shardkeep.save(tmp_path / "a", {"x": one, "y": three, "z": one})
    shardkeep.save(tmp_path / "b", {"x": one, "y": one, "z": one})
    shardkeep.average([tmp_path / "a", tmp_path / "b"], tmp_path / "out", to="shardkeep")
    out = shardkeep.load(tmp_path / "out")
    assert (out["x"].tolist(), out["y"].tolist(), out["z"] is out["x"]) == ([1, 1], [2, 2], True)


@pytest.mark.parametrize(
    ("other", "fact"),
    [
        ({k: v for k, v in weights(1).items() if k != "b"}, "but not in"),
        (weights(1) | {"b": torch.ones(6).bfloat16()}, "(6,)"),
        (weights(1) | {"b": torch.ones(5)}, "choose a dtype"),
    ],
)
def test_unlike_sources_name_the_key_before_any_output(other, fact, tmp_path):
    sources = [tmp_path / "a", tmp_path / "b"]
    shardkeep.save(sources[0], weights(0))
    shardkeep.save(sources[1], other)
    for order in (sources, sources[::-1]):
        with pytest.raises(shardkeep.MismatchError) as raised:
            shardkeep.average(order, tmp_path / "out", to="hf")
        assert (raised.value.key, fact in str(raised.value)) == ("b", True), raised.value
    assert not (tmp_path / "out").exists()


def test_bad_weights_a_damaged_source_and_a_source_as_the_destination(tmp_path):
    a, b, out = (tmp_path / name for name in ("a", "b", "out"))
    shardkeep.save(tmp_path / "first", weights(0, torch.float32))
    shardkeep.convert(tmp_path / "first", a, to="shardkeep")
    shardkeep.save(b, weights(1, torch.float32))
    for shares, fact in (("1", "1 weights for 2"), ("1,-1", "more than zero"), ("1,nan", "finite")):
        refused("average", a, b, out, "--to", "torch", f"--weights={shares}", saying=[fact])
    refused("average", a, out, "--to", "torch", saying=["only one"])
    before = files_in(a)
    refused("average", a, b, a, "--to", "shardkeep", "--force", saying=["one of the sources"])
    assert files_in(a) == before
    flip_element(next(a.glob("data.*/*")), weights(0, torch.float32)["w"], 1000)
    refused("average", a, b, out, "--to", "shardkeep", saying=["'w'", "checksum"])
    with pytest.raises(shardkeep.NotFoundError):
        shardkeep.load(out)
