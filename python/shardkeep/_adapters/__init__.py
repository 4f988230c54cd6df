"""From frameworks' tensors to boxes of memory. A framework is imported only if it is in use."""

import functools
import operator
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from shardkeep import _core
from shardkeep._adapters import numpy as numpy_adapter
from shardkeep._adapters.base import Array, Dims, key_type
from shardkeep._adapters.stager import Stager
from shardkeep._errors import CheckpointError, about, printable
from shardkeep._runtime.garbage_collection import collector_paused
from shardkeep._tree import containers
from shardkeep._tree.markers import Sharded
from shardkeep._tree.tree import NONE, Tree

if TYPE_CHECKING:
    from shardkeep._adapters.torch.layouts import KnownBoxes
    from shardkeep._optimizers.moments import Moment

__all__ = ["Array", "Stager", "adapt_tree", "allocate", "as_saved", "state_of"]


@collector_paused()
def adapt_tree(tree: Tree, *, for_load: bool, first: int = 0) -> dict[int, Array]:
    """An Array for each tensor in the tree, by node, from the node `first` on."""
    kind, nodes = _core.Kind.TENSOR, enumerate(tree.nodes[first:], first)
    tensors = {number: node.content for number, node in nodes if node.kind is kind}
    on_xla = {}
    if "torch_xla" in sys.modules:
        from shardkeep._xla import arrays as xla

        unwrapped = ((number, xla.unwrap(tensor)) for number, tensor in tensors.items())
        on_xla = {number: t for number, t in unwrapped if xla.is_plain_xla(t)}
        if on_xla:
            xla.settle(list(on_xla.values()))

    arrays = {}
    adapter_for: Callable[[type], Callable[[Any], Array]] = functools.cache(
        functools.partial(_adapter_for, for_load=for_load, known={})
    )
    for number, tensor in tensors.items():
        try:
            if number in on_xla:
                array = xla.adapt(on_xla[number], for_load=for_load)
            else:
                array = adapter_for(type(tensor))(tensor)
            if for_load:
                array.require_distinct_elements()
            arrays[number] = array
        except Exception as error:
            cause = None if isinstance(error, CheckpointError) else error
            raise about(tree.name(number), error) from cause
    return arrays


@collector_paused()
def state_of(tree: Tree, arrays: dict[int, Array]) -> _core.State:
    """`arrays` has the data of nodes, by their number."""
    nodes: list[Any] = [None] * len(tree.nodes)
    tensor = _core.Kind.TENSOR
    for position, (number, array) in enumerate(arrays.items()):
        node = tree.nodes[number]
        type_name = array.framework if node.kind is tensor else containers.type_name(node)
        nodes[number] = node.parent, node.encoded_key, node.kind, type_name, position, node.fit
    for number, node in enumerate(tree.nodes):
        if nodes[number] is None:
            type_name = containers.type_name(node)
            nodes[number] = node.parent, node.encoded_key, node.kind, type_name, NONE, node.fit
    state = _core.State(nodes, [array.to_core() for array in arrays.values()])
    state.add_notes([(node, printable(note)) for node, note in tree.notes.items()])
    return state


def _adapter_for(kind: type, *, for_load: bool, known: "KnownBoxes") -> Callable[[Any], Array]:
    if issubclass(kind, Sharded):
        return functools.partial(_adapt_sharded, for_load=for_load)
    if issubclass(kind, np.ndarray):
        return functools.partial(numpy_adapter.adapt, for_load=for_load)
    if kind.__module__.partition(".")[0] in ("jax", "jaxlib"):
        from shardkeep._adapters.jax import arrays as jax

        return functools.partial(jax.adapt, for_load=for_load)
    from shardkeep._adapters.torch import arrays as torch_adapter

    return torch_adapter.adapter_for(kind, for_load=for_load, known=known)


def _adapt_sharded(sharded: Sharded, *, for_load: bool) -> Array:
    try:
        shape = _integers(sharded.shape)
        pieces = [(_integers(offsets), piece) for offsets, piece in sharded.pieces]
    except (TypeError, ValueError, OverflowError):
        raise CheckpointError(
            "Sharded takes a shape and a list of (offsets, array), with an integer for each axis"
        ) from None
    if not all(isinstance(piece, np.ndarray) or _is_torch(piece, "Tensor") for _, piece in pieces):
        raise CheckpointError("the pieces of a Sharded must be NumPy arrays or torch tensors")
    dtypes = {piece.dtype for _, piece in pieces} or {sharded.dtype}
    if len(dtypes) > 1:
        raise CheckpointError(f"its pieces differ in dtype: {', '.join(sorted(map(str, dtypes)))}")
    (dtype,) = dtypes
    if dtype is None:
        raise CheckpointError("a Sharded that has no pieces needs dtype=")
    if not _is_torch(dtype, "dtype"):
        return numpy_adapter.adapt_pieces(dtype, shape, pieces, for_load=for_load)
    from shardkeep._adapters.torch import arrays as torch_adapter

    return torch_adapter.adapt_pieces(dtype, shape, pieces, for_load=for_load)


def _integers(numbers: Any) -> Dims:
    return [int(np.int64(operator.index(number))) for number in numbers]


def _is_torch(thing: Any, kind: str) -> bool:
    return isinstance(thing, getattr(sys.modules.get("torch"), kind, ()))


def allocate(
    framework: str, dtype: str, shape: Dims, moment: "Moment | None", *, is_plain: bool
) -> tuple[Any, Array]:
    """A new tensor: torch's if it was saved from torch and that is there, and else NumPy's."""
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
    """A filled tensor from `allocate`. A JAX key's data becomes a key again, if JAX is in use."""
    algorithm = framework.partition("[")[2].removesuffix("]")
    if framework != key_type(algorithm) or (jax := sys.modules.get("jax")) is None:
        return tensor
    return jax.random.wrap_key_data(tensor, impl=algorithm)
