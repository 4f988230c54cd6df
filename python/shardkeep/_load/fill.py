"""Gives the leaves of a matched tree their data. All that can be refused is, before any changes."""

import functools
import importlib.util
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from shardkeep import _core
from shardkeep._adapters import Array, allocate, as_saved
from shardkeep._core import Kind
from shardkeep._errors import CheckpointError, about, naming
from shardkeep._load.aliases import AliasedTargets
from shardkeep._load.read import find_opaque, read_arrays, read_items
from shardkeep._runtime.collective import Call
from shardkeep._tree.decoder import Decoder
from shardkeep._tree.markers import Sharded
from shardkeep._tree.result import Result, ResultNode
from shardkeep._tree.tree import NONE

if TYPE_CHECKING:
    from shardkeep._optimizers.moments import Moment

_Item = tuple[int, int, Callable[[bytes], None]]


class FillRules(NamedTuple):
    """These are the fields of LoadOptions that have the same names."""

    cast: bool
    policy: _core.Policy
    handed_keys: frozenset[Any]


class Filler:
    """Reads the leaves of one result. `moments` are those of optimizers, by node of the result."""

    def __init__(
        self,
        call: Call,
        checkpoint: _core.Checkpoint,
        result: Result,
        decoder: Decoder,
        rules: FillRules,
        moments: "Mapping[int, Moment] | None" = None,
    ) -> None:
        self._call = call
        self._checkpoint = checkpoint
        self._result = result
        self._decoder = decoder
        self._rules = rules
        self._moments = moments or {}
        # What DCP's calls convert from one tensor class to another, for their warning. By key.
        self._converted: dict[str, str] = {}
        self._reads: list[tuple[int, Array]] = []
        # Opaque pieces are read twice, since all of them at once could exceed the memory.
        self._checks: list[_Item] = []
        self._fills: list[_Item] = []

    def run(self, targets: dict[int, Array], aliases: Sequence[list[int]] = ()) -> None:
        """Collective. `aliases` are the groups of leaves whose targets share memory."""
        call, checkpoint = self._call, self._checkpoint
        values = self._result.leaves(Kind.VALUE)
        read_items(call, checkpoint, [self._item(leaf, 0, self._setter(leaf)) for leaf in values])
        sparse = self._check_replaced_tensors()
        aliased = AliasedTargets(aliases, self._result, targets, self._is_handed)
        targets = targets | aliased.arrays()

        # Tied tensors share a stored array, and so come back tied.
        tensors = self._result.leaves(Kind.TENSOR)
        fresh = {leaf.array: leaf for leaf in reversed(tensors) if not leaf.in_place}
        leaves = [leaf for leaf in tensors if leaf.in_place or fresh[leaf.array] is leaf]
        wanted = [
            (leaf.array, targets[leaf.target] if leaf.in_place else self._allocate(leaf))
            for leaf in leaves
        ]
        found = find_opaque(call, checkpoint, wanted)
        for leaf, read, overlaps in zip(leaves, wanted, found, strict=True):
            if overlaps or read[1].is_subclass:
                with self._naming(leaf):
                    self._plan_subclass(leaf, read[1], overlaps)
            elif self._rules.policy.framework_casts:
                self._plan_as_stock(*read)
            else:
                self._reads.append(read)
        del wanted

        read_items(call, checkpoint, self._checks)
        read_arrays(call, checkpoint, self._reads)
        read_items(call, checkpoint, self._fills)
        for leaf in tensors:
            if leaf.in_place and not targets[leaf.target].is_replaced:
                continue
            try:
                if leaf.in_place:
                    leaf.content, leaf.in_place = targets[leaf.target].replacement(), False
                elif leaf is fresh[leaf.array]:
                    leaf.content = as_saved(leaf.type, leaf.content)
                else:
                    leaf.content = fresh[leaf.array].content
            except Exception as error:
                raise about(self._result.name(leaf), error) from error
        aliased.settle(call.warn)
        for leaf in sparse:
            self._copy_sparse(leaf)
        if converted := list(self._converted.values()):
            call.warn(
                f"casting {converted[0]}"
                + f", and {len(converted) - 1} more" * (len(converted) > 1)
            )

    def _is_handed(self, target: int) -> bool:
        """Whether this node of the state goes to some object's load_state_dict."""
        nodes = self._result.tree.nodes
        if nodes[target].is_lent:
            return True
        while nodes[target].parent > 0:
            target = nodes[target].parent
        return nodes[target].parent == 0 and nodes[target].key in self._rules.handed_keys

    def _check_replaced_tensors(self) -> list[ResultNode]:
        """A tensor of the caller's that is replaced in its container would itself stay unloaded.

        Raises for those, but for the sparse ones, which it returns to be copied into.
        """
        tree, sparse = self._result.tree, []
        for leaf in self._result.nodes:
            if leaf.in_place or leaf.target == NONE or leaf.array == NONE:
                continue
            target = tree.nodes[leaf.target]
            is_sparse = target.kind is Kind.VALUE and _is_sparse(target.content)
            if is_sparse and not self._is_handed(leaf.target):
                sparse.append(leaf)
            is_weight = is_sparse and target.parent in tree.modules
            with self._naming(leaf):
                if is_weight or (sparse and sparse[-1] is leaf):
                    _require_like_sparse(target.content, leaf.content)
                elif target.kind is Kind.TENSOR and not self._is_handed(leaf.target):
                    # So jax.eval_shape describes a Python number.
                    if getattr(target.content, "weak_type", False):
                        continue
                    self._allow_number(leaf, target.content)
        return sparse

    def _allow_number(self, leaf: ResultNode, tensor: Any) -> None:
        """As in stock DCP, a saved scalar may take the place of a tensor with one element."""
        finding = f"it is of type {type(leaf.content).__name__} in the checkpoint but a tensor here"
        is_scalar = leaf.content is None or isinstance(leaf.content, (numbers.Number, str))
        if (
            not is_scalar
            or math.prod(tensor.shape) != 1
            or self._rules.policy.refuses_doubtful_loads
        ):
            raise CheckpointError(
                f"{finding}, which would not be loaded; put None here to receive what was saved"
            )
        self._call.warn(
            f"'{self._result.name(leaf)}': {finding}; it replaces the tensor, which keeps its value"
        )

    def _copy_sparse(self, leaf: ResultNode) -> None:
        from shardkeep._adapters.torch.arrays import copy_sparse_into

        target = self._result.tree.nodes[leaf.target].content
        with self._naming(leaf):
            copy_sparse_into(target, leaf.content)
        leaf.content = target

    def _plan_as_stock(self, source: int, array: Array) -> None:
        stored = self._checkpoint.describe(source)[0]
        if array.dtype in (stored, "") or array.framework != "torch":
            self._reads.append((source, array))
            return
        from shardkeep._adapters.torch.delivered import cast_by_torch

        self._reads += [(source, part) for part in cast_by_torch(array, stored)]

    def _convert(self, key: str, stored: str, wanted: str) -> None:
        """Is told of a change of tensor class, and may refuse it."""
        rules = self._rules
        if rules.cast:
            return
        if rules.policy.refuses_doubtful_loads or not rules.policy.framework_casts:
            way_out = (
                "install(strict=True) allows no cast"
                if rules.policy.refuses_doubtful_loads
                else "pass cast=True to convert it"
            )
            raise CheckpointError(
                f"it is a {stored} in the checkpoint but a {wanted} here; {way_out}"
            )
        self._converted[key] = f"'{key}' from {stored} to {wanted}"

    def _naming(self, node: ResultNode) -> Any:
        return naming(functools.partial(self._result.name, node))

    def _item(self, leaf: ResultNode, piece: int, take: Callable[..., None], *where: Any) -> _Item:
        def decode(item: bytes) -> None:
            with self._naming(leaf):
                take(self._decoder.decode(item, on_host=leaf.kind is Kind.TENSOR), *where)

        return leaf.array, piece, decode

    @staticmethod
    def _setter(leaf: ResultNode) -> Callable[[Any], None]:
        return functools.partial(setattr, leaf, "content")

    def _allocate(self, leaf: ResultNode, *, is_plain: bool = False) -> Array:
        dtype, shape = self._checkpoint.describe(leaf.array)
        moment = self._moments.get(leaf.number)
        try:
            leaf.content, array = allocate(leaf.type, dtype, shape, moment, is_plain=is_plain)
        except CheckpointError as error:
            raise about(self._result.name(leaf), error) from None
        return array

    def _plan_subclass(
        self, leaf: ResultNode, array: Array, overlaps: "list[_core._Overlap]"
    ) -> None:
        if importlib.util.find_spec("torch") is None:
            raise CheckpointError("it was saved as a subclass of torch.Tensor; install torch")
        from shardkeep._adapters.torch import layouts
        from shardkeep._optimizers import moments

        convert = functools.partial(self._convert, self._result.name(leaf))
        moment = self._moments.get(leaf.number)
        if leaf.in_place:
            self._plan_parts(leaf, array, overlaps, convert)
        elif moment is not None and moments.is_torchao(moment):
            # These quantize a shard or not by its size, and work with either.
            if not overlaps or not all(is_opaque for *_, is_opaque in overlaps):
                array = self._allocate(leaf, is_plain=True)
            self._plan_parts(leaf, array, overlaps, lambda *_: None)
        elif array.is_subclass:
            self._plan_parts(leaf, array, overlaps, convert)
        elif moment is None or (len(overlaps) == 1 and not layouts.is_dtensor(leaf.content)):
            self._plan_pieces(leaf, array, overlaps)
        else:
            raise CheckpointError(
                "it was saved in shards of a tensor subclass, which only the optimizer can make; "
                "let it take a step before the load"
            )

    def _plan_parts(
        self,
        leaf: ResultNode,
        array: Array,
        overlaps: "list[_core._Overlap]",
        convert: Callable[[str, str], None],
    ) -> None:
        from shardkeep._adapters.torch import subclass
        from shardkeep._adapters.torch.arrays import TorchArray

        shards = [array.part(shard, box) for shard, box in enumerate(array.boxes)]
        classes = set().union(*map(subclass.classes_in, shards))
        self._decoder.admit(classes)
        plain = [(box[0], array.part(n, box)) for n, _, _, box, opaque in overlaps if not opaque]
        if classes and (plain or not overlaps) and any(shard.numel() for shard in shards):
            convert("plain tensor", type(shards[0]).__name__)
        if plain or not overlaps:
            rest = TorchArray(shards[0].dtype, array.shape, plain) if overlaps else array
            self._reads.append((leaf.array, rest))
        receiver = subclass.Receiver(array, convert)
        for shard, piece, piece_box, box, is_opaque in overlaps:
            if is_opaque:
                self._checks.append(self._item(leaf, piece, receiver.check, shard, piece_box, box))
                self._fills.append(self._item(leaf, piece, receiver.fill, shard, piece_box, box))

    def _plan_pieces(
        self, leaf: ResultNode, array: Array, overlaps: "list[_core._Overlap]"
    ) -> None:
        """Nothing tells how pieces of a subclass are joined, so they come back as they are."""
        from shardkeep._adapters.torch import subclass
        from shardkeep._adapters.torch.arrays import TorchArray

        dtype = leaf.content.dtype
        plain = [
            (box[0], leaf.content.new_empty(box[1])) for *_, box, opaque in overlaps if not opaque
        ]
        self._reads.append((leaf.array, TorchArray(dtype, array.shape, plain)))
        sharded = leaf.content = Sharded(tuple(array.shape), plain)

        def take(piece: Any, box: Any) -> None:
            subclass.require_tensor(piece, box)
            sharded.pieces.append((tuple(box[0]), piece))
            leaf.content = piece if len(overlaps) == 1 else sharded

        for _, piece, box, _, is_opaque in overlaps:
            if is_opaque:
                self._checks.append(self._item(leaf, piece, take, box))


def _is_sparse(thing: Any) -> bool:
    return "sparse" in str(getattr(thing, "layout", "")) and hasattr(thing, "is_sparse")


def _require_like_sparse(target: Any, loaded: Any) -> None:
    def describe(thing: Any) -> str:
        if not _is_sparse(thing):
            return "no sparse tensor"
        return f"{thing.layout} of {thing.dtype} and shape {tuple(thing.shape)}"

    if describe(loaded) != describe(target):
        raise CheckpointError(
            f"it is {describe(loaded)} in the checkpoint but {describe(target)} here; make it as "
            "it was made then"
        )
