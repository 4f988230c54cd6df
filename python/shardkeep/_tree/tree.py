"""Flattens a state into a list of nodes, and decides what a load may do to each: its Fit.

A node is a tensor, a value (anything that is pickled), a container or a PerRank marker. A Stateful
object has no node of its own kind: its node is that of what its state_dict() gives.
"""

import enum
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardkeep import _core
from shardkeep._core import Fit, Kind
from shardkeep._errors import UnsupportedError, about
from shardkeep._runtime.garbage_collection import collector_paused
from shardkeep._tree import containers, records
from shardkeep._tree.classify import Classifier, TooDeepError, is_quantized, loaded_types
from shardkeep._tree.containers import EncodedKey
from shardkeep._tree.live_optimizer import LiveOptimizer
from shardkeep._tree.markers import Sharded

# In place of the number of a node or of an array. The core's kNone.
NONE = -1
_USUAL_TENSORS = ("torch.Tensor", "torch.nn.Parameter", "torch.distributed.tensor.DTensor")


class Dialect(enum.Enum):
    """Whose rules a state is flattened by."""

    NATIVE = enum.auto()
    # Stock DCP's: NumPy arrays and tuples are values, and so are Stateful objects.
    DCP = enum.auto()
    # The rules of torch_xla's planner, which are DCP's but for Tree._apply_xla_rules().
    XLA = enum.auto()


@dataclass(slots=True)
class Node:
    """One place in a state, and the object that is there."""

    parent: int
    key: Any
    encoded_key: EncodedKey
    kind: Kind
    # The object itself, or what its state_dict() gave.
    content: Any
    # Whether `content` is the state of a Stateful object, or lies within such a state. It may then
    # be the object's live data, which only its load_state_dict may replace.
    is_lent: bool = False
    fit: Fit = Fit.EXACT
    # The Stateful object that gave `content`, and the function that hands it a loaded state.
    stateful: Any = None
    restore: Callable[[Any], object] | None = None
    # The fields of `content`, if that is a named tuple or a pytree.
    record: records.Record | None = None
    # Whether no tensor or PerRank lies at or below this node.
    is_plain: bool = False
    # Whether it is plain, and also has no record, nor any Stateful object below it.
    is_data: bool = False
    # For torch_xla's planner: see Tree._apply_xla_rules().
    plain_copy: Any = None
    is_also_whole: bool = False


