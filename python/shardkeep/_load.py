from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from shardkeep import _core
from shardkeep._adapters import adapt_tree, state_of
from shardkeep._call import Call, check_choice, collective
from shardkeep._errors import CheckpointError
from shardkeep._fill import Filler
from shardkeep._paths import PathLike
from shardkeep._report import LoadReport
from shardkeep._state.decoder import Allow, Decoder
from shardkeep._state.result import Result
from shardkeep._state.tree import Rules, Tree
from shardkeep._storage import StorageOptions

Preference: TypeAlias = Literal["shardkeep", "stock"] | None
Rename: TypeAlias = Mapping[str, str] | Callable[[str], str] | None

_POLICIES = {
    None: _core.PerRankPolicy.REFUSE,
    "skip": _core.PerRankPolicy.SKIP,
    "all": _core.PerRankPolicy.ALL,
}
_PREFERENCES = {
    None: _core.Prefer.NEITHER,
    "shardkeep": _core.Prefer.OWN,
    "stock": _core.Prefer.STOCK,
}


def load(
    path: PathLike,
    into: Any = None,
    *,
    group: Any = None,
    timeout: float = _core.DEFAULT_TIMEOUT,
    memory: int = _core.DEFAULT_MEMORY,
    select: str | Iterable[str] | None = None,
    rename: Rename = None,
    partial: bool = False,
    report: LoadReport | None = None,
    cast: bool = False,
    per_rank: Literal["skip", "all"] | None = None,
    allow: Allow = (),
    prefer: Preference = None,
    storage_options: StorageOptions = None,
) -> Any:
    """Loads the checkpoint at `path`, on any number of ranks and any layout, and returns the state.

    All ranks of the group call it together. Every byte that has a checksum is checked.

    Args:
        path: The directory that shardkeep or stock DCP saved to, a torch.save or safetensors file,
            or a Hugging Face folder. Any of them may be a URL.
        into: A state to fill. Tensors, dicts and Stateful objects are filled in place, and
            values are replaced. It may leave out top-level subtrees. Without it, the whole tree is
            built, with every tensor whole and in host memory.
        group: A torch process group, or "self" for this rank alone. By default, all ranks.
        timeout: Seconds for the whole call.
        memory: Bytes of host memory for buffers, and for tensors on their way to a device.
        select: The saved dotted names to load, each with all that lies below it.
        rename: Saved dotted names, or their beginnings up to a dot, with what they are to become.
            Or a function from each saved name to its new one.
        partial: Load the keys that `into` and the checkpoint share, and leave the others.
        report: Receives the load's figures, and the keys that went unmatched on either side.
        cast: Convert tensors to the dtypes and tensor classes of `into`.
        per_rank: For PerRank state at another world size: "skip" leaves it as it is, and "all"
            gives every rank a list of all ranks' values.
        allow: Classes and functions, or their dotted names, that values may use beyond the
            built-in list. "all" trusts the checkpoint to run any code.
        prefer: Whose checkpoint to load where stock DCP saved to the directory after shardkeep.
        storage_options: For a URL: credentials, an endpoint and the like, if not the environment's.

    Raises:
        CheckpointError: On every rank. If `into` does not match, it is left unchanged.
    """
    with collective("load", path, group, timeout, memory, storage_options) as call:
        check_choice("per_rank", per_rank, *_POLICIES)
        if report is not None and not isinstance(report, LoadReport):
            raise CheckpointError(f"report= must be a shardkeep.LoadReport, not {report!r}")
        call.figures = report or LoadReport()
        decoder = Decoder(allow)
        checkpoint = open_checkpoint(call, prefer)
        if select is not None or rename is not None:
            checkpoint.select(_selected_names(select), _renames(rename, checkpoint))
        call.session.enter("collecting the state")
        tree = Tree.empty() if into is None else Tree(into, Rules.NATIVE)
        options = LoadOptions(bool(partial), bool(cast), per_rank, report)
        return load_tree(call, checkpoint, tree, decoder, options)


def open_checkpoint(call: Call, prefer: Preference) -> _core.Checkpoint:
    return _core.Checkpoint(call.session, call.store, core_preference(prefer))


def core_preference(prefer: Preference) -> _core.Prefer:
    check_choice("prefer", prefer, *_PREFERENCES)
    return _PREFERENCES[prefer]


@dataclass(frozen=True)
class LoadOptions:
    partial: bool = False
    cast: bool = False
    per_rank: str | None = None
    report: LoadReport | None = None
    # As stock DCP, with warnings; and whether those are errors.
    is_lenient: bool = False
    is_strict: bool = False


def load_tree(
    call: Call, checkpoint: _core.Checkpoint, tree: Tree, decoder: Decoder, options: LoadOptions
) -> Any:
    targets = adapt_tree(tree, for_load=True)
    nodes, missing, unexpected = checkpoint.match(
        call.session,
        state_of(tree, targets),
        options.partial,
        options.cast,
        _POLICIES[options.per_rank],
        options.is_lenient,
        options.is_strict,
        options.report is not None,
    )
    result = Result(nodes, tree, decoder)
    converted: dict[str, str] = {}

    def convert(key: str, stored: str, wanted: str) -> None:
        if options.cast:
            return
        if options.is_strict or not options.is_lenient:
            way_out = (
                "install(strict=True) allows no cast"
                if options.is_strict
                else "pass cast=True to convert it"
            )
            raise CheckpointError(
                f"it is a {stored} in the checkpoint but a {wanted} here; {way_out}"
            )
        converted[key] = f"'{key}' from {stored} to {wanted}"

    Filler(call, checkpoint, result, decoder, convert).run(targets)
    if converted:
        more = f", and {len(converted) - 1} more" * (len(converted) > 1)
        call.warn(f"casting {next(iter(converted.values()))}{more}")
    if options.report is not None:
        options.report.missing, options.report.unexpected = missing, unexpected
    call.session.enter("restoring the state")
    return result.build(cast=options.cast)


def _selected_names(select: Any) -> list[str] | None:
    if select is None:
        return None
    names = (
        list(select) if isinstance(select, Iterable) and not isinstance(select, str) else [select]
    )
    if not names or not all(isinstance(name, str) for name in names):
        raise CheckpointError(f"select= must be a dotted name or a list of some, not {select!r}")
    return [name.removesuffix(".") for name in names]


def _renames(rename: Rename, checkpoint: _core.Checkpoint) -> list[tuple[str, str]]:
    if rename is None:
        return []
    if isinstance(rename, Mapping):
        pairs = list(rename.items())
    elif callable(rename):
        pairs = [(name, rename(name)) for name in checkpoint.entry_names()]
    else:
        raise CheckpointError(f"rename= must be a dict or a function, not {rename!r}")
    for old, new in pairs:
        if not isinstance(old, str) or not isinstance(new, str):
            raise CheckpointError(f"rename= must go from name to name, not from {old!r} to {new!r}")
    if not isinstance(rename, Mapping):
        return pairs
    return [(old.removesuffix("."), new.removesuffix(".")) for old, new in pairs]
