"""Adapters, which show the core the tensors of NumPy, torch, torch_xla and JAX.

The core knows no framework. To it a tensor is a dtype, a shape, and the shards that this rank
holds, each a box with the address of its bytes. An adapter is a function that describes one
framework's tensor in those terms, as a subclass of `Array`. A framework is imported only once a
state holds one of its tensors.

To add an adapter:

1. Write a module here with a subclass of `Array` and a function `adapt(tensor, *, for_load)`. For
   host memory it is enough to set `host` and to define `memory_of`, as numpy.py does.
2. For memory on a device, set `staged_bytes`, and define `copy_to_host`, `allocate_host` and
   `copy_to_device`. The docstring of `Array` lists what else is optional.
3. Return that function from `_adapter_for` below.
4. Add the framework's tensor class to those that `_tree/tree.py` takes for tensors. Any other
   object is pickled.
5. If a load without a target should return the framework's tensors, and not NumPy arrays, add a
   case to `allocate` below.
6. Test it in tests/python/adapters. If the framework has a distributed runtime of its own, give it
   a group in `_communication`.
"""

import functools
import operator
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from shardkeep import _core
from shardkeep._adapters import numpy as numpy_adapter
from shardkeep._adapters.base import Array, Dims, jax_key_framework
from shardkeep._adapters.stager import Stager
from shardkeep._errors import CheckpointError, UsageError, about, printable
from shardkeep._runtime.garbage_collection import collector_paused
from shardkeep._tree import containers
from shardkeep._tree.markers import Sharded
from shardkeep._tree.tree import NONE, Tree
from shardkeep._xla import hooks as xla_hooks

if TYPE_CHECKING:
    from shardkeep._optimizers.moments import Moment

__all__ = ["Array", "Stager", "adapt_tree", "allocate", "as_saved", "state_of"]


@collector_paused()
def adapt_tree(tree: Tree, *, for_load: bool, first: int = 0) -> dict[int, Array]:
    """An Array for each tensor in the tree, by the number of its node, from the node `first` on.

    A tensor that cannot be saved or filled raises an error with its key.
    """
    kind, nodes = _core.Kind.TENSOR, enumerate(tree.nodes[first:], first)
    tensors = {number: node.content for number, node in nodes if node.kind is kind}
    xla_adapters = xla_hooks.adapters_for(tensors, for_load=for_load)
    classes = set(map(type, tensors.values()))
    adapters = {one: _adapter_for(one, for_load=for_load) for one in classes}
    arrays = {}
    for number, tensor in tensors.items():
        try:
            array = (
                xla_adapters[number]() if number in xla_adapters else adapters[type(tensor)](tensor)
            )
            if for_load:
                array.require_distinct_elements()
            arrays[number] = array
        except Exception as error:
            cause = None if isinstance(error, CheckpointError) else error
            raise about(tree.name(number), error) from cause
    return arrays


@collector_paused()
def state_of(tree: Tree, arrays: dict[int, Array]) -> _core.State:
    """The tree in the core's form. `arrays` has the data of nodes, by their number.

    The result holds bare addresses, so the caller must keep `arrays` alive while it is in use.
    """
    # Each node as bindings/conversions.h lists it: parent, key, kind, type name, array and fit.
    nodes: list[Any] = [None] * len(tree.nodes)
    tensor = _core.Kind.TENSOR
    for position, (number, array) in enumerate(arrays.items()):
        node = tree.nodes[number]
        type_name = array.framework if node.kind is tensor else containers.type_name(node)
        nodes[number] = node.parent, node.encoded_key, node.kind, type_name, position, node.fit
    for number, node in enumerate(tree.nodes):
        if nodes[number] is None:
            nodes[number] = (
                node.parent,
                node.encoded_key,
                node.kind,
                containers.type_name(node),
                NONE,
                node.fit,
            )
    state = _core.State(nodes, [array.to_core() for array in arrays.values()])
    state.add_notes([(node, printable(note)) for node, note in tree.notes.items()])
    return state


