"""The checkpoints of a long run."""

import math
import operator
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Literal, NamedTuple, SupportsFloat

from shardkeep import _core
from shardkeep._adapters import snapshot
from shardkeep._communication import preemption_notice
from shardkeep._errors import UsageError
from shardkeep._load.options import StepChoice, core_step
from shardkeep._load.request import LoadRequest
from shardkeep._manager import exit_drain
from shardkeep._manager.loader_workers import protect_workers
from shardkeep._manager.run import LocalTier, Run
from shardkeep._runtime.collective import (
    LONGEST_TIMEOUT,
    Call,
    check_choice,
    check_count,
    check_positive,
    collective,
)
from shardkeep._runtime.paths import PathLike, is_url, locate
from shardkeep._runtime.pending_saves import PendingSave
from shardkeep._runtime.progress import ProgressOption, check_progress, showing_progress
from shardkeep._runtime.reports import SaveReport, log
from shardkeep._save.operation import SaveOptions
from shardkeep._storage import StorageOptions, open_store
from shardkeep._tree.tree import Dialect, Tree

# Loads the step with this number from its directory, within the manager's session.
_StepLoader = Callable[[int, _core.Session, _core.Store, _core.Tier], None]

_RANKINGS = {"min": _core.Ranking.LOWEST, "max": _core.Ranking.HIGHEST}


class Restored(NamedTuple):
    """What `Manager.restore` returns, and `Manager.follow` yields."""

    step: int
    state: Any


@dataclass(frozen=True, kw_only=True)
class StepInfo:
    """One directory of a run, as `Manager.history` lists it.

    Attributes:
        state: "committed"; "abandoned", if the run went back to below it; "damaged"; "unfinished";
            "unmanaged", if no manager wrote it; "linked"; or "misplaced", for a copy of another.
        saved_at: In seconds of Unix time, if that is known.
        in_root: Whether the root has it. False only for a step that a local tier has not drained.
        in_local: Whether the local tier has it.
    """

    __module__ = "shardkeep"

    step: int
    state: str
    metric: float | None
    pinned: bool
    saved_at: float | None
    in_root: bool = True
    in_local: bool = False


