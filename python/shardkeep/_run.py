"""The steps under one root: what both managers share."""

import dataclasses
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from shardkeep import _core
from shardkeep._call import Access, Call, collective
from shardkeep._errors import CheckpointError
from shardkeep._paths import Location, PathLike, locate
from shardkeep._pending import Lane
from shardkeep._saving import SaveOptions, Saving
from shardkeep._state.tree import Tree
from shardkeep._storage import StorageOptions, open_store

_LARGEST_COUNT = 10**18 - 1


def check_count(name: str, value: Any, least: int) -> int:
    try:
        if not isinstance(value, bool) and least <= operator.index(value) <= _LARGEST_COUNT:
            return operator.index(value)
    except TypeError:
        pass
    shown = repr(value) if isinstance(value, (int, float, str)) else f"a {type(value).__name__}"
    raise CheckpointError(f"{name} must be a whole number from {least} up, not {shown}")


@dataclass
class Run:
    catalog: _core.Catalog
    group: Any
    timeout: float = _core.DEFAULT_TIMEOUT
    memory: int = _core.DEFAULT_MEMORY
    storage_options: StorageOptions = dataclasses.field(default=None, repr=False)
    waits_for_progress: bool = False
    root: Location = dataclasses.field(init=False)

    @contextmanager
    def opening(
        self, root: PathLike, find: Callable[[PathLike], Location] = locate
    ) -> Iterator[Call]:
        """The body runs before the root is scanned. Later calls keep to where it was found."""
        with self._call("open a manager on", root, find=find) as call:
            self.root = call.location
            yield call
            self.catalog.scan(call.session, call.store)

    def scan(self) -> None:
        with self._call("list the steps in", self.root, access=Access.LISTS) as call:
            self.catalog.scan(call.session, call.store)

    def location_of(self, step: int) -> Location:
        return self.root.child(self.catalog.name_of(step))

    @contextmanager
    def saving(
        self,
        step: int,
        collect: Callable[[], Tree],
        options: SaveOptions,
        lane: Lane | None = None,
        metric: Callable[[], float | None] = lambda: None,
    ) -> Iterator[Saving]:
        """The body runs the save, or starts it. Old steps are deleted as its last part."""

        with self._call("save", self.location_of(step), lane=lane) as call:
            root = open_store(self.root, self.storage_options)
            options = dataclasses.replace(
                options,
                label=(step, self.catalog.admit(step, metric())),
                before_writing=lambda session: self.catalog.require_no_rival(session, root, step),
                after_commit=lambda session, saved: self.catalog.settle(session, root, step, saved),
            )
            call.session.enter("collecting the state")
            yield Saving(call, collect(), options)

    def _call(self, verb: str, path: PathLike, **options: Any) -> AbstractContextManager[Call]:
        arguments = self.group, self.timeout, self.memory, self.storage_options
        return collective(
            verb, path, *arguments, waits_for_progress=self.waits_for_progress, **options
        )
