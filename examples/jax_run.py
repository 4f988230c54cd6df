"""An Optax training loop that survives being killed or preempted at any moment.

    JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=4 python examples/jax_run.py /tmp/run

For several processes, start each with --processes, --process and --coordinator. On the same
devices, a run that is stopped and started again ends with the very weights of one that never was.
"""

import argparse
import hashlib
import logging
from typing import Any

import jax
import jax.numpy as jnp
import optax

import shardkeep

WIDTH = 480
OPTIMIZER = optax.adamw(1e-3)


def new_state() -> dict[str, Any]:
    first, second, key = jax.random.split(jax.random.key(0), 3)
    params = {
        "up": jax.random.normal(first, (WIDTH, 64)) / 8,
        "down": jax.random.normal(second, (WIDTH, 1)) / 22,
    }
    return {"params": params, "optimizer": OPTIMIZER.init(params), "key": key}


def next_state(state: dict[str, Any]) -> dict[str, Any]:
    key, for_batch = jax.random.split(state["key"])
    batch = jax.random.normal(for_batch, (16, 64))

    def loss(params: dict[str, jax.Array]) -> jax.Array:
        guess = jax.nn.gelu(batch @ params["up"].T) @ params["down"]
        return jnp.mean((guess - jnp.sin(batch.sum(1, keepdims=True))) ** 2)

    params = state["params"]
    updates, optimizer = OPTIMIZER.update(jax.grad(loss)(params), state["optimizer"], params)
    return {"params": optax.apply_updates(params, updates), "optimizer": optimizer, "key": key}


def train(root: str, steps: int, every: int) -> str | None:
    """A digest of the final weights, or None if it was preempted."""
    mesh = jax.sharding.Mesh(jax.devices(), ("rows",))
    whole, by_rows = jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P("rows"))
    shardings = jax.tree.map(lambda x: by_rows if x.ndim else whole, jax.eval_shape(new_state))
    start = jax.jit(new_state, out_shardings=shardings)
    advance = jax.jit(next_state, out_shardings=shardings, donate_argnums=0)

    with shardkeep.Manager(root, keep=2, every=every) as manager:
        # The target only describes the arrays, so none is made twice.
        last, state = manager.restore(start.eval_shape(), missing_ok=True) or (0, start())
        for step in range(last + 1, steps + 1):
            state = jax.block_until_ready(advance(state))
            manager.save(step, state, force=step == steps)
            if manager.should_stop:
                return None

    weights = jax.device_get(jax.jit(lambda x: x, out_shardings=whole)(state["params"]))
    return hashlib.sha256(b"".join(w.tobytes() for w in weights.values())).hexdigest()[:16]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root", help="a directory or URL for the checkpoints")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--every", type=int, default=200, help="steps between saves")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--process", type=int, default=0, help="this one's number")
    parser.add_argument("--coordinator", default="127.0.0.1:12355", help="where number 0 listens")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("shardkeep").setLevel(logging.INFO)
    if arguments.processes > 1:
        jax.distributed.initialize(
            arguments.coordinator,
            arguments.processes,
            arguments.process,
            cluster_detection_method="deactivate",
        )
    digest = train(arguments.root, arguments.steps, arguments.every)
    if jax.process_index() == 0:
        print(f"finished with the weights {digest}" if digest else "preempted; start it again")


if __name__ == "__main__":
    main()
