"""Groups on torch.distributed. They use its rendezvous store, and none of its communicators.

So a checkpoint's messages never mix with training's collectives, and take no device memory.
"""

import functools
import hashlib
import os
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardkeep import _core
from shardkeep._communication.peers import FORKED, Failure, Link, Peers, Transfer, Worker
from shardkeep._errors import UsageError
from shardkeep._runtime.pending_result import Pending

# Stands for a key without a value. Every value that the core stores is longer.
_ABSENT = "-"
_STORE_IS_GONE = "the rendezvous store is out of reach, so rank 0, which normally hosts it, is gone"
_CANNOT_CONNECT = Failure(
    "cannot connect to the hosts that hold the other data files; if they reach each other on "
    "another network interface, name it in GLOO_SOCKET_IFNAME"
)

# For each default process group: the process that made it, and a Group for each process group.
_groups: "weakref.WeakKeyDictionary[Any, tuple[int, dict[str, _core.Group]]]" = (
    weakref.WeakKeyDictionary()
)


def group_of(process_group: Any) -> _core.Group:
    """The Group for a process group, or for the default one if that is None.

    The Group is cached, as it counts the calls that were made on it.
    """
    world = dist.group.WORLD
    ranks = tuple(dist.get_process_group_ranks(process_group or world))
    if len(ranks) == 1:
        return _core.Group.alone()
    process, groups = _groups.setdefault(world, (os.getpid(), {}))
    if process != os.getpid():
        raise UsageError(FORKED)
    # Threads that make calls side by side each have a process group, maybe of the same ranks.
    name = "" if process_group in (None, world) else process_group.group_name
    identity = hashlib.sha256(repr((name, ranks)).encode()).hexdigest()[:12]
    if identity not in groups:
        rank = ranks.index(dist.get_rank())
        store = _Store(dist.distributed_c10d._get_default_store(), f"shardkeep/{identity}")
        failure = Failure(_STORE_IS_GONE, rank=ranks.index(0) if 0 in ranks else None)
        peers = _Peers(store, failure, rank=rank, size=len(ranks))
        groups[identity] = _core.Group.over(rank=rank, size=len(ranks), peers=peers)
    return groups[identity]


class _Store:
    """The keys below a prefix in torch's rendezvous store, as a KeyValueStore."""

    def __init__(self, shared_store: Any, prefix: str) -> None:
        self._shared_store = shared_store
        self._prefix = prefix

    def new_connection(self, suffix: str = "") -> Any:
        """A connection serves one call at a time, and training may be waiting in torch's own."""
        try:
            store = self._shared_store.clone()
        except (AttributeError, NotImplementedError):  # an early torch, or a user's own store
            store = self._shared_store
        return dist.PrefixStore(self._prefix + suffix, store)

    @functools.cached_property
    def _connection(self) -> Any:
        """Made at first use, and so on the worker's thread, as connecting may block."""
        return self.new_connection()

    def set(self, key: str, value: bytes) -> None:
        self._connection.set(key, value)

    def peek(self, key: str) -> bytes | None:
        # This is the store's one way to read without waiting. After check(), get() would wait if
        # the key were erased in between.
        value: bytes = self._connection.compare_set(key, _ABSENT, _ABSENT)
        return None if value == _ABSENT.encode() else value

    def erase(self, key: str) -> None:
        self._connection.delete_key(key)

    def claim(self, key: str, value: bytes) -> bytes:
        held: bytes = self._connection.compare_set(key, "", value)
        return held


class _Peers(Peers):
    """The ranks of one process group. Their link is a Gloo group that only shardkeep uses."""

    _store: _Store

    def __init__(self, store: _Store, store_failure: Failure, *, rank: int, size: int) -> None:
        super().__init__(store, store_failure)
        self._rank = rank
        self._size = size

    def connect(self, name: str, timeout: float) -> Pending:
        worker = Worker()

        def open_link() -> Link:
            store = _RecordingStore(self._store.new_connection(f"/{name}"))
            # Gloo times out a little late, so that the core does first and names the right rank.
            limit = timedelta(seconds=max(timeout, 0) + 5)
            gloo = dist.ProcessGroupGloo(store, self._rank, self._size, limit)
            return _GlooLink(gloo, store, worker)

        return worker.submit(open_link, _CANNOT_CONNECT)


class _RecordingStore(dist.Store):
    """Notes the keys by which Gloo's ranks find each other, which Gloo itself never deletes."""

    def __init__(self, store: Any) -> None:
        super().__init__()
        self._store = store
        self._set_keys: list[str] = []

    def set(self, key: str, value: Any) -> None:
        self._set_keys.append(key)
        self._store.set(key, value)

    def get(self, key: str) -> Any:
        return self._store.get(key)

    def wait(self, *arguments: Any) -> None:
        self._store.wait(*arguments)

    def check(self, keys: list[str]) -> Any:
        return self._store.check(keys)

    def delete_own_keys(self) -> None:
        for key in self._set_keys:
            self._store.delete_key(key)


class _GlooLink:
    """A Link on Gloo's point-to-point calls."""

    def __init__(self, gloo: Any, store: _RecordingStore, worker: Worker) -> None:
        self._gloo = gloo
        self._store = store
        self._worker = worker

    def exchange(self, send: Transfer | None, receive: Transfer | None) -> Pending:
        calls = [(self._gloo.recv, receive), (self._gloo.send, send)]
        transfers = [(call, *transfer) for call, transfer in calls if transfer is not None]

        def run() -> None:
            for work in [call([torch.from_numpy(data)], peer, 0) for call, peer, data in transfers]:
                work.wait()

        return self._worker.submit(run, Failure.of_exchange(send, receive))

    def close(self) -> Pending:
        return self._worker.submit(self._store.delete_own_keys, Failure(_STORE_IS_GONE))
