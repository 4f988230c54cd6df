"""convert between all formats: what is written, what is refused, and what an interrupt leaves."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import time
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import shardkeep
from shardkeep import ConflictError, MismatchError, StorageError, UnsupportedError, UsageError
from support.command import PROGRAM, flip_element, refused, report, run, sample_state
from support.scaled import Scaled
from support.tools import assert_same, files_in, full_disk, python, ramp

TARGETS = ("hf", "safetensors", "torch", "shardkeep")


def read_with_stock(path, target):
    if target == "torch":
        assert zipfile.ZipFile(path).testzip() is None
        return torch.load(path, weights_only=True, mmap=True)
    if target == "shardkeep":
        entries = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
        state = {
            key: torch.empty(one.size, dtype=one.properties.dtype) for key, one in entries.items()
        }
        dcp.load(state, checkpoint_id=path)
        return state
    if path.is_file():
        return safetensors.torch.load_file(path)
    index = json.loads((path / "model.safetensors.index.json").read_text())
    files = {file.name: safetensors.torch.load_file(file) for file in path.glob("*.safetensors")}
    assert index["weight_map"] == {key: name for name, file in files.items() for key in file}
    state = {key: tensor for file in files.values() for key, tensor in file.items()}
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in state.values())
    return state


@pytest.mark.parametrize("target", TARGETS)
def test_every_format_becomes_every_other(saved, kind, target, path):
    done = report("convert", saved / kind, path, "--to", target, "--prefix", "model")
    assert_same(read_with_stock(path, target), sample_state()["model"])
    assert done["tensors"] == 4
    report("verify", path)
    assert not list(path.parent.rglob("*.tmp"))


@pytest.mark.filterwarnings("ignore:shardkeep. from_pretrained also needs")
@pytest.mark.parametrize("target", TARGETS)
def test_renames_exclusions_and_a_dtype_for_the_floats(saved, target, path):
    options = {
        "rename": {"grid": "a.b", "": "net"},
        "exclude": ["*.empty", "optimizer"],
        "dtype": torch.float16,
    }
    with pytest.warns(UserWarning, match="Inf or NaN in 'a.b' after the cast"):  # above 65,504
        shardkeep.convert(saved / "dcp", path, to=target, prefix="model.", **options)
    model = sample_state()["model"]
    expected = {
        "a.b": model["grid"].half(),
        "net.rows": model["rows"].half(),
        "net.scalar": model["scalar"],
    }
    assert_same(read_with_stock(path, target), expected)


@pytest.mark.parametrize("kind", ["shardkeep", "dcp", "torch"])
def test_a_torch_export_has_the_whole_tree_and_opens_with_weights_only(saved, kind, path):
    shardkeep.convert(saved / kind, path, to="torch")
    loaded = read_with_stock(path, "torch")
    assert_same(loaded, sample_state())
    assert loaded["optimizer"]["groups"] == [{"lr": 0.1, "betas": (0.9, 0.99)}]


@pytest.mark.filterwarnings("ignore:shardkeep. a load will refuse")
def test_a_torch_export_keeps_keys_ties_and_values_that_hold_tensors(tmp_path, path):
    tied = ramp(3)
    boxes = [argparse.Namespace(x=ramp(2, start=n), name="0") for n in (5, 9)]
    shardkeep.save(
        path, {1: tied, (2, "a"): (tied, "x"), "boxes": dict(enumerate(boxes)), "none": {}}
    )
    with pytest.warns(UserWarning, match="weights_only=False for 'boxes.0', 'boxes.1'"):
        shardkeep.convert(path, tmp_path / "out", to="torch")
    loaded = torch.load(tmp_path / "out", weights_only=False)
    assert list(loaded) == [1, (2, "a"), "boxes", "none"]
    assert loaded[1].data_ptr() == loaded[2, "a"][0].data_ptr()
    assert [(box.x.tolist(), box.name) for box in loaded["boxes"].values()] == [
        ([5, 6], "0"),
        ([9, 10], "0"),
    ]
    assert shardkeep.load(tmp_path / "out", allow=argparse.Namespace)["boxes"][1].x.tolist() == [
        9,
        10,
    ]


def test_pipeline_stages_with_a_tied_weight_go_to_two_files(ranks, path, tmp_path):
    def save(rank):
        tied = ramp(10, 4)
        ends = {"lm_head.weight": tied, "wte.weight": tied}
        shardkeep.save(
            path, {"model": ends | {f"layers.{rank}.w": ramp(40, start=rank)}, "step": 1}
        )

    ranks.run(2, save)
    (out := tmp_path / "out").mkdir()
    (out / "config.json").write_text('{"tie_word_embeddings": true}')
    done = report(
        "convert", path, out, "--to", "hf", "--prefix", "model", "--max-shard-size", "320B"
    )
    assert done["files"] == [
        *(f"model-0000{n}-of-00002.safetensors" for n in (1, 2)),
        "model.safetensors.index.json",
    ]
    expected = {
        "wte.weight": ramp(10, 4),
        "layers.0.w": ramp(40),
        "layers.1.w": ramp(40, start=1),
    }
    assert_same(read_with_stock(out, "hf"), expected)
    report("diff", path, out, "--prefix-a", "model")
    shardkeep.convert(out, tmp_path / "back", to="torch")
    assert_same(torch.load(tmp_path / "back"), expected | {"lm_head.weight": ramp(10, 4)})
    shard = out / done["files"][0]
    refused("convert", shard, tmp_path / "half", "--to", "hf", saying=["pass its folder"])
    assert report("inspect", shard)["absent_files"] == 1

    (out / "config.json").write_text('{"tie_word_embeddings": false}')
    report("convert", path, out, "--to", "hf", "--prefix", "model", "--force")
    assert_same(read_with_stock(out, "hf"), expected | {"lm_head.weight": ramp(10, 4)})
    assert "lacks 'step'" in run("convert", path, tmp_path / "one", "--to", "safetensors").err
    assert "model.lm_head.weight" in read_with_stock(tmp_path / "one", "safetensors")


def test_a_folder_gets_its_config_and_keeps_no_stale_shard(saved, tmp_path):
    base, out = tmp_path / "base", tmp_path / "out"
    base.mkdir()
    (base / "config.json").write_bytes(b'\xef\xbb\xbf{"z": Infinity,\r\n"dtype": "float32"}')
    for name in (
        "tokenizer.json",
        "merges.txt",
        "model.safetensors",
        "model.safetensors.index.json",
        "README.md",
    ):
        (base / name).write_text("theirs")
    common = ("convert", saved / "dcp", out, "--to", "hf", "--prefix", "model")
    assert "config.json" in run(*common, "--max-shard-size", "20").err
    (out / "pytorch_model.bin").write_text("old")
    refused(*common, "--force", saying=["pytorch_model.bin", "only what it has written"])
    (out / "pytorch_model.bin").unlink()
    for name in (
        "pytorch_model_1.bin",
        "notes.txt",
        "adapter_model.safetensors",
    ):
        (out / name).write_text("old")
    report(*common, "--force", "--config-from", base, "--dtype", "bf16")
    assert sorted(files_in(out)) == [
        "adapter_model.safetensors",
        "config.json",
        "merges.txt",
        "model.safetensors",
        "model.safetensors.index.json",
        "notes.txt",
        "pytorch_model_1.bin",
        "tokenizer.json",
    ]
    assert list(json.loads((out / "config.json").read_text()).items()) == [
        ("z", np.inf),
        ("dtype", "bfloat16"),
    ]
    refused(*common, "--force", "--config-from", "org/model", saying=["org/model", "config.json"])


@pytest.mark.parametrize("target", TARGETS)
def test_nothing_is_replaced_unasked_or_by_a_run_that_fails(saved, target, tmp_path):
    out = tmp_path / "out/it"
    arguments = ("convert", saved / "shardkeep", out, "--to", target)
    report(*arguments, "--prefix", "optimizer")
    before = files_in(out.parent)
    refused(*arguments, saying=["there already", "--force"])
    with full_disk(), pytest.raises(StorageError, match="too large"):
        shardkeep.convert(saved / "shardkeep", out, to=target, force=True)
    flip_element(next(saved.glob("shardkeep/data.*/0.distcp")), ramp(400, 300, start=1000), 5)
    refused(*arguments, "--force", saying=["damaged", "0.distcp"])
    assert files_in(out.parent) == before
    report("convert", saved / "dcp", out, "--to", target, "--force", "--prefix", "model")
    assert_same(read_with_stock(out, target), sample_state()["model"])


def test_a_source_is_never_the_destination(saved, tmp_path):
    report("convert", saved / "torch", saved / "hf", "--to", "hf", "--prefix", "model")
    before = files_in(saved)
    for name, target in (
        ("hf", "hf"),
        ("torch", "torch"),
        ("dcp", "shardkeep"),
        ("shardkeep", "hf"),
    ):
        refused(
            "convert",
            saved / name,
            saved / name,
            "--to",
            target,
            "--force",
            saying=["another path"],
        )
    refused(
        "convert",
        saved / "dcp",
        saved / "dcp/.metadata",
        "--to",
        "torch",
        "--force",
        saying=["another path"],
    )
    refused(
        "convert",
        saved / "dcp",
        saved / "hf",
        "--to",
        "torch",
        "--force",
        saying=["is a directory"],
    )
    refused(
        "convert", saved / "dcp", saved / "torch", "--to", "hf", "--force", saying=["is a file"]
    )
    refused("convert", saved / "dcp", saved / "hf", "--to", "shardkeep", "--force", saying=["hide"])
    (tmp_path / "link").symlink_to(saved / "torch")
    refused(
        "convert",
        tmp_path / "link",
        saved / "torch",
        "--to",
        "torch",
        "--force",
        saying=["being read"],
    )
    os.mkfifo(tmp_path / "pipe")
    refused(
        "convert", saved / "dcp", tmp_path / "pipe", "--to", "torch", "--force", saying=["a pipe"]
    )
    assert files_in(saved) == before


def test_shared_layers_keep_all_their_names_and_an_overflow_is_told(path, tmp_path):
    shared = ramp(2, start=100_000)
    shardkeep.save(path, {f"layer.{n}.output.dense.weight": shared for n in (0, 1)})
    done = report("convert", path, tmp_path / "out", "--to", "hf", "--dtype", "fp16")
    assert len(read_with_stock(tmp_path / "out", "hf")) == 2
    assert "Inf or NaN in 'layer.0" in done["warnings"][-1]


@pytest.mark.parametrize("target", TARGETS)
def test_damage_is_not_passed_on_from_a_storage_that_is_used_in_part(tmp_path, path, target):
    flat = ramp(1_000_000)
    torch.save({"a": flat[:400_000], "b": flat[600_000:]}, tmp_path / "views")
    flip_element(tmp_path / "views", flat, 25_000)
    refused("convert", tmp_path / "views", path, "--to", target, saying=["checksum"])
    assert not files_in(path)


def test_private_directories_are_gathered_with_each_ranks_state(private, ranks, path, tmp_path):
    parts = private(copies=2)
    flip_element(next(parts[0].glob("data.*/0.distcp")), ramp(300, 400), 9)
    assert "another copy" in report("convert", *parts, path, "--to", "shardkeep")["warnings"][0]
    report("verify", path)
    assert ranks.run(3, lambda rank: shardkeep.load(path)["cursor"].value) == [0, 1, 2]
    refused("convert", parts[1], tmp_path / "half", "--to", "shardkeep", saying=["pass them all"])
    with pytest.warns(UserWarning, match="each rank saved its own 'cursor'"):
        shardkeep.convert(parts[1:], tmp_path / "file", to="torch")
    assert_same(torch.load(tmp_path / "file"), {"w": ramp(300, 400), "cursor": 0})


def test_what_a_format_cannot_hold_is_refused_by_name(path, tmp_path):
    state = {
        "q": Scaled.of(ramp(4), 2.0),
        "i": np.zeros(2, ml_dtypes.int4),
        "a": {"b": ramp(1)},
        "a.b": ramp(1),
    }
    shardkeep.save(path, state)
    out = ("convert", path, tmp_path / "out", "--to")
    refused(*out, "torch", saying=["'q' is a tensor subclass", "--exclude"])
    refused(*out, "torch", "--exclude", "q", saying=["'i' is int4"])
    refused(*out, "hf", "--exclude", "q", saying=["'i' is int4"])
    refused(*out, "hf", "--exclude", "[qi]", saying=["two entries", "'a.b'"])
    assert not (tmp_path / "out").exists()
    report(*out, "shardkeep")


@pytest.mark.parametrize(
    ("options", "error", "key", "saying"),
    [
        ({"prefix": "modle"}, MismatchError, "modle", "did you mean 'model'"),
        ({"prefix": "step"}, UsageError, "step", "single entry"),
        ({"prefix": "model", "rename": {"gird": "x"}}, MismatchError, "gird", "mean 'grid'"),
        ({"exclude": "optimiser"}, MismatchError, "optimiser", "did you mean 'optimizer'"),
        ({"dtype": "int8"}, UsageError, None, "'int8'"),
        ({"max_shard_size": "lots"}, UsageError, None, "such as 500MB"),
        ({"max_shard_size": 5, "to": "torch"}, UsageError, None, "only to hf and safetensors"),
        ({"to": "onnx"}, UsageError, None, "'hf' or 'safetensors'"),
        ({"rename": ["a"]}, UsageError, None, "must be a dict"),
        ({"prefix": "optimizer.groups"}, UnsupportedError, None, "no tensor"),
    ],
)
def test_bad_options(saved, path, options, error, key, saying):
    with pytest.raises(error, match=saying) as raised:
        shardkeep.convert(saved / "shardkeep", path, **{"to": "hf"} | options)
    assert raised.value.key == key
    assert not path.exists()


def test_a_rename_onto_another_key_is_refused(saved, path):
    with pytest.raises(UsageError, match="another entry"):
        shardkeep.convert(saved / "shardkeep", path, to="hf", rename={"model.grid": "model.rows"})
    assert not path.exists()


def test_each_front_end_names_its_own_options(saved, path):
    source = saved / "shardkeep"
    report("convert", source, path, "--to", "torch")
    refused("convert", source, path, "--to", "torch", saying=["pass --force to"])
    refused("convert", source, path, "--to", "torch", "--step", "3", saying=["leave --step out"])
    # These follow the command in one process, which has to have put Python's words back.
    with pytest.raises(ConflictError, match="pass force=True to") as raised:
        shardkeep.convert(source, path, to="torch")
    assert raised.value.path == str(path)
    with pytest.raises(shardkeep.UsageError, match="leave step= out"):
        shardkeep.convert(source, path, to="torch", step=3)


@pytest.fixture(scope="module")
def gigabyte(tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / "ckpt"
    whole = torch.arange(2**27, dtype=torch.int32).view(2**13, -1)
    shardkeep.save(path, {"model": {"w": whole}, "optimizer": {"m": whole.T, "step": 3}})
    yield path
    shutil.rmtree(path)


def test_a_gigabyte_is_exported_exactly_within_the_budget_and_without_torch(gigabyte, path):
    code = """
        import re, sys, shardkeep
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
        before = peak()
        shardkeep.convert(*sys.argv[1:], to="torch", memory=128 << 20)
        print(peak() - before)
    """
    assert int(python(code, gigabyte, path, without=["torch"])) <= 128
    loaded = torch.load(path, weights_only=True, mmap=True)
    whole = torch.arange(2**27, dtype=torch.int32).view(2**13, -1)
    assert torch.equal(loaded["model"]["w"], whole)
    assert torch.equal(loaded["optimizer"]["m"][::997], whole.T[::997])
    path.unlink()


@pytest.mark.parametrize("target", ["hf", "torch", "shardkeep"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_nothing_that_looks_whole(gigabyte, tmp_path, target, number):
    out = tmp_path / "out"
    job = subprocess.Popen(
        [*PROGRAM, "convert", gigabyte, out, "--to", target, "--memory", "2MB"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while job.poll() is None and not any(file.is_file() for file in tmp_path.rglob("*")):
        time.sleep(0.002)
    job.send_signal(number)
    complaint = job.communicate(timeout=100)[1]
    assert run("inspect", out).status == 2
    if number == signal.SIGKILL:
        place = out if out.exists() else tmp_path
        assert report("gc", place, "--delete", "--older-than", "0", "--all-hosts")["leftovers"]
    else:
        assert (job.returncode, complaint) == (128 + number, "shardkeep: interrupted\n")
    assert not files_in(tmp_path)
