"""The checkpoints of a long run."""

import math
import operator
import os
import signal
from collections.abc import Iterable
from contextlib import suppress
from types import TracebackType
from typing import Any, Literal, NamedTuple, SupportsFloat

from shardkeep import _core
from shardkeep._adapters import snapshot
from shardkeep._call import LONGEST_TIMEOUT, check_choice, check_positive, warn
from shardkeep._core import Decision
from shardkeep._errors import CheckpointError, explain
from shardkeep._load import load
from shardkeep._paths import PathLike
from shardkeep._pending import (
    PendingSave,
    log_unseen_failure,
    raise_unseen_failure,
    wait_for_saves,
)
from shardkeep._ranks import preemption_notice, resolve_group
from shardkeep._report import SaveReport
from shardkeep._run import Run, check_count
from shardkeep._saving import SaveOptions
from shardkeep._state.tree import Rules, Tree
from shardkeep._storage import StorageOptions


class Restored(NamedTuple):
    """What `Manager.restore` returns."""

    step: int
    state: Any


class Manager:
    """Saves steps in the background as root/step-N, deletes old ones, and resumes from the newest.

    All ranks of the group make it together, and call `save` and `restore` alike.

    Args:
        root: A directory or URL, as for `shardkeep.save`. It need not exist.
        keep: How many of the newest steps to keep. By default, all.
        keep_every: Also keep the steps that are multiples of this.
        keep_best: Also keep so many steps with the best `metric`.
        best: Whether the lowest or the highest metric is the best.
        every: Save only the steps that are multiples of this.
        every_seconds: Save when so long has passed since the last save. With neither of the two,
            every call of `save` saves.
        signals: After one of these on any rank, all ranks save one step and `should_stop` turns
            true. They are caught from the first `save`, or in a `with` block, until `close`.
        overlap: As for `shardkeep.async_save`.

    The other options are those of `shardkeep.save`.
    """

    __module__ = "shardkeep"

    def __init__(
        self,
        root: PathLike,
        keep: int | None = None,
        *,
        keep_every: int | None = None,
        keep_best: int = 0,
        best: Literal["min", "max"] = "min",
        every: int | None = None,
        every_seconds: float | None = None,
        signals: Iterable[int] = (signal.SIGTERM,),
        overlap: bool = False,
        copies: int = 1,
        compare: Literal["full", "sample"] = "full",
        group: Any = None,
        timeout: float = _core.DEFAULT_TIMEOUT,
        memory: int = _core.DEFAULT_MEMORY,
        storage_options: StorageOptions = None,
    ) -> None:
        self._overlap = bool(overlap)
        self._last: PendingSave[SaveReport] | None = None
        self._should_stop = False
        self._is_closed = False
        self._run = Run(
            _core.Catalog(False, 0, 0, 0, False), group, timeout, memory, storage_options
        )
        with self._run.opening(root) as call:
            self._options = SaveOptions.native(compare, copies)
            self._run.catalog = _catalog(keep, keep_every, keep_best, best)
            seconds = (
                0
                if every_seconds is None
                else check_positive("every_seconds", every_seconds, "seconds")
            )
            self._schedule = _core.Schedule(
                call.session,
                resolve_group(group),
                0 if every is None else check_count("every=", every, 1),
                math.ceil(min(seconds, 1e12) * 1e6),
                numbers := _signal_numbers(signals),
            )
            self._has_notice = preemption_notice() if signal.SIGTERM in numbers else None

    @property
    def should_stop(self) -> bool:
        """Whether a signal has come and its step is saved. It turns true at one step on all."""
        return self._should_stop

    def should_save(self, step: int) -> bool:
        """Whether `save(step)` will save, for a loop with work to do first. All ranks call it."""
        return self._decide(check_count("the step", step, 0)) is not Decision.SKIP

    def save(
        self, step: int, state: Any, *, metric: SupportsFloat | None = None, force: bool = False
    ) -> PendingSave[SaveReport] | None:
        """Call it at every step. If the step is due, it returns once the snapshot is taken.

        After a signal it returns only when the step is durable. A step that exists is replaced.

        Args:
            metric: For `keep_best` and `best_step`. Rank 0's counts, unless it is NaN or infinite.
                A step that is saved again without one keeps the one that it had.
            force: Save although the step is not due.

        Returns:
            The save, or None if the step is not due.

        Raises:
            CheckpointError: Also if the save before has failed, or the step is below the newest.
        """
        step = check_count("the step", step, 0)
        decision = self._decide(step)
        if decision is Decision.SKIP and not force:
            return None
        is_last = decision is Decision.SAVE_AND_STOP
        if is_last:  # nothing may stand in the way of this one
            wait_for_saves()
            log_unseen_failure()
        with self._run.saving(
            step, lambda: Tree(state, Rules.NATIVE), self._options, metric=lambda: _metric(metric)
        ) as saving:
            self._schedule.note_save()
            self._last = pending = saving.in_background(overlap=self._overlap and not is_last)
        if is_last:
            pending.result()
            self._schedule.note_stop()
            self._should_stop = True
        return pending

    def wait_for_snapshot(self) -> None:
        """With `overlap`, returns once the state may be changed again."""
        if self._last is not None:
            self._last.wait_for_snapshot()

    def wait(self) -> None:
        """Returns when all saves are durable and old steps are deleted, or raises a failure."""
        wait_for_saves()
        raise_unseen_failure()

    def restore(
        self,
        into: Any = None,
        *,
        step: int | None = None,
        fall_back: bool = False,
        missing_ok: bool = False,
        **options: Any,
    ) -> Restored | None:
        """Loads the newest whole step, as `shardkeep.load` does, whose options it takes.

        Args:
            step: Load this one. The run may then save below the later ones, which stay until it
                saves them again.
            fall_back: If a step is damaged or has lost files, warn and try the one before.
            missing_ok: Return None if there is no step at all, as at the start of a run.
        """
        self._require_open()
        if "group" in options:
            raise CheckpointError("restore takes no group=; give it to the Manager")
        run = self._run
        run.scan()
        steps = run.catalog.steps()
        if step is not None and check_count("step=", step, 0) not in steps:
            raise CheckpointError(
                f"there is no step {step} in {self._root}, which has {steps[-8:] or 'none'}"
            )
        if not steps and missing_ok:
            return None
        if not steps:
            raise CheckpointError(
                f"there is no whole step in {self._root}; check the path, or pass missing_ok=True "
                "to start a new run"
            )
        shared: dict[str, Any] = {
            "timeout": run.timeout,
            "memory": run.memory,
            "storage_options": run.storage_options,
        }
        damage = []
        for number in reversed([n for n in steps if step is None or n <= step]):
            try:
                state = load(run.location_of(number), into, group=run.group, **shared | options)
            except CheckpointError as error:
                if not error._is_damage:
                    raise
                run.catalog.note_damaged(number)
                if not fall_back:
                    hint = ". To try the step before, pass fall_back=True" * (number != steps[0])
                    raise CheckpointError(f"{error}{hint}") from None
                damage.append(str(error))
                continue
            run.catalog.note_restored(number)
            if damage:
                warn(f"fell back to step {number}: {'; '.join(damage)}")
            return Restored(number, state)
        raise CheckpointError("no step can be loaded: " + "; ".join(damage))

    def steps(self) -> list[int]:
        """The committed steps in ascending order, once pending saves have ended.

        One rank may call it alone. With several ranks, it lists the root as it was at the last
        `save` or `restore`.
        """
        self._refresh()
        return self._run.catalog.steps()

    def best_step(self) -> int | None:
        """Among `steps`, the one with the best metric, if any has one."""
        self._refresh()
        return self._run.catalog.best_step()

    def path(self, step: int) -> str:
        """The step's checkpoint, for `shardkeep.load`, `shardkeep.open` and stock DCP."""
        location = self._run.location_of(check_count("the step", step, 0))
        return location.url.text if location.url else os.fspath(location)

    def close(self) -> None:
        """Waits, frees the snapshot's memory, and leaves the signals as they were.

        A signal that came after the last step, and would have ended the process, ends it now.
        """
        if unanswered := self._close():
            signal.raise_signal(unanswered)

    def __enter__(self) -> "Manager":
        self._require_open()
        self._schedule.watch()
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
            self._close()

    def _close(self) -> int:
        self._is_closed = True
        try:
            self.wait()
        finally:
            unanswered = self._schedule.stop_watching()
            snapshot.free_unused()
        return unanswered

    @property
    def _root(self) -> str:
        return os.fspath(self._run.root)

    def _require_open(self) -> None:
        if self._is_closed:
            raise CheckpointError(f"the manager of {self._root} is closed; make a new one")

    def _decide(self, step: int) -> Decision:
        self._require_open()
        if self._has_notice is not None and self._has_notice(step):
            self._schedule.note_preemption()
        try:
            return self._schedule.decide(step, min(self._run.timeout, LONGEST_TIMEOUT))
        except _core.Error as error:
            raise CheckpointError(
                f"cannot agree whether to save step {step}: {explain(error)}"
            ) from None

    def _refresh(self) -> None:
        wait_for_saves()
        if self._schedule.is_alone:
            self._run.scan()


