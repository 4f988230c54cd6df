"""Looks after the torch tensors whose copy into a snapshot overlaps training."""

import functools
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from shardkeep._adapters.base import Array
from shardkeep._save.pending import wait_for_snapshots
from shardkeep._tree.tree import Tree


class DeferredCopies:
    def __init__(self, tree: Tree, arrays: dict[int, Array], late: list[int]) -> None:
        """`late` has positions in `arrays`."""
        self._tree = tree
        self._versions: list[tuple[int, Any, int]] = []
        # The core has bare addresses, and `tensor.data = ...` would free what lies there.
        self._storages = []
        for number, array in map(list(arrays.items()).__getitem__, late):
            pieces = getattr(array, "tensors", ())
            self._storages += [piece.untyped_storage() for piece in pieces]
            for tensor in (tree.nodes[number].content, *pieces):
                with suppress(AttributeError, RuntimeError):  # not all count their changes
                    self._versions.append((number, tensor, tensor._version))
        if "torch" in sys.modules:
            _make_steps_wait()

    def first_changed(self) -> str | None:
        changed = (n for n, tensor, version in self._versions if tensor._version != version)
        return next(map(self._tree.name, changed), None)


def has_capturable_optimizer(tree: Tree) -> bool:
    """Whether a graph may replay its step, which changes the weights with no sign to Python."""
    return any(node.content is True and str(node.key).endswith("capturable") for node in tree.nodes)


@functools.cache
def _make_steps_wait() -> None:
    """Fused kernels, foreach kernels and graphs change tensors without counting it."""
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
