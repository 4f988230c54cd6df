"""Turns the tree that the core has matched into the objects that a load returns."""

import copy
from collections import defaultdict
from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any

from shardkeep import _core
from shardkeep._core import Fit, Kind
from shardkeep._errors import about, naming
from shardkeep._runtime.garbage_collection import collector_paused
from shardkeep._tree import containers, nnx
from shardkeep._tree.decoder import Decoder
from shardkeep._tree.markers import PerRank
from shardkeep._tree.tree import NONE, Node, Tree


@dataclass(slots=True)
class ResultNode:
    number: int
    parent: int
    key: Any
    kind: Kind
    type: str
    array: int
    target: int
    in_place: bool
    # The node of the saved tree that it comes from.
    saved: int
    # For a leaf that is not filled in place, what was read.
    content: Any = None

    @property
    def is_kept(self) -> bool:
        """Whether the load leaves all of it as it is."""
        return self.kind is Kind.VALUE and self.array == NONE


class Result:
    @collector_paused()
    def __init__(self, nodes: list["_core._ResultNode"], tree: Tree, decoder: Decoder) -> None:
        self.tree = tree
        self._decoder = decoder
        self.nodes = [ResultNode(number, *node) for number, node in enumerate(nodes)]
        self._children: defaultdict[int, list[ResultNode]] = defaultdict(list)
        self._updated: set[int] = set()
        # The optimizers of lazy modules, whose parameters first have to get their shapes.
        self._last_restores: list[tuple[ResultNode, Any]] = []
        # By the given record: where it was first met, and what it became there.
        self._remade: dict[int, tuple[ResultNode, Any]] = {}
        targets = tree.nodes
        for node in self.nodes[1:]:
            self._children[node.parent].append(node)
            if node.target != NONE and targets[node.target].encoded_key == node.key:
                node.key = targets[node.target].key
                continue
            key, node.key = node.key, node.key if isinstance(node.key, str) else node.key[1]
            try:
                node.key = containers.decode_key(key, decoder)
            except Exception as error:
                raise about(self.name(node), error) from error

    def name(self, node: ResultNode) -> str:
        return containers.dotted_name(self.nodes, node.number)

    def leaves(self, kind: Kind) -> list[ResultNode]:
        """Those that are to be read."""
        return [node for node in self.nodes if node.kind is kind and node.array != NONE]

    def children(self, node: ResultNode) -> list[ResultNode]:
        return self._children.get(node.number, [])

    def tensors_below(self, node: ResultNode) -> list[ResultNode]:
        """Those that are to be read, at any depth."""
        if node.kind is Kind.TENSOR:
            return [node] if node.array != NONE else []
        return [leaf for child in self.children(node) for leaf in self.tensors_below(child)]

    def build(self) -> Any:
        """Updates containers and Stateful objects. All leaves must have been read."""
        state = self._build(self.nodes[0], self.tree.is_abstract)
        for node, built in self._last_restores:
            self._restore(node, built)
        return state

    def _arrays_in(self, node: ResultNode) -> list[int]:
        below = self._children.get(node.number, ())
        return [node.array, *(array for child in below for array in self._arrays_in(child))]

    def _build_children(self, node: ResultNode, copies: bool) -> dict[Any, Any]:
        items = {}
        targets, tensor = self.tree.nodes, Kind.TENSOR
        for child in self._children.get(node.number, ()):
            if child.kind is tensor and child.in_place and targets[child.target].restore is None:
                items[child.key] = targets[child.target].content  # by far the commonest
            else:
                items[child.key] = self._build(child, copies)
        return items

    def _build(self, node: ResultNode, copies: bool) -> Any:
        """With `copies`, the given containers stay as they are."""
        target = None if node.target == NONE else self.tree.nodes[node.target]
        record = target.record if target and node.in_place and not node.is_kept else None
        items = self._build_children(node, copies or record is not None)
        if record is not None:
            built = record.remake([items.get(key, old) for key, old in record.fields.items()])
            # One object in two places, as a tied weight of NNX, stays one if it was saved as one.
            assert target is not None
            first, remade = self._remade.setdefault(id(target.content), (node, built))
            if first is not node and self._arrays_in(first) == self._arrays_in(node):
                built = remade
            if self._is_updated_in_place(target):
                with naming(lambda: self.name(node)):
                    nnx.update(target.content, built)
                built = target.content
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

    def _restore(self, node: ResultNode, state: Any) -> None:
        restore = self.tree.nodes[node.target].restore
        assert restore is not None
        try:
            restore(state)
        except Exception as error:
            raise about(self.name(node), error) from error

    def _is_updated_in_place(self, target: Node) -> bool:
        """Whether it is a mutable NNX object, and not within another, whose update covers it."""
        if self.tree.is_abstract or not nnx.is_mutable(target.content):
            return False
        while target.parent != NONE:
            target = self.tree.nodes[target.parent]
            if nnx.is_mutable(target.content):
                return False
        return True


def _update(content: Any, kind: Kind, items: dict[Any, Any], fit: Fit, *, in_a_copy: bool) -> Any:
    """`content` with these items: itself, if it can and may be changed."""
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
