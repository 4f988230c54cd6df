"""Reading stored arrays and values into memory."""

from collections.abc import Callable, Sequence

from shardkeep import _core
from shardkeep._adapters import Array, Stager
from shardkeep._runtime.collective import Call
from shardkeep._runtime.garbage_collection import collector_paused


def read_arrays(call: Call, checkpoint: _core.Checkpoint, reads: list[tuple[int, Array]]) -> None:
    """Fills each array from the stored array whose number stands beside it."""
    arrays = [array for _, array in reads]
    with collector_paused():
        described = [array.to_core() for array in arrays]
    checkpoint.read(
        call.session,
        [source for source, _ in reads],
        described,
        Stager(arrays, for_load=True),
        call.memory,
    )
    for kind in {type(array) for array in arrays}:
        kind.mark_changed([array for array in arrays if type(array) is kind])


def read_items(
    call: Call,
    checkpoint: _core.Checkpoint,
    wanted: Sequence[tuple[int, int, Callable[[bytes], None]]],
) -> None:
    """Hands pickled pieces, each given by its array and its number, to the function beside it."""
    pieces = [(array, piece) for array, piece, _ in wanted]
    checkpoint.read_items(call.session, pieces, lambda n, item: wanted[n][2](item), call.memory)


def find_opaque(
    call: Call, checkpoint: _core.Checkpoint, reads: list[tuple[int, Array]]
) -> "list[list[_core._Overlap]]":
    """For each read: nothing if it needs only plain elements, and otherwise all its overlaps."""
    if not checkpoint.may_have_opaque_pieces:
        return [[]] * len(reads)
    wanted = [(source, array.boxes) for source, array in reads]
    return checkpoint.find_opaque(call.session, wanted, call.memory)
