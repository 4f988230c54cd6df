"""The options of an optimizer's groups, such as learning rates. They follow the parameters too."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from shardkeep import _core
from shardkeep._errors import MismatchError
from shardkeep._tree.live_optimizer import LiveOptimizer, options_of
from shardkeep._tree.tree import NONE

# Options that set torch's optimizers apart from each other.
_TELLING_OPTIONS = {
    "betas",
    "beta2_decay",
    "etas",
    "lambd",
    "lr_decay",
    "max_iter",
    "momentum",
    "rho",
}


class _Source(NamedTuple):
    """A saved group: which stage's list it is in, and where."""

    stage: int
    group: int


class SavedGroups:
    """The "param_groups" of a saved optimizer. Each pipeline stage may have saved its own list.

    Attributes:
        stages: The distinct lists. This rank's comes first, if it saved one.
        listed: The parameters of all those lists.
    """

    def __init__(self, stages: list[Any]) -> None:
        self.stages = stages
        self.listed: list[_core.Checkpoint.ListedParameter] = []
        for stage, groups in enumerate(stages):
            if not isinstance(groups, list) or not all(map(_is_group, groups)):
                raise MismatchError("what was saved as its param_groups is no list of groups")
            seen = set()  # torch lets a group list a parameter twice
            for number, group in enumerate(groups):
                names = group.get("param_names") or [""] * len(group["params"])
                for key, name in zip(group["params"], names, strict=True):
                    listed = _core.Checkpoint.ListedParameter(
                        key=str(key),
                        is_position=not isinstance(key, str),
                        own_name=str(name),
                        stage=stage,
                        group=number,
                    )
                    if listed.key not in seen:
                        seen.add(listed.key)
                        self.listed.append(listed)

    def options(self, source: _Source) -> dict[str, Any]:
        return options_of(self.stages[source.stage][source.group])

    def differ_for_one_parameter(self) -> bool:
        """Whether ranks that had the same parameter gave it different options."""
        first: dict[str, _Source] = {}
        sources = ((one.key, _Source(one.stage, one.group)) for one in self.listed)
        pairs = {(first.setdefault(key, source), source) for key, source in sources}
        return any(_differing(self.options(a), self.options(b)) for a, b in pairs if a != b)


class MatchedGroups:
    """The saved options for each group of a live optimizer.

    `positions` has, for each live parameter, its position in `saved.listed`, or NONE.
    """

    def __init__(self, live: LiveOptimizer, saved: SavedGroups, positions: list[int]) -> None:
        self._live_groups = live.state_dict["param_groups"]
        self._saved = saved
        # For each live group: the saved groups of its parameters, each with the key of one.
        self._sources: list[dict[_Source, str]] = [{} for _ in self._live_groups]
        for parameter, position in zip(live.parameters, positions, strict=True):
            if position != NONE:
                listed = saved.listed[position]
                source = _Source(listed.stage, listed.group)
                self._sources[parameter.group].setdefault(source, listed.key)
        # An empty group has no parameter to follow, and so goes by its position.
        for number, group in enumerate(self._live_groups):
            if not group["params"] and len(saved.stages[0]) == len(self._live_groups):
                self._sources[number][_Source(stage=0, group=number)] = ""

    def require_agreement(self, prefix: str) -> None:
        """Raises if one group has parameters that were saved with different options.

        `prefix` is the optimizer's dotted name and a dot, for the message.
        """
        for sources in filter(None, self._sources):
            (first, one), *others = sources.items()
            for source, other in others:
                if fields := _differing(self._saved.options(first), self._saved.options(source)):
                    raise MismatchError(
                        f"'{one}' and '{other}' are in one group here, but were saved with a "
                        f"different {fields[0]}; give them groups of their own, or keep this "
                        f'optimizer\'s options with exclude="{prefix}param_groups"'
                    )

    @property
    def have_kept_their_order(self) -> bool:
        """Whether each live group has the learning rates that were saved at its position.

        Positions are those of the first stage, since a scheduler's state comes from the same rank:
        this one, or else the lowest.
        """

        def rates(source: _Source) -> dict[str, Any]:
            return {k: v for k, v in self._saved.options(source).items() if k.endswith("lr")}

        return len(self._saved.stages[0]) == len(self._live_groups) and all(
            any(
                one.group == number
                and not _differing(rates(one), rates(_Source(stage=0, group=number)))
                for one in sources
            )
            for number, sources in enumerate(self._sources)
            if sources
        )

    def require_same_kind(self) -> None:
        """Raises if the options show that another kind of optimizer was saved."""
        for group, sources in zip(self._live_groups, self._sources, strict=True):
            for source in sources:
                ours, theirs = (
                    _TELLING_OPTIONS & {*one} for one in (group, self._saved.options(source))
                )
                if ours - theirs and theirs - ours:
                    raise MismatchError(
                        f"it was saved with the option '{min(theirs - ours)}', but has "
                        f"'{min(ours - theirs)}' here; use the kind of optimizer that was saved, "
                        "or leave it out"
                    )

    def to_load(self) -> list[dict[str, Any]]:
        """The live groups, with their saved options. One with only new parameters keeps its own."""
        return [
            {**group, **(self._saved.options(next(iter(sources))) if sources else {})}
            for group, sources in zip(self._live_groups, self._sources, strict=True)
        ]


def _is_group(group: Any) -> bool:
    return isinstance(group, Mapping) and isinstance(group.get("params"), (list, tuple))


def _differing(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """The options that two groups do not have in common, with equal values."""
    absent = object()
    return [
        field
        for field in {**first, **second}
        if not _are_equal(first.get(field, absent), second.get(field, absent))
    ]


def _are_equal(first: Any, second: Any) -> bool:
    if hasattr(first, "tolist") and hasattr(second, "tolist"):  # a learning rate may be a tensor
        first, second = first.tolist(), second.tolist()
    return first is second or bool(first == second)