def _catalog(keep: Any, keep_every: Any, keep_best: Any, best: Any) -> _core.Catalog:
    check_choice("best", best, "min", "max")
    if keep is None and (keep_every or keep_best):
        raise CheckpointError(
            "keep_every= and keep_best= add to keep=; set that too, at least to 1"
        )
    if isinstance(keep, int) and keep == 0:
        raise CheckpointError(
            "keep=0 would leave nothing to resume from; keep=None keeps all steps"
        )
    return _core.Catalog(
        False,
        0 if keep is None else check_count("keep=", keep, 1),
        0 if keep_every is None else check_count("keep_every=", keep_every, 1),
        check_count("keep_best=", keep_best, 0),
        best == "max",
    )


def _signal_numbers(signals: Any) -> list[int]:
    with suppress(TypeError, ValueError):
        numbers = set(
            map(operator.index, [signals] if isinstance(signals, signal.Signals) else signals or ())
        )
        if numbers <= signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            return sorted(numbers)
    raise CheckpointError(
        f"signals= must be some that can be caught, such as signal.SIGTERM, not {signals!r}"
    )


def _metric(metric: Any) -> float | None:
    try:
        number = math.nan if metric is None else float(getattr(metric, "item", lambda: metric)())
    except (TypeError, ValueError, RuntimeError):
        raise CheckpointError(
            f"metric= must be one number, not a {type(metric).__name__}"
        ) from None
    return number if math.isfinite(number) else None
