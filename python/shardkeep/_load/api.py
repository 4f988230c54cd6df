import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from shardkeep import _core
from shardkeep._adapters import adapt_tree, state_of
from shardkeep._errors import CheckpointError
from shardkeep._load.fill import Filler, FillRules
from shardkeep._optimizers.loading import OptimizerLoads
from shardkeep._optimizers.positions import guard_schedulers, require_same_positions
from shardkeep._runtime.collective import Call, check_choice, check_count, collective
from shardkeep._runtime.paths import PathLike
from shardkeep._runtime.reports import LoadReport
from shardkeep._storage import StorageOptions
from shardkeep._tree import values
from shardkeep._tree.decoder import Allow, Decoder
from shardkeep._tree.resizing import mark_resizable
from shardkeep._tree.result import Result
from shardkeep._tree.tree import Dialect, Tree

Preference: TypeAlias = Literal["shardkeep", "stock"] | None
FromRank: TypeAlias = int | Literal["lowest"] | None
StepChoice: TypeAlias = int | Literal["latest", "best"] | None
Rename: TypeAlias = Mapping[str, str] | Callable[[str], str] | None

_POLICIES = {
    None: _core.PerRankPolicy.REFUSE,
    "skip": _core.PerRankPolicy.SKIP,
    "all": _core.PerRankPolicy.ALL,
}
_PREFERENCES = {
    None: _core.Prefer.NEITHER,
    "shardkeep": _core.Prefer.NATIVE,
    "stock": _core.Prefer.STOCK,
}


def load(
    path: PathLike,
    into: Any = None,
    *,
    step: StepChoice = None,
    group: Any = None,
    timeout: float = _core.DEFAULT_TIMEOUT,
    memory: int = _core.DEFAULT_MEMORY,
    select: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] = (),
    rename: Rename = None,
    ignore_unexpected: bool = False,
    ignore_missing: bool = False,
    partial: bool = False,
    report: LoadReport | None = None,
    cast: bool = False,
    per_rank: Literal["skip", "all"] | None = None,
    from_rank: FromRank = None,
    allow: Allow = (),
    prefer: Preference = None,
    storage_options: StorageOptions = None,
) -> Any:
    """Loads the checkpoint at `path`, on any number of ranks and any layout, and returns the state.

    All ranks of the group call it together. Every byte that has a checksum is checked.

    Args:
        path: The directory that shardkeep or stock DCP saved to, a torch.save or safetensors file,
            a Hugging Face folder, or the root of a Manager's run. Any of them may be a URL.
        into: A state to fill. Tensors, dicts and Stateful objects are filled in place, and
            values are replaced. It may leave out top-level subtrees. Without it, the whole tree is
            built, with every tensor whole and in host memory.
        step: For a run's root: a step's number, "best", or by default "latest".
        group: A torch process group, or "self" for this rank alone. By default, all ranks.
        timeout: Seconds for the whole call.
        memory: Bytes of host memory for buffers, and for tensors on their way to a device.
        select: The saved dotted names or globs to load, each with all that lies below it.
        exclude: The same, of what is not to be loaded. It stays as it is in `into`.
        rename: Saved dotted names or globs, or their beginnings up to a dot, with what they are to
            become. Or a function from each saved name to its new one.
        ignore_unexpected: Let the checkpoint have keys that `into` lacks.
        ignore_missing: Let `into` have keys that the checkpoint lacks. They stay as they are.
        partial: Both of those.
        report: Receives the load's figures, and the keys that went unmatched on either side.
        cast: Convert tensors to the dtypes and tensor classes of `into`.
        per_rank: For PerRank state at another world size: "skip" leaves it as it is, and "all"
            gives every rank a list of all ranks' values.
        from_rank: For replicas that differed when they were saved, on another layout: the rank
            whose version to take, or "lowest". Large state needs this choice.
        allow: Classes and functions, or their dotted names, that values may use beyond the
            built-in list and those of the objects in `into`. "all" trusts the checkpoint to run
            any code.
        prefer: Whose checkpoint to load where stock DCP saved to the directory after shardkeep,
            or where a model's weights lie beside it.
        storage_options: For a URL: credentials, an endpoint and the like, if not the environment's.

    Raises:
        CheckpointError: On every rank. If `into` does not match, it is left unchanged.
    """
    request = LoadRequest(
        select=select,
        exclude=exclude,
        rename=rename,
        ignore_unexpected=ignore_unexpected,
        ignore_missing=ignore_missing,
        partial=partial,
        report=report,
        cast=cast,
        per_rank=per_rank,
        from_rank=from_rank,
        allow=allow,
        prefer=prefer,
    )
    # A run's trainer may delete the step that was chosen, and then the load chooses again.
    for attempt in range(1, _core.OVERTAKEN_LOADS + 1):
        try:
            with collective("load", path, group, timeout, memory, storage_options) as call:
                checkpoint = request.open(call, core_step(step))
                state = request.fill(call, checkpoint, into)
            break
        except CheckpointError as error:
            if error._code is not _core.ErrorCode.STEP_DELETED or attempt == _core.OVERTAKEN_LOADS:
                raise
    return state


