"""Writes the samples of other stacks for the fuzzers: `python make_stack_samples.py`.

Each is one file, samples/NAME.files, which holds a checkpoint's files: for each its name and its
size on a line each, and then its bytes. Orbax's are written anew, and smaller than those that the
Python tests have. The rest are taken from there.
"""

import os
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
TAKEN = {
    "zero2": ("deepspeed/zero2-aligned", "global_step3"),
    "zero3": ("deepspeed/zero3-bf16", "global_step3"),
    "universal": ("deepspeed/universal-zero3-bf16", "global_step3_universal"),
    "per-rank-tp": ("per-rank/torch-checkpointing-fsdp2-tp", "."),
    "per-rank-2.9": ("per-rank/verl-fsdp2-torch-2.9", "."),
    "megatron": ("megatron/core-0.16.1", "."),
}


def pack(name, directory):
    with open(HERE / "samples" / f"{name}.files", "wb") as out:
        for file in sorted(one for one in directory.rglob("*") if one.is_file()):
            contents = b"" if file.name == "commit_success.txt" else file.read_bytes()
            out.write(f"{file.relative_to(directory)}\n{len(contents)}\n".encode() + contents)


def write_orbax(directory, **options):
    import jax
    import numpy as np
    import orbax.checkpoint as ocp

    w = np.random.default_rng(0).standard_normal((4, 200), np.float32)
    tree = {"w": w, "step": 3, "name": "x", "key": jax.random.key(0), "list": [None, {}, w[0, :2]]}
    arguments = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=w.nbytes // 2), tree)
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("x",)), jax.P("x"))
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)) as checkpointer:
        tree["w"] = jax.device_put(w, rows)
        checkpointer.save(directory, args=ocp.args.PyTreeSave(tree, save_args=arguments))
    return directory


if __name__ == "__main__":
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
    sys.path.insert(0, str(HERE.parent / "python"))
    from support.stacks import unpack

    with tempfile.TemporaryDirectory() as scratch:
        for name, (sample, step) in TAKEN.items():
            pack(name, unpack(sample, scratch)[0] / step)
        pack("ocdbt", write_orbax(Path(scratch, "ocdbt")))
        pack("zarr2", write_orbax(Path(scratch, "zarr2"), use_ocdbt=False))
        pack("zarr3", write_orbax(Path(scratch, "zarr3"), use_ocdbt=False, use_zarr3=True))
