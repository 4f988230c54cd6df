"""How each tensor of an optimizer's state was laid out, and new tensors that are laid out so.

A save notes each layout in the manifest, as one of these:

- "like its parameter": it has its parameter's shape, and is sharded as that is.
- "plain": it is whole on each rank, however its parameter is sharded.
- "sharded 0,R beside 0,1": a DTensor on its parameter's mesh. For each axis of the mesh, the first
  list has the axis of the moment that is cut there, or R, and the second that of the parameter.
- "sharded": it is sharded in a way that only the optimizer can make again.

A tensor has no note if nothing was sharded, and it is not shaped like its parameter.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from shardkeep import _core
from shardkeep._adapters.base import Array, Dims
from shardkeep._adapters.torch.arrays import adapt
from shardkeep._adapters.torch.layouts import is_dtensor, is_sharded_tensor
from shardkeep._adapters.torch.tensors import is_subclass
from shardkeep._errors import MismatchError
from shardkeep._xla import has_address
from shardkeep._xla import hooks as xla_hooks

LIKE = "like its parameter"
PLAIN = _core.PLAIN_NOTE
SHARDED = "sharded"

# For each axis of a mesh, the axis of the tensor that is cut there, or None.
_Cuts = list[int | None]


class SavedMoment(NamedTuple):
    """A tensor of an optimizer's state that is being saved, and the parameter it belongs to."""

    tensor: Any
    parameter: Any
    # Its keys within its parameter's entry, such as ("factors", 0).
    path: tuple[Any, ...]


class Moment(NamedTuple):
    """The place of a tensor that a load has to make for an optimizer."""

    optimizer: Any
    # Its parameter. None if the optimizer does not show it, or if it has no shape yet.
    parameter: Any
    # Its key in its container, such as "exp_avg".
    key: Any
    # How it was laid out, as the top of this module describes.
    note: str


def notes_for(moments: dict[int, SavedMoment]) -> dict[int, str]:
    """The notes for all tensors of one optimizer, by node."""
    # A square matrix's preconditioner has its shape by chance, which other parameters give away.
    follows_shape: defaultdict[tuple[Any, ...], bool] = defaultdict(lambda: True)
    for tensor, parameter, path in moments.values():
        if isinstance(tensor, torch.Tensor) and not _is_factor(tensor.shape, parameter.shape):
            follows_shape[path] = False
    notes = {node: _note_for(one, follows_shape[one.path]) for node, one in moments.items()}
    return {node: note for node, note in notes.items() if note}


def _note_for(moment: SavedMoment, follows_shape: bool) -> str:
    """One tensor's note. With `follows_shape`, each parameter has a factor at this path."""
    if not isinstance(moment.tensor, torch.Tensor):
        return ""
    tensor, parameter, _ = moment
    has_its_shape = tensor.shape == parameter.shape
    if is_dtensor(tensor) and is_dtensor(parameter) and tensor.device_mesh == parameter.device_mesh:
        if has_its_shape and tensor.placements == parameter.placements:
            return LIKE
        return _sharded_note(_cuts_of(tensor), _cuts_of(parameter))
    if _is_sharded(tensor):
        return SHARDED
    if not tensor.ndim:
        return ""
    if _is_sharded(parameter) or not follows_shape:
        return PLAIN
    return LIKE if has_its_shape else ""


def note_from_chunks(cut_axes: list[int], of_parameter: list[int], *, has_its_shape: bool) -> str:
    """Infers a note that a checkpoint lacks, from the axes on which the stored moment and its
    parameter were cut."""
    if not of_parameter:
        return ""
    if has_its_shape:
        return "" if cut_axes else PLAIN
    is_clear = len(cut_axes) == len(of_parameter) == 1
    return _sharded_note(cut_axes, of_parameter) if is_clear else ""


