"""Flattens a state into nodes."""

import enum
import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardkeep import _core
from shardkeep._core import Fit, Kind
from shardkeep._errors import CheckpointError, about
from shardkeep._optimizers.live import LiveOptimizer, is_zero, zero_state_dict
from shardkeep._runtime.garbage_collection import collector_paused
from shardkeep._tree import containers, generators, records
from shardkeep._tree.markers import PerRank, Sharded
from shardkeep._tree.raw_arrays import is_raw_array

NONE = -1
_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_USUAL_TENSORS = ("torch.Tensor", "torch.nn.Parameter", "torch.distributed.tensor.DTensor")


class Dialect(enum.Enum):
    NATIVE = enum.auto()
    # As stock DCP: NumPy arrays and tuples are values, and so are Stateful objects.
    DCP = enum.auto()
    # The same, but a load replaces a container without tensors whole, as torch_xla's planner does.
    XLA = enum.auto()


@dataclass(slots=True)
class Node:
    parent: int
    key: Any
    encoded_key: "_core._Key"
    kind: Kind
    # The object itself, or what its state_dict() gave.
    content: Any
    stateful: Any = None
    # Hands a Stateful object its state.
    restore: Callable[[Any], object] | None = None
    # Whether it is the state of a Stateful object, or lies within one.
    is_lent: bool = False
    fit: Fit = Fit.EXACT
    record: records.Record | None = None
    # Whether no tensor or PerRank lies in it. If so, `plain_copy` is `content` with any Stateful
    # objects replaced by their state.
    is_plain: bool = False
    plain_copy: Any = None
    # Whether it is a largest plain container: torch_xla's planner looks for those whole.
    is_also_whole: bool = False


