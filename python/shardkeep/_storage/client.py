"""What all clients share. Requests are coroutines on one thread, so that they can be given up."""

import abc
import asyncio
import concurrent.futures
import functools
import os
import posixpath
import threading
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardkeep._core import ErrorCode
from shardkeep._errors import printable
from shardkeep._runtime.secrets import Secrets

T = TypeVar("T")
# The core does not change one until the last reference to it is gone.
Payload: TypeAlias = NDArray[np.uint8]
# A name, and a size unless it is a directory.
Entry: TypeAlias = tuple[str, int | None]

TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


class Upload(abc.ABC):
    """See core/store/bucket.h, for this and the next."""

    @abc.abstractmethod
    async def send(self, parts: Payload) -> None: ...
    @abc.abstractmethod
    async def complete(self) -> None: ...
    @abc.abstractmethod
    async def abort(self) -> None: ...


class Client(abc.ABC):
    def __init__(self, root: str, secrets: Secrets) -> None:
        self.root = root
        self.secrets = secrets

    @abc.abstractmethod
    async def connect(self) -> str: ...
    @abc.abstractmethod
    async def list(self, directory: str) -> Sequence[Entry]: ...
    @abc.abstractmethod
    async def size(self, name: str) -> int: ...
    @abc.abstractmethod
    async def read(self, name: str, start: int, end: int) -> tuple[Any, int | None]:
        """A buffer, and the size of the whole object if that comes with it."""

    @abc.abstractmethod
    async def put(self, name: str, contents: Payload, overwrites: bool) -> None: ...
    @abc.abstractmethod
    def upload(self, name: str, part_bytes: int) -> Upload: ...
    @abc.abstractmethod
    async def remove(self, name: str) -> None: ...
    @abc.abstractmethod
    async def make_directory(self, directory: str) -> None: ...
    @abc.abstractmethod
    async def remove_directory(self, directory: str) -> None: ...
    @abc.abstractmethod
    def diagnose(self, error: BaseException, verb: str) -> tuple[ErrorCode, str]:
        """What a failure of the method named `verb` means."""

    def key(self, name: str) -> str:
        if name.startswith("../"):
            return posixpath.join(posixpath.dirname(self.root), name[3:])
        return posixpath.join(self.root, name) if name else self.root

    def start(self, method: Callable[..., Awaitable[Any]], *arguments: Any) -> "Request":
        return Request(self, method, arguments)


class Request:
    def __init__(
        self, client: Client, method: Callable[..., Awaitable[Any]], arguments: tuple[Any, ...]
    ) -> None:
        self.result: Any = None
        self.failure: str | None = None
        self.cause = ErrorCode.OTHER
        self._running = threading.Lock()
        self._running.acquire()
        self._future = asyncio.run_coroutine_threadsafe(
            self._run(client, method, arguments), _event_loop(os.getpid())
        )

    async def _run(
        self, client: Client, method: Callable[..., Awaitable[Any]], arguments: tuple[Any, ...]
    ) -> None:
        try:
            self.result = await method(*arguments)
        except Exception as error:
            # Only text leaves here: the exception may hold a signed request.
            self.cause, text = client.diagnose(error, method.__name__)
            self.failure = printable(client.secrets.hide(text))
        self._running.release()

    def wait(self, seconds: float) -> bool:
        return self._running.acquire(timeout=seconds)

    def give_up(self) -> None:
        self._future.cancel()


@functools.cache
def _event_loop(_process: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="shardkeep storage", daemon=True).start()
    return loop


def in_thread(work: Callable[[], T]) -> "asyncio.Future[T]":
    """The thread is a daemon, unlike an executor's, so a stuck call cannot hold up the exit."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, name="shardkeep request", daemon=True).start()
    return asyncio.wrap_future(future)


def unstoppable(work: Awaitable[T]) -> "asyncio.Future[T]":
    """To be awaited through asyncio.shield. If nobody is left to hear of a failure, so be it."""
    task = asyncio.ensure_future(work)
    _unstoppable.add(task)  # the loop keeps only a weak reference
    task.add_done_callback(_unstoppable.discard)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task


_unstoppable: "set[asyncio.Future[Any]]" = set()
