"""What the XLA tests run on their ranks."""

import numpy as np
import torch
from two_hosts import become_host


def prepare(rank):
    become_host(rank)
    import torch_xla.runtime

    torch_xla.runtime.use_spmd()


def shard(tensor, mesh_shape, spec):
    """Marks an XLA tensor, and returns torch_xla's wrapper for it."""
    import torch_xla.distributed.spmd as xs

    mesh = xs.Mesh(np.arange(8), mesh_shape, ("x", "y", "z")[: len(mesh_shape)])
    return xs.mark_sharding(tensor, mesh, spec)


def place(whole, mesh_shape=None, spec=None):
    tensor = whole.to("xla")
    if spec is not None:
        shard(tensor, mesh_shape, spec)
    return tensor


def run_pending():
    import torch_xla.core.xla_model as xm

    xm.mark_step(wait=True)
    xm.wait_device_ops()


def holds(tensor, whole):
    """Whether every device of this host has its part of `whole`, bit for bit."""
    import torch_xla

    calls = torch_xla._XLAC
    torch._sync(tensor)
    run_pending()
    if calls._get_xla_sharding_type(tensor) in (None, 0):
        return _same_bits(tensor.cpu(), whole)
    (indices,) = calls._get_local_shard_replica_and_indices([tensor])
    (shards,) = calls._get_local_shards([tensor])
    assert len(shards) == 4
    parts = [whole[tuple(slices)] for _, slices in indices]
    return all(
        _same_bits(padded[tuple(map(slice, part.shape))], part)
        for (padded, _), part in zip(shards, parts, strict=True)
    )


def _same_bits(first, second):
    from support.tools import bits

    return first.dtype == second.dtype and (not first.numel() or bits(first) == bits(second))
