"""shardkeep's keys in one of torch.distributed's key-value stores."""

import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shardkeep._communication.peers import Failure, blaming
from shardkeep._core import ErrorCode

# Stands for a key without a value. Every value that is stored is longer.
_ABSENT = "-"
# torch's connections have no keep-alive, and load balancers drop idle ones, some after 4 minutes
# and without a word. So one that has been idle for the first of these times is tried before it is
# used, and after the second it is replaced untried.
_TRIED_AFTER_SECONDS, _REPLACED_AFTER_SECONDS = 5.0, 180.0
# The time to connect again. It is short, as the store's host may be dead, and grows with the job.
_RECONNECT_SECONDS, _RECONNECTS_PER_SECOND = 5, 200
_UNFIT_STORE = Failure(
    "the job's rendezvous store lacks compare_set or delete_key, which ranks need to talk; start "
    "the process group on a TCPStore",
    code=ErrorCode.UNSUPPORTED,
)


def peek(store: Any, key: str) -> bytes | None:
    """The key's value, or None if it has none.

    This is the store's one way to read without waiting. After check(), get() would wait if the key
    were erased in between.
    """
    return _unless_absent(store.compare_set(key, _ABSENT, _ABSENT))


def _unless_absent(value: bytes) -> bytes | None:
    return None if value == _ABSENT.encode() else value


def _is_missing_method(error: RuntimeError) -> bool:
    """Whether torch has raised this for a method that a store lacks."""
    is_named = "pure virtual" in str(error) or "not implemented" in str(error).lower()
    return is_named or isinstance(error, NotImplementedError)


class _Connection:
    """A connection of shardkeep's own to a store that torch uses too, made anew when it is lost.

    A connection serves one call at a time, and training may be waiting in torch's own. This one is
    made at first use, on a worker's thread, as that may block.
    """

    def __init__(self, shared: Any, ranks: int) -> None:
        self._shared = shared
        self._patience = timedelta(seconds=_RECONNECT_SECONDS + ranks / _RECONNECTS_PER_SECOND)
        self._store: Any = None
        # When the store last answered, or was last asked for a new connection.
        self._last_contact = 0.0

    def get(self) -> Any:
        if self._store is None:
            self._store = self._first()
        elif self._store is not self._shared:
            idle = time.monotonic() - self._last_contact
            if idle <= _TRIED_AFTER_SECONDS:
                return self._store
            if idle > _REPLACED_AFTER_SECONDS or not self._answers():
                self._replace()
        self.note_contact()
        return self._store

    def note_contact(self) -> None:
        self._last_contact = time.monotonic()

    def _first(self) -> Any:
        try:
            return self._shared.clone()
        except (AttributeError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not _is_missing_method(error):
                raise
            return self._shared  # an early torch, or a store written in Python

    def _answers(self) -> bool:
        try:
            self._store.check(["shardkeep"])
        except RuntimeError:
            return False
        return True

    def _replace(self) -> None:
        """Keeps the old connection if there is no new one. Its next request tells what is wrong."""
        usual = self._shared.timeout
        self._store.set_timeout(self._patience)  # clone() uses this as its timeout to connect
        with suppress(RuntimeError):
            self._store = self._store.clone()
        self._store.set_timeout(usual)


class TorchStore:
    """The keys below a prefix, as a KeyValueStore. One thread at a time may use it.

    `shared_by` is the number of ranks in the job, if torch uses `store` too.
    """

    def __init__(self, store: Any, prefix: str, *, shared_by: int | None = None) -> None:
        self._store = store
        self._connection = None if shared_by is None else _Connection(store, shared_by)
        self._prefix = prefix

    def below(self, name: str) -> Any:
        """torch's store of the keys below `name`. Nothing may wait in it."""
        return dist.PrefixStore(f"{self._prefix}/{name}", self._connected())

    def set(self, key: str, value: bytes) -> None:
        self._request("set", key, value)

    def append(self, key: str, value: bytes) -> None:
        self._request("append", key, value)

    def peek(self, key: str) -> bytes | None:
        return _unless_absent(self._request("compare_set", key, _ABSENT, _ABSENT))

    def erase(self, key: str) -> None:
        self._request("delete_key", key)

    def claim(self, key: str, value: bytes) -> bytes:
        held: bytes = self._request("compare_set", key, "", value)
        return held

    def _connected(self) -> Any:
        return self._store if self._connection is None else self._connection.get()

    def _request(self, method: str, key: str, *values: Any) -> Any:
        try:
            reply = getattr(self._connected(), method)(f"{self._prefix}/{key}", *values)
        except RuntimeError as error:
            if _is_missing_method(error):
                with blaming(_UNFIT_STORE):
                    raise
            raise
        if self._connection is not None:
            self._connection.note_contact()
        return reply
