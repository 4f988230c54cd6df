"""The errors of the stand-ins for DCP, which are caught both as shardkeep's and as torch's."""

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
    """An error that is caught as shardkeep's, as torch's, and, unlike torch's, as an Exception.

    An error that has a kind is also an instance of that, such as `shardkeep.DamagedError`.
    """

    __module__ = "shardkeep.dcp"
    __str__ = Exception.__str__
    # The plain class of shardkeep's that this one extends.
    _kind = _errors.CheckpointError

    def __init__(self, message: str) -> None:
        # The constructors of the two bases cannot be chained, as they take different arguments.
        self.args = (message,)
        self.key = self.rank = self.path = None
        self._failures = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle cannot find the classes of `_class_for` by their names.
        return _new_error, (self._kind, str(self)), vars(self)


@contextmanager
def as_dcp_errors() -> Iterator[None]:
    """Raises any error of shardkeep's or of stock DCP's in the body as one that is both."""
    try:
        yield
    except CheckpointError:
        raise
    except _errors.CheckpointError as error:
        raise _from_shardkeep(error) from error.__cause__
    except CheckpointException as error:
        raise _from_stock(error) from error


def _from_shardkeep(error: _errors.CheckpointError) -> CheckpointError:
    """Every rank fails, and lists only itself in `failures`. `rank` tells which is at fault."""
    converted = _new_error(type(error), str(error))
    vars(converted).update(vars(error))
    own_rank = dist.get_rank() if dist.is_initialized() else 0
    # A copy has no traceback, which would keep the state alive.
    converted._failures = {own_rank: (copy.copy(error), traceback.StackSummary())}
    return converted


def _from_stock(error: CheckpointException) -> CheckpointError:
    """Stock lists the ranks that failed. If a check of shardkeep's failed one, its kind is kept.

    The failure of a whole call, which a user's hook has made, says nothing about this call.
    """
    converted = CheckpointError(str(error))
    cause: Any
    for rank, (cause, _) in error.failures.items():
        if type(cause) in _errors.CLASS_OF_KIND.values() and not cause._has_ended_call:
            converted = _new_error(type(cause), str(error))
            vars(converted).update(vars(cause), rank=rank)
            break
    converted._failures = error.failures
    return converted


def _new_error(kind: type, message: str) -> CheckpointError:
    return _class_for(kind)(message)


@functools.cache
def _class_for(kind: type) -> type[CheckpointError]:
    """The class that is both this kind and the CheckpointError above. It has the kind's name."""
    if issubclass(CheckpointError, kind):
        return CheckpointError
    attributes = {"__module__": kind.__module__, "_kind": kind}
    return type(kind.__name__, (kind, CheckpointError), attributes)
