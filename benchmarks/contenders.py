"""Each checkpointer as a durable save to a directory, and a load into existing tensors."""

import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from harness import State, Step, make_durable
from torch_checkpointing.checkpoint_manager import CheckpointManager
from torch_checkpointing.config import SyncCheckpointSaverConfig
from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

import shardkeep

OURS = "shardkeep"


@dataclass
class Contender:
    """A checkpointer at one setting."""

    name: str
    save: Step
    load: Step


def peer(name: str, save: Step, load: Step) -> Contender:
    """Another checkpointer, whose saves are then made durable. None does all of that itself."""

    def save_durably(path: Path | str, state: State) -> None:
        save(path, state)
        make_durable(Path(path))

    return Contender(name, save_durably, load)


def fill(state: State, loaded: State) -> None:
    for key, tensor in state.items():
        tensor.copy_(loaded[key])


def file_in(path: Path | str) -> Path:
    os.makedirs(path, exist_ok=True)
    return Path(path, "state")


def stock_dcp(name: str, threads: int) -> Contender:
    return peer(
        name,
        lambda path, state: dcp.save(
            state, storage_writer=dcp.FileSystemWriter(path, thread_count=threads)
        ),
        lambda path, state: dcp.load(state, checkpoint_id=path),
    )


def torch_save() -> Contender:
    return peer(
        "torch.save",
        lambda path, state: torch.save(state, file_in(path)),
        lambda path, state: fill(state, torch.load(file_in(path), mmap=True)),
    )


def safetensors_file() -> Contender:
    return peer(
        "safetensors",
        lambda path, state: safetensors.torch.save_file(state, file_in(path)),
        lambda path, state: fill(state, safetensors.torch.load_file(file_in(path))),
    )


def torch_checkpointing() -> Contender:
    storage = LocalFileSystemStorageConfig(use_direct_io=False)  # its default fails on ext4
    manager = CheckpointManager.Config(
        save=SyncCheckpointSaverConfig(), storage_config=storage
    ).build()
    return peer(
        "torch-checkpointing",
        lambda path, state: manager.save(str(path), {"model": state}),
        lambda path, state: manager.load(str(path), {"model": state}),
    )


def orbax(name: str, *, compresses: bool) -> Contender:
    os.environ["JAX_PLATFORMS"] = "cpu"  # or JAX asks the cloud whether this is a TPU
    import orbax.checkpoint as ocp

    checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=compresses))

    def load(path: Path | str, state: State) -> None:
        fill(state, {k: torch.from_numpy(v) for k, v in checkpointer.restore(path).items()})

    return peer(
        name,
        lambda path, state: checkpointer.save(path, {k: t.numpy() for k, t in state.items()}),
        load,
    )


def all_contenders() -> list[Contender]:
    found = [
        Contender(OURS, shardkeep.save, shardkeep.load),
        safetensors_file(),
        torch_save(),
        torch_checkpointing(),
        stock_dcp("DCP, default", threads=1),
        stock_dcp("DCP, 2 threads", threads=2),
        stock_dcp("DCP, 4 threads", threads=4),
    ]
    if importlib.util.find_spec("orbax") is None:
        print("Orbax is left out: it needs Python 3.11 or later")
        return found
    return [*found, orbax("Orbax, default", compresses=True), orbax("Orbax, raw", compresses=False)]
