"""Groups on JAX's distributed runtime. They use its key-value store, and no device collective."""

import functools
import os
from typing import Any

import jax
from jax.experimental import multihost_utils

from shardkeep import _core
from shardkeep._adapters.jax import private as jax_private
from shardkeep._communication.peers import FORKED, Failure, Link, Peers
from shardkeep._errors import UsageError
from shardkeep._runtime.pending_result import Pending

_STORE_IS_GONE = Failure("JAX's coordination service is out of reach")
_CANNOT_CONNECT = Failure(
    "cannot start jax.experimental.transfer, through which processes pass data",
    code=_core.ErrorCode.UNSUPPORTED,
)
# How many of the steps that a run has skipped are checked for a preemption.
_MOST_SKIPPED_STEPS = 1000


def group_of() -> _core.Group:
    """The Group of all of JAX's processes."""
    if jax.process_count() == 1:
        return _core.Group.alone()
    jax_private.coordination_client()  # so that a JAX which lacks it is named at once
    process, group = _world()
    if process != os.getpid():
        raise UsageError(FORKED)
    return group


@functools.cache
def _world() -> tuple[int, _core.Group]:
    """The process that has made the Group, and the Group, which counts the calls made on it."""
    peers = _Peers(_Store(), _STORE_IS_GONE)
    group = _core.Group.over(rank=jax.process_index(), size=jax.process_count(), peers=peers)
    return os.getpid(), group


class _Store:
    """shardkeep's keys in JAX's coordination service, as a KeyValueStore."""

    def set(self, key: str, value: bytes) -> None:
        self._call("key_value_set_bytes", key, value, allow_overwrite=True)

    def peek(self, key: str) -> bytes | None:
        try:
            return bytes(self._call("key_value_try_get_bytes", key))
        except jax.errors.JaxRuntimeError as error:
            if not str(error).startswith("NOT_FOUND"):
                raise
            return None

    def erase(self, key: str) -> None:
        self._call("key_value_delete", key)

    def claim(self, key: str, value: bytes) -> bytes:
        try:
            self._call("key_value_set_bytes", key, value, allow_overwrite=False)
        except jax.errors.JaxRuntimeError as error:
            if not str(error).startswith("ALREADY_EXISTS"):
                raise
            return self.peek(key) or self.claim(key, value)
        return value

    def _call(self, method: str, key: str, *arguments: Any, **options: Any) -> Any:
        # The service takes a slash for a directory, and deletes all that lies below a key.
        name = "shardkeep/" + key.replace("/", "|")
        return getattr(jax_private.coordination_client(), method)(name, *arguments, **options)


class _Peers(Peers):
    """All processes of the job."""

    def connect(self, name: str, timeout: float) -> Pending:
        def open_link() -> Link:
            # Most calls need no link, and so do not depend on the experimental module.
            from shardkeep._communication.jax_link import TransferLink

            return TransferLink(self._store, name)

        return self._worker.submit(open_link, _CANNOT_CONNECT)


class _PreemptionNotice:
    """JAX takes SIGTERM over, and answers it by naming a step at which all processes may stop."""

    def __init__(self) -> None:
        self._next_step = 0

    def has_come_by(self, step: int) -> bool:
        """Whether the step that JAX has named is `step`, or was skipped on the way to it."""
        if step + 1 == self._next_step:
            return False  # answered already
        # JAX names the step after the last that it was asked about, and the run may skip that.
        first, self._next_step = self._next_step, step + 1
        asked = [first, *range(first + 1, min(step, first + _MOST_SKIPPED_STEPS)), step]
        try:
            return any(map(multihost_utils.reached_preemption_sync_point, asked))
        except RuntimeError:  # its service is turned off, and so signals are the manager's alone
            return False


NOTICE = _PreemptionNotice()  # one for all managers, as JAX has one count of steps
