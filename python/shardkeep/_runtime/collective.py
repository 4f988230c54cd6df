"""The frame around every collective call, such as a save or a load.

It checks the common arguments, waits for background saves, starts and finishes the core's Session,
and raises any rank's failure on all ranks.
"""

import enum
import numbers
import operator
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from shardkeep import _core
from shardkeep._communication import resolve_group
from shardkeep._errors import (
    UsageError,
    details_of,
    explain,
    from_core,
    origin_of,
    printable,
    reworded,
)
from shardkeep._runtime.advice import option_names
from shardkeep._runtime.paths import Location, PathLike, locate
from shardkeep._runtime.pending_saves import PendingSave, take_unseen_failure, wait_for_saves
from shardkeep._runtime.progress import ProgressOption, showing_progress
from shardkeep._runtime.reports import Figures, LoadReport, SaveReport, write_line
from shardkeep._runtime.secrets import without_secrets
from shardkeep._storage import StorageOptions, open_store
from shardkeep._xla.hooks import require_process_group

# In seconds. A longer timeout, such as math.inf, is cut to this, so that it fits the core's clock.
LONGEST_TIMEOUT = 1e8
_LARGEST_COUNT = 10**18 - 1


class Access(enum.Enum):
    """How a call treats the background saves that are still pending."""

    # The call waits for them all, and raises a failure of theirs that nobody has seen.
    USES = enum.auto()
    # The call waits only for saves to its own path or below it, and raises no failure of theirs.
    LOOKS = enum.auto()


@dataclass
class Call:
    """One rank's view of a collective call that is under way, as `collective` yields it.

    Attributes:
        memory: The bytes that this rank may use for buffers.
        start: The value of time.perf_counter() when the call was made.
        figures: A report for the call to fill in and log when it ends, if the body sets one.
        background: The save that is to take the session over and end it, if the body sets one.
        early_warnings: The warnings from before that hand-over, which are shown to the caller.
    """

    session: _core.Session
    location: Location
    store: _core.Store
    memory: int
    start: float
    figures: Figures | None = None
    background: PendingSave[Any] | None = None
    early_warnings: list[str] = field(default_factory=list)

    @property
    def is_handed_over(self) -> bool:
        """Whether the session now belongs to a background thread, and to no other."""
        return self.background is not None and self.background._is_launched

    def warn(self, message: str) -> None:
        """Adds a warning, to be shown when the call has ended."""
        self.session.warn([printable(message)])

    def record(self, totals: _core.Totals, stall: float | None = None) -> None:
        """Fills in the figures of a call that has succeeded.

        `stall` is the seconds for which it held up its caller, which by default is all of its
        duration.
        """
        if (figures := self.figures) is None:
            return
        figures.path = figures.path or os.fspath(self.location)
        figures.bytes, figures.slowest_rank = totals.bytes, totals.slowest_rank
        figures.phases = dict(totals.phases)
        if isinstance(figures, LoadReport):
            figures.shared_bytes = totals.shared_bytes
        if isinstance(figures, SaveReport):
            figures.reused_bytes = totals.reused_bytes
        figures.duration = time.perf_counter() - self.start
        figures.stall = figures.duration if stall is None else stall

    def log(self) -> None:
        if self.figures is not None:
            write_line(self.figures, self.session.rank)


@contextmanager
def failing_together(
    session: _core.Session,
    instead: Exception | None = None,
    is_handed_over: Callable[[], bool] = lambda: False,
) -> Iterator[None]:
    """Makes a failure of the body end the session, and be raised on all ranks.

    Each rank raises a CheckpointError, except that one which was interrupted raises its own
    KeyboardInterrupt. If `instead` is given, it is reported in place of whatever the body raises.
    If `is_handed_over()`, a background thread owns the session: the failure is only raised here.
    """
    try:
        yield
    except BaseException as error:
        if is_handed_over():
            raise
        cause = instead or error
        try:
            failure = from_core(*session.abandon(explain(cause), details_of(cause)))
        finally:
            session.leave()  # also after a second Ctrl-C
        if not isinstance(error, Exception):
            raise
        raise failure from origin_of(error)


