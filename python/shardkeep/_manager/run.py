"""Connects the core's Manager to Python's states, stores and threads. Both managers use it."""

import atexit
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from shardkeep import _core
from shardkeep._communication import resolve_group
from shardkeep._errors import details_of, explain, from_core, origin_of
from shardkeep._runtime import pending_saves
from shardkeep._runtime.collective import Call, warn
from shardkeep._runtime.paths import Location
from shardkeep._runtime.pending_saves import PendingSave
from shardkeep._runtime.progress import ProgressOption, report_to
from shardkeep._runtime.reports import SaveReport
from shardkeep._save.operation import SaveOperation, SaveOptions
from shardkeep._storage import StorageOptions, open_store
from shardkeep._tree.tree import Tree
from shardkeep._xla.hooks import require_process_group

# Seconds that the exit waits for a thread which follows a run.
_LONGEST_LOOK = 10.0


@dataclass(frozen=True, kw_only=True)
class LocalTier:
    """A manager's local directory, with its retention and its intervals. 0 is no interval."""

    location: Location
    keep: int
    every: int
    every_microseconds: int


@dataclass(eq=False)
class _Host:
    """What the core's Manager asks of Python. It must not refer to that, which holds it."""

    root: Location
    local: Location | None
    storage_options: StorageOptions = field(repr=False)
    # On each thread, the exception of Python's that has last failed a call.
    _raised: threading.local = field(default_factory=threading.local)

    def location_of(self, tier: _core.Tier, name: str) -> Location:
        """A directory within a tier, or for "" the tier itself."""
        place = self.local if tier is _core.Tier.LOCAL and self.local else self.root
        return place.child(name) if name else place

    def open_store(self, tier: _core.Tier, name: str) -> _core.Store:
        return open_store(self.location_of(tier, name), self.storage_options)

    def lower_priority(self) -> None:
        pending_saves.lower_priority()

    def is_root_busy(self) -> bool:
        others = pending_saves.pending_saves(self.root.resolved, not_of=self)
        return not all(save._ended.is_set for save in others)

    def describe(self, error: BaseException) -> tuple[str, _core.ErrorDetails]:
        self._raised.error = error
        return explain(error), details_of(error)

    def take_raised(self) -> BaseException | None:
        raised: BaseException | None = vars(self._raised).pop("error", None)
        return raised

    def failure(self, message: str, details: _core.ErrorDetails) -> BaseException:
        """What to raise for a call that has failed on this thread."""
        raised = self.take_raised()
        if raised is not None and not isinstance(raised, Exception):
            return raised  # such as KeyboardInterrupt
        failure = from_core(message, details)
        failure.__cause__ = raised and origin_of(raised)
        return failure


class Run:
    """A core Manager, with its root and the options that all its calls share."""

    def __init__(
        self,
        call: Call,
        group: Any,
        storage_options: StorageOptions,
        *,
        is_xla: bool = False,
        local: LocalTier | None = None,
        **options: Any,
    ) -> None:
        """Collective, within `call`. `options` are those of _core.ManagerOptions."""
        self.root, self.group, self.memory, self._is_xla = call.location, group, call.memory, is_xla
        self.host = _Host(self.root, local.location if local else None, storage_options)
        self.first_tier = _core.Tier.LOCAL if local else _core.Tier.ROOT
        self.timeout: float = options["timeout"]
        self.last_save: PendingSave[SaveReport] | None = None
        # Held while `follow` is within the core.
        self.following = threading.RLock()
        settings = _core.ManagerOptions(
            typed_root=self.root.typed, resolved_root=self.root.resolved, is_xla=is_xla, **options
        )
        if local:
            settings.add_local_tier(
                path=local.location.resolved,
                keep=local.keep,
                every=local.every,
                every_microseconds=local.every_microseconds,
                memory=self.memory,
            )
        self.core = _core.Manager.open(call.session, resolve_group(group), settings, self.host)
        _runs.add(self)

    def location_of(self, step: int, tier: _core.Tier = _core.Tier.ROOT) -> Location:
        return self.host.location_of(tier, _core.step_name(step, self._is_xla))

    def location_of_saved(self, step: int, tier: _core.Tier, history: _core.History) -> Location:
        """Like `location_of`, but the step may be one that another stack has left in the root."""
        for known in history.steps if tier is _core.Tier.ROOT else ():
            if known.number == step and known.foreign_directory:
                return self.host.location_of(tier, known.foreign_directory)
        return self.location_of(step, tier)

    @contextmanager
    def calling(self) -> Iterator[_core.Manager]:
        """Raises the core's failures as CheckpointError, and shows its warnings afterwards."""
        try:
            yield self.core
        except _core.Error as error:
            failure = self.host.failure(*error.args)
            raise failure from failure.__cause__
        finally:
            self.host.take_raised()
            if self.last_save is not None:
                self.last_save._wait(timeout=0)  # if the call has waited for it, it is done() too
        for message in self.core.take_warnings():
            warn(message)

    def wait(self) -> None:
        """Waits for the background saves, and raises a failure that nobody has seen."""
        with self.calling() as core:
            core.wait()
        # The core does not know of a warning that a filter has made the save's exception.
        if failure := pending_saves.take_unseen_failure(self.host):
            raise failure

    def save(
        self,
        step: int,
        collect: Callable[[], Tree],
        options: SaveOptions,
        *,
        metric: Callable[[], float | None] = lambda: None,
        force: bool = True,
        in_background: bool = True,
        overlap: bool = False,
        progress: ProgressOption = None,
    ) -> PendingSave[SaveReport]:
        """Saves a due or forced step. `collect` and `metric` run once the ranks have met."""
        job = _StepSave(self, step, collect, metric, options, overlap, progress)
        with self.calling() as core:
            try:
                outcome = core.save(step, job, is_forced=force, is_in_background=in_background)
            finally:
                # Only now may a signal handler wait for this save. The core holds the save's thread
                # back until `job.launch` has returned to it.
                job.future._starter = None
        assert outcome is not None
        self.last_save = job.future
        pending_saves.wait_if_exiting()
        if not job.is_in_background:
            job.finish_in_foreground(outcome)
        for message in outcome.warnings:
            warn(message)
        return job.future


