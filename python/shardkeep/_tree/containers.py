"""The keys and classes of containers, as the manifest records them."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from shardkeep._core import KeyKind, Kind
from shardkeep._errors import printable
from shardkeep._tree import records, values
from shardkeep._tree.decoder import Decoder

# A key as the core has it. A str is itself. Any other is its kind, its str(), and for the kind
# PICKLED its pickle in hexadecimal.
EncodedKey: TypeAlias = str | tuple[KeyKind, str, str]

_NAMED_TUPLE = "named tuple"
# The default factories that a defaultdict gets back.
_FACTORIES = (bool, dict, float, int, list, set, str, tuple)
# The mappings that come back as their own class without allow=.
_MAPPINGS: dict[str, Callable[[], Any]] = {
    "collections.OrderedDict": collections.OrderedDict,
    "collections.Counter": collections.Counter,
    "collections.defaultdict": collections.defaultdict,
}


class _Node(Protocol):
    """A node of a Tree or of a Result."""

    parent: int
    key: Any
    kind: Kind
    content: Any


class _TreeNode(_Node, Protocol):
    """A node of a Tree."""

    record: records.Record | None


def encode_key(key: Any) -> tuple[EncodedKey, list[str]]:
    """The key for the core, and the classes in it that a load refuses by default."""
    if type(key) is str and (key.isascii() or printable(key) == key):
        return key, []
    if type(key) is int and abs(key) < 2**63:
        return (KeyKind.INTEGER, str(key), ""), []
    pickle, refused = values.encode_key(key)
    return (KeyKind.PICKLED, printable(str(key)), pickle.hex()), refused


def decode_key(key: EncodedKey, decoder: Decoder) -> Any:
    """The inverse of encode_key(). Raises UntrustedError for a class that is not allowed."""
    if isinstance(key, str):
        return key
    kind, text, pickle = key
    if kind is KeyKind.PICKLED:
        return decoder.unpickle(bytes.fromhex(pickle))
    return int(text)


def type_name(node: _TreeNode) -> str:
    """The class of a container as the manifest records it: "module.Class", or "module.Class[hint]".

    The name is empty for a dict, a list, a tuple, a pytree, a value and a PerRank.
    """
    kind = type(node.content)
    if node.kind in (Kind.VALUE, Kind.PER_RANK) or kind in (dict, list, tuple):
        return ""
    name = f"{kind.__module__}.{kind.__qualname__}"
    if node.record:  # only JAX can make a pytree, and only from one like it
        return f"{name}[{_NAMED_TUPLE}]" if records.is_named_tuple(node.content) else ""
    if kind is collections.defaultdict and node.content.default_factory in _FACTORIES:
        return f"{name}[{node.content.default_factory.__name__}]"
    return name


def build(kind: Kind, name: str, items: dict[Any, Any], decoder: Decoder) -> Any:
    """A container of the named class if that is allowed, and otherwise of its built-in base."""
    name, _, factory = name.removesuffix("]").partition("[")
    if kind is Kind.MAPPING and factory == _NAMED_TUPLE:
        return _named_tuple(decoder.container_class(name, tuple), items)
    if kind is not Kind.MAPPING or name not in _MAPPINGS:
        base = {Kind.MAPPING: dict, Kind.LIST: list, Kind.TUPLE: tuple}[kind]
        return remake(decoder.container_class(name, base), kind, items)
    mapping = _MAPPINGS[name]()
    if factory:
        mapping.default_factory = {known.__name__: known for known in _FACTORIES}.get(factory)
    for key, item in items.items():
        mapping[key] = item
    return mapping


def _named_tuple(known: Any, items: dict[Any, Any]) -> Any:
    """A named tuple of the class `known` if that has these fields, and otherwise of a new class."""
    if set(getattr(known, "_fields", [None])) == set(items):
        return known._make(items[field] for field in known._fields)
    make_class: Any = collections.namedtuple
    return make_class("NamedTuple", list(map(str, items)), rename=True)._make(items.values())


def remake(container_type: Any, kind: Kind, items: dict[Any, Any]) -> Any:
    """A container of this class, from its items by key or by index."""
    if kind is Kind.MAPPING:
        return container_type(items)
    # A list by rank has holes where a rank saved nothing.
    elements = [items.get(index) for index in range(max(items, default=-1) + 1)]
    return container_type(elements)


def dotted_name(nodes: Sequence[_Node], number: int, root: str = "state") -> str:
    """The keys that lead to a node, joined by dots.

    The core's dotted_name() gives the same names, but needs a whole tree of its own nodes. This one
    also works while a state is being flattened, and costs only the node's depth.
    """
    keys = []
    while (parent := nodes[number].parent) >= 0:
        if nodes[parent].kind is not Kind.PER_RANK:
            keys.append(str(nodes[number].key))
        number = parent
    return ".".join(reversed(keys)) if keys else root
