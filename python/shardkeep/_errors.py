from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shardkeep import _core


class CheckpointError(Exception):
    """A save or load failed. Every rank of the group raises it, with the cause."""

    __module__ = "shardkeep"
    # Whether the checkpoint is at fault, so that another might load.
    _is_damage = False


def explain(error: BaseException) -> str:
    """The cause of a failure, as valid UTF-8 that can be sent to the other ranks."""
    if isinstance(error, (CheckpointError, _core.Error)):
        text = str(error)
    elif isinstance(error, KeyboardInterrupt):
        text = "it was interrupted (KeyboardInterrupt)"
    else:
        text = f"{type(error).__name__}: {error}"
    return printable(text)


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
        cause = error.__cause__ if isinstance(error, (CheckpointError, _core.Error)) else error
        raise about(key(), error) from cause
