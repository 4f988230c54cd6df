"""Single collective reads from an open checkpoint, for callers that have no tree to match."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from shardkeep import _core
from shardkeep._adapters import Array, Stager
from shardkeep._adapters.base import Box
from shardkeep._runtime.collective import Call
from shardkeep._runtime.garbage_collection import collector_paused

# A pickled piece to read: its stored array, its number in that, and the function that gets it.
PickleRead: TypeAlias = tuple[int, int, Callable[[bytes], None]]


class Overlap(NamedTuple):
    """What one shard of a target has in common with one stored piece."""

    shard: int
    piece: int
    piece_box: Box
    part: Box
    # Whether the piece is a pickled tensor subclass, and not plain elements.
    is_opaque: bool


def read_arrays(call: Call, checkpoint: _core.Checkpoint, reads: list[tuple[int, Array]]) -> None:
    """Collective. Fills each array from the stored array whose number stands beside it."""
    arrays = [array for _, array in reads]
    checkpoint.read(
        call.session,
        sources=[source for source, _ in reads],
        arrays=describe_arrays(arrays),
        stager=Stager(arrays, for_load=True),
        memory=call.memory,
    )
    mark_changed(arrays)


def read_items(call: Call, checkpoint: _core.Checkpoint, reads: Sequence[PickleRead]) -> None:
    """Collective. Reads pickled pieces, and hands each to its function."""
    checkpoint.read_items(call.session, reads, call.memory)


def find_opaque(
    call: Call, checkpoint: _core.Checkpoint, reads: list[tuple[int, Array]]
) -> list[list[Overlap]]:
    """Collective. For each read: nothing if it needs only plain elements, or else its overlaps."""
    if not checkpoint.may_have_opaque_pieces:
        return [[]] * len(reads)
    wanted = [(source, array.boxes) for source, array in reads]
    found = checkpoint.find_opaque(call.session, wanted, call.memory)
    return [[Overlap._make(one) for one in some] for some in found]


@collector_paused()
def describe_arrays(arrays: list[Array]) -> list[Any]:
    """The arrays as the core takes them."""
    return [array.to_core() for array in arrays]


def mark_changed(arrays: list[Array]) -> None:
    """Tells each array's framework that the core has written to its memory."""
    for kind in {type(array) for array in arrays}:
        kind.mark_changed([array for array in arrays if type(array) is kind])
