"""The exceptions that shardkeep raises, and how a failure passes between Python and the core.

A failure on one rank has to be raised on all. So it goes to the core as a message and details
(`explain`, `details_of`), travels to the other ranks, and becomes an exception again (`from_core`).
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shardkeep import _core
from shardkeep._core import ErrorCode


class CheckpointError(Exception):
    """A save or load failed. Every rank of the group raises it, as the same subclass.

    The message is for people, and its wording may change. A program goes by the subclass. This
    class itself is raised where the caller's own code has failed, which is then the `__cause__`.

    Attributes:
        key: The dotted name of the entry at fault, or of the first of several. Otherwise None.
        rank: The rank at fault. None if the ranks are at fault together.
        path: The file at fault, or else the path of the call. None if the call has not got so far.
    """

    __module__ = "shardkeep"
    # The core's finer name for the failure.
    _code = ErrorCode.OTHER
    # True once the failure has ended a call on all its ranks.
    _has_ended_call = False

    def __init__(
        self,
        *args: object,
        key: str | None = None,
        rank: int | None = None,
        path: str | None = None,
    ) -> None:
        super().__init__(*args)
        self.key, self.rank, self.path = key, rank, path


class NotFoundError(CheckpointError):
    """There is no checkpoint at the path, or no such step in the run."""

    __module__ = "shardkeep"
    _code = ErrorCode.NO_CHECKPOINT


class DamagedError(CheckpointError):
    """There is a checkpoint, but some of its bytes or files are wrong or missing."""

    __module__ = "shardkeep"
    _code = ErrorCode.DAMAGED


class MismatchError(CheckpointError):
    """The state does not fit the checkpoint, or the ranks disagree with each other."""

    __module__ = "shardkeep"
    _code = ErrorCode.MISMATCH


class TimedOutError(CheckpointError):
    """The deadline has passed, or a rank did not come."""

    __module__ = "shardkeep"
    _code = ErrorCode.TIMED_OUT


class StorageError(CheckpointError):
    """The file system or the bucket has failed, or has refused a request."""

    __module__ = "shardkeep"
    _code = ErrorCode.STORAGE_FAILED


class ConflictError(CheckpointError):
    """Another job, or files that the call may not replace, are in the way."""

    __module__ = "shardkeep"
    _code = ErrorCode.CONFLICT


class UntrustedError(CheckpointError):
    """Loading would run code from the checkpoint that the caller has not allowed."""

    __module__ = "shardkeep"
    _code = ErrorCode.UNTRUSTED


class UnsupportedError(CheckpointError):
    """A format, dtype or object is one that shardkeep cannot handle, or is past a limit."""

    __module__ = "shardkeep"
    _code = ErrorCode.UNSUPPORTED


class UsageError(CheckpointError):
    """An argument is wrong, or the call is not allowed at this point."""

    __module__ = "shardkeep"
    _code = ErrorCode.USAGE


CLASS_OF_KIND: dict[_core.ErrorKind, type[CheckpointError]] = {
    _core.ErrorKind.OTHER: CheckpointError,
    _core.ErrorKind.NOT_FOUND: NotFoundError,
    _core.ErrorKind.DAMAGED: DamagedError,
    _core.ErrorKind.MISMATCH: MismatchError,
    _core.ErrorKind.TIMED_OUT: TimedOutError,
    _core.ErrorKind.STORAGE: StorageError,
    _core.ErrorKind.CONFLICT: ConflictError,
    _core.ErrorKind.UNTRUSTED: UntrustedError,
    _core.ErrorKind.UNSUPPORTED: UnsupportedError,
    _core.ErrorKind.USAGE: UsageError,
}


def from_core(message: str, details: _core.ErrorDetails) -> CheckpointError:
    """The exception to raise for a failure that has ended a call."""
    error = _build(message, details)
    error._has_ended_call = True
    return error


def reworded(error: BaseException, context: str) -> CheckpointError:
    """The same failure, of the same kind, with `context` before its message."""
    return _build(context + explain(error), _own_details(error))


def explain(error: BaseException) -> str:
    """The cause of a failure, as valid UTF-8 that can be sent to the other ranks."""
    if isinstance(error, _core.Error):
        text = error.args[0]
    elif isinstance(error, CheckpointError):
        text = str(error)
    elif isinstance(error, KeyboardInterrupt):
        text = "it was interrupted (KeyboardInterrupt)"
    else:
        text = f"{type(error).__name__}: {error}"
    return printable(text)


def details_of(error: BaseException) -> _core.ErrorDetails:
    """The details of a failure within the call that is under way.

    A user's hook may make a call of its own. The damage that such a call finds is no damage of this
    call's checkpoint, so its failure counts as that of any other code of the user's.
    """
    is_nested = isinstance(error, CheckpointError) and error._has_ended_call
    return _own_details(CheckpointError() if is_nested else error)


def origin_of(error: BaseException) -> BaseException | None:
    """The exception of the user's or a framework's behind a failure, to chain to ours."""
    return error.__cause__ if isinstance(error, (CheckpointError, _core.Error)) else error


def printable(text: str) -> str:
    """`text` with escapes for what a message cannot carry: lone surrogates and null characters."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\0")


def about(key: str, error: Exception) -> CheckpointError:
    """`error`, as one that names the key which it concerns."""
    named = _build(f"'{key}': {explain(error)}", details_of(error))
    named.key = key
    return named


@contextmanager
def naming(key: Callable[[], str]) -> Iterator[None]:
    """Any failure of the body names the key, which is worked out only then."""
    try:
        yield
    except Exception as error:
        raise about(key(), error) from origin_of(error)


def _own_details(error: BaseException) -> _core.ErrorDetails:
    if isinstance(error, _core.Error):
        details: _core.ErrorDetails = error.args[1]
        return details
    ours = error if isinstance(error, CheckpointError) else CheckpointError()
    key = (ours.key or "").encode(errors="backslashreplace")
    return _core.ErrorDetails(ours._code, key=key, path=os.fsencode(ours.path or ""))


def _build(message: str, details: _core.ErrorDetails) -> CheckpointError:
    error = CLASS_OF_KIND[details.kind](
        message,
        key=details.key.decode(errors="backslashreplace") or None,
        rank=details.rank,
        path=os.fsdecode(details.path) or None,
    )
    error._code = details.code
    return error