class Manager:
    """Saves steps in the background as root/step-N, deletes old ones, and resumes from the latest.

    All ranks of the group make it together and call its methods alike, except where one says that
    a rank may call it alone.

    Args:
        root: A directory or URL, as for `shardkeep.save`. It need not exist.
        keep: How many of the newest steps to keep. By default, all.
        keep_every: Also keep the steps that are multiples of this.
        keep_best: Also keep so many steps with the best `metric`.
        best: Whether the lowest or the highest metric is the best. The run records the choice.
            Without one it is as recorded, or else the lowest.
        every: Save only the steps that are multiples of this.
        every_seconds: Save when so long has passed since the last save. With neither of the two,
            every call of `save` saves.
        local: A directory on each host's RAM disk or own disk. Steps are saved there, and drained
            to `root` in the background. The options above describe the root.
        local_every: Also save the multiples of this to `local`. If the root has an interval of
            its own, they are not meant for it.
        local_every_seconds: Also save to `local` when so long has passed since the last save.
        local_keep: How many of the newest steps `local` keeps. By default, two.
        signals: After one of these on any rank, all ranks save one step and `should_stop` turns
            true. They are caught from the first `save`, or in a `with` block, until `close`.
        overlap: As for `shardkeep.async_save`.
        progress: As for `shardkeep.async_save`, and for a restore as for `shardkeep.load`.

    The other options are those of `shardkeep.save`.
    """

    __module__ = "shardkeep"

    _saves_in_background = True

    def __init__(
        self,
        root: PathLike,
        keep: int | None = None,
        *,
        keep_every: int | None = None,
        keep_best: int = 0,
        best: Literal["min", "max"] | None = None,
        every: int | None = None,
        every_seconds: float | None = None,
        local: PathLike | None = None,
        local_every: int | None = None,
        local_every_seconds: float | None = None,
        local_keep: int | None = None,
        signals: Iterable[int] = (signal.SIGTERM,),
        overlap: bool = False,
        copies: int = 1,
        compare: Literal["full", "sample"] = "full",
        group: Any = None,
        timeout: float = _core.DEFAULT_TIMEOUT,
        memory: int = _core.DEFAULT_MEMORY,
        storage_options: StorageOptions = None,
        progress: ProgressOption = None,
    ) -> None:
        self._overlap = bool(overlap)
        self._progress = progress
        self._is_closed = False
        self._drains_at_end = False
        with collective("open a manager on", root, group, timeout, memory, storage_options) as call:
            self._timeout = min(timeout, LONGEST_TIMEOUT)
            self._options = SaveOptions.native(compare, copies)
            if best is not None:
                check_choice("best", best, *_RANKINGS)
            check_progress(progress)
            numbers = _signal_numbers(signals)
            self._run = Run(
                call,
                group,
                storage_options,
                local=_local_tier(local, local_keep, local_every, local_every_seconds),
                timeout=self._timeout,
                waits_for_progress=False,
                **_retention(keep, keep_every, keep_best),
                ranking=_core.Ranking.DEFAULT if best is None else _RANKINGS[best],
                every=0 if every is None else check_count("every=", every, 1),
                every_microseconds=_microseconds("every_seconds", every_seconds),
                signals=numbers,
            )
        self._has_notice = preemption_notice() if signal.SIGTERM in numbers else None
        protect_workers(numbers)

    @property
    def should_stop(self) -> bool:
        """Whether a signal has come and its step is saved. It turns true at one step on all."""
        return self._run.core.should_stop

    def should_save(self, step: int) -> bool:
        """Whether `save(step)` will save, for a loop with work to do first. All ranks call it."""
        step = check_count("the step", step, 0)
        self._require_open()
        with self._run.calling() as core:
            if self._has_notice is not None and self._has_notice(step):
                core.note_preemption()
            return core.should_save(step)

    def save(
        self, step: int, state: Any, *, metric: SupportsFloat | None = None, force: bool = False
    ) -> PendingSave[SaveReport] | None:
        """Call it at every step. If the step is due, it returns once the snapshot is taken.

        After a signal it returns only when the step is durable in the root. A step that exists is
        replaced.

        Args:
            metric: For `keep_best` and `best_step`. Rank 0's counts. With NaN or an infinity the
                step has none. A step that is saved again without any keeps the one that it had.
            force: Save although the step is not due, and count it as due in the root.

        Returns:
            The save, or None if the step is not due. With a local tier, it ends at that tier.

        Raises:
            CheckpointError: Also if the save before has failed, if the root has taken no step from
                a local tier for `timeout`, or if the step is below the latest.
        """
        if not (self.should_save(step) or force):
            return None
        self._note_use()
        return self._run.save(
            operator.index(step),
            lambda: Tree(state, Dialect.NATIVE),
            self._options,
            metric=lambda: _metric(metric),
            force=bool(force),
            in_background=self._saves_in_background,
            overlap=self._overlap,
            progress=self._progress,
        )

    def wait_for_snapshot(self) -> None:
        """With `overlap`, returns once the state may be changed again."""
        if self._run.last_save is not None:
            self._run.last_save.wait_for_snapshot()

    def wait(self) -> None:
        """Returns when its saves are durable and old steps are deleted, or raises a failure.

        With a local tier it waits for that tier alone, and `drain` for the root.
        """
        self._run.wait()

    def drain(self) -> None:
        """Returns when the root has the latest step, or raises. All ranks call it."""
        self._require_open()
        self.wait()
        with self._run.calling() as core:
            core.drain(patience=None)

    def restore(
        self,
        into: Any = None,
        *,
        step: StepChoice = None,
        fall_back: bool = False,
        missing_ok: bool = False,
        **options: Any,
    ) -> Restored | None:
        """Loads the latest step, as `shardkeep.load` does, whose options it takes.

        Args:
            step: A step's number, or "best". If the run then trains on from it, that is a rollback:
                the later steps are abandoned, also for every restart.
            fall_back: If a step is damaged or has lost files, warn and try the one before.
            missing_ok: Return None if nothing in the root looks like a checkpoint, as at the start
                of a run.
        """
        timeout = check_positive("timeout", options.pop("timeout", self._timeout), "seconds")
        return self._load(
            lambda core, load: core.restore(
                load,
                step=core_step(step),
                falls_back=bool(fall_back),
                may_be_new=bool(missing_ok),
                timeout=min(timeout, LONGEST_TIMEOUT),
            ),
            into,
            options,
        )

    def follow(
        self,
        into: Any = None,
        *,
        after: int | None = None,
        patience: float | None = None,
        fall_back: bool = False,
        **options: Any,
    ) -> Iterator[Restored]:
        """For an evaluator: loads each step of the run in turn, and waits for new ones.

        It passes over a step that the trainer deletes before it is loaded. After a rollback it goes
        on with the new line. The other options are those of `shardkeep.load`.

        Args:
            after: Take only higher steps. By default it begins with the oldest that is kept.
            patience: End after so many seconds without a new step. By default it waits for ever.
            fall_back: Warn of a damaged step and go on, instead of raising.
        """
        if patience is not None and patience != 0:
            patience = min(check_positive("patience", patience, "seconds"), LONGEST_TIMEOUT)
        follower = _core.Follower(
            after=None if after is None else check_count("after=", after, 0),
            patience=patience,
            falls_back=bool(fall_back),
        )
        # The options may hold iterators, which the first step would use up.
        options = {k: list(v) if isinstance(v, Iterator) else v for k, v in options.items()}

        def next_step() -> Restored | None:
            while True:
                with self._run.following:
                    found = self._load(
                        lambda core, load: core.follow(follower, load), into, dict(options)
                    )
                if found is not None or follower.pause is None:
                    return found
                time.sleep(follower.pause)

        return iter(next_step, None)

    def set_metric(self, step: int, metric: SupportsFloat) -> bool:
        """Gives a saved step a metric, in place of any that it has. Rank 0's counts.

        Returns:
            False if this manager has loaded the step, and it has been deleted or replaced since.
        """
        self._require_open()
        with self._run.calling() as core:
            return core.set_metric(check_count("the step", step, 0), _metric(metric))

    def pin(self, step: int) -> None:
        """Keeps every manager, and `shardkeep delete`, from deleting or replacing a step."""
        self._require_open()
        with self._run.calling() as core:
            core.set_pinned(check_count("the step", step, 0), True)

    def unpin(self, step: int) -> None:
        self._require_open()
        with self._run.calling() as core:
            core.set_pinned(check_count("the step", step, 0), False)

    def delete(self, step: int) -> None:
        """Deletes a step's checkpoint on all hosts. Other files in its directory stay."""
        self._require_open()
        with self._run.calling() as core:
            core.remove(check_count("the step", step, 0))

    def steps(self) -> list[int]:
        """The steps that `restore` takes by number, ascending, once pending saves have ended.

        Abandoned and damaged ones are among them, so the highest need not be the `latest_step`.

        One rank may call it alone. With several ranks, it lists the root as it was at the last
        call that all made.
        """
        return self._history().listed()

    def latest_step(self) -> int | None:
        """Among `steps`, the last of the line that the run is following."""
        return self._history().latest()

    def drained_step(self) -> int | None:
        """The latest step that the root has, and so outlives every host. It waits for nothing."""
        return self._run.core.history(is_fresh=False).latest_in_root()

    def best_step(self) -> int | None:
        """Among `steps`, the one on that line with the best metric, if any has one."""
        return next(iter(self._history().best_first()), None)

    def history(self) -> list[StepInfo]:
        """Every step of the run, unfinished ones too, with what is known of each."""
        return [
            StepInfo(
                step=step.number,
                state=step.state,
                metric=step.metric,
                pinned=step.is_pinned,
                saved_at=step.microseconds / 1e6 if step.microseconds else None,
                in_root=step.is_in_root,
                in_local=step.is_local,
            )
            for step in self._history().steps
        ]

    def path(self, step: int) -> str:
        """The step's checkpoint, for `shardkeep.load`, `shardkeep.open` and stock DCP.

        That is in the root, unless only the local tier has the step once pending saves have ended.
        """
        step = check_count("the step", step, 0)
        has_tiers = self._run.first_tier is _core.Tier.LOCAL
        history = self._history() if has_tiers else self._run.core.history(is_fresh=False)
        is_local = any(one.number == step and not one.is_in_root for one in history.steps)
        tier = _core.Tier.LOCAL if is_local else _core.Tier.ROOT
        location = self._run.location_of_saved(step, tier, history)
        return location.url.text if location.url else os.fspath(location)

    def close(self) -> None:
        """Waits, frees the snapshot's memory, and leaves the signals as they were.

        With a local tier all ranks call it. If the manager has saved or restored, it drains the
        latest step or raises, and may then be called again. A signal that came after the last
        step, and would have ended the process, ends it now.
        """
        if unanswered := self._close(error=None):
            signal.raise_signal(unanswered)

    def __enter__(self) -> "Manager":
        self._require_open()
        self._run.core.watch_signals()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:
            self._close(error)

    def _close(self, error: BaseException | None) -> int:
        """`error` is what has ended a `with` block, perhaps on this rank alone."""
        self._is_closed = True
        exit_drain.forget(self._run)
        try:
            try:
                self.wait()
            finally:  # the steps before a failed save are worth draining all the same
                self._drain_last(error)
        finally:
            unanswered = self._run.core.stop_watching()
            snapshot.free_unused()
        return unanswered

    def _drain_last(self, error: BaseException | None) -> None:
        """Ends the manager's drains. If it raises, the next `close` tries again."""
        if not self._drains_at_end:
            return
        if error is None:
            with self._run.calling() as core:
                core.drain(patience=None)
        elif isinstance(error, KeyboardInterrupt):
            log.warning("the local tier is not drained; the next start of the job will do that")
        elif not exit_drain.drain_if_all_come(self._run) and isinstance(error, SystemExit):
            _core.fail_at_exit()
        self._drains_at_end = False
        self._run.core.stop_draining()

    def _note_use(self) -> None:
        """From a manager's first save or restore on, its end drains the local tier."""
        if self._run.first_tier is _core.Tier.LOCAL:
            self._drains_at_end = True
            exit_drain.drain_at_exit(self._run)

    def _require_open(self) -> None:
        if self._is_closed:
            root = os.fspath(self._run.root)
            raise UsageError(f"the manager of {root} is closed; make a new one")

    def _history(self) -> _core.History:
        with self._run.calling() as core:
            return core.history(is_fresh=True)

    def _load(
        self,
        choose: Callable[[_core.Manager, _StepLoader], _core.Restored | None],
        into: Any,
        options: dict[str, Any],
    ) -> Restored | None:
        """`choose` lets the core pick steps, and try each with the loader that it is given."""
        self._require_open()
        if "group" in options:
            raise UsageError("a Manager's load takes no group=; give it to the Manager")
        memory = check_positive("memory", options.pop("memory", self._run.memory), "bytes")
        storage_options = options.pop("storage_options", None)
        progress = options.pop("progress", self._progress)
        request, start = LoadRequest(**options), time.perf_counter()
        last: dict[str, Any] = {}

        def load(step: int, session: _core.Session, store: _core.Store, tier: _core.Tier) -> None:
            history = self._run.core.history(is_fresh=False)
            location = self._run.location_of_saved(step, tier, history)
            if storage_options is not None:
                store = open_store(location, storage_options)
            last["call"] = call = Call(session, location, store, int(min(memory, 2**62)), start)
            with showing_progress(session, progress, "shardkeep restore"):
                last["state"] = request.run(call, into, step=None)

        with self._run.calling() as core:
            if (restored := choose(core, load)) is None:
                return None
            last["call"].record(restored.totals)
            last["call"].log()
        self._note_use()
        return Restored(restored.step, last["state"])


