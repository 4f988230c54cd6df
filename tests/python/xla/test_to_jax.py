"""A checkpoint of torch_xla tensors loads into JAX arrays."""

import os
import subprocess

from spmd import place

import shardkeep
from support.tools import ramp, unavailable

LOAD = """
import sys, jax, shardkeep
sharding = jax.NamedSharding(jax.make_mesh((4,), ("x",)), jax.P("x"))
into = {"weight": jax.ShapeDtypeStruct((8, 2), "bfloat16", sharding=sharding)}
weight = shardkeep.load(sys.argv[1], into)["weight"]
print([shard.data.tolist() for shard in weight.addressable_shards])
"""


def test_saved_by_torch_xla_and_loaded_by_jax(ranks, path):
    def save(rank):
        shardkeep.save(path, {"weight": place(ramp(8, 2).bfloat16(), (4, 2), (None, "y"))})

    if not (python := os.environ.get("SHARDKEEP_JAX_PYTHON")):
        unavailable("needs SHARDKEEP_JAX_PYTHON, a Python that has JAX; scripts/test sets it")
    ranks.run(2, save)
    variables = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    variables.pop("LD_LIBRARY_PATH", None)
    printed = subprocess.check_output([python, "-c", LOAD, path], env=variables, text=True)
    assert printed.strip() == str(ramp(4, 2, 2).tolist())
