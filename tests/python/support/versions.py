"""A sharded state whose every element tells which save it is from."""

import torch
import torch.distributed as dist

import shardkeep
from support.tools import SENTINEL, ramp

SMALL, LARGE = 6, 6000  # rows of 4 kB; half of the large state takes an upload in parts


def _part(whole, axis):
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    start, stop = (whole.shape[axis] * n // size for n in (rank, rank + 1))
    return (start, 0) if axis == 0 else (0, start), whole.narrow(axis, start, stop - start).clone()


def save_version(path, version, rows=SMALL, **options):
    whole = ramp(rows, 1000, start=version)
    state = {"w": shardkeep.Sharded(whole.shape, [_part(whole, 0)]), "version": version}
    shardkeep.save(path, state, **options)


def load_version(path, rows=SMALL, **options):
    """By columns. Returns the version, once the tensor has proved to be that version's."""
    offsets, part = _part(torch.full((rows, 1000), SENTINEL), 1)
    state = {"w": shardkeep.Sharded((rows, 1000), [(offsets, part)]), "version": None}
    version = shardkeep.load(path, state, **options)["version"]
    assert torch.equal(part, _part(ramp(rows, 1000, start=version), 1)[1])
    return version


def overwrite_and_load(path, versions, rows=SMALL, **options):
    loaded = []
    for version in versions:
        save_version(path, version, rows, **options)
        loaded.append(load_version(path, rows, **options))
    return loaded