def _retention(keep: Any, keep_every: Any, keep_best: Any) -> dict[str, Any]:
    if keep is None and (keep_every or keep_best):
        raise UsageError("keep_every= and keep_best= add to keep=; set that too, at least to 1")
    if isinstance(keep, int) and keep == 0:
        raise UsageError("keep=0 would leave nothing to resume from; keep=None keeps all steps")
    return {
        "keep": 0 if keep is None else check_count("keep=", keep, 1),
        "keep_every": 0 if keep_every is None else check_count("keep_every=", keep_every, 1),
        "keep_best": check_count("keep_best=", keep_best, 0),
    }


def _local_tier(local: Any, keep: Any, every: Any, every_seconds: Any) -> LocalTier | None:
    if local is None:
        if (keep, every, every_seconds) != (None, None, None):
            raise UsageError("local_keep=, local_every= and local_every_seconds= need local=")
        return None
    if not isinstance(local, (str, bytes, os.PathLike)) or is_url(local):
        raise UsageError("local= must be a directory on each host, such as /dev/shm/NAME")
    return LocalTier(
        location=locate(local),
        keep=_core.DEFAULT_LOCAL_STEPS if keep is None else check_count("local_keep=", keep, 1),
        every=0 if every is None else check_count("local_every=", every, 1),
        every_microseconds=_microseconds("local_every_seconds", every_seconds),
    )


def _microseconds(option: str, seconds: Any) -> int:
    if seconds is None:
        return 0
    return math.ceil(min(check_positive(option, seconds, "seconds"), 1e12) * 1e6)


def _signal_numbers(signals: Any) -> list[int]:
    with suppress(TypeError, ValueError):
        numbers = set(
            map(operator.index, [signals] if isinstance(signals, signal.Signals) else signals or ())
        )
        if numbers <= signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            return sorted(numbers)
    raise UsageError(
        f"signals= must be some that can be caught, such as signal.SIGTERM, not {signals!r}"
    )


def _metric(metric: Any) -> float | None:
    try:
        return None if metric is None else float(getattr(metric, "item", lambda: metric)())
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"metric= must be one number, not a {type(metric).__name__}") from None
