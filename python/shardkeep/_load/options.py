"""The options of a load, and their conversion to the core's. A bad one raises UsageError."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from shardkeep import _core
from shardkeep._errors import UsageError
from shardkeep._runtime.collective import check_choice, check_count
from shardkeep._runtime.reports import LoadReport

Preference: TypeAlias = Literal["shardkeep", "stock"] | None
FromRank: TypeAlias = int | Literal["lowest"] | None
StepChoice: TypeAlias = int | Literal["latest", "best"] | None
Rename: TypeAlias = Mapping[str, str] | Callable[[str], str] | None

_PER_RANK_POLICIES = {
    None: _core.PerRankPolicy.REFUSE,
    "skip": _core.PerRankPolicy.SKIP,
    "all": _core.PerRankPolicy.ALL,
}
_PREFERENCES = {
    None: _core.Prefer.NEITHER,
    "shardkeep": _core.Prefer.NATIVE,
    "stock": _core.Prefer.STOCK,
}


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """How a tree is matched and filled, whether `load` or a stand-in for DCP has asked for it."""

    ignores_missing: bool = False
    ignores_unexpected: bool = False
    cast: bool = False
    per_rank: str | None = None
    from_rank: int | None = None
    report: LoadReport | None = None
    policy: _core.Policy = field(default_factory=_core.Policy.native)
    # Whether the caller has asked for no other names and no partial load.
    is_exact: bool = True
    # The top-level keys of Stateful objects that the caller has expanded, and will restore.
    handed_keys: frozenset[Any] = frozenset()

    def __post_init__(self) -> None:
        check_choice("per_rank", self.per_rank, *_PER_RANK_POLICIES)
        if self.report is not None and not isinstance(self.report, LoadReport):
            raise UsageError(f"report= must be a shardkeep.LoadReport, not {self.report!r}")

    def for_core(self) -> _core.MatchOptions:
        options = _core.MatchOptions()
        options.ignores_missing = self.ignores_missing
        options.ignores_unexpected = self.ignores_unexpected
        options.cast = self.cast
        options.per_rank = _PER_RANK_POLICIES[self.per_rank]
        options.from_rank = self.from_rank
        options.policy = self.policy
        options.lists_all = self.report is not None
        return options


def core_step(step: Any) -> _core.StepChoice:
    if step is None:
        return _core.StepChoice.unstated()
    if not isinstance(step, str):
        return _core.StepChoice.numbered(check_count("step=", step, 0))
    if step not in ("latest", "best"):
        raise UsageError(f'step= must be a whole number, "latest" or "best", not {step!r}')
    return _core.StepChoice.best() if step == "best" else _core.StepChoice.latest()


def core_preference(prefer: Preference) -> _core.Prefer:
    check_choice("prefer", prefer, *_PREFERENCES)
    return _PREFERENCES[prefer]


def core_from_rank(from_rank: Any) -> int | None:
    if from_rank is None or (isinstance(from_rank, str) and from_rank == "lowest"):
        return None if from_rank is None else _core.LOWEST_RANK
    if isinstance(from_rank, bool) or not isinstance(from_rank, int) or not 0 <= from_rank < 2**31:
        raise UsageError(f'from_rank= must be a rank or "lowest", not {from_rank!r}')
    return from_rank


def core_selection(
    checkpoint: _core.Checkpoint, *, select: Any, exclude: Any, rename: Rename
) -> _core.Selection | None:
    """None if all saved entries are to be loaded under their own names."""
    names = None if select is None else _names("select", select, may_be_empty=False)
    excluded = [] if exclude is None else _names("exclude", exclude, may_be_empty=True)
    if not names and not excluded and rename is None:
        return None
    return _core.Selection(names=names, renames=_renames(rename, checkpoint), excluded=excluded)


def _names(option: str, given: Any, *, may_be_empty: bool) -> list[str]:
    """The dotted names or globs in select= or exclude=, without any final dot."""
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not (names or may_be_empty) or not all(isinstance(name, str) for name in names):
        raise UsageError(f"{option}= must be a dotted name or a list of some, not {given!r}")
    return [name.removesuffix(".") for name in names]


def _renames(rename: Rename, checkpoint: _core.Checkpoint) -> list[tuple[str, str]]:
    """Pairs of a saved name and its new one. A function is called for each saved entry."""
    if rename is None:
        return []
    if isinstance(rename, Mapping):
        pairs = list(rename.items())
    elif callable(rename):
        pairs = [(name, rename(name)) for name in checkpoint.entry_names()]
    else:
        raise UsageError(f"rename= must be a dict or a function, not {rename!r}")
    for old, new in pairs:
        if not isinstance(old, str) or not isinstance(new, str):
            raise UsageError(f"rename= must go from name to name, not from {old!r} to {new!r}")
    if not isinstance(rename, Mapping):
        return pairs
    return [(old.removesuffix("."), new.removesuffix(".")) for old, new in pairs]
