"""What a load does for the torch modules of a state, besides filling their state dicts.

A module on the meta device gets memory first. A transformers model also gets what from_pretrained
would do for it, which is in _huggingface/loading.py.
"""

from typing import Any

from shardkeep import _core
from shardkeep._adapters.torch.layouts import is_meta
from shardkeep._core import Fit, Kind
from shardkeep._errors import MismatchError, UsageError
from shardkeep._huggingface.find import models_in
from shardkeep._load import meta
from shardkeep._load.options import LoadOptions
from shardkeep._runtime.collective import Call
from shardkeep._tree.result import Result
from shardkeep._tree.tree import NONE, Tree


class ModuleLoads:
    """The modules of one load. The load calls the methods in order, or `undo` after a failure."""

    def __init__(self, call: Call, checkpoint: _core.Checkpoint, options: LoadOptions) -> None:
        self._call, self._checkpoint, self._options = call, checkpoint, options
        self._materialized: list[meta.MetaTensor] = []
        # Each is a ModelLoad, which cannot be imported without transformers.
        self._models: list[Any] = []

    def prepare(self, tree: Tree) -> bool:
        """Collective. Returns whether modules have changed, so that the tree is out of date."""
        children = tree.children_of(tree.modules)
        for number in tree.modules:
            module, name = tree.nodes[number].stateful, tree.name(number, root="")
            prefix = f"{name}." if name else ""
            state = {str(tree.nodes[n].key): tree.nodes[n].content for n in children[number]}
            dtypes: dict[int, Any] = {}
            for within, model in models_in(module):
                from shardkeep._huggingface.loading import ModelLoad

                load = ModelLoad(self._call, self._checkpoint, model, prefix, within, state)
                self._models.append(load)
                load.map_checkpoint(is_exact=self._options.is_exact)
                dtypes |= load.float32_tensors()
            if self._models or any(map(is_meta, state.values())):
                meta.materialize(module, prefix, dtypes, self._materialized)
        return bool(self._materialized) or any(load.has_changed_ties for load in self._models)

    def mark_optional(self, tree: Tree) -> None:
        """Lets the checkpoint lack the tensors that a model's folder need not have."""
        optional = set().union(*(load.optional_keys for load in self._models))
        for number, node in enumerate(tree.nodes if optional else ()):
            if node.kind is Kind.TENSOR and tree.name(number) in optional:
                node.fit = Fit.IF_SAVED

    def accept(self, result: Result) -> None:
        """Raises unless every tensor from the meta device will get its values. Changes none."""
        if not self._materialized and not self._models:
            return
        unfilled = {meta.storage_of(one.tensor): one for one in self._materialized}
        for leaf in result.leaves(Kind.TENSOR) if unfilled else ():
            target = None if leaf.target == NONE else result.tree.nodes[leaf.target].content
            if not hasattr(target, "untyped_storage"):
                continue
            filled = unfilled.pop(meta.storage_of(target), None)
            if filled and self._checkpoint.has_kept_part(leaf.array):
                raise UsageError(
                    f"the layout map keeps a part of '{filled.name}', which is on the meta device "
                    "and has no values; fill that part with zeros instead",
                    key=filled.name,
                )
        lacking = {id(one.tensor): one.name for one in unfilled.values()}
        for load in self._models:
            load.require_same_architecture()
            for tensor in load.compute_tensors(lacking.keys()):
                lacking.pop(id(tensor), None)
        if lacking:
            raise _unfilled(list(lacking.values()))

    def finish(self) -> None:
        """After the read: gives the models what they compute for themselves."""
        self._materialized.clear()
        while self._models:
            self._models.pop().finish()

    def undo(self) -> None:
        """Puts back what `prepare` has changed."""
        meta.return_to_meta(self._materialized)
        for load in self._models:
            load.undo()


def _unfilled(names: list[str]) -> MismatchError:
    more = f", and {len(names) - 1} more" if len(names) > 1 else ""
    return MismatchError(
        f"'{names[0]}'{more} is on the meta device, and this load has no values for it; give it "
        "its values first, on a real device",
        key=names[0],
    )
