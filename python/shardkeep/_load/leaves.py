"""Gives the leaves of a matched tree their data: Python's LeafReceiver of core/load/load.h.

Whatever can be refused is refused before any tensor of the caller's changes.
"""

import functools
import importlib.util
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from shardkeep import _core
from shardkeep._adapters import Array, Stager, allocate, as_saved
from shardkeep._adapters.base import Box
from shardkeep._core import Kind
from shardkeep._errors import CheckpointError, MismatchError, UnsupportedError, about, naming
from shardkeep._load.aliases import AliasedTargets
from shardkeep._load.options import LoadOptions
from shardkeep._load.read import Overlap, PickleRead, describe_arrays, mark_changed
from shardkeep._runtime.collective import Call
from shardkeep._tree.decoder import Decoder
from shardkeep._tree.markers import Sharded
from shardkeep._tree.result import Result, ResultNode
from shardkeep._tree.tree import NONE

if TYPE_CHECKING:
    from shardkeep._optimizers.moments import Moment


class TensorReads(NamedTuple):
    """The struct of this name in core/load/load.h. `sources` has each array's stored one."""

    subclass_checks: list[PickleRead]
    sources: list[int]
    arrays: list[Any]
    stager: Stager
    subclass_fills: list[PickleRead]


class LeafLoader:
    """Receives the values and tensors of one result. The core calls the public methods in turn.

    Args:
        targets: The caller's tensors, by node of the state.
        aliases: The groups of leaves whose targets share memory.
        moments: The leaves that are an optimizer's moments, by node of the result.
    """

    def __init__(
        self,
        call: Call,
        checkpoint: _core.Checkpoint,
        result: Result,
        decoder: Decoder,
        options: LoadOptions,
        *,
        targets: dict[int, Array] | None = None,
        aliases: Sequence[list[int]] = (),
        moments: "Mapping[int, Moment] | None" = None,
    ) -> None:
        self._call = call
        self._checkpoint = checkpoint
        self._result = result
        self._decoder = decoder
        self._options = options
        self._targets = targets or {}
        self._aliases = aliases
        self._moments = moments or {}
        # By key: the changes of tensor class that DCP's calls make unasked, for their warning.
        self._converted: dict[str, str] = {}
        # The plan: stored arrays with the memory for their plain elements, and pickled shards.
        self._reads: list[tuple[int, Array]] = []
        self._checks: list[PickleRead] = []
        self._fills: list[PickleRead] = []

    def values(self) -> list[PickleRead]:
        """The read of each value. The decoded value becomes the content of its leaf."""
        return [
            self._pickle_read(leaf, 0, functools.partial(setattr, leaf, "content"))
            for leaf in self._result.leaves(Kind.VALUE)
        ]

    def allocate(self) -> None:
        """Finds the memory for each tensor: the caller's if it is filled in place, or else new."""
        self._sparse = self._check_replaced_tensors()
        self._aliased = AliasedTargets(self._aliases, self._result, self._targets, self._is_handed)
        self._targets = self._targets | self._aliased.arrays()
        self._tensors = self._result.leaves(Kind.TENSOR)
        # A stored array gets one new tensor, that of its first leaf, so tied tensors stay tied.
        self._first_leaf = {
            leaf.array: leaf for leaf in reversed(self._tensors) if not leaf.in_place
        }
        self._wanted = [
            (leaf, self._targets[leaf.target] if leaf.in_place else self._new_tensor(leaf))
            for leaf in self._tensors
            if leaf.in_place or self._first_leaf[leaf.array] is leaf
        ]

    def wanted_boxes(self) -> list[tuple[int, Sequence[Box]]]:
        """For each tensor to read: its stored array, and the boxes that this rank holds."""
        return [(leaf.array, array.boxes) for leaf, array in self._wanted]

    def plan_tensors(self, overlaps: Sequence[Sequence[Any]]) -> TensorReads:
        """Decides how each tensor is read. `overlaps` is empty, or has a list for each tensor."""
        wanted, self._wanted = self._wanted, []  # a tensor that the plan replaces is then freed
        framework_casts = self._options.policy.framework_casts
        for (leaf, array), some in zip(wanted, overlaps or [()] * len(wanted), strict=True):
            if some or array.is_subclass:
                with self._naming(leaf):
                    self._plan_subclass(leaf, array, [Overlap._make(one) for one in some])
            elif framework_casts:
                self._plan_framework_cast(leaf.array, array)
            else:
                self._reads.append((leaf.array, array))
        arrays = [array for _, array in self._reads]
        return TensorReads(
            subclass_checks=self._checks,
            sources=[source for source, _ in self._reads],
            arrays=describe_arrays(arrays),
            stager=Stager(arrays, for_load=True),
            subclass_fills=self._fills,
        )

    def finish(self) -> None:
        """Gives each leaf that was not filled in place its final tensor."""
        mark_changed([array for _, array in self._reads])
        for leaf in self._tensors:
            if leaf.in_place and not self._targets[leaf.target].is_replaced:
                continue
            try:
                if leaf.in_place:
                    leaf.content, leaf.in_place = self._targets[leaf.target].replacement(), False
                elif leaf is self._first_leaf[leaf.array]:
                    leaf.content = as_saved(leaf.type, leaf.content)
                else:
                    leaf.content = self._first_leaf[leaf.array].content
            except Exception as error:
                raise about(self._result.name(leaf), error) from error
        self._aliased.copy_to_targets(self._call.warn)
        for leaf in self._sparse:
            self._copy_sparse(leaf)
        if converted := list(self._converted.values()):
            more = f", and {len(converted) - 1} more" if len(converted) > 1 else ""
            self._call.warn(f"casting {converted[0]}{more}")

    def _is_handed(self, target: int) -> bool:
        """Whether this node of the state goes to some object's load_state_dict."""
        nodes = self._result.tree.nodes
        if nodes[target].is_lent:
            return True
        while nodes[target].parent > 0:
            target = nodes[target].parent
        return nodes[target].parent == 0 and nodes[target].key in self._options.handed_keys

    def _check_replaced_tensors(self) -> list[ResultNode]:
        """Raises if a tensor of the caller's would be replaced in its container, and not filled.

        Whoever else holds that tensor would keep the old values. A sparse tensor is saved as a
        value and so is always replaced; its leaf is returned, to be copied into after the read.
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
                    # jax.eval_shape describes a Python number as a tensor with a weak type.
                    if getattr(target.content, "weak_type", False):
                        continue
                    self._allow_number(leaf, target.content)
        return sparse

    def _allow_number(self, leaf: ResultNode, tensor: Any) -> None:
        """Raises unless a saved scalar replaces a tensor of one element, as stock DCP allows."""
        finding = f"it is of type {type(leaf.content).__name__} in the checkpoint but a tensor here"
        is_scalar = leaf.content is None or isinstance(leaf.content, (numbers.Number, str))
        if (
            not is_scalar
            or math.prod(tensor.shape) != 1
            or self._options.policy.refuses_doubtful_loads
        ):
            raise MismatchError(
                f"{finding}, which would not be loaded; put None here to receive what was saved"
            )
        self._call.warn(
            f"'{self._result.name(leaf)}': {finding}; it replaces the tensor, which keeps its value"
        )

    def _copy_sparse(self, leaf: ResultNode) -> None:
        from shardkeep._adapters.torch.tensors import copy_sparse_into

        target = self._result.tree.nodes[leaf.target].content
        with self._naming(leaf):
            copy_sparse_into(target, leaf.content)
        leaf.content = target

    def _plan_framework_cast(self, source: int, array: Array) -> None:
        """Plans a plain read, after which torch converts to another dtype, as in stock DCP."""
        stored = self._checkpoint.describe(source)[0]
        if array.dtype in (stored, "") or array.framework != "torch":
            self._reads.append((source, array))
            return
        from shardkeep._adapters.torch.delivered import cast_by_torch

        self._reads += [(source, part) for part in cast_by_torch(array, stored)]

    def _check_class_change(self, key: str, stored: str, wanted: str) -> None:
        """Raises unless the load may convert a tensor from the stored class to the wanted one."""
        policy = self._options.policy
        if self._options.cast:
            return
        if policy.refuses_doubtful_loads or not policy.framework_casts:
            way_out = (
                "install(strict=True) allows no cast"
                if policy.refuses_doubtful_loads
                else "pass cast=True to convert it"
            )
            raise MismatchError(
                f"it is a {stored} in the checkpoint but a {wanted} here; {way_out}"
            )
        self._converted[key] = f"'{key}' from {stored} to {wanted}"

    def _naming(self, node: ResultNode) -> Any:
        return naming(functools.partial(self._result.name, node))

    def _pickle_read(
        self, leaf: ResultNode, piece: int, take: Callable[..., None], *arguments: Any
    ) -> PickleRead:
        """The read of one piece of a leaf. `take` gets the decoded object, and `arguments`."""

        def decode(item: bytes) -> None:
            with self._naming(leaf):
                take(self._decoder.decode(item, on_host=leaf.kind is Kind.TENSOR), *arguments)

        return leaf.array, piece, decode

    def _new_tensor(self, leaf: ResultNode, *, is_plain: bool = False) -> Array:
        """Makes an empty tensor the content of the leaf, and returns its memory."""
        dtype, shape = self._checkpoint.describe(leaf.array)
        moment = self._moments.get(leaf.number)
        try:
            leaf.content, array = allocate(leaf.type, dtype, shape, moment, is_plain=is_plain)
        except CheckpointError as error:
            raise about(self._result.name(leaf), error) from None
        return array

    def _plan_subclass(self, leaf: ResultNode, array: Array, overlaps: list[Overlap]) -> None:
        """Plans a tensor that is a subclass of torch.Tensor in the checkpoint, or here, or both."""
        if importlib.util.find_spec("torch") is None:
            raise UnsupportedError("it was saved as a subclass of torch.Tensor; install torch")
        from shardkeep._adapters.torch import layouts
        from shardkeep._optimizers import moments

        convert = functools.partial(self._check_class_change, self._result.name(leaf))
        moment = self._moments.get(leaf.number)
        if leaf.in_place:
            self._plan_into_shards(leaf, array, overlaps, convert)
        elif moment is not None and moments.is_torchao(moment):
            # torchao's optimizers quantize a shard or not by its size, and work with either.
            if not overlaps or not all(overlap.is_opaque for overlap in overlaps):
                array = self._new_tensor(leaf, is_plain=True)
            self._plan_into_shards(leaf, array, overlaps, lambda *_: None)
        elif array.is_subclass:
            self._plan_into_shards(leaf, array, overlaps, convert)
        elif moment is None or (len(overlaps) == 1 and not layouts.is_dtensor(leaf.content)):
            self._plan_as_pieces(leaf, array, overlaps)
        else:
            raise MismatchError(
                "it was saved in shards of a tensor subclass, which only the optimizer can make; "
                "let it take a step before the load"
            )

    def _plan_into_shards(
        self,
        leaf: ResultNode,
        array: Array,
        overlaps: list[Overlap],
        convert: Callable[[str, str], None],
    ) -> None:
        """Plans to fill the shards of `array`. `convert` hears of each change of class."""
        from shardkeep._adapters.torch import subclass
        from shardkeep._adapters.torch.arrays import TorchArray

        shards = [array.part(shard, box) for shard, box in enumerate(array.boxes)]
        classes = set().union(*map(subclass.classes_in, shards))
        self._decoder.admit(classes)
        plain = [
            (one.part[0], array.part(one.shard, one.part)) for one in overlaps if not one.is_opaque
        ]
        if classes and (plain or not overlaps) and any(shard.numel() for shard in shards):
            convert("plain tensor", type(shards[0]).__name__)
        if plain or not overlaps:
            rest = TorchArray(shards[0].dtype, array.shape, plain) if overlaps else array
            self._reads.append((leaf.array, rest))
        receiver = subclass.Receiver(array, convert)
        for shard, piece, piece_box, box, is_opaque in overlaps:
            if is_opaque:
                self._checks.append(
                    self._pickle_read(leaf, piece, receiver.check, shard, piece_box, box)
                )
                self._fills.append(
                    self._pickle_read(leaf, piece, receiver.fill, shard, piece_box, box)
                )

    def _plan_as_pieces(self, leaf: ResultNode, array: Array, overlaps: list[Overlap]) -> None:
        """Plans to return the stored pieces as they are, since only a subclass could join them."""
        from shardkeep._adapters.torch import subclass
        from shardkeep._adapters.torch.arrays import TorchArray

        dtype = leaf.content.dtype
        plain = [
            (one.part[0], leaf.content.new_empty(one.part[1]))
            for one in overlaps
            if not one.is_opaque
        ]
        self._reads.append((leaf.array, TorchArray(dtype, array.shape, plain)))
        sharded = leaf.content = Sharded(tuple(array.shape), plain)

        def take(piece: Any, box: Any) -> None:
            subclass.require_tensor(piece, box)
            sharded.pieces.append((tuple(box[0]), piece))
            leaf.content = piece if len(overlaps) == 1 else sharded

        # These pieces fill no tensor of the caller's, so the first pass is the only one.
        for one in overlaps:
            if one.is_opaque:
                self._checks.append(self._pickle_read(leaf, one.piece, take, one.piece_box))


def _is_sparse(thing: Any) -> bool:
    return "sparse" in str(getattr(thing, "layout", "")) and hasattr(thing, "is_sparse")


def _require_like_sparse(target: Any, loaded: Any) -> None:
    """Raises unless what was loaded has the layout, dtype and shape of the sparse target."""

    def describe(thing: Any) -> str:
        if not _is_sparse(thing):
            return "no sparse tensor"
        return f"{thing.layout} of {thing.dtype} and shape {tuple(thing.shape)}"

    if describe(loaded) != describe(target):
        raise MismatchError(
            f"it is {describe(loaded)} in the checkpoint but {describe(target)} here; make it as "
            "it was made then"
        )
