import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from shardkeep import _errors


class CheckpointError(_errors.CheckpointError, CheckpointException):
    """It is caught as shardkeep's error, as torch's, and, unlike torch's, as an Exception."""

    __module__ = "shardkeep.dcp"
    __str__ = Exception.__str__

    def __init__(self, message: str) -> None:
        self.args = (message,)
        # The message names the rank that failed first. Every rank fails, and lists itself.
        rank = dist.get_rank() if dist.is_initialized() else 0
        self._failures = {rank: (_errors.CheckpointError(message), traceback.StackSummary())}

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (str(self),)


@contextmanager
def as_both_errors() -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except _errors.CheckpointError as error:
        raise CheckpointError(str(error)) from error.__cause__
    except CheckpointException as error:
        both = CheckpointError(str(error))
        both._failures = error.failures
        raise both from error
