"""Groups on JAX's distributed runtime. They use its key-value store, and no device collective."""

import functools
import os
from itertools import starmap
from typing import Any

import jax
from jax.experimental import multihost_utils

from shardkeep import _core
from shardkeep._adapters.jax import private as jax_private
from shardkeep._communication.helper import Helper, Pending
from shardkeep._errors import CheckpointError

_STORE_IS_GONE = "JAX's coordination service is out of reach"
_MOST_SKIPPED_STEPS = 1000


def group_of() -> _core.Group:
    if jax.process_count() == 1:
        return _core.Group.alone()
    jax_private.coordination_client()  # so that a JAX which lacks it is named at once
    process, group = _world()
    if process != os.getpid():
        raise CheckpointError('a forked process is not one of the ranks; pass group="self"')
    return group


@functools.cache
def _world() -> tuple[int, _core.Group]:
    peers = _Peers(KeyValues("shardkeep/"))
    return os.getpid(), _core.Group.over(jax.process_index(), jax.process_count(), peers)


class KeyValues:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def set(self, key: str, value: bytes) -> None:
        self._call("key_value_set_bytes", key, value, True)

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
            self._call("key_value_set_bytes", key, value, False)
        except jax.errors.JaxRuntimeError as error:
            if not str(error).startswith("ALREADY_EXISTS"):
                raise
            return self.peek(key) or self.claim(key, value)
        return value

    def _call(self, method: str, key: str, *arguments: Any) -> Any:
        # The service takes a slash for a directory, and deletes all that lies below a key.
        name = self._prefix + key.replace("/", "|")
        return getattr(jax_private.coordination_client(), method)(name, *arguments)


class _Peers:
    def __init__(self, store: KeyValues) -> None:
        self._store = store
        self._helper = Helper()

    def set(self, entries: list[tuple[str, bytes]]) -> Pending:
        return self._helper.submit(lambda: list(starmap(self._store.set, entries)), _STORE_IS_GONE)

    def get(self, keys: list[str]) -> Pending:
        return self._helper.submit(lambda: list(map(self._store.peek, keys)), _STORE_IS_GONE)

    def erase(self, keys: list[str]) -> Pending:
        return self._helper.submit(lambda: list(map(self._store.erase, keys)), _STORE_IS_GONE)

    def claim(self, key: str, value: bytes) -> Pending:
        return self._helper.submit(lambda: self._store.claim(key, value), _STORE_IS_GONE)

    def connect(self, name: str, timeout: float) -> Pending:
        helper = Helper()

        def open_link() -> Any:
            from shardkeep._communication.jax_link import TransferLink

            return TransferLink(self._store, name, helper)

        return helper.submit(
            open_link, "cannot start jax.experimental.transfer, to fetch other hosts' data files"
        )


class _PreemptionNotice:
    """JAX takes SIGTERM over, and answers it by naming a step at which all processes may stop."""

    def __init__(self) -> None:
        self._next_step = 0

    def has_come_by(self, step: int) -> bool:
        if step + 1 == self._next_step:
            return False  # answered already
        # It names the step after the last that it was asked about, which the run may skip.
        first, self._next_step = self._next_step, step + 1
        asked = [first, *range(first + 1, min(step, first + _MOST_SKIPPED_STEPS)), step]
        try:
            return any(map(multihost_utils.reached_preemption_sync_point, asked))
        except RuntimeError:  # its service is turned off, and so signals are the manager's alone
            return False


NOTICE = _PreemptionNotice()  # one for all managers, as JAX has one count of steps
