"""The errors of the stand-ins for DCP. Each is also DCP's own CheckpointException."""

import copy
import functools
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from shardkeep import _errors


class CheckpointError(_errors.CheckpointError, CheckpointException):
    """An error that is caught as shardkeep's, as torch's, and, unlike torch's, as an Exception."""

    __module__ = "shardkeep.dcp"
    __str__ = Exception.__str__

    def __init__(self, message: str) -> None:
        self.args = (message,)
        self._native = _errors.CheckpointError(message)
        self.key = self.rank = self.path = None
        # The message names the rank that failed first. Every rank fails, and lists itself.
        self._own_rank = dist.get_rank() if dist.is_initialized() else 0
        self._failures = {self._own_rank: (self._native, traceback.StackSummary())}

    def __reduce__(self) -> tuple[Any, tuple[_errors.CheckpointError]]:
        return _as_both, (self._native,)


@functools.cache
def _class_for(kind: type[_errors.CheckpointError]) -> type[CheckpointError]:
    """The class that is both this kind of shardkeep's error and torch's."""
    if issubclass(CheckpointError, kind):
        return CheckpointError
    return type(kind.__name__, (kind, CheckpointError), {"__module__": "shardkeep.dcp"})


def _as_both(error: _errors.CheckpointError) -> CheckpointError:
    both = _class_for(type(error))(str(error))
    vars(both).update(vars(error))
    both._native = copy.copy(error)  # without the traceback, which would keep the state alive
    both._failures = {both._own_rank: (both._native, traceback.StackSummary())}
    return both


@contextmanager
def as_both_errors() -> Iterator[None]:
    """Raises any error of shardkeep's or of stock DCP's in the body as one that is both."""
    try:
        yield
    except CheckpointError:
        raise
    except _errors.CheckpointError as error:
        raise _as_both(error) from error.__cause__
    except CheckpointException as error:
        both = CheckpointError(str(error))
        both._failures = error.failures
        raise both from error