class Tree:
    """A state as a list of nodes, each after its parent. A node's number is its place in the list.

    The constructor calls state_dict() on each Stateful object. It is not collective, unless those
    calls are. Its errors name the key at fault.

    Attributes:
        dialect: The dialect that the state was flattened by.
        statefuls: The nodes of all Stateful objects.
        modules: The nodes of torch modules.
        optimizers: The torch optimizers, by node. Such a node has no children until `fill_in` is
            called, as the parameters get their names from the rest of the tree.
        expanded: In DCP's calls, the Stateful objects whose state stands at some nodes.
        notes: For a save, what the manifest is to note of some nodes.
        refused_in_keys: The classes in keys that a load refuses by default, each with the node of a
            container that has such a key.
        is_abstract: Whether the state only describes arrays, as jax.eval_shape's result does. A
            load then leaves it as it is, for use again.
    """

    @collector_paused()
    def __init__(self, state: Any, dialect: Dialect) -> None:
        self.nodes: list[Node] = []
        self.dialect = dialect
        self.statefuls: list[int] = []
        self.modules: list[int] = []
        self.optimizers: dict[int, LiveOptimizer] = {}
        self.expanded: dict[int, Any] = {}
        self.notes: dict[int, str] = {}
        self.refused_in_keys: dict[str, int] = {}
        self.is_abstract = False
        self._classifier = Classifier(is_native=dialect is Dialect.NATIVE)
        self._abstract_types = loaded_types("jax.ShapeDtypeStruct")
        self._module_types = loaded_types("torch.nn.Module")
        self._usual_tensor_types = frozenset(loaded_types(*_USUAL_TENSORS))
        self._strided = getattr(sys.modules.get("torch"), "strided", None)
        self._add(state, parent=NONE, key="", encoded_key="", depth=0, grows=False)

    @classmethod
    def empty(cls) -> "Tree":
        """A tree without nodes, with which a load asks for the whole checkpoint."""
        tree = cls(None, Dialect.NATIVE)
        tree.nodes.clear()
        return tree

    @classmethod
    def of_leaves(cls, leaves: Iterable[tuple[Sequence[str | int], Any]]) -> "Tree":
        """The tree of Sharded tensors and values at these paths. A number is a place in a list."""
        tree = cls({}, Dialect.DCP)
        numbers: dict[tuple[str | int, ...], int] = {(): 0}
        for path, leaf in leaves:
            for depth, key in enumerate(path):
                if numbers.setdefault(tuple(path[: depth + 1]), len(tree.nodes)) < len(tree.nodes):
                    continue
                if depth + 1 == len(path):
                    kind, content = Kind.TENSOR if isinstance(leaf, Sharded) else Kind.VALUE, leaf
                else:
                    is_list = isinstance(path[depth + 1], int)
                    kind, content = (Kind.LIST, []) if is_list else (Kind.MAPPING, {})
                parent = numbers[tuple(path[:depth])]
                tree.nodes.append(Node(parent, key, containers.encode_key(key)[0], kind, content))
        return tree

    def note_expanded(self, objects: Mapping[Any, Any]) -> None:
        """Fills `expanded`, from Stateful objects by their keys at the top level."""
        for number in self.children_of([0])[0] if objects else ():
            if (key := self.nodes[number].key) in objects:
                self.expanded[number] = objects[key]

    def name(self, number: int, root: str = "state") -> str:
        """The dotted name of a node. The root itself is called `root`."""
        return containers.dotted_name(self.nodes, number, root)

    def children_of(self, parents: Iterable[int]) -> dict[int, list[int]]:
        """The children of each of these nodes, found in one pass over the tree."""
        children: dict[int, list[int]] = {parent: [] for parent in parents}
        for number, node in enumerate(self.nodes if children else ()):
            if node.parent in children:
                children[node.parent].append(number)
        return children

    def subtree(self, top: int) -> Iterator[int]:
        """A node and those that were added with it, which leaves out what was filled in later."""
        end = top + 1
        while end < len(self.nodes) and self.nodes[end].parent >= top:
            end += 1
        return iter(range(top, end))

    def other_statefuls(self) -> list[int]:
        """The nodes of the Stateful objects that are neither modules nor optimizers, in order."""
        return sorted(set(self.statefuls) - set(self.modules) - self.optimizers.keys())

    @collector_paused()
    def fill_in(self, number: int, state: Mapping[str, Any]) -> None:
        """Gives an optimizer's node this state, and the children for it."""
        node = self.nodes[number]
        node.content = state
        self._add_children(node, number, self._depth_of(number), grows=True)
        node.is_plain, node.fit = False, Fit.GROWS

    def add_child(self, parent: int, key: Any, thing: Any, fit: Fit) -> int:
        """Adds a node that the parent's content lacks, and returns its number.

        Fit.REPLACED also goes to all nodes below the new one.
        """
        number, encoded_key = len(self.nodes), self._encode_key(key, parent, set())
        self._add(thing, parent, key, encoded_key, self._depth_of(parent) + 1, grows=True)
        for node in self.nodes[number : None if fit is Fit.REPLACED else number + 1]:
            node.fit = fit
        return number

    def _depth_of(self, number: int) -> int:
        parent = self.nodes[number].parent
        return 0 if parent == NONE else 1 + self._depth_of(parent)

    def _add(
        self, thing: Any, parent: int, key: Any, encoded_key: EncodedKey, depth: int, grows: bool
    ) -> Node:
        """Adds the node for `thing`, and all below it.

        `grows` is true within the state of a Stateful object other than a module. A container there
        also takes saved keys that it lacks, and leaves it to load_state_dict to refuse them.
        """
        number = len(self.nodes)
        node = Node(parent, key, encoded_key, Kind.VALUE, thing)
        node.is_lent = parent != NONE and self.nodes[parent].is_lent
        self.nodes.append(node)
        classifier = self._classifier
        try:
            if accessors := classifier.accessors_of(thing):
                node.stateful, node.content, node.restore = thing, accessors.get(), accessors.set
                grows = node.is_lent = True
                self._note_stateful(number)
                if number in self.optimizers:
                    return node
            node.record = classifier.record_of(node.content, depth)
            node.kind = Kind.MAPPING if node.record else classifier.kind_of(node.content, depth)
        except TooDeepError:
            name = self.name(number)
            raise UnsupportedError(
                f"'{name[:80]}' contains itself, or nests more than {_core.MAX_NESTING} levels "
                "deep",
                key=name,
            ) from None
        except Exception as error:
            raise about(self.name(number), error) from error

        if node.kind is Kind.VALUE:
            node.is_plain = node.is_data = True
            node.plain_copy = node.content
            if thing is None:
                node.fit = Fit.TAKES_ALL
        elif node.kind is Kind.TENSOR:
            if node.is_lent and _is_empty_placeholder(node.content):
                node.fit = Fit.FOLLOWS
            elif grows:
                node.fit = Fit.GROWS
            if isinstance(thing, self._abstract_types):
                self.is_abstract = True
                if node.content.weak_type:  # so jax.eval_shape describes a Python number
                    node.fit = Fit.GROWS
        elif node.kind is Kind.PER_RANK:
            value = node.content.value
            self._add(value, parent=number, key="", encoded_key="", depth=depth + 1, grows=grows)
        else:
            self._add_children(node, number, depth, grows)
        return node

    def _note_stateful(self, number: int) -> None:
        """Lists a Stateful object's node. An optimizer's is left empty, to be filled in."""
        node = self.nodes[number]
        self.statefuls.append(number)
        if isinstance(node.stateful, self._module_types) and isinstance(node.content, Mapping):
            self.modules.append(number)
        elif live := LiveOptimizer.of(node.stateful, node.content):
            self.optimizers[number] = live
            node.kind, node.content = Kind.MAPPING, {}

    def _add_children(self, node: Node, number: int, depth: int, grows: bool) -> None:
        """Adds all below a container, and then decides its Fit from what it holds."""
        # A module's state dict is known by its _metadata, also within another object's state.
        is_module = isinstance(node.stateful, self._module_types) or (
            isinstance(node.content, OrderedDict) and hasattr(node.content, "_metadata")
        )
        # A module would reject keys that it lacks, but only after its tensors are filled.
        grows = grows and not is_module
        children = self._add_items(node, number, depth + 1, grows)
        node.is_plain = all(child.is_plain for child in children)
        node.is_data = not node.record and all(
            child.is_data and child.stateful is None for child in children
        )

        # The root's keys say what the caller wants, so a missing one is never just dropped.
        is_request = depth == 0 and children and node.stateful is None
        is_native = self.dialect is Dialect.NATIVE
        if is_native and node.is_data and not is_request and not is_module:
            node.fit = Fit.FOLLOWS
        elif grows and not node.record:
            node.fit = Fit.GROWS
        self._apply_xla_rules(node, children, is_root=depth == 0, is_module=is_module)

    def _apply_xla_rules(
        self, node: Node, children: list[Node], *, is_root: bool, is_module: bool
    ) -> None:
        """Holds all that a tree knows of torch_xla's planner.

        DCP flattens every container. That planner stops at the largest plain ones below the root,
        and treats each as one value. So its load replaces such a container whole. A save that it is
        to read stores each of them a second time, as a value: `is_also_whole` marks them, and
        `plain_copy` is that value, with any Stateful objects replaced by their state. Native saves
        store these copies too while torch_xla is in use, so every dialect prepares them.
        """
        if self.dialect is Dialect.XLA and node.is_data and not is_root and not is_module:
            node.fit = Fit.FOLLOWS
        if node.is_data:
            node.plain_copy = node.content
        elif node.is_plain:
            copies = {child.key: child.plain_copy for child in children}
            node.plain_copy = copies if node.kind is Kind.MAPPING else list(copies.values())
        if is_root or not node.is_plain:
            for child in children:
                child.is_also_whole = child.is_plain and child.kind is not Kind.VALUE

    def _add_items(self, node: Node, number: int, depth: int, grows: bool) -> list[Node]:
        """Adds the children of a container at `depth`, and returns them. This is the hot loop."""
        children = []
        usual_types = self._usual_tensor_types if depth < _core.MAX_NESTING else ()
        is_lent, kind, fit = node.is_lent, Kind.TENSOR, Fit.GROWS if grows else Fit.EXACT
        content = node.record.fields if node.record else node.content
        items = content.items() if node.kind is Kind.MAPPING else enumerate(content)
        pickles: set[str] = set()
        for key, thing in items:
            encoded_key = (
                key
                if type(key) is str and key.isascii()
                else self._encode_key(key, number, pickles)
            )
            # A shortcut for ordinary torch tensors, for which _add() would come to the same.
            if (
                type(thing) in usual_types
                and not is_quantized(thing.dtype)
                and thing.layout is self._strided
                and not (is_lent and _is_empty_placeholder(thing))
            ):
                child = Node(number, key, encoded_key, kind, thing, is_lent, fit)
                self.nodes.append(child)
            else:
                child = self._add(thing, number, key, encoded_key, depth, grows)
            children.append(child)
        return children

    def _encode_key(self, key: Any, parent: int, pickles: set[str]) -> EncodedKey:
        """`pickles` collects the container's pickled keys, which must differ from each other."""
        try:
            encoded, refused = containers.encode_key(key)
        except Exception as error:
            raise about(f"{self.name(parent)}.{key}", error) from error
        if not isinstance(encoded, str) and (pickle := encoded[2]):
            if pickle in pickles:
                raise UnsupportedError(
                    f"'{self.name(parent)}' has two keys that pickle alike, one of them {key}, "
                    "so a load could not tell them apart; use names or numbers as its keys"
                )
            pickles.add(pickle)
        self.refused_in_keys.update(dict.fromkeys(refused, parent))
        return encoded


def _is_empty_placeholder(tensor: Any) -> bool:
    """Whether an object's tensor has no elements, as a buffer has that is yet to fill.

    An empty shard of a larger tensor is no placeholder.
    """
    return (
        type(tensor).__name__ in ("Tensor", "ndarray")
        and not getattr(tensor, "is_nested", False)
        and 0 in tensor.shape
        and not hasattr(tensor, "global_shape")
    )
