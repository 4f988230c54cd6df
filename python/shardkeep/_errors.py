from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shardkeep import _core


class CheckpointError(Exception):
    """A save or load failed. Every rank of the group raises it, with the cause."""

    __module__ = "shardkeep"
    # The kind of failure, the same on all ranks.
    _cause = _core.Cause.OTHER


def explain(error: BaseException) -> str:
    """The cause of a failure, as valid UTF-8 that can be sent to the other ranks."""
    if isinstance(error, (CheckpointError, _core.Error)):
        text = str(error)
    elif isinstance(error, KeyboardInterrupt):
        text = "it was interrupted (KeyboardInterrupt)"
    else:
        text = f"{type(error).__name__}: {error}"
    return printable(text)


def cause_of(error: BaseException) -> _core.Cause:
    """Only the core's failures have a kind. That of a user's nested call is not this call's."""
    return error.cause if isinstance(error, _core.Error) else _core.Cause.OTHER


def origin_of(error: BaseException) -> BaseException | None:
    """The exception of the user's or a framework's behind a failure, to chain to ours."""
    return error.__cause__ if isinstance(error, (CheckpointError, _core.Error)) else error


def printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\0")


def about(key: str, error: Exception) -> CheckpointError:
    """`error`, as one that names the key which it concerns."""
    return CheckpointError(f"'{key}': {explain(error)}")


@contextmanager
def naming(key: Callable[[], str]) -> Iterator[None]:
    """Any failure of the body names the key, which is worked out only then."""
    try:
        yield
    except Exception as error:
        raise about(key(), error) from origin_of(error)
