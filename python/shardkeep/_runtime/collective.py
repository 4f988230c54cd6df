"""What every save and load shares: its arguments, and raising a failure on all ranks."""

import enum
import numbers
import operator
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from shardkeep import _core
from shardkeep._communication import require_all_processes, resolve_group
from shardkeep._errors import (
    CheckpointError,
    details_of,
    explain,
    from_core,
    origin_of,
    printable,
    reworded,
)
from shardkeep._runtime.advice import option_names
from shardkeep._runtime.paths import Location, PathLike, locate
from shardkeep._runtime.reports import Figures, write_line
from shardkeep._runtime.secrets import without_secrets
from shardkeep._save.pending import take_unseen_failure, wait_for_saves
from shardkeep._storage import StorageOptions, open_store

LONGEST_TIMEOUT = 1e8
_LARGEST_COUNT = 10**18 - 1


class Access(enum.Enum):
    """How a call stands to the saves that are pending."""

    # It waits for them all, and raises a failure that nobody has seen.
    USES = enum.auto()
    # The call waits only for saves to its own path or below it, and raises no failure of theirs.
    LOOKS = enum.auto()


@dataclass
class Call:
    session: _core.Session
    location: Location
    store: _core.Store
    memory: int
    start: float
    # If set, it is filled in and logged at the end.
    figures: Figures | None = None
    # If set, another thread ends the call. These are the warnings so far.
    handed_over_with: list[str] | None = None

    def warn(self, message: str) -> None:
        """It is shown when the call has ended."""
        self.session.warn([printable(message)])

    def record(self, totals: _core.Totals, stall: float | None = None) -> None:
        """Fills in the figures of a call that has succeeded. By default it stalled throughout."""
        if (figures := self.figures) is None:
            return
        figures.path = figures.path or os.fspath(self.location)
        figures.bytes, figures.slowest_rank = totals.bytes, totals.slowest_rank
        figures.duration = time.perf_counter() - self.start
        figures.stall = figures.duration if stall is None else stall

    def log(self) -> None:
        if self.figures is not None:
            write_line(self.figures, self.session.rank)


@contextmanager
def failing_together(session: _core.Session, instead: Exception | None = None) -> Iterator[None]:
    """A failure of the body ends the session, and is raised on all ranks as CheckpointError."""
    try:
        yield
    except BaseException as error:
        try:
            failure = from_core(*session.abandon(explain(instead or error), details_of(error)))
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
) -> Iterator[Call]:
    """Runs the body on all ranks of `group`, after the saves that are pending.

    With `waits_for_progress`, `timeout` bounds only a time in which no rank makes progress.
    """
    start = time.perf_counter()
    # A bad argument is raised only once the ranks have met, so that the others hear of it.
    obstacle: Exception | None = None
    location = _unchecked_location(path)
    seconds = _core.DEFAULT_TIMEOUT
    try:
        seconds = min(_check_timeout(timeout), LONGEST_TIMEOUT)
        location = path if isinstance(path, Location) else find(path)
        store = open_store(location, storage_options)
        memory = int(min(check_positive("memory", memory, "bytes"), sys.maxsize))
    except Exception as error:
        obstacle = error

    session = _core.Session(
        resolve_group(group), verb, location.typed, location.resolved, seconds, waits_for_progress
    )
    awaited = location.resolved if access is Access.LOOKS else None
    if not wait_for_saves(awaited, None if waits_for_progress else seconds):
        raise from_core(*session.skip("waiting for the save before it"))
    if obstacle is None and access is Access.USES and (failure := take_unseen_failure()):
        obstacle = reworded(failure, "an earlier save failed in the background: ")
    with failing_together(session, obstacle):
        session.start()
        if obstacle is not None:
            raise obstacle
        if verb == "save":
            require_all_processes(group, session.size)
        call = Call(session, location, store, memory, start)
        yield call
        if call.handed_over_with is None:
            call.record(session.finish())
            call.log()
    # Only now, so that a filter which makes them errors cannot strand the other ranks.
    so_far = call.handed_over_with
    for message in session.take_warnings() if so_far is None else so_far:
        warn(message)


def warn(message: str) -> None:
    """Attributes the warning to the caller's line, where Python then shows it once."""
    level, frame = 2, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(
        ("shardkeep.", "torch.", "contextlib", "typing_extensions")
    ):
        level, frame = level + 1, frame.f_back
    warnings.warn(f"shardkeep: {message}", stacklevel=level)


def check_choice(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise CheckpointError(f"{name}= must be {' or '.join(map(repr, choices))}, not {value!r}")


def check_count(name: str, value: Any, least: int) -> int:
    try:
        if not isinstance(value, bool) and least <= operator.index(value) <= _LARGEST_COUNT:
            return operator.index(value)
    except TypeError:
        pass
    shown = repr(value) if isinstance(value, (int, float, str)) else f"a {type(value).__name__}"
    raise CheckpointError(f"{name} must be a whole number from {least} up, not {shown}")


def check_positive(name: str, value: object, unit: str) -> float:
    return _check_positive(f"{name}=", value, unit)


def _check_timeout(value: object) -> float:
    return _check_positive(option_names().timeout, value, "seconds")


def _check_positive(option: str, value: object, unit: str) -> float:
    if not isinstance(value, numbers.Real) or not float(value) > 0:
        raise CheckpointError(f"{option} must be a positive number of {unit}, not {value!r}")
    return float(value)


def _unchecked_location(path: object) -> Location:
    is_path = isinstance(path, (str, bytes, os.PathLike))
    text = os.fsdecode(path) if is_path else f"<{type(path).__name__}>"  # type: ignore[arg-type]
    shown = printable(without_secrets(text)).encode()
    return Location(shown, shown)