class Tree:
    """A state as a list of nodes, each after its parent.

    Attributes:
        statefuls: The nodes of all Stateful objects.
        modules: Those of torch modules.
        optimizers: Those of torch optimizers. They have no children until `fill_in` is called, as
            their parameters get their names from the rest of the tree.
        expanded: In DCP's calls, the Stateful objects whose state stands at some nodes.
        notes: For a save, what the manifest is to note of some nodes.
    """

    @collector_paused()
    def __init__(self, state: Any, rules: Dialect) -> None:
        self.nodes: list[Node] = []
        # Classes that a load refuses by default, each with a node whose key uses it.
        self.refused_in_keys: dict[str, int] = {}
        self.rules = rules
        self.statefuls: list[int] = []
        self.modules: list[int] = []
        self.optimizers: dict[int, LiveOptimizer] = {}
        self.expanded: dict[int, Any] = {}
        self.notes: dict[int, str] = {}
        self._tensor_types: tuple[type, ...] = (
            Sharded,
            *_loaded_types("torch.Tensor", "jax.Array", "jax.ShapeDtypeStruct"),
        )
        self._abstract_types = _loaded_types("jax.ShapeDtypeStruct")
        # Whether it only describes arrays. A load then leaves it as it is, for use again.
        self.is_abstract = False
        self._usual_tensor_types = frozenset(_loaded_types(*_USUAL_TENSORS))
        self._plain_tensor_types = _loaded_types("torch.Tensor", "torch.nn.Parameter")
        self._lazy_types = _loaded_types("torch.nn.parameter.UninitializedTensorMixin")
        self._strided = getattr(sys.modules.get("torch"), "strided", None)
        self._module_types = _loaded_types("torch.nn.Module")
        self._add(state, NONE, "", "", depth=0, grows=False)

    @classmethod
    def empty(cls) -> "Tree":
        tree = cls(None, Dialect.NATIVE)
        tree.nodes.clear()
        return tree

    @classmethod
    def of_leaves(cls, leaves: Iterable[tuple[Sequence[str | int], Any]]) -> "Tree":
        """From paths, in which a number is a place in a list, to Sharded tensors and values."""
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
        """By their keys at the top level."""
        for number in self.children_of([0])[0] if objects else ():
            if (key := self.nodes[number].key) in objects:
                self.expanded[number] = objects[key]

    def name(self, number: int, root: str = "state") -> str:
        return containers.dotted_name(self.nodes, number, root)

    def children_of(self, parents: Iterable[int]) -> dict[int, list[int]]:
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

    @collector_paused()
    def fill_in(self, number: int, state: Mapping[str, Any]) -> None:
        """Gives an optimizer's node this state."""
        node = self.nodes[number]
        node.content = state
        self._add_children(node, number, self._depth_of(number), grows=True)
        node.is_plain, node.fit = False, Fit.GROWS

    def add_child(self, parent: int, key: Any, thing: Any, fit: Fit) -> int:
        """Adds a node that the parent's content lacks. Fit.REPLACED also goes to all below it."""
        number, encoded_key = len(self.nodes), self._encode_key(key, parent)
        self._add(thing, parent, key, encoded_key, self._depth_of(parent) + 1, grows=True)
        for node in self.nodes[number : None if fit is Fit.REPLACED else number + 1]:
            node.fit = fit
        return number

    def _depth_of(self, number: int) -> int:
        parent = self.nodes[number].parent
        return 0 if parent == NONE else 1 + self._depth_of(parent)

    def _add(
        self, thing: Any, parent: int, key: Any, encoded_key: "_core._Key", depth: int, grows: bool
    ) -> Node:
        number = len(self.nodes)
        is_lent = parent != NONE and self.nodes[parent].is_lent
        node = Node(parent, key, encoded_key, Kind.VALUE, thing)
        self.nodes.append(node)
        try:
            if accessors := self._accessors_of(thing):
                node.stateful, node.content, node.restore = thing, accessors.get(), accessors.set
                grows = is_lent = node.is_lent = True
                if self._note_stateful(number):
                    return node
            node.is_lent = is_lent
            node.record = self._record_of(node.content, depth)
            node.kind = Kind.MAPPING if node.record else self._kind_of(node.content, depth)
        except _TooDeepError:
            name = self.name(number)[:80]
            raise CheckpointError(
                f"'{name}' contains itself, or nests more than {_core.MAX_NESTING} levels deep"
            ) from None
        except Exception as error:
            raise about(self.name(number), error) from error

        if node.kind is Kind.VALUE:
            node.is_plain, node.plain_copy = True, node.content
            if thing is None:
                node.fit = Fit.TAKES_ALL
        elif node.kind is Kind.TENSOR:
            # An object's empty tensor is a placeholder, as in a buffer that has yet to fill.
            if is_lent and _is_empty_placeholder(node.content):
                node.fit = Fit.FOLLOWS
            elif grows:
                node.fit = Fit.GROWS
            if isinstance(thing, self._abstract_types):
                self.is_abstract = True
                if node.content.weak_type:  # so jax.eval_shape describes a Python number
                    node.fit = Fit.GROWS
        elif node.kind is Kind.PER_RANK:
            self._add(node.content.value, number, "", "", depth + 1, grows)
        else:
            self._add_children(node, number, depth, grows)
        return node

    def _note_stateful(self, number: int) -> bool:
        """Returns whether it is an optimizer, which is left to be filled in."""
        node = self.nodes[number]
        self.statefuls.append(number)
        if isinstance(node.stateful, self._module_types) and isinstance(node.content, Mapping):
            self.modules.append(number)
        elif live := LiveOptimizer.of(node.stateful, node.content):
            self.optimizers[number] = live
            node.kind, node.content = Kind.MAPPING, {}
        return number in self.optimizers

    def _add_children(self, node: Node, number: int, depth: int, grows: bool) -> None:
        # A module's state dict, also within another object's.
        is_module = isinstance(node.stateful, self._module_types) or (
            isinstance(node.content, OrderedDict) and hasattr(node.content, "_metadata")
        )
        # A module would reject keys that it lacks, but only after its tensors are filled.
        grows = grows and not is_module
        children = self._add_items(node, number, depth + 1, grows)

        node.is_plain = all(child.is_plain for child in children)
        is_data = (
            node.is_plain
            and not node.record
            and all(
                child.stateful is None and child.plain_copy is child.content for child in children
            )
        )
        if is_data:
            node.plain_copy = node.content
        elif node.is_plain:
            copies = {child.key: child.plain_copy for child in children}
            node.plain_copy = copies if node.kind is Kind.MAPPING else list(copies.values())
        if not node.is_plain or depth == 0:
            for child in children:
                child.is_also_whole = child.is_plain and child.kind is not Kind.VALUE

        # The root's keys say what the caller wants, so a missing one is never just dropped.
        is_request = depth == 0 and children and node.stateful is None
        if is_data and not is_request and not is_module and self.rules is not Dialect.DCP:
            node.fit = Fit.FOLLOWS if depth > 0 or self.rules is Dialect.NATIVE else Fit.EXACT
        elif grows and not node.record:
            node.fit = Fit.GROWS

    def _add_items(self, node: Node, number: int, depth: int, grows: bool) -> list[Node]:
        children = []
        usual_types = self._usual_tensor_types if depth < _core.MAX_NESTING else ()
        is_lent, kind, fit = node.is_lent, Kind.TENSOR, Fit.GROWS if grows else Fit.EXACT
        content = node.record.fields if node.record else node.content
        items = content.items() if node.kind is Kind.MAPPING else enumerate(content)
        for key, thing in items:
            encoded_key = (
                key if type(key) is str and key.isascii() else self._encode_key(key, number)
            )
            # A state has thousands of these, for which _add() would come to the same.
            if (
                type(thing) in usual_types
                and not _is_quantized(thing.dtype)
                and thing.layout is self._strided
                and not (is_lent and _is_empty_placeholder(thing))
            ):
                child = Node(number, key, encoded_key, kind, thing, None, None, is_lent, fit)
                self.nodes.append(child)
            else:
                child = self._add(thing, number, key, encoded_key, depth, grows)
            children.append(child)
        return children

    def _encode_key(self, key: Any, parent: int) -> "_core._Key":
        try:
            encoded, refused = containers.encode_key(key)
        except Exception as error:
            raise about(f"{self.name(parent)}.{key}", error) from error
        self.refused_in_keys.update(dict.fromkeys(refused, parent))
        return encoded

    def _accessors_of(self, thing: Any) -> generators.Accessors | None:
        """None unless it is Stateful."""
        if (
            type(thing) in _SCALARS
            or self.rules is not Dialect.NATIVE
            or isinstance(thing, (type, *self._tensor_types))
        ):
            return None
        if is_zero(thing):
            return generators.Accessors(lambda: zero_state_dict(thing), thing.load_state_dict)
        get, put = getattr(thing, "state_dict", None), getattr(thing, "load_state_dict", None)
        if callable(get) and callable(put):
            return generators.Accessors(get, put)
        return generators.accessors_of(thing)

    def is_pickled_tensor(self, thing: Any) -> bool:
        """Whether it is a torch tensor that is more than a box of elements, and so is a value."""
        if isinstance(thing, self._lazy_types):
            return True
        if type(thing) in self._plain_tensor_types and "sparse" in str(thing.layout):
            return True
        return isinstance(thing, self._tensor_types) and _is_quantized(
            getattr(thing, "dtype", None)
        )

    def _is_tensor(self, thing: Any) -> bool:
        if isinstance(thing, self._tensor_types):
            return isinstance(thing, Sharded) or not self.is_pickled_tensor(thing)
        if self.rules is Dialect.NATIVE and is_raw_array(thing):
            return True
        return type(thing) not in _SCALARS and hasattr(type(thing), "__create_write_items__")

    def _record_of(self, thing: Any, depth: int) -> records.Record | None:
        if depth >= _core.MAX_NESTING:
            raise _TooDeepError
        if self.rules is not Dialect.NATIVE or type(thing) in _SCALARS or self._is_tensor(thing):
            return None
        if records.is_named_tuple(thing) and self._must_enter(thing, depth, for_mappings=False):
            return records.of_named_tuple(thing)
        return records.of_pytree(thing)

    def _kind_of(self, thing: Any, depth: int) -> Kind:
        if self._is_tensor(thing):
            return Kind.TENSOR
        if isinstance(thing, PerRank):
            return Kind.PER_RANK
        if isinstance(thing, Mapping):
            return Kind.MAPPING
        if isinstance(thing, list) and self._must_enter(thing, depth, for_mappings=True):
            return Kind.LIST
        if isinstance(thing, tuple) and self._must_enter(thing, depth, for_mappings=False):
            return Kind.TUPLE
        return Kind.VALUE

    def _must_enter(self, thing: Any, depth: int, *, for_mappings: bool) -> bool:
        """Whether `thing` holds what cannot be part of a value. To DCP, a mapping in a list is."""
        if depth >= _core.MAX_NESTING:
            raise _TooDeepError
        if self.rules is Dialect.NATIVE and records.of_pytree(thing):
            return True
        if isinstance(thing, Mapping):
            if for_mappings:
                return True
            thing = thing.values()
        elif isinstance(thing, tuple):
            if self.rules is not Dialect.NATIVE:
                return False
            if len(thing) == 0:  # Optax's EmptyState would otherwise need leave to be unpickled
                return records.is_named_tuple(thing)
            for_mappings = False
        elif not isinstance(thing, list):
            return (
                self._is_tensor(thing)
                or isinstance(thing, PerRank)
                or self._accessors_of(thing) is not None
            )
        return not _SCALARS.issuperset(map(type, thing)) and any(
            self._must_enter(item, depth + 1, for_mappings=for_mappings) for item in thing
        )


class _TooDeepError(Exception):
    pass


@functools.cache
def _is_quantized(dtype: Any) -> bool:
    """Its elements mean nothing without its scales, so such a tensor is a value."""
    return str(dtype).startswith(("torch.qint", "torch.quint"))


def _is_empty_placeholder(tensor: Any) -> bool:
    return (
        type(tensor).__name__ in ("Tensor", "ndarray")
        and not getattr(tensor, "is_nested", False)
        and 0 in tensor.shape
        and not hasattr(tensor, "global_shape")
    )


def _loaded_types(*names: str) -> tuple[type, ...]:
    """Those of the named classes whose module the program has imported."""
    found = (getattr(sys.modules.get(m), n, None) for m, _, n in (x.rpartition(".") for x in names))
    return tuple(kind for kind in found if kind is not None)
