"""A training job under Orbax's emergency checkpoint manager, for `lost_steps.py` to kill.

That manager needs two data-parallel replicas, so the job has two processes. One saves to its local
directory, and the other to the persistent one.
"""

import itertools
import logging
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from absl import flags
from orbax.checkpoint.experimental.emergency import checkpoint_manager as emergency

REPLICAS = 2


def join_job(port: int, rank: int) -> jax.sharding.Mesh:
    jax.config.update("jax_platforms", "cpu")  # or JAX asks the cloud whether this is a TPU
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        REPLICAS,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    ocp.multihost.initialize_runtime_to_distributed_ids()
    ocp.multihost.initialize_distributed_to_device_ids()
    return jax.sharding.Mesh(np.reshape(jax.devices(), (REPLICAS, 1)), ("replica", "model"))


def train(
    rank: int,
    *,
    port: int,
    local: Path,
    persistent: Path,
    every: int,
    shapes: dict[str, tuple[int, int]],
    step_seconds: float,
    resumed: Any,
    reached: Any,
) -> None:
    """Trains for ever, and saves to the local directory at each `every`-th step."""
    logging.disable(logging.WARNING)
    flags.FLAGS.mark_as_parsed()  # Orbax reads flags that an absl program would have parsed
    mesh = join_job(port, rank)
    replicated = jax.NamedSharding(mesh, jax.P())
    state = {key: jnp.zeros(shape, device=replicated) for key, shape in shapes.items()}
    (local / str(rank)).mkdir(parents=True, exist_ok=True)
    manager = emergency.CheckpointManager(
        local_directory=local / str(rank),
        persistent_directory=persistent,
        global_mesh=mesh,
        abstract_state=jax.tree.map(ocp.utils.to_shape_dtype_struct, state),
        options=emergency.CheckpointManagerOptions(
            local=emergency.LocalCheckpointOptions(save_interval_steps=every, max_to_keep=2),
            cleanup_tmp_directories=True,
        ),
    )
    start = manager.latest_step() or 0
    if start:
        state = manager.restore(
            start, args=ocp.args.Composite(state=ocp.args.PyTreeRestore())
        ).state
    if any(array.addressable_data(0)[0, 0] != start for array in state.values()):
        raise SystemExit("a wrong step was restored")
    change = jax.jit(
        lambda state: jax.tree.map(lambda array: array.at[0, 0].add(1), state), donate_argnums=0
    )
    if rank == 0:
        resumed.value = reached.value = start
    for step in itertools.count(start + 1):
        time.sleep(step_seconds)
        state = jax.block_until_ready(change(state))
        if rank == 0:
            reached.value = step
        manager.save(step, args=ocp.args.Composite(state=ocp.args.PyTreeSave(state)))
