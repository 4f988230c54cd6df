"""Containers with fixed fields: named tuples, and classes that are registered as JAX pytrees.

They are saved as mappings of their fields. A load makes a new one like the one that it was given.
"""

import collections
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from shardkeep._errors import UnsupportedError

_BUILT_IN = frozenset(
    {dict, list, tuple, type(None), collections.OrderedDict, collections.defaultdict}
)


class Record(NamedTuple):
    """One such container, taken apart."""

    fields: dict[Any, Any]
    # Makes another like it, from new values for the fields, in their order.
    remake: Callable[[list[Any]], Any]


def is_named_tuple(thing: Any) -> bool:
    return isinstance(thing, tuple) and hasattr(thing, "_fields") and hasattr(thing, "_make")


def of_named_tuple(thing: Any) -> Record:
    return Record(dict(zip(thing._fields, thing, strict=True)), thing._make)


def of_pytree(thing: Any) -> Record | None:
    """The children of a registered pytree, one level down. None for any other object."""
    trees = sys.modules.get("jax.tree_util")
    if trees is None or type(thing) in _BUILT_IN or is_named_tuple(thing):
        return None
    children, structure = trees.tree_flatten_with_path(thing, lambda child: child is not thing)
    if children and not children[0][0]:
        return None  # to JAX it is a leaf
    if isinstance(thing, Mapping) and all(
        isinstance(path[0], trees.FlattenedIndexKey) for path, _ in children
    ):
        return None  # its own keys are safer than positions
    fields = {_key_of(path[0]): child for path, child in children}
    if len(fields) < len(children):
        raise UnsupportedError(f"two children of a {type(thing).__name__} have the same key")
    return Record(fields, structure.unflatten)


def _key_of(entry: Any) -> Any:
    """The key, attribute name or index in one entry of a JAX key path."""
    names = [name for name in ("key", "name", "idx") if hasattr(entry, name)]
    return getattr(entry, names[0]) if names else str(entry)
