"""What a framework provides to serve as the core's Group (core/communication/group.h).

The core calls a `Peers` and its `Link`. Each of their methods hands its work to a `Worker` thread
and returns a Pending at once, because a framework's call blocks for ever if its peer freezes.
"""

import abc
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import starmap
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardkeep._core import ErrorCode, ErrorDetails
from shardkeep._errors import explain
from shardkeep._runtime.pending_result import Pending

# The other rank, the number by which a send and its receive pair up, and the bytes to send or the
# buffer to receive into.
Transfer: TypeAlias = tuple[int, int, NDArray[np.uint8]]
T = TypeVar("T")

# The bounds of the seconds between two looks of `poll_until`.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.05

FORKED = 'a forked process is not one of the ranks; pass group="self"'


@dataclass(frozen=True)
class Failure:
    """What it means if a framework's call raises. The exception's text is added to `message`."""

    message: str
    code: ErrorCode = ErrorCode.RANK_MISSING
    # The rank at fault, if it is known.
    rank: int | None = None

    @classmethod
    def of_transfer(cls, peer: int) -> "Failure":
        return cls(f"a transfer with rank {peer} broke off", rank=peer)


class _BlamedError(Exception):
    """Carries a Failure out of a Worker's job, in place of the one that it was submitted with."""


@contextmanager
def blaming(failure: Failure) -> Iterator[None]:
    """Within a Worker's job: says what it means if the body raises."""
    try:
        yield
    except Exception as error:
        raise _BlamedError(failure, error) from None


def poll_until(check: Callable[[], T | None], is_given_up: Callable[[], bool]) -> T:
    """Calls `check`, ever less often, until its result is true. Raises TimeoutError if given up."""
    start = time.monotonic()
    while not (found := check()):
        if is_given_up():
            raise TimeoutError
        time.sleep(min(_SHORTEST_PAUSE + (time.monotonic() - start) / 8, _LONGEST_PAUSE))
    return found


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
        except _BlamedError as error:
            failure, reason = error.args[0], explain(error.args[1]).splitlines()[0]
        except Exception as error:
            reason = explain(error).splitlines()[0]
        del job, work  # the work refers to its link and buffers, which the core may now free
        if reason is None:
            pending.succeed(result)
        else:
            details = ErrorDetails(failure.code, rank=failure.rank)
            pending.fail(f"{failure.message} ({reason})", details)
        del result, pending


class WorkerPool:
    """Runs each call at once, on a Worker that is idle or else on a new one."""

    def __init__(self) -> None:
        self._idle: list[Worker] = []
        self._busy = 0
        self._changed = threading.Condition()

    @property
    def is_busy(self) -> bool:
        return self._busy > 0

    def submit(self, work: Callable[[], Any], failure: Failure) -> Pending:
        with self._changed:
            worker = self._idle.pop() if self._idle else Worker()
            self._busy += 1

        def run() -> Any:
            try:
                return work()
            finally:
                with self._changed:
                    self._idle.append(worker)
                    self._busy -= 1
                    self._changed.notify_all()

        return worker.submit(run, failure)

    def wait_until_idle(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self.is_busy, seconds)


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

    def exchange(self, sends: list[Transfer], receives: list[Transfer]) -> Pending: ...
    def close(self) -> Pending: ...


class Combiner(Protocol):
    """Lets a large group combine its messages. The core's Combiner describes the methods."""

    def append(self, entries: list[tuple[str, bytes]]) -> Pending: ...
    def host_name(self) -> str: ...
    def serve(self) -> Pending: ...

    def reach(self, address: str) -> Pending:
        """The result is a StoreClient."""


class StoreClient:
    """Makes the requests to a key-value store. The core's Group describes the methods."""

    def __init__(self, store: KeyValueStore, store_failure: Failure) -> None:
        self._store = store
        self._store_failure = store_failure
        self._worker = Worker()

    def set(self, entries: list[tuple[str, bytes]]) -> Pending:
        return self.submit(lambda: list(starmap(self._store.set, entries)))

    def get(self, keys: list[str]) -> Pending:
        return self.submit(lambda: list(map(self._store.peek, keys)))

    def erase(self, keys: list[str]) -> Pending:
        return self.submit(lambda: list(map(self._store.erase, keys)))

    def claim(self, key: str, value: bytes) -> Pending:
        return self.submit(lambda: self._store.claim(key, value))

    def submit(self, work: Callable[[], Any]) -> Pending:
        """Runs `work`, which uses the store, after the requests so far."""
        return self._worker.submit(work, self._store_failure)


class Peers(StoreClient, abc.ABC):
    """The other ranks, as reached through the store that they share."""

    @abc.abstractmethod
    def connect(self, name: str, timeout: float) -> Pending:
        """The result is a Link. It has Workers of its own, so as not to hold up the store."""