@dataclass(frozen=True, kw_only=True)
class LoadRequest:
    """The options of `load` that say what to load and how, as they were given."""

    select: str | Iterable[str] | None = None
    exclude: str | Iterable[str] = ()
    rename: Rename = None
    ignore_unexpected: bool = False
    ignore_missing: bool = False
    partial: bool = False
    report: LoadReport | None = None
    cast: bool = False
    per_rank: Literal["skip", "all"] | None = None
    from_rank: FromRank = None
    allow: Allow = ()
    prefer: Preference = None

    def __post_init__(self) -> None:
        # An iterator would be used up by the first step that is tried.
        for name in ("select", "exclude", "allow"):
            if isinstance(given := getattr(self, name), Iterator):
                object.__setattr__(self, name, list(given))

    def open(self, call: Call, step: _core.StepChoice | None) -> _core.Checkpoint:
        """Collective. Without `step`, the call's path is a step that a Manager has chosen."""
        prefer = core_preference(self.prefer)
        if step is None and self.prefer is None:
            prefer = _core.Prefer.CHECKPOINT
        return _core.Checkpoint(call.session, call.store, prefer, step)

    def fill(self, call: Call, checkpoint: _core.Checkpoint, into: Any) -> Any:
        """Collective. Returns the state."""
        check_choice("per_rank", self.per_rank, *_POLICIES)
        if self.report is not None and not isinstance(self.report, LoadReport):
            raise CheckpointError(f"report= must be a shardkeep.LoadReport, not {self.report!r}")
        call.figures = self.report or LoadReport()
        call.figures.path = os.fsdecode(checkpoint.path)
        decoder = Decoder(self.allow)
        options = LoadOptions(
            ignores_missing=bool(self.ignore_missing or self.partial),
            ignores_unexpected=bool(self.ignore_unexpected or self.partial),
            cast=bool(self.cast),
            per_rank=self.per_rank,
            from_rank=core_from_rank(self.from_rank),
            report=self.report,
        )
        select, exclude = self.select, () if self.exclude is None else self.exclude
        chosen = None if select is None else _names("select", select, may_be_empty=False)
        excluded = _names("exclude", exclude, may_be_empty=True)
        if chosen or excluded or self.rename is not None:
            checkpoint.select(chosen, _renames(self.rename, checkpoint), excluded)
        call.session.enter("collecting the state")
        tree = Tree.empty() if into is None else Tree(into, Dialect.NATIVE)
        mark_resizable(tree)
        return load_tree(call, checkpoint, tree, decoder, options)


def core_step(step: Any) -> _core.StepChoice:
    if step is None:
        return _core.StepChoice.unstated()
    if not isinstance(step, str):
        return _core.StepChoice.numbered(check_count("step=", step, 0))
    if step not in ("latest", "best"):
        raise CheckpointError(f'step= must be a whole number, "latest" or "best", not {step!r}')
    return _core.StepChoice.best() if step == "best" else _core.StepChoice.latest()


def core_preference(prefer: Preference) -> _core.Prefer:
    check_choice("prefer", prefer, *_PREFERENCES)
    return _PREFERENCES[prefer]


