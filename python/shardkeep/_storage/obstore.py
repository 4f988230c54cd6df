"""The client for gs://, s3:// and az://. It works through obstore."""

import asyncio
import os
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from importlib.util import find_spec
from typing import Any

from shardkeep._core import ErrorCode
from shardkeep._errors import UnsupportedError
from shardkeep._runtime.paths import Url
from shardkeep._runtime.pending_result import Pending
from shardkeep._runtime.secrets import Secrets
from shardkeep._storage import obstore_threads
from shardkeep._storage.access import Access
from shardkeep._storage.access_az import Azure
from shardkeep._storage.access_gs import Google
from shardkeep._storage.access_s3 import Amazon
from shardkeep._storage.client import (
    Client,
    Entry,
    Payload,
    Upload,
    in_thread,
    unstoppable,
)
from shardkeep._storage.replies import Reply

_CLOUDS: dict[str, type[Access]] = {"s3": Amazon, "gs": Google, "az": Azure}
_FIRST_ANSWER_SECONDS = 5
# The core repeats plain requests and gives up on slow ones, so obstore must do neither. Only
# obstore can repeat a part, and it does so until the core ends the upload.
_FOR_EVER = timedelta(days=365)
_REQUESTS = {"connect_timeout": timedelta(seconds=3), "timeout": _FOR_EVER}
_PARTS = _REQUESTS | {"timeout": timedelta(minutes=3)}
_PART_RETRIES = {
    "max_retries": 1 << 30,
    "retry_timeout": _FOR_EVER,
    "backoff": {
        "init_backoff": timedelta(milliseconds=20),
        "max_backoff": timedelta(seconds=8),
        "base": 3,
    },
}


@dataclass(eq=False)
class _Connection:
    """Two obstore clients for one bucket: one for plain requests, and one for parts."""

    origin: tuple[Any, ...]
    access: Access
    requests: Any
    parts: Any

    @classmethod
    def of(cls, origin: tuple[Any, ...], access: Access) -> "_Connection":
        return cls(
            origin=origin,
            access=access,
            requests=access.make_store(_REQUESTS, retries={"max_retries": 0}),
            parts=access.make_store(_PARTS, retries=_PART_RETRIES),
        )


# The connections that have worked, so that not every call asks for credentials and connects anew.
_connections: deque[_Connection] = deque(maxlen=16)


def is_available(cloud: str) -> bool:
    """Whether the packages for a cloud are installed."""
    return all(_has(module) for module in ("obstore", *_CLOUDS[cloud].packages))