@contextmanager
def collective(
    verb: str,
    path: PathLike,
    group: Any,
    timeout: float,
    memory: int,
    storage_options: StorageOptions = None,
    find: Callable[[PathLike], Location] = locate,
    access: Access = Access.USES,
    waits_for_progress: bool = False,
    progress: ProgressOption = False,
) -> Iterator[Call]:
    """Runs the body as one session of all ranks of `group`, after the saves that are pending.

    `verb` names the call in messages, and must be the same on all ranks. `find` turns `path` into a
    Location. With `waits_for_progress`, `timeout` bounds only a time in which no rank makes
    progress. `progress` is the option of `save`; a call that may go on in the background must not
    pass None. Any failure is raised as `failing_together` does.
    """
    start = time.perf_counter()
    # A bad argument is raised only once the ranks have met, so that the others hear of it.
    deferred_error: Exception | None = None
    location = _unchecked_location(path)
    seconds = _core.DEFAULT_TIMEOUT
    try:
        seconds = min(_positive(option_names().timeout, timeout, "seconds"), LONGEST_TIMEOUT)
        location = path if isinstance(path, Location) else find(path)
        store = open_store(location, storage_options)
        memory = int(min(check_positive("memory", memory, "bytes"), sys.maxsize))
    except Exception as error:
        deferred_error = error

    session = _core.Session(
        resolve_group(group),
        verb=verb,
        typed_path=location.typed,
        resolved_path=location.resolved,
        timeout=seconds,
        waits_for_progress=waits_for_progress,
    )
    awaited = location.resolved if access is Access.LOOKS else None
    if not wait_for_saves(awaited, None if waits_for_progress else seconds):
        raise from_core(*session.skip("waiting for the save before it"))
    if deferred_error is None and access is Access.USES and (failure := take_unseen_failure()):
        deferred_error = reworded(failure, "an earlier save failed in the background: ")
    call: Call | None = None
    with failing_together(session, deferred_error, lambda: bool(call and call.is_handed_over)):
        session.start()
        if deferred_error is not None:
            raise deferred_error
        if verb == "save":
            require_process_group(group, session.size)
        call = Call(session=session, location=location, store=store, memory=memory, start=start)
        with showing_progress(session, progress, f"shardkeep {verb}"):
            yield call
            if not call.is_handed_over:
                call.record(session.finish())
        if not call.is_handed_over:
            call.log()
    # Warnings come last, so that a filter which makes them errors cannot strand the other ranks.
    for message in call.early_warnings if call.is_handed_over else session.take_warnings():
        warn(message)


def warn(message: str) -> None:
    """Issues a warning in the name of the user's own line, for which Python shows it once."""
    level, frame = 2, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(
        ("shardkeep.", "torch.", "contextlib", "typing_extensions")
    ):
        level, frame = level + 1, frame.f_back
    warnings.warn(f"shardkeep: {message}", stacklevel=level)


def check_choice(name: str, value: object, *choices: object) -> None:
    """Raises UsageError unless the option `name` has one of these values."""
    if value not in choices:
        raise UsageError(f"{name}= must be {' or '.join(map(repr, choices))}, not {value!r}")


def check_count(name: str, value: Any, least: int) -> int:
    """Returns `value` as an int. Raises UsageError unless it is a whole number from `least` up."""
    try:
        if not isinstance(value, bool) and least <= operator.index(value) <= _LARGEST_COUNT:
            return operator.index(value)
    except TypeError:
        pass
    shown = repr(value) if isinstance(value, (int, float, str)) else f"a {type(value).__name__}"
    raise UsageError(f"{name} must be a whole number from {least} up, not {shown}")


def check_positive(name: str, value: object, unit: str) -> float:
    """Returns the option `name` as a float. Raises UsageError unless it is a positive number."""
    return _positive(f"{name}=", value, unit)


def _positive(option: str, value: object, unit: str) -> float:
    if not isinstance(value, numbers.Real) or not float(value) > 0:
        raise UsageError(f"{option} must be a positive number of {unit}, not {value!r}")
    return float(value)


def _unchecked_location(path: object) -> Location:
    """A Location that names any `path` in messages, even one that is no valid path."""
    is_path = isinstance(path, (str, bytes, os.PathLike))
    text = os.fsdecode(path) if is_path else f"<{type(path).__name__}>"  # type: ignore[arg-type]
    shown = printable(without_secrets(text)).encode()
    return Location(typed=shown, resolved=shown)