def allocate(
    framework: str, dtype: str, shape: Dims, moment: "Moment | None", *, is_plain: bool
) -> tuple[Any, Array]:
    """A new tensor for a load to fill, and its Array. `framework` is the one that saved it.

    The tensor is torch's if torch saved it, is installed and has the dtype. Otherwise it is
    NumPy's. An optimizer's `moment` is placed as its parameter is, and is quantized where the
    optimizer would do so, unless `is_plain`.
    """
    if framework == "torch":
        try:
            from shardkeep._optimizers import moments
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
        else:
            quantized = (
                None if moment is None or is_plain else moments.allocate_quantized(shape, moment)
            )
            if allocated := quantized or moments.allocate(dtype, shape, moment):
                return allocated
    return numpy_adapter.allocate(dtype, shape)


def as_saved(framework: str, tensor: Any) -> Any:
    """What a load returns for a tensor from `allocate`, once that is filled.

    The data of a JAX random key becomes a key again, if the program uses JAX.
    """
    algorithm = framework.partition("[")[2].removesuffix("]")
    if framework != jax_key_framework(algorithm) or (jax := sys.modules.get("jax")) is None:
        return tensor
    return jax.random.wrap_key_data(tensor, impl=algorithm)


def _adapter_for(tensor_class: type, *, for_load: bool) -> Callable[[Any], Array]:
    """The adapter for one state's tensors of this class."""
    if issubclass(tensor_class, Sharded):
        return functools.partial(_adapt_sharded, for_load=for_load)
    if issubclass(tensor_class, np.ndarray):
        return functools.partial(numpy_adapter.adapt, for_load=for_load)
    if tensor_class.__module__.partition(".")[0] in ("jax", "jaxlib"):
        from shardkeep._adapters.jax import arrays as jax_arrays

        return functools.partial(jax_arrays.adapt, for_load=for_load)
    from shardkeep._adapters.torch import arrays as torch_arrays

    return torch_arrays.adapter_for(tensor_class, for_load=for_load)


def _adapt_sharded(sharded: Sharded, *, for_load: bool) -> Array:
    """The adapter for `shardkeep.Sharded`. Users fill that in by hand, so all of it is checked."""
    try:
        shape = _integers(sharded.shape)
        shards = [(_integers(offsets), shard) for offsets, shard in sharded.pieces]
    except (TypeError, ValueError, OverflowError):
        raise UsageError(
            "Sharded takes a shape and a list of (offsets, array), with an integer for each axis"
        ) from None
    if not all(isinstance(shard, np.ndarray) or _is_torch(shard, "Tensor") for _, shard in shards):
        raise UsageError("the pieces of a Sharded must be NumPy arrays or torch tensors")
    dtypes = {shard.dtype for _, shard in shards} or {sharded.dtype}
    if len(dtypes) > 1:
        raise UsageError(f"its pieces differ in dtype: {', '.join(sorted(map(str, dtypes)))}")
    (dtype,) = dtypes
    if dtype is None:
        raise UsageError("a Sharded that has no pieces needs dtype=")
    if not _is_torch(dtype, "dtype"):
        return numpy_adapter.adapt_shards(dtype, shape, shards, for_load=for_load)
    from shardkeep._adapters.torch import arrays as torch_arrays

    return torch_arrays.adapt_shards(dtype, shape, shards, for_load=for_load)


def _integers(numbers: Any) -> Dims:
    """The numbers as Python's. Raises for one that is no integer, or does not fit 64 bits."""
    return [int(np.int64(operator.index(number))) for number in numbers]


def _is_torch(thing: Any, class_name: str) -> bool:
    """isinstance() with one of torch's classes, without importing torch."""
    return isinstance(thing, getattr(sys.modules.get("torch"), class_name, ()))