def core_from_rank(from_rank: Any) -> int | None:
    if from_rank is None or (isinstance(from_rank, str) and from_rank == "lowest"):
        return None if from_rank is None else _core.LOWEST_RANK
    if isinstance(from_rank, bool) or not isinstance(from_rank, int) or not 0 <= from_rank < 2**31:
        raise CheckpointError(f'from_rank= must be a rank or "lowest", not {from_rank!r}')
    return from_rank


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    ignores_missing: bool = False
    ignores_unexpected: bool = False
    cast: bool = False
    per_rank: str | None = None
    from_rank: int | None = None
    report: LoadReport | None = None
    policy: _core.Policy = field(default_factory=_core.Policy.native)
    # The top-level keys of Stateful objects that the caller has expanded, and will restore.
    handed_keys: frozenset[Any] = frozenset()

    def for_core(self) -> _core.MatchOptions:
        options = _core.MatchOptions()
        options.ignores_missing = self.ignores_missing
        options.ignores_unexpected = self.ignores_unexpected
        options.cast = self.cast
        options.per_rank = _POLICIES[self.per_rank]
        options.from_rank = self.from_rank
        options.policy = self.policy
        options.lists_all = self.report is not None
        return options


def load_tree(
    call: Call, checkpoint: _core.Checkpoint, tree: Tree, decoder: Decoder, options: LoadOptions
) -> Any:
    """Collective. Matches the tree, reads its data, and restores its objects."""
    decoder.admit_held(lambda: classes_held_by(tree))
    decoder.restores_devices = bool(tree.nodes)
    rules = FillRules(options.cast, options.policy, options.handed_keys)
    targets = adapt_tree(tree, for_load=True)

    def find_counterparts() -> list[int]:
        return checkpoint.counterparts(call.session, state_of(tree, targets), options.for_core())

    def read_tree(nodes: "list[_core._ResultNode]") -> Any:
        part = Result(nodes, Tree.empty(), decoder)
        Filler(call, checkpoint, part, decoder, rules).run({})
        return part.build()

    require_same_positions(call.session, checkpoint, tree, find_counterparts)
    guard_schedulers(tree)
    optimizers = None
    if tree.rules is Dialect.NATIVE:
        first_new = len(tree.nodes)
        optimizers = OptimizerLoads(
            call, checkpoint, tree, decoder, find_counterparts, read_tree, cast=options.cast
        )
        targets |= adapt_tree(tree, for_load=True, first=first_new)
    state = state_of(tree, targets)
    state.add_parameters(optimizers.parameter_nodes() if optimizers else [])
    nodes, aliases, missing, unexpected, skipped = checkpoint.match(
        call.session, state, options.for_core()
    )
    result = Result(nodes, tree, decoder)
    moments = optimizers.find_moments(result) if optimizers else {}
    filler = Filler(call, checkpoint, result, decoder, rules, moments)
    filler.run(targets, aliases)
    unverified_bytes = checkpoint.finish_checks(call.session, call.memory)
    if (report := options.report) is not None:
        report.missing, report.unexpected, report.skipped = missing, unexpected, skipped
        report.unverified_bytes = unverified_bytes
    call.session.enter("restoring the state")
    return result.build()


def classes_held_by(tree: Tree) -> set[type]:
    """Those of a state's values, keys, containers and tensors."""
    held = [node.key for node in tree.nodes if not isinstance(node.key, str)]
    held += [node.content for node in tree.nodes if node.kind is _core.Kind.VALUE]
    held += [live.state_dict["param_groups"] for live in tree.optimizers.values()]
    records = {type(node.content) for node in tree.nodes if isinstance(node.content, tuple)}
    return values.classes_in(held) | records | _tensor_subclasses_in(tree)


def _tensor_subclasses_in(tree: Tree) -> set[type]:
    if "torch" not in sys.modules:
        return set()
    from shardkeep._adapters.torch.subclass import classes_in

    tensors = [node.content for node in tree.nodes if node.kind is _core.Kind.TENSOR]
    shards = [getattr(tensor, "_local_tensor", tensor) for tensor in tensors]
    return set().union(*(classes_in(s) for s in shards if hasattr(s, "__tensor_flatten__")))


def _names(option: str, given: Any, *, may_be_empty: bool) -> list[str]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not (names or may_be_empty) or not all(isinstance(name, str) for name in names):
        raise CheckpointError(f"{option}= must be a dotted name or a list of some, not {given!r}")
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
