"""Megatron-Core's real checkpointing on CPU ranks, with a state built in the manner of a GPT's."""

import argparse
import contextlib
import enum
import io
import multiprocessing
import random
import sys
import typing
from pathlib import Path, PosixPath
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import typing_extensions

from support.ranks import Ranks
from support.tools import SENTINEL, assert_same, installed, ramp, unavailable

LAYERS, VOCABULARY = 4, 6
# The ranks of tensor parallelism, and the stages of the pipeline.
TENSOR_PARALLEL, PIPELINE = (2, 1), (1, 2)


@contextlib.contextmanager
def ranks_with(requirements):
    """Ranks that can import the Megatron in requirements/<requirements>.txt, but have not yet."""
    folder = Path(sys.prefix, requirements)
    if not (folder / "megatron").is_dir():
        unavailable(f"needs requirements/{requirements}.txt; scripts/test installs it")
    pool = Ranks()
    try:
        pool.run(2, lambda _: _make_importable(folder))
        yield pool
        pool.run(2, lambda _: _end_helpers())
    finally:
        pool.close()


def _make_importable(folder):
    """Supplies what Megatron expects of Python 3.12, triton and CUDA."""
    sys.path.insert(0, str(folder))
    if sys.version_info < (3, 12):
        for name in ("NamedTuple", "Self", "override"):
            setattr(typing, name, getattr(typing_extensions, name))
    # Megatron unpickles enums and paths only in the form that Python 3.12 gives them.
    enum.Enum.__reduce_ex__ = lambda member, _: (type(member), (member.value,))
    PosixPath.__module__ = "pathlib"
    sys.modules["megatron.core.transformer.moe.ops.paged_stash"] = mock.MagicMock()
    torch.cuda.synchronize = lambda *_: None
    torch.cuda.current_device = lambda: "cpu"


def _end_helpers():
    """The asynchronous writers start a process that would outlive a rank that is killed."""
    for child in multiprocessing.active_children():
        child.kill()
        child.join()


def ours(call, *arguments, strict=True, **options):
    """A job that makes this call under install()."""

    def work(rank):
        with installed(strict=strict):
            return call(*arguments, **options)

    return work


def stock(call, *arguments, **options):
    """A job that makes this call without install()."""
    return lambda rank: call(*arguments, **options)


def checkpointing():
    from megatron.core import dist_checkpointing

    return dist_checkpointing


def _parts(step, layout, rows=VOCABULARY):
    """This rank's tensors. Each element tells its place and its step, and rows of padding are 0."""
    cut = checkpointing().ShardedTensor.from_rank_offsets
    columns, stages = layout
    stage, column = divmod(dist.get_rank(), columns)
    embedding = torch.cat([ramp(VOCABULARY, 4, start=step), torch.zeros(rows - VOCABULARY, 4)])
    parts = {
        "embedding": cut(
            "embedding",
            embedding.bfloat16().chunk(columns)[column].clone(),
            (0, column, columns),
            replica_id=stage,
            allow_shape_mismatch=True,
        ),
        "norm": cut("norm", ramp(4, start=step), replica_id=dist.get_rank()),
    }
    for layer in torch.arange(LAYERS).chunk(stages)[stage].tolist():
        for key, axis in (("layers.fc1", 0), ("layers.fc2", 1)):
            weight = ramp(LAYERS, 6, 8, start=step + 1000 * axis)[layer]
            parts[f"{key}.{layer}"] = cut(
                key,
                weight.chunk(columns, axis)[column].clone(),
                (0, layer, LAYERS),
                (1 + axis, column, columns),
                prepend_axis_num=1,
            )
    return parts


def _random_state(step):
    """This rank's states of the generators that Megatron saves."""
    seed = 10 * step + dist.get_rank()
    return {
        "python": random.Random(seed).getstate(),
        "numpy": np.random.RandomState(seed).get_state(),
        "torch": torch.Generator().manual_seed(seed).get_state(),
    }


def _objects(random_state, extra_state):
    one_each = (dist.get_world_size(),), (dist.get_rank(),)
    return {
        "rng_state": checkpointing().ShardedObject("rng_state", [random_state], *one_each),
        "extra_state": checkpointing().ShardedObject("fc1._extra_state", extra_state, *one_each),
    }


def _extra_state(step):
    return f"scales of rank {dist.get_rank()} at step {step}".encode()


def _common_state(step):
    from megatron.core.transformer.enums import AttnBackend

    arguments = argparse.Namespace(params_dtype=torch.bfloat16, attention=AttnBackend.auto)
    return {"args": arguments, "iteration": step, "scheduler": {"max_lr": 0.01}}


def save(path, step, layout=TENSOR_PARALLEL, **options):
    path.mkdir(exist_ok=True)
    objects = _objects(_random_state(step), io.BytesIO(_extra_state(step)))
    state = {"model": _parts(step, layout), **objects, **_common_state(step)}
    if request := checkpointing().save(state, str(path), **options):
        request.execute_sync()


def load(path, layout=PIPELINE, rows=VOCABULARY, **options):
    """Returns the step, once every tensor, object and common value has proved to be that step's."""
    target = _parts(0, layout, rows)
    for part in target.values():
        part.data.fill_(SENTINEL)
    loaded = checkpointing().load({"model": target, **_objects(None, None)}, str(path), **options)
    step = loaded["iteration"]
    assert_same(loaded["model"], {k: part.data for k, part in _parts(step, layout, rows).items()})
    assert {key: loaded[key] for key in _common_state(step)} == _common_state(step)
    assert loaded["extra_state"].getvalue() == _extra_state(step)
    (actual,), expected = loaded["rng_state"], _random_state(step)
    assert_same(actual.pop("torch"), expected.pop("torch"))
    np.testing.assert_equal(actual, expected)
    return step


def is_ours(path):
    """True if shardkeep wrote all the data in this directory."""
    return any(path.glob("data.*/*.distcp")) and not any(path.glob("*.distcp"))
