"""What a framework provides to serve as the core's Group (core/communication/group.h).

The core calls a `Peers` and its `Link`. Each of their methods hands its work to a `Worker` thread
and returns a Pending at once, because a framework's call blocks for ever if its peer freezes.
"""

import abc
import queue
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from itertools import starmap
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardkeep._core import ErrorCode, ErrorDetails
from shardkeep._errors import explain
from shardkeep._runtime.pending_result import Pending

# The other rank, and the bytes to send to it or the buffer to receive into.
Transfer: TypeAlias = tuple[int, NDArray[np.uint8]]

FORKED = 'a forked process is not one of the ranks; pass group="self"'


@dataclass(frozen=True)
class Failure:
    """What it means if a framework's call raises. The exception's text is added to `message`."""

    message: str
    code: ErrorCode = ErrorCode.RANK_MISSING
    # The rank at fault, if it is known.
    rank: int | None = None

    @classmethod
    def of_exchange(cls, send: Transfer | None, receive: Transfer | None) -> "Failure":
        peers = sorted({transfer[0] for transfer in (send, receive) if transfer is not None})
        names = " and ".join(f"rank {peer}" for peer in peers)
        return cls(f"a transfer with {names} broke off", rank=peers[0] if len(peers) == 1 else None)


_Job: TypeAlias = tuple[Callable[[], Any], Failure, Pending]


class Worker:
    """A thread that runs blocking calls in order, for as long as this object lives.

    The thread is a daemon, unlike an executor's, so a stuck call cannot hold up the exit.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(self._jobs,), name="shardkeep", daemon=True).start()
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def submit(self, work: Callable[[], Any], failure: Failure) -> Pending:
        pending = Pending()
        self._jobs.put((work, failure, pending))
        return pending


def _serve(jobs: "queue.SimpleQueue[_Job | None]") -> None:
    while job := jobs.get():
        work, failure, pending = job
        result, reason = None, None
        try:
            result = work()
        except Exception as error:
            reason = explain(error).splitlines()[0]
        del job, work  # the work refers to its link and buffers, which the core may now free
        if reason is None:
            pending.succeed(result)
        else:
            details = ErrorDetails(failure.code, rank=failure.rank)
            pending.fail(f"{failure.message} ({reason})", details)
        del result, pending


class KeyValueStore(Protocol):
    """A framework's key-value store. No method waits for a key to appear."""

    def set(self, key: str, value: bytes) -> None: ...

    def peek(self, key: str) -> bytes | None:
        """The key's value, or None if it has none."""

    def erase(self, key: str) -> None: ...

    def claim(self, key: str, value: bytes) -> bytes:
        """Compare-and-set: sets the key unless it has a value, and returns what it then has."""


class Link(Protocol):
    """Bulk transfer between ranks. The core's Link describes the methods."""

    def exchange(self, send: Transfer | None, receive: Transfer | None) -> Pending: ...
    def close(self) -> Pending: ...


class Peers(abc.ABC):
    """The other ranks, as reached through `store`. The core's Group describes the methods."""

    def __init__(self, store: KeyValueStore, store_failure: Failure) -> None:
        self._store = store
        self._store_failure = store_failure
        self._worker = Worker()

    def set(self, entries: list[tuple[str, bytes]]) -> Pending:
        return self._submit(lambda: list(starmap(self._store.set, entries)))

    def get(self, keys: list[str]) -> Pending:
        return self._submit(lambda: list(map(self._store.peek, keys)))

    def erase(self, keys: list[str]) -> Pending:
        return self._submit(lambda: list(map(self._store.erase, keys)))

    def claim(self, key: str, value: bytes) -> Pending:
        return self._submit(lambda: self._store.claim(key, value))

    @abc.abstractmethod
    def connect(self, name: str, timeout: float) -> Pending:
        """The result is a Link. It needs a Worker of its own, so as not to hold up the store."""

    def _submit(self, work: Callable[[], Any]) -> Pending:
        return self._worker.submit(work, self._store_failure)
