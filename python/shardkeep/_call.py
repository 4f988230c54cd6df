"""What every save and load shares: its arguments, and raising a failure on all ranks."""

import numbers
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from shardkeep import _core
from shardkeep._errors import CheckpointError, explain
from shardkeep._paths import Location, PathLike, locate
from shardkeep._ranks import resolve_group
from shardkeep._secrets import without_secrets
from shardkeep._storage import StorageOptions, open_store

_LONGEST_TIMEOUT = 1e8


@dataclass
class Call:
    session: _core.Session
    location: Location
    store: _core.Store
    memory: int
    warnings: list[str] = field(default_factory=list)


@contextmanager
def collective(
    verb: str,
    path: PathLike,
    group: Any,
    timeout: float,
    memory: int,
    storage_options: StorageOptions = None,
    find: Callable[[PathLike], Location] = locate,
) -> Iterator[Call]:
    """Runs the body on all ranks of `group`. If it fails on one, all raise CheckpointError."""
    # A bad argument is raised only once the ranks have met, so that the others hear of it.
    bad_argument = None
    location = _unchecked_location(path)
    seconds = _core.DEFAULT_TIMEOUT
    try:
        seconds = min(_positive("timeout", timeout, "seconds"), _LONGEST_TIMEOUT)
        location = find(path)
        store = open_store(location, storage_options)
        memory = int(min(_positive("memory", memory, "bytes"), sys.maxsize))
    except Exception as error:
        bad_argument = error

    session = _core.Session(resolve_group(group), verb, location.typed, location.resolved, seconds)
    try:
        session.start()
        if bad_argument is not None:
            raise bad_argument
        call = Call(session, location, store, memory)
        yield call
        session.finish()
    except BaseException as error:
        message = session.abandon(explain(bad_argument or error))
        if not isinstance(error, Exception):
            raise
        is_ours = isinstance(error, (CheckpointError, _core.Error))
        raise CheckpointError(message) from (error.__cause__ if is_ours else error)
    finally:
        session.leave()
    # Only now, so that a filter which makes them errors cannot strand the other ranks.
    for message in call.warnings:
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


def _positive(name: str, value: object, unit: str) -> float:
    if not isinstance(value, numbers.Real) or not float(value) > 0:
        raise CheckpointError(f"{name}= must be a positive number of {unit}, not {value!r}")
    return float(value)


def _unchecked_location(path: object) -> Location:
    is_path = isinstance(path, (str, bytes, os.PathLike))
    text = str(path) if is_path else f"<{type(path).__name__}>"
    shown = without_secrets(text).encode(errors="backslashreplace")
    return Location(shown, shown)
