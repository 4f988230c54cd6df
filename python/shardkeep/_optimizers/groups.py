"""The options of an optimizer's groups, such as learning rates. They follow the parameters too."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from shardkeep._errors import CheckpointError
from shardkeep._optimizers.live import LiveOptimizer, options_of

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


class Listed(NamedTuple):
    """A parameter in a saved group. The core's ListedParameter."""

    key: str
    is_position: bool
    own_name: str
    stage: int
    group: int


class SavedGroups:
    """The "param_groups" of a saved optimizer. Each pipeline stage may have saved its own list.

    Attributes:
        stages: The distinct lists. This rank's comes first, if it saved one.
        listed: The parameters of all of them.
    """

    def __init__(self, stages: list[Any]) -> None:
        self.stages = stages
        self.listed: list[Listed] = []
        for stage, groups in enumerate(stages):
            if not isinstance(groups, list) or not all(map(_is_group, groups)):
                raise CheckpointError("what was saved as its param_groups is no list of groups")
            once: dict[str, Listed] = {}  # torch lets a group list a parameter twice
            for number, group in enumerate(groups):
                names = group.get("param_names") or [""] * len(group["params"])
                for key, name in zip(group["params"], names, strict=True):
                    listed = Listed(str(key), not isinstance(key, str), str(name), stage, number)
                    once.setdefault(listed.key, listed)
            self.listed += once.values()

    def options(self, source: tuple[int, int]) -> dict[str, Any]:
        stage, group = source
        return options_of(self.stages[stage][group])

    def differ_for_one_parameter(self) -> bool:
        """Whether ranks that had the same parameter gave it different options."""
        first: dict[str, tuple[int, int]] = {}
        pairs = {(first.setdefault(one.key, one[3:]), one[3:]) for one in self.listed}
        return any(_differing(self.options(a), self.options(b)) for a, b in pairs if a != b)


class MatchedGroups:
    """The saved options for each group of a live optimizer.

    `partners` has, for each live parameter, where it was listed, or None.
    """

    def __init__(
        self, live: LiveOptimizer, saved: SavedGroups, partners: list[Listed | None]
    ) -> None:
        self._live_groups = live.state_dict["param_groups"]
        self._saved = saved
        # For each live group: the saved groups of its parameters, each with one of those.
        self._sources: list[dict[tuple[int, int], str]] = [{} for _ in self._live_groups]
        for parameter, listed in zip(live.parameters, partners, strict=True):
            if listed is not None:
                self._sources[parameter.group].setdefault(listed[3:], listed.key)
        for number, group in enumerate(self._live_groups):
            if not group["params"] and len(saved.stages[0]) == len(self._live_groups):
                self._sources[number][0, number] = ""

    def require_agreement(self, name: str) -> None:
        """Raises if one group has parameters that were saved with different options."""
        for sources in filter(None, self._sources):
            (first, one), *others = sources.items()
            for source, other in others:
                if fields := _differing(self._saved.options(first), self._saved.options(source)):
                    raise CheckpointError(
                        f"'{one}' and '{other}' are in one group here, but were saved with a "
                        f"different {fields[0]}; give them groups of their own, or keep this "
                        f'optimizer\'s options with exclude="{name}param_groups"'
                    )

    @property
    def have_kept_their_order(self) -> bool:
        """Whether each has the learning rates that were at its position. A scheduler's state
        comes from the first stage: that is this rank's, or else the lowest rank's."""

        def rates(source: tuple[int, int]) -> dict[str, Any]:
            return {k: v for k, v in self._saved.options(source).items() if k.endswith("lr")}

        return len(self._saved.stages[0]) == len(self._live_groups) and all(
            any(at[1] == number and not _differing(rates(at), rates((0, number))) for at in sources)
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
                    raise CheckpointError(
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
