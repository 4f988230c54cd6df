"""Guards the torch tensors whose copy into a snapshot overlaps training.

Such a tensor must not change until it has been copied. Optimizer steps and graph replays are made
to wait for the snapshot, and any other change is detected afterwards by torch's version counter.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from shardkeep._adapters.base import Array
from shardkeep._runtime.pending_saves import wait_for_snapshots
from shardkeep._tree.tree import Tree


class DeferredCopies:
    """The tensors of one save that have yet to be copied, with their version counters."""

    def __init__(self, tree: Tree, arrays: dict[int, Array]) -> None:
        """`arrays` are the deferred ones, by the numbers of their nodes in `tree`."""
        self._tree = tree
        self._counters: list[tuple[int, Any, int]] = []
        # The core has bare addresses, and `tensor.data = ...` would free what lies there.
        self._storages = []
        for number, array in arrays.items():
            shards = getattr(array, "tensors", ())
            self._storages += [shard.untyped_storage() for shard in shards]
            for tensor in (tree.nodes[number].content, *shards):
                with suppress(AttributeError, RuntimeError):  # not all count their changes
                    self._counters.append((number, tensor, tensor._version))
        if "torch" in sys.modules:
            _make_steps_wait()

    def first_changed(self) -> str | None:
        """Returns the name of a tensor that has been changed in place since, if any has."""
        changed = (n for n, tensor, version in self._counters if tensor._version != version)
        return next(map(self._tree.name, changed), None)


def has_capturable_optimizer(tree: Tree) -> bool:
    """Whether a graph may replay an optimizer's step, changing weights with no sign to Python."""
    return any(node.content is True and str(node.key).endswith("capturable") for node in tree.nodes)


@functools.cache
def _make_steps_wait() -> None:
    """Makes every optimizer step and graph replay of this process wait for pending snapshots.

    Fused kernels, foreach kernels and graphs change tensors without raising the version counter, so
    their changes could not even be detected.
    """
    import torch
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    register_optimizer_step_pre_hook(lambda *_: wait_for_snapshots())
    # Any step can be captured, also that of an optimizer which is not in the state.
    for backend, name in (("cuda", "CUDAGraph"), ("xpu", "XPUGraph"), ("accelerator", "Graph")):
        if graph := getattr(getattr(torch, backend, None), name, None):
            graph.replay = _waiting_first(graph.replay)


def _waiting_first(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def waiting(*arguments: Any, **options: Any) -> Any:
        wait_for_snapshots()
        return function(*arguments, **options)

    return waiting
