"""Turns the arguments of `load`, or of a Manager's restore, into a call of the core's load."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from shardkeep import _core
from shardkeep._load.layout_map import core_layout_map
from shardkeep._load.operation import LoadOperation
from shardkeep._load.options import (
    FromRank,
    LoadOptions,
    Preference,
    Rename,
    core_from_rank,
    core_preference,
    core_selection,
)
from shardkeep._runtime.collective import Call, check_choice
from shardkeep._runtime.garbage_collection import collector_paused_at_first
from shardkeep._runtime.reports import LoadReport
from shardkeep._tree.decoder import Allow, Decoder
from shardkeep._tree.resizing import mark_resizable
from shardkeep._tree.tree import Dialect, Tree
from shardkeep.maps import LayoutMap

_SHARING = {
    None: _core.ReadSharing.DEFAULT,
    True: _core.ReadSharing.ALWAYS,
    False: _core.ReadSharing.NEVER,
}


@dataclass(frozen=True, kw_only=True)
class LoadRequest:
    """The options of `load` that say what to load and how, as the caller gave them.

    They are checked only within a call, so that all ranks hear of a bad one. One request may serve
    several calls, if a step turns out to be deleted or damaged.
    """

    select: str | Iterable[str] | None = None
    exclude: str | Iterable[str] = ()
    rename: Rename = None
    layout_map: LayoutMap | None = None
    dequantize: bool = False
    ignore_unexpected: bool = False
    ignore_missing: bool = False
    partial: bool = False
    report: LoadReport | None = None
    cast: bool = False
    per_rank: Literal["skip", "all"] | None = None
    from_rank: FromRank = None
    allow: Allow = ()
    prefer: Preference = None
    share_reads: bool | None = None

    def __post_init__(self) -> None:
        # An iterator would be used up by the first call.
        for name in ("select", "exclude", "allow"):
            if isinstance(given := getattr(self, name), Iterator):
                object.__setattr__(self, name, list(given))

    @collector_paused_at_first(seconds=1)
    def run(self, call: Call, into: Any, *, step: _core.StepChoice | None) -> Any:
        """Collective. Loads the checkpoint at the call's path, and returns the state.

        Without `step`, the path is a step that a Manager has chosen.
        """
        operation = self._operation(call, into)
        try:
            _core.load(
                call.session,
                call.store,
                operation,
                prefer=self._preference(step),
                step=step,
                match=operation.options.for_core(),
                memory=call.memory,
                sharing=_SHARING[self.share_reads],
                dequantizes=bool(self.dequantize),
                layout_map=core_layout_map(self.layout_map),
            )
        except BaseException:
            operation.undo()
            raise
        return operation.state

    def _preference(self, step: _core.StepChoice | None) -> _core.Prefer:
        if step is None and self.prefer is None:
            return _core.Prefer.CHECKPOINT  # a model's weights beside it are not the step
        return core_preference(self.prefer)

    def _operation(self, call: Call, into: Any) -> LoadOperation:
        check_choice("share_reads", self.share_reads, *_SHARING)
        options = LoadOptions(
            ignores_missing=bool(self.ignore_missing or self.partial),
            ignores_unexpected=bool(self.ignore_unexpected or self.partial),
            cast=bool(self.cast),
            per_rank=self.per_rank,
            from_rank=core_from_rank(self.from_rank),
            report=self.report,
            is_exact=not (self.rename or self.layout_map or self.partial),
        )
        call.figures = figures = self.report or LoadReport()

        def select(checkpoint: _core.Checkpoint) -> _core.Selection | None:
            figures.path = os.fsdecode(checkpoint.path)  # known only now, if the path was a run's
            return core_selection(
                checkpoint, select=self.select, exclude=self.exclude, rename=self.rename
            )

        def collect() -> Tree:
            tree = Tree.empty() if into is None else Tree(into, Dialect.NATIVE)
            mark_resizable(tree)
            return tree

        return LoadOperation(call, Decoder(self.allow), options, collect=collect, select=select)