class _StepSave:
    """Python's part of saving one step. core/manager/save_job.h has the order of the methods."""

    def __init__(
        self,
        run: Run,
        step: int,
        collect: Callable[[], Tree],
        metric: Callable[[], float | None],
        options: SaveOptions,
        overlap: bool,
        progress: ProgressOption,
    ) -> None:
        self.future = PendingSave[SaveReport]()
        self.is_in_background = False
        self._host, self._group, self._memory = run.host, run.group, run.memory
        self._location = run.location_of(step, run.first_tier)
        self._sources = [(collect, metric)]  # taken out, as they hold the caller's state
        self._options, self._overlap, self._progress = options, overlap, progress
        self._start = time.perf_counter()
        self._stall = 0.0
        self._warnings: list[str] = []

    def plan(
        self, session: _core.Session, directory: _core.Store, stability: _core.Stability | None
    ) -> tuple[_core.Save, float | None]:
        require_process_group(self._group, session.size)
        if callable(self._progress):
            report_to(session, self._progress)
        collect, find_metric = self._sources.pop()
        metric = find_metric()
        session.enter("collecting the state")
        self._call = Call(session, self._location, directory, self._memory, self._start)
        options = replace(self._options, stability=stability)
        self._saving = SaveOperation(self._call, collect(), options)
        return self._saving.planned, metric

    def take_snapshot(self) -> None:
        self._saving.take_snapshot(overlap=self._overlap)

    def launch(self, work: Callable[[], None]) -> None:
        self.is_in_background = True
        self._stall = time.perf_counter() - self._start
        pending_saves.launch(self.future, self._location.resolved, work, owner=self._host)

    def finish_snapshot(self) -> None:
        self._saving.finish_snapshot()
        self.future._snapshot.set()
        pending_saves.lower_priority()

    def end(self, outcome: _core.SaveOutcome) -> None:
        try:
            self._saving.free_snapshot()
        finally:
            if outcome.failure is None:
                self._call.record(outcome.totals, stall=self._stall + self.future._waited)
                self._warnings = outcome.warnings
                self.future._end(self._saving.report, None)
            else:
                self.future._end(None, self._host.failure(*outcome.failure))

    def report(self) -> None:
        def announce() -> None:
            self._call.log()
            for message in self._warnings:
                warn(message)

        self.future._report(announce)

    def take_unseen_failure(self) -> bool:
        return self.future._take_unseen_failure() is not None

    def finish_in_foreground(self, outcome: _core.SaveOutcome) -> None:
        self._call.record(outcome.totals)
        self.future._end(self._saving.report, None)
        self.report()


_runs: "weakref.WeakSet[Run]" = weakref.WeakSet()


@atexit.register
def _leave_core() -> None:
    """No thread may be within the core when the interpreter ends: neither a watchdog's, nor a
    drain's, nor a daemon thread that follows a run, which stays at this lock from now on."""
    for run in list(_runs):
        run.core.stop_draining()
        run.core.stop_watching()
        run.following.acquire(timeout=_LONGEST_LOOK)
