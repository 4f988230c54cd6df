from typing import Any, Literal

from shardkeep import _core
from shardkeep._adapters import Array, Stager, adapt_tree, allocate
from shardkeep._adapters.numpy import bytes_array
from shardkeep._call import Call, check_choice, collective
from shardkeep._errors import CheckpointError, about
from shardkeep._paths import PathLike
from shardkeep._state.decoder import Allow, Decoder
from shardkeep._state.result import Result
from shardkeep._state.tree import Rules, Tree

_POLICIES = {
    None: _core.PerRankPolicy.REFUSE,
    "skip": _core.PerRankPolicy.SKIP,
    "all": _core.PerRankPolicy.ALL,
}


def load(
    path: PathLike,
    into: Any = None,
    *,
    group: Any = None,
    timeout: float = _core.DEFAULT_TIMEOUT,
    memory: int = _core.DEFAULT_MEMORY,
    partial: bool = False,
    cast: bool = False,
    per_rank: Literal["skip", "all"] | None = None,
    allow: Allow = (),
    prefer: Literal["shardkeep"] | None = None,
) -> Any:
    """Loads the checkpoint at `path`, on any number of ranks and any layout, and returns the state.

    All ranks of the group call it together. Every byte is checked against its checksum.

    Args:
        path: The directory that was saved to.
        into: A state to fill. Tensors, dicts and Stateful objects are filled in place, and
            values are replaced. It may leave out top-level subtrees. Without it, the whole tree is
            built, with every tensor whole and in host memory.
        group: A torch process group, or "self" for this rank alone. By default, all ranks.
        timeout: Seconds for the whole call.
        memory: Bytes of host memory for buffers, and for tensors on their way to a device.
        partial: Load the keys that `into` and the checkpoint share, and leave the others.
        cast: Convert tensors to the dtypes of `into`.
        per_rank: For PerRank state at another world size: "skip" leaves it as it is, and "all"
            gives every rank a list of all ranks' values.
        allow: Classes and functions, or their dotted names, that values may use beyond the
            built-in list. "all" trusts the checkpoint to run any code.
        prefer: "shardkeep" passes over a stock DCP checkpoint that was later saved beside this one.

    Raises:
        CheckpointError: On every rank. If `into` does not match, it is left unchanged.
    """
    with collective("load", path, group, timeout, memory) as call:
        check_choice("per_rank", per_rank, *_POLICIES)
        decoder = Decoder(allow)
        checkpoint = open_checkpoint(call, prefer)
        return load_state(
            call,
            checkpoint,
            into,
            Rules.NATIVE,
            decoder,
            partial=partial,
            cast=cast,
            per_rank=per_rank,
        )


def open_checkpoint(call: Call, prefer: str | None) -> _core.Checkpoint:
    check_choice("prefer", prefer, None, "shardkeep")
    found = _core.survey(call.session, call.store)
    if found.has_own and found.has_stock and prefer is None:
        raise CheckpointError(
            "stock DCP saved to this directory after shardkeep did, so it holds two checkpoints; "
            'pass prefer="shardkeep" for the earlier one, or use shardkeep.dcp.load for the later'
        )
    return _core.Checkpoint(call.store, found)


def load_state(
    call: Call,
    checkpoint: _core.Checkpoint,
    into: Any,
    rules: Rules,
    decoder: Decoder,
    *,
    partial: bool = False,
    cast: bool = False,
    per_rank: str | None = None,
) -> Any:
    call.session.enter("collecting the state")
    tree = Tree.empty() if into is None else Tree(into, rules)
    targets = adapt_tree(tree, for_load=True)
    nodes, warnings = checkpoint.match(
        call.session,
        tree.to_core(targets),
        bool(partial),
        bool(cast),
        _POLICIES[per_rank],
        rules is not Rules.NATIVE,
    )
    call.warnings += warnings
    result = Result(nodes, tree, decoder)

    # Values go first: one that is refused then fails the load before any tensor has changed.
    value_leaves = result.leaves(_core.Kind.VALUE)
    items = read_items(call, checkpoint, [leaf.array for leaf in value_leaves])
    for leaf, item in zip(value_leaves, items, strict=True):
        try:
            leaf.content = decoder.decode(item)
        except Exception as error:
            raise about(result.name(leaf), error) from error

    reads: list[tuple[int, Array]] = []
    allocated: dict[int, Any] = {}  # tied tensors share a stored array, and so come back tied
    for leaf in result.leaves(_core.Kind.TENSOR):
        if leaf.in_place:
            reads.append((leaf.array, targets[leaf.target]))
            continue
        if leaf.array not in allocated:
            dtype, shape = checkpoint.describe(leaf.array)
            allocated[leaf.array], array = allocate(leaf.type, dtype, shape, *result.owner(leaf))
            reads.append((leaf.array, array))
        leaf.content = allocated[leaf.array]
    read_arrays(call, checkpoint, reads)

    call.session.enter("restoring the state")
    return result.build()


def read_arrays(call: Call, checkpoint: _core.Checkpoint, reads: list[tuple[int, Array]]) -> None:
    """Fills each array from the stored array whose number stands beside it."""
    arrays = [array for _, array in reads]
    call.warnings += checkpoint.read(
        call.session,
        [source for source, _ in reads],
        [array.to_core() for array in arrays],
        Stager(arrays, for_load=True),
        call.memory,
    )
    for array in arrays:
        array.mark_changed()


def read_items(call: Call, checkpoint: _core.Checkpoint, sources: list[int]) -> list[bytearray]:
    """The stored bytes of values."""
    items = [bytearray(checkpoint.describe(source)[1][0]) for source in sources]
    read_arrays(call, checkpoint, list(zip(sources, map(bytes_array, items), strict=True)))
    return items