def _has(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:
        return False


def _origin(url: Url, options: dict[str, Any]) -> tuple[Any, ...]:
    """The key of a cached connection: all that decides where it goes and with whose credentials.

    The key includes the modification times of any files that the options or variables name.
    """
    cloud = _CLOUDS[url.cloud]
    variables = {k: v for k, v in os.environ.items() if k.startswith(cloud.variables)}
    changed = {}
    for file in (*cloud.files, *variables.values(), *options.values()):
        with suppress(OSError, TypeError, ValueError):
            changed[file] = os.stat(os.path.expanduser(file)).st_mtime_ns
    return url.cloud, url.bucket, options, variables, changed


class ObstoreClient(Client):
    """A client on a connection that it shares with earlier calls of the same origin."""

    _connection: _Connection

    def __init__(self, url: Url, options: dict[str, Any]) -> None:
        super().__init__(url.key, Secrets(options))
        self._url = url
        self._options = options
        # Azure may answer before its copy is complete, and obstore does not wait for that.
        self.can_copy = url.cloud != "az"
        if sys.version_info < (3, 11):
            raise UnsupportedError(f"{url.cloud}:// URLs need Python 3.11; or mount the bucket")
        if not is_available(url.cloud):
            cloud = _CLOUDS[url.cloud]
            raise UnsupportedError(
                f"{url.cloud}:// URLs need shardkeep's extra '{cloud.extra}'; run: pip install "
                + " ".join(["obstore", *cloud.packages.values()])
            )

    def start(self, method: Any, *arguments: Any) -> Pending:
        obstore_threads.before_request()
        return super().start(method, *arguments)

    async def connect(self) -> str:
        origin = _origin(self._url, self._options)
        known = next((one for one in _connections if one.origin == origin), None)
        if known is None:
            known = await self._open(origin)
            _connections.append(known)
        self._connection, self.secrets = known, known.access.secrets
        return known.access.endpoint

    async def _open(self, origin: tuple[Any, ...]) -> _Connection:
        """Makes a connection, and tries it with one small read, which also reveals the region."""
        access = _CLOUDS[self._url.cloud](self._url.bucket, self._options, self.secrets)
        await in_thread(access.resolve)
        connection = await in_thread(lambda: _Connection.of(origin, access))
        try:
            probe = connection.requests.get_range_async(self.key(".metadata"), start=0, end=1)
            await asyncio.wait_for(probe, _FIRST_ANSWER_SECONDS)
        except asyncio.TimeoutError:
            raise TimeoutError(f"{access.endpoint or 'the server'} does not answer") from None
        except Exception as error:
            reply = Reply.of(error)
            if reply.is_wrong_region:
                await in_thread(access.find_region)
                return await in_thread(lambda: _Connection.of(origin, access))
            if reply.status is None or reply.is_transient:
                raise
        return connection

    async def list(self, directory: str) -> Sequence[Entry]:
        key = self.key(directory)
        found = await self._connection.requests.list_with_delimiter_async(key or None)
        entries: list[Entry] = [(path, None) for path in found["common_prefixes"]]
        # A mount's placeholder for the directory itself comes without its slash.
        entries += [(one["path"], one["size"]) for one in found["objects"] if one["path"] != key]
        return [(path.rpartition("/")[2], size) for path, size in entries]

    async def size(self, name: str) -> int:
        if not self.key(name):
            raise FileNotFoundError("it is the bucket")
        return int((await self._connection.requests.head_async(self.key(name)))["size"])

    async def read(self, name: str, start: int, end: int) -> tuple[Any, int | None]:
        options = {"range": (start, end)}
        reply = await self._connection.requests.get_async(self.key(name), options=options)
        size = reply.meta["size"]
        return await reply.bytes_async(), size

    async def put(self, name: str, contents: Payload, overwrites: bool) -> None:
        mode = "overwrite" if overwrites else "create"
        try:
            await self._connection.requests.put_async(
                self.key(name), contents, mode=mode, use_multipart=False
            )
        except Exception as error:
            if overwrites or not Reply.of(error).is_unsupported:
                raise
            # The server has no conditional writes. No name is used twice, so a plain one will do.
            await self.put(name, contents, overwrites=True)

    def upload(self, name: str, part_bytes: int) -> Upload:
        return _Upload(self._connection.parts, self.key(name), part_bytes)

    async def remove(self, name: str) -> None:
        await self._connection.requests.delete_async(self.key(name))

    async def copy(self, source: str, name: str) -> None:
        await self._connection.requests.copy_async(self.key(source), self.key(name), overwrite=True)

    async def version(self, name: str) -> str:
        return str((await self._connection.requests.head_async(self.key(name)))["e_tag"] or "")

    async def make_directory(self, directory: str) -> None:
        pass

    async def remove_directory(self, directory: str) -> None:
        pass

    def diagnose(self, error: BaseException, verb: str) -> tuple[ErrorCode, str]:
        reply = Reply.of(error)
        if reply.is_denial and verb != "connect":
            # The next call looks for credentials anew.
            with suppress(ValueError):
                _connections.remove(self._connection)
            return (
                ErrorCode.STORAGE_FAILED,
                f"{reply.text}; {self._connection.access.explain_denial()}",
            )
        return reply.meaning(verb, self._url.bucket)


class _Upload(Upload):
    """A multipart upload through obstore's buffered writer."""

    def __init__(self, store: Any, key: str, part_bytes: int) -> None:
        self._arguments = store, key, part_bytes
        self._writer: Any = None
        self._beginning: asyncio.Future[Any] | None = None
        self._completion: asyncio.Future[Any] | None = None

    async def send(self, parts: Payload) -> None:
        if self._writer is not None:
            await self._writer.write(parts)
            return
        from obstore import open_writer_async

        store, key, part_bytes = self._arguments
        # With a concurrency of 1, a write waits for all earlier parts, and then starts all its own.
        self._writer = open_writer_async(store, key, buffer_size=part_bytes, max_concurrency=1)
        self._beginning = asyncio.ensure_future(self._writer.write(parts))
        await asyncio.shield(self._beginning)

    async def complete(self) -> None:
        self._completion = asyncio.ensure_future(self._writer.close())
        await asyncio.shield(self._completion)

    async def abort(self) -> None:
        await asyncio.shield(unstoppable(self._abort()))

    async def _abort(self) -> None:
        # The upload has no id to abort until its first request is answered, and a completion that
        # fails aborts by itself. Each gets a moment and is then cancelled, or it would be repeated
        # for ever.
        for step in filter(None, (self._beginning, self._completion)):
            with suppress(Exception):
                await asyncio.wait_for(step, 1.5)
        if self._writer is not None and self._completion is None:
            # obstore has no call for an abort, but makes one when its context ends in an error.
            failure = RuntimeError()
            await asyncio.wait_for(self._writer.__aexit__(RuntimeError, failure, None), 60)
