"""Decides what each object of a state is: Stateful, a tensor, a container, or a value."""

import functools
import sys
from collections.abc import Mapping
from typing import Any

from shardkeep import _core
from shardkeep._core import Kind
from shardkeep._tree import generators, records
from shardkeep._tree.generators import Accessors
from shardkeep._tree.live_optimizer import is_zero, zero_state_dict
from shardkeep._tree.markers import PerRank, Sharded
from shardkeep._tree.raw_arrays import is_raw_array

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})


class TooDeepError(Exception):
    """An object lies deeper than MAX_NESTING, as it does in a container that contains itself."""


class Classifier:
    """Classifies the objects of one state, knowing the frameworks that are imported by now.

    Args:
        is_native: False for the rules of stock DCP, under which Stateful objects, NumPy arrays,
            tuples and pytrees are all values.
    """

    def __init__(self, *, is_native: bool) -> None:
        self._is_native = is_native
        frameworks = loaded_types("torch.Tensor", "jax.Array", "jax.ShapeDtypeStruct")
        self._tensor_types = (Sharded, *frameworks)
        self._plain_tensor_types = loaded_types("torch.Tensor", "torch.nn.Parameter")
        self._lazy_types = loaded_types("torch.nn.parameter.UninitializedTensorMixin")

    def accessors_of(self, thing: Any) -> Accessors | None:
        """How to get and set the state of a Stateful object. None for any other."""
        if (
            type(thing) in _SCALARS
            or not self._is_native
            or isinstance(thing, (type, *self._tensor_types))
        ):
            return None
        if is_zero(thing):
            return Accessors(get=lambda: zero_state_dict(thing), set=thing.load_state_dict)
        get, put = getattr(thing, "state_dict", None), getattr(thing, "load_state_dict", None)
        if callable(get) and callable(put):
            return Accessors(get=get, set=put)
        return generators.accessors_of(thing)

    def record_of(self, thing: Any, depth: int) -> records.Record | None:
        """The fields of a pytree, or of a named tuple that is no value. Raises TooDeepError."""
        if depth >= _core.MAX_NESTING:
            raise TooDeepError
        if not self._is_native or type(thing) in _SCALARS or self._is_tensor(thing):
            return None
        if records.is_named_tuple(thing) and self._must_enter(thing, depth, for_mappings=False):
            return records.of_named_tuple(thing)
        return records.of_pytree(thing)

    def kind_of(self, thing: Any, depth: int) -> Kind:
        """The kind of node for an object that is no record. Raises TooDeepError."""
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

    def _is_tensor(self, thing: Any) -> bool:
        if isinstance(thing, self._tensor_types):
            return isinstance(thing, Sharded) or not self._is_pickled_tensor(thing)
        if self._is_native and is_raw_array(thing):
            return True
        # Any class may describe its shards to DCP through this method.
        return type(thing) not in _SCALARS and hasattr(type(thing), "__create_write_items__")

    def _is_pickled_tensor(self, tensor: Any) -> bool:
        """Whether a tensor is no box of elements, and so is a value: lazy, sparse or quantized."""
        return (
            isinstance(tensor, self._lazy_types)
            or (type(tensor) in self._plain_tensor_types and "sparse" in str(tensor.layout))
            or is_quantized(getattr(tensor, "dtype", None))
        )

    def _must_enter(self, thing: Any, depth: int, *, for_mappings: bool) -> bool:
        """Whether `thing` is, or holds, what cannot be pickled as part of a value.

        With `for_mappings`, any mapping counts, because DCP flattens a list that holds one.
        """
        if depth >= _core.MAX_NESTING:
            raise TooDeepError
        if self._is_native and records.of_pytree(thing):
            return True
        if isinstance(thing, Mapping):
            if for_mappings:
                return True
            thing = thing.values()
        elif isinstance(thing, tuple):
            if not self._is_native:
                return False
            if len(thing) == 0:  # as a value, Optax's EmptyState would load only with allow=
                return records.is_named_tuple(thing)
            for_mappings = False
        elif not isinstance(thing, list):
            return (
                self._is_tensor(thing)
                or isinstance(thing, PerRank)
                or self.accessors_of(thing) is not None
            )
        return not _SCALARS.issuperset(map(type, thing)) and any(
            self._must_enter(item, depth + 1, for_mappings=for_mappings) for item in thing
        )


@functools.cache
def is_quantized(dtype: Any) -> bool:
    """Whether a dtype is one of torch's whose elements mean nothing without the tensor's scales."""
    return str(dtype).startswith(("torch.qint", "torch.quint"))


def loaded_types(*names: str) -> tuple[type, ...]:
    """The classes with these dotted names, of the modules that the program has imported."""
    found = (getattr(sys.modules.get(m), n, None) for m, _, n in (x.rpartition(".") for x in names))
    return tuple(kind for kind in found if kind is not None)
