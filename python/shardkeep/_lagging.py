"""Looks after the torch tensors whose copy into a snapshot overlaps training."""

import functools
import sys
from contextlib import suppress
from typing import Any

from shardkeep._adapters.base import Array
from shardkeep._pending import wait_for_snapshots
from shardkeep._state.tree import Tree


class LaggingTensors:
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
            _make_optimizers_wait()

    def first_changed(self) -> str | None:
        changed = (n for n, tensor, version in self._versions if tensor._version != version)
        return next(map(self._tree.name, changed), None)


@functools.cache
def _make_optimizers_wait() -> None:
    """Their fused and foreach kernels change tensors without counting it."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    register_optimizer_step_pre_hook(lambda *_: wait_for_snapshots())