def allocate(dtype: str, shape: Dims, moment: Moment | None) -> tuple[Any, Array] | None:
    """A new torch tensor to load into, and its array. None if this torch lacks the dtype.

    A moment is laid out as its note says. Without `moment`, the tensor is whole and on the host.
    """
    torch_dtype = getattr(torch, dtype, None)
    if not isinstance(torch_dtype, torch.dtype):
        return None
    tensor = None
    if moment is not None and moment.note == SHARDED:
        raise MismatchError(
            "it was sharded in a way that only the optimizer can make; let that take a step before "
            "the load"
        )
    if moment is not None and has_shape(moment.parameter) and moment.note != PLAIN:
        if has_address(moment.parameter):
            tensor = _placed_beside(moment.parameter, torch_dtype, shape, moment.note)
        elif allocated := xla_hooks.allocate_like(moment.parameter, torch_dtype, shape):
            return allocated
    if tensor is None:
        tensor = torch.empty(tuple(shape), dtype=torch_dtype, device="cpu")
    return tensor, adapt(tensor, for_load=True)


def allocate_quantized(shape: Dims, moment: Moment) -> tuple[Any, Array] | None:
    """The quantized tensor that a torchao optimizer would keep there, and its array, or None."""
    if not is_torchao(moment) or list(moment.parameter.shape) != list(shape):
        return None
    with torch.no_grad():
        tensor = moment.optimizer._new_buffer(moment.parameter, moment.key == "exp_avg")
    array = adapt(tensor, for_load=True)
    return (tensor, array) if array.is_subclass else None


def is_torchao(moment: Moment) -> bool:
    """Whether a moment belongs to one of torchao's optimizers, which can make it themselves."""
    return hasattr(moment.optimizer, "_new_buffer") and has_shape(moment.parameter)


def has_shape(parameter: Any) -> bool:
    """Whether a parameter is known and has a shape. A lazy module's has none until it is loaded."""
    return parameter is not None and not torch.nn.parameter.is_lazy(parameter)


def _placed_beside(parameter: Any, dtype: torch.dtype, shape: Dims, note: str) -> Any:
    """A new moment that is sharded along with its parameter, or on its device.

    None if a plain tensor on the host will do, which torch then moves to the parameter's device.
    """
    if note.startswith(SHARDED) and is_dtensor(parameter):
        from torch.distributed._tensor import zeros

        placements = _placements_for(note, parameter)
        return zeros(
            tuple(shape), dtype=dtype, device_mesh=parameter.device_mesh, placements=placements
        )
    local = parameter._local_tensor if is_dtensor(parameter) else parameter
    if list(parameter.shape) == list(shape) and (shape or note):
        # Optimizers use zeros_like(), to which a subclass may give another class.
        make = torch.zeros_like if is_subclass(local) else torch.empty_like
        return make(parameter, dtype=dtype)
    is_factor = len(shape) > 1 and _is_factor(shape, parameter.shape)
    return parameter.new_zeros(shape, dtype=dtype) if is_factor and local is not parameter else None


def _placements_for(note: str, parameter: Any) -> list[Any]:
    """A moment's saved placements, or on another layout those that cut it with its parameter."""
    from torch.distributed._tensor import Replicate, Shard

    _, moment_text, _, parameter_text = note.split()
    cuts, saved_parameter_cuts = _parse_cuts(moment_text), _parse_cuts(parameter_text)
    parameter_cuts = _cuts_of(parameter)
    if parameter_cuts != saved_parameter_cuts:
        follows = dict(zip(saved_parameter_cuts, cuts, strict=True))
        cuts = [None if axis is None else follows.get(axis) for axis in parameter_cuts]
    if cuts == parameter_cuts:
        return list(parameter.placements)  # they may be strided
    return [Replicate() if axis is None else Shard(axis) for axis in cuts]


def _is_sharded(tensor: Any) -> bool:
    return is_dtensor(tensor) or is_sharded_tensor(tensor)


def _is_factor(shape: Dims, whole: Dims) -> bool:
    """Whether `shape` is `whole` with a 1 in place of any axes, as Adafactor's factors are."""
    return shape == whole or (
        len(shape) == len(whole)
        and all(size in (1, full) for size, full in zip(shape, whole, strict=True))
    )


def _cuts_of(tensor: Any) -> _Cuts:
    return [getattr(placement, "dim", None) for placement in tensor.placements]


def _sharded_note(cuts: Sequence[int | None], parameter_cuts: Sequence[int | None]) -> str:
    def text(axes: Sequence[int | None]) -> str:
        return ",".join("R" if axis is None else str(axis) for axis in axes)

    return f"{SHARDED} {text(cuts)} beside {text(parameter_cuts)}"


def _parse_cuts(text: str) -> _Cuts:
    return [None if axis == "R" else int(axis) for axis in text.split(",")]
