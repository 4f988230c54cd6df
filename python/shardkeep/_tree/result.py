"""Turns the tree that the core has matched into the objects that a load returns."""

import copy
from collections import defaultdict
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from shardkeep._core import Fit, Kind
from shardkeep._errors import about, naming
from shardkeep._runtime.garbage_collection import collector_paused
from shardkeep._tree import containers, nnx
from shardkeep._tree.containers import EncodedKey
from shardkeep._tree.decoder import Decoder
from shardkeep._tree.markers import PerRank
from shardkeep._tree.records import Record
from shardkeep._tree.tree import NONE, Node, Tree

# A node as the core returns it: the fields of ResultNode from `parent` to `saved`.
CoreResultNode: TypeAlias = tuple[int, EncodedKey, Kind, str, int, int, bool, int]


@dataclass(slots=True)
class ResultNode:
    """One place in the state that a load returns. NONE stands for any number that is absent."""

    number: int
    parent: int
    key: Any
    kind: Kind
    # A tensor's framework, or a container's class.
    type: str
    # The stored array to read.
    array: int
    # The node of the caller's tree that stands at this place.
    target: int
    # Whether the target's own object is filled. Otherwise a new object replaces it.
    in_place: bool
    # The node of the saved tree that it comes from.
    saved: int
    # For a leaf that is not filled in place, what was read.
    content: Any = None

    @property
    def is_kept(self) -> bool:
        """Whether the load leaves the target, and all below that, as it is."""
        return self.kind is Kind.VALUE and self.array == NONE


