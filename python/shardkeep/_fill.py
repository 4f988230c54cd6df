"""Gives the leaves of a matched tree their data. All that can be refused is, before any changes."""

import functools
import importlib.util
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from shardkeep import _core
from shardkeep._adapters import Array, allocate, as_saved
from shardkeep._call import Call
from shardkeep._core import Kind
from shardkeep._errors import CheckpointError, about, naming
from shardkeep._markers import Sharded
from shardkeep._read import find_opaque, read_arrays, read_items
from shardkeep._state import optimizer
from shardkeep._state.decoder import Decoder
from shardkeep._state.result import Result, ResultNode

if TYPE_CHECKING:
    from shardkeep._adapters.fresh import Moment

_Item = tuple[int, int, Callable[[bytes], None]]


class Filler:
    """`convert` is told the key and the classes of a change of class, and may refuse it."""

    def __init__(
        self,
        call: Call,
        checkpoint: _core.Checkpoint,
        result: Result,
        decoder: Decoder,
        convert: Callable[[str, str, str], None],
    ) -> None:
        self._call = call
        self._checkpoint = checkpoint
        self._result = result
        self._decoder = decoder
        self._convert = convert
        self._moments: dict[int, Moment] = {}  # by node
        self._reads: list[tuple[int, Array]] = []
        # Opaque pieces are read twice, since all of them at once could exceed the memory.
        self._checks: list[_Item] = []
        self._fills: list[_Item] = []

    def run(self, targets: dict[int, Array]) -> None:
        call, checkpoint = self._call, self._checkpoint
        values = self._result.leaves(Kind.VALUE)
        read_items(call, checkpoint, [self._item(leaf, 0, self._setter(leaf)) for leaf in values])
        for node, stateful in self._result.optimizers():
            with self._naming(node):
                self._inspect_optimizer(stateful, self._result.preview(node))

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

    def _naming(self, node: ResultNode) -> Any:
        return naming(functools.partial(self._result.name, node))

    def _item(self, leaf: ResultNode, piece: int, take: Callable[..., None], *where: Any) -> _Item:
        def decode(item: bytes) -> None:
            with self._naming(leaf):
                take(self._decoder.decode(item), *where)

        return leaf.array, piece, decode

    @staticmethod
    def _setter(leaf: ResultNode) -> Callable[[Any], None]:
        return functools.partial(setattr, leaf, "content")

    def _inspect_optimizer(self, stateful: Any, saved: Any) -> None:
        from shardkeep._adapters.fresh import Moment

        if not optimizer.has_usual_form(saved):
            return
        parameters = optimizer.parameters_by_key(stateful, saved["param_groups"])
        for key, moments in saved["state"].items():
            if (parameter := parameters.get(str(key))) is None:
                continue
            shapes = dict.fromkeys(moments)
            for name, leaf in moments.items():
                if isinstance(leaf, ResultNode):
                    shapes[name] = self._checkpoint.describe(leaf.array)[1]
                    self._moments[leaf.number] = Moment(stateful, parameter, name)
            optimizer.require_fit(stateful, key, parameter, shapes)

    def _allocate(self, leaf: ResultNode, *, is_plain: bool = False) -> Array:
        dtype, shape = self._checkpoint.describe(leaf.array)
        moment = self._moments.get(leaf.number)
        leaf.content, array = allocate(leaf.type, dtype, shape, moment, is_plain=is_plain)
        return array

    def _plan_subclass(
        self, leaf: ResultNode, array: Array, overlaps: "list[_core._Overlap]"
    ) -> None:
        if importlib.util.find_spec("torch") is None:
            raise CheckpointError("it was saved as a subclass of torch.Tensor; install torch")
        from shardkeep._adapters import fresh, layouts

        convert = functools.partial(self._convert, self._result.name(leaf))
        moment = self._moments.get(leaf.number)
        if leaf.in_place:
            self._plan_parts(leaf, array, overlaps, convert)
        elif moment is not None and fresh.is_torchao(moment):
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
        from shardkeep._adapters import subclass
        from shardkeep._adapters.torch import TorchArray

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
        from shardkeep._adapters import subclass
        from shardkeep._adapters.torch import TorchArray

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
