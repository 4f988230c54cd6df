"""Runs one of the core's tools, on paths as people type them."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, TypeAlias

from shardkeep import _core
from shardkeep._errors import UsageError
from shardkeep._load.options import Preference, StepChoice, core_preference, core_step
from shardkeep._runtime.collective import LONGEST_TIMEOUT, Access, collective
from shardkeep._runtime.paths import Location, PathLike, locate
from shardkeep._runtime.pending_saves import wait_for_saves
from shardkeep._storage import StorageOptions, open_store

# A tool's result, with the fields that --json prints. core/tools/reports.cc defines them.
Report: TypeAlias = dict[str, Any]
# Returns the bytes that a tool has done, and those in all. Any thread may call it.
AskProgress: TypeAlias = Callable[[], tuple[int, int]]

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgtp])(i?))?b?\s*", re.IGNORECASE | re.ASCII)


def read_report(text: str) -> Report:
    """Parses the JSON that a method of `_core.Tools` has returned."""
    report: Report = json.loads(text)
    return report


def parse_size(name: str, size: object) -> int:
    """The bytes in a number or in a text such as "2GB". `name` is for the error.

    As in transformers, a GB has 1,000 MB, and a GiB 1,024 MiB.
    """
    if isinstance(size, (int, float)) and not isinstance(size, bool) and 1 <= size < 2**62:
        return int(size)
    if isinstance(size, str) and (found := _SIZE.fullmatch(size)):
        unit = (
            (1024 if found[3] else 1000) ** (1 + "kmgtp".index(found[2].lower())) if found[2] else 1
        )
        if 1 <= (count := int(Decimal(found[1]) * unit)) < 2**62:
            return count
    raise UsageError(f"{name} must be a size such as 500MB or 2GiB, not {size!r}")


def locate_checkpoint(path: PathLike) -> Location:
    """Like `locate`, but one of a checkpoint's own files stands for the whole checkpoint."""
    location = locate(path)
    whole = _core.enclosing_checkpoint(location.resolved)
    for _ in range(location.resolved.count(b"/") - whole.count(b"/")):
        location = location.parent()
    return location


@dataclass(kw_only=True)
class Toolbox:
    """The options that all tools share, and the stores that one call of a tool has opened."""

    memory: int = _core.TOOL_MEMORY
    timeout: float = LONGEST_TIMEOUT
    prefer: Preference = None
    storage_options: StorageOptions = field(default=None, repr=False)
    # Gives a context that the work runs in, such as a progress bar.
    watch: Callable[[AskProgress], AbstractContextManager[Any]] = nullcontext
    # The directory of the step that `checkpoint` has last chosen, or "".
    chosen_step: str = ""
    # The stores must outlive the session, which after a failure deletes what it wrote.
    _stores: list[_core.Store] = field(default_factory=list)

    @contextmanager
    def working(
        self,
        verb: str,
        path: PathLike,
        *,
        find: Callable[[PathLike], Location] = locate_checkpoint,
        group: Any = "self",
    ) -> Iterator[_core.Tools]:
        """Opens a session, and yields the tools. A failure says "cannot `verb` `path`"."""
        with collective(
            verb,
            path,
            group=group,
            timeout=self.timeout,
            memory=self.memory,
            storage_options=self.storage_options,
            find=find,
            access=Access.LOOKS,
        ) as call:
            tools = _core.Tools(call.session, call.memory, core_preference(self.prefer))
            with self.watch(lambda: tools.progress):
                yield tools

    def store(self, location: Location) -> _core.Store:
        """Opens a store, once this process's background saves to that place have ended."""
        wait_for_saves(location.resolved)
        self._stores.append(open_store(location, self.storage_options))
        return self._stores[-1]

    def checkpoint(
        self, tools: _core.Tools, paths: Sequence[PathLike], step: StepChoice = None
    ) -> list[_core.Store]:
        """Like `host_dirs`, but a run's root stands for one of its steps."""
        roots = self.host_dirs(paths)
        self.chosen_step = tools.choose_step(roots, core_step(step))
        if not self.chosen_step:
            return roots
        return self.step_dirs(paths, self.chosen_step)

    def step_dirs(self, roots: Sequence[PathLike], directory: str) -> list[_core.Store]:
        """Opens one step's directory in each host's root of a run."""
        return [self.store(place.child(directory)) for place in _distinct_places(roots)]

    def host_dirs(self, paths: Sequence[PathLike]) -> list[_core.Store]:
        """Opens the hosts' directories of one checkpoint."""
        return [self.store(place) for place in _distinct_places(paths)]


def _distinct_places(paths: Sequence[PathLike]) -> list[Location]:
    """Each checkpoint once, as a shell's glob may name several files of the same one."""
    return list({place.resolved: place for place in map(locate_checkpoint, paths)}.values())