class Result:
    """The state that a load returns, from its match to its objects.

    The caller reads the `leaves`, and then calls `build`. The constructor unpickles the keys, and
    changes nothing in the caller's state. Nothing here is collective, unless a load_state_dict is.
    """

    @collector_paused()
    def __init__(self, nodes: Sequence[CoreResultNode], tree: Tree, decoder: Decoder) -> None:
        self.tree = tree
        self._decoder = decoder
        self.nodes = [ResultNode(number, *node) for number, node in enumerate(nodes)]
        self._children: defaultdict[int, list[ResultNode]] = defaultdict(list)
        # The ids of the caller's containers that have been updated.
        self._updated: set[int] = set()
        # The optimizers of lazy modules, whose parameters first have to get their shapes.
        self._last_restores: list[tuple[ResultNode, Any]] = []
        # By the id of a record of the caller's: where it was first met, and what it became there.
        self._remade: dict[int, tuple[ResultNode, Any]] = {}
        targets = tree.nodes
        for node in self.nodes[1:]:
            self._children[node.parent].append(node)
            if node.target != NONE and targets[node.target].encoded_key == node.key:
                node.key = targets[node.target].key
                continue
            # The key's text stands in for it meanwhile, so that an error can name the node.
            key, node.key = node.key, node.key if isinstance(node.key, str) else node.key[1]
            try:
                node.key = containers.decode_key(key, decoder)
            except Exception as error:
                raise about(self.name(node), error) from error

    def name(self, node: ResultNode) -> str:
        return containers.dotted_name(self.nodes, node.number)

    def leaves(self, kind: Kind) -> list[ResultNode]:
        """The nodes of this kind that are to be read."""
        return [node for node in self.nodes if node.kind is kind and node.array != NONE]

    def children(self, node: ResultNode) -> list[ResultNode]:
        return self._children.get(node.number, [])

    def tensors_below(self, node: ResultNode) -> list[ResultNode]:
        """The tensors at or below a node that are to be read."""
        if node.kind is Kind.TENSOR:
            return [node] if node.array != NONE else []
        return [leaf for child in self.children(node) for leaf in self.tensors_below(child)]

    def build(self) -> Any:
        """Updates the caller's containers, restores its Stateful objects, and returns the state.

        All leaves must have been read. If this fails, the state may be partly restored.
        """
        state = self._build(self.nodes[0], copies=self.tree.is_abstract)
        for node, built in self._last_restores:
            self._restore(node, built)
        return state

    def _arrays_in(self, node: ResultNode) -> list[int]:
        """The stored arrays of a subtree, which are equal for subtrees that were saved as one."""
        below = self._children.get(node.number, ())
        return [node.array, *(array for child in below for array in self._arrays_in(child))]

    def _build_children(self, node: ResultNode, copies: bool) -> dict[Any, Any]:
        """The objects for a node's children, by key."""
        items = {}
        targets, tensor = self.tree.nodes, Kind.TENSOR
        for child in self._children.get(node.number, ()):
            if child.kind is tensor and child.in_place and targets[child.target].restore is None:
                items[child.key] = targets[child.target].content  # by far the commonest
            else:
                items[child.key] = self._build(child, copies)
        return items

    def _build(self, node: ResultNode, copies: bool) -> Any:
        """The object for a node. With `copies`, the caller's containers stay as they are."""
        target = None if node.target == NONE else self.tree.nodes[node.target]
        record = target.record if target and node.in_place and not node.is_kept else None
        items = self._build_children(node, copies or record is not None)
        if record is not None:
            built = self._build_record(node, record, items)
        elif target is not None and node.in_place:
            built = target.content
            if node.kind not in (Kind.TENSOR, Kind.VALUE):
                # What a state_dict() lends may be the object's live state, and a container that
                # stands in two places may have two different things to become.
                is_shared = copies or target.is_lent or id(built) in self._updated
                self._updated.add(id(built))
                built = _update(built, node.kind, items, target.fit, in_a_copy=is_shared)
        elif node.kind is Kind.PER_RANK:
            built = PerRank(*items.values())
        elif node.kind in (Kind.TENSOR, Kind.VALUE):
            built = node.content
        else:
            built = containers.build(node.kind, node.type, items, self._decoder)

        if target is None or target.restore is None:
            return built
        if node.is_kept:
            return target.stateful
        live = self.tree.optimizers.get(node.target)
        if live is not None and live.has_lazy_parameters:
            self._last_restores.append((node, built))
        else:
            self._restore(node, built)
        return target.stateful

    def _build_record(self, node: ResultNode, record: Record, items: dict[Any, Any]) -> Any:
        """A new record like the target's, or the target itself if that is a mutable NNX object."""
        target = self.tree.nodes[node.target]
        built = record.remake([items.get(key, old) for key, old in record.fields.items()])
        # One object in two places, as a tied weight of NNX, stays one if it was saved as one.
        first, remade = self._remade.setdefault(id(target.content), (node, built))
        if first is not node and self._arrays_in(first) == self._arrays_in(node):
            built = remade
        if not self._is_updated_in_place(target):
            return built
        with naming(lambda: self.name(node)):
            nnx.update(target.content, built)
        return target.content

    def _restore(self, node: ResultNode, state: Any) -> None:
        """Hands a Stateful object its state."""
        restore = self.tree.nodes[node.target].restore
        assert restore is not None
        try:
            restore(state)
        except Exception as error:
            raise about(self.name(node), error) from error

    def _is_updated_in_place(self, target: Node) -> bool:
        """Whether a node is an outermost NNX object, whose update covers those within it."""
        if self.tree.is_abstract or not nnx.is_mutable(target.content):
            return False
        while target.parent != NONE:
            target = self.tree.nodes[target.parent]
            if nnx.is_mutable(target.content):
                return False
        return True


def _update(content: Any, kind: Kind, items: dict[Any, Any], fit: Fit, *, in_a_copy: bool) -> Any:
    """A container with these items: `content` itself, unless it is immutable or `in_a_copy`."""
    if kind is Kind.TUPLE or (kind is Kind.MAPPING and not isinstance(content, MutableMapping)):
        return containers.remake(type(content), kind, items)
    if in_a_copy:
        content = copy.copy(content)
    if kind is Kind.PER_RANK:
        (content.value,) = items.values()
    elif kind is Kind.LIST:
        content[:] = containers.remake(list, kind, items)
    else:
        if fit in (Fit.FOLLOWS, Fit.REPLACED):
            content.clear()
        for key, item in items.items():
            if key not in content or content[key] is not item:
                content[key] = item
    return content
