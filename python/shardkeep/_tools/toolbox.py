"""Runs one of the core's tools, on paths as people type them."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from shardkeep import _core
from shardkeep._errors import CheckpointError
from shardkeep._load.api import Preference, StepChoice, core_preference, core_step
from shardkeep._runtime.collective import LONGEST_TIMEOUT, Access, collective
from shardkeep._runtime.paths import Location, PathLike, locate
from shardkeep._save.pending import wait_for_saves
from shardkeep._storage import StorageOptions, open_store

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgtp])(i?))?b?\s*", re.IGNORECASE | re.ASCII)


def parse_size(name: str, size: object) -> int:
    """As transformers reads it: a GB has 1,000 MB, and a GiB 1,024 MiB."""
    if isinstance(size, (int, float)) and not isinstance(size, bool) and 1 <= size < 2**62:
        return int(size)
    if isinstance(size, str) and (found := _SIZE.fullmatch(size)):
        unit = (
            (1024 if found[3] else 1000) ** (1 + "kmgtp".index(found[2].lower())) if found[2] else 1
        )
        if 1 <= (count := int(Decimal(found[1]) * unit)) < 2**62:
            return count
    raise CheckpointError(f"{name} must be a size such as 500MB or 2GiB, not {size!r}")


def locate_checkpoint(path: PathLike) -> Location:
    """One of a checkpoint's own files stands for all of it."""
    location = locate(path)
    whole = _core.enclosing_checkpoint(location.resolved)
    for _ in range(location.resolved.count(b"/") - whole.count(b"/")):
        location = location.parent()
    return location


@dataclass
class Toolbox:
    memory: int = _core.TOOL_MEMORY
    timeout: float = LONGEST_TIMEOUT
    prefer: Preference = None
    storage_options: StorageOptions = field(default=None, repr=False)
    # Is around the work, and may ask for the bytes done and in all.
    watch: Callable[[Callable[[], tuple[int, int]]], AbstractContextManager[Any]] = nullcontext
    chosen_step: str = ""
    # A session that fails uses them once more, to take back what it wrote.
    _stores: list[_core.Store] = field(default_factory=list)

    @contextmanager
    def working(
        self,
        verb: str,
        path: PathLike,
        find: Callable[[PathLike], Location] = locate_checkpoint,
        group: Any = "self",
    ) -> Iterator[_core.Tools]:
        """A failure of the body says "cannot `verb` `path`"."""
        arguments = group, self.timeout, self.memory, self.storage_options, find
        with collective(verb, path, *arguments, access=Access.LOOKS) as call:
            tools = _core.Tools(call.session, call.memory, core_preference(self.prefer))
            with self.watch(lambda: tools.progress):
                yield tools

    def store(self, location: Location) -> _core.Store:
        wait_for_saves(location.resolved)
        self._stores.append(open_store(location, self.storage_options))
        return self._stores[-1]

    def checkpoint(
        self, tools: _core.Tools, paths: Sequence[PathLike], step: StepChoice = None
    ) -> list[_core.Store]:
        """As `parts`, but a run's root stands for one of its steps, which `chosen_step` names."""
        roots = self.parts(paths)
        self.chosen_step = tools.choose_step(roots, core_step(step))
        if not self.chosen_step:
            return roots
        places = {place.resolved: place for place in map(locate_checkpoint, paths)}
        return [self.store(place.child(self.chosen_step)) for place in places.values()]

    def parts(self, paths: Sequence[PathLike]) -> list[_core.Store]:
        """A shell's glob may well name one checkpoint twice."""
        distinct = {place.resolved: place for place in map(locate_checkpoint, paths)}
        return [self.store(place) for place in distinct.values()]
