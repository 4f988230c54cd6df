"""Groups on torch.distributed. They use its rendezvous store, and none of its communicators."""

import functools
import hashlib
import os
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardkeep import _core
from shardkeep._communication.helper import Helper, Pending
from shardkeep._errors import CheckpointError

# Shorter than any value that the core stores.
_ABSENT = "-"
_STORE_IS_GONE = "the rendezvous store is out of reach, so rank 0, which normally hosts it, is gone"

# For each default process group: the process that made it, and a Group for each process group.
_groups: "weakref.WeakKeyDictionary[Any, tuple[int, dict[str, _core.Group]]]" = (
    weakref.WeakKeyDictionary()
)


def group_of(process_group: Any) -> _core.Group:
    world = dist.group.WORLD
    ranks = tuple(dist.get_process_group_ranks(process_group or world))
    if len(ranks) == 1:
        return _core.Group.alone()
    process, groups = _groups.setdefault(world, (os.getpid(), {}))
    if process != os.getpid():
        raise CheckpointError('a forked process is not one of the ranks; pass group="self"')
    # Threads that make calls side by side each have a process group, maybe of the same ranks.
    name = "" if process_group in (None, world) else process_group.group_name
    identity = hashlib.sha256(repr((name, ranks)).encode()).hexdigest()[:12]
    if identity not in groups:
        rank = ranks.index(dist.get_rank())
        store = dist.distributed_c10d._get_default_store()
        peers = _Peers(store, f"shardkeep/{identity}", rank, len(ranks))
        groups[identity] = _core.Group.over(rank, len(ranks), peers)
    return groups[identity]


class _Peers:
    def __init__(self, shared_store: Any, prefix: str, rank: int, size: int) -> None:
        self._shared_store = shared_store
        self._prefix = prefix
        self._rank = rank
        self._size = size
        self._helper = Helper()

    def _new_connection(self, prefix: str) -> Any:
        # A store serves one call at a time, and training may be waiting in one.
        try:
            store = self._shared_store.clone()
        except (AttributeError, NotImplementedError):  # an early torch, or a user's own store
            store = self._shared_store
        return dist.PrefixStore(prefix, store)

    @functools.cached_property
    def _store(self) -> Any:
        return self._new_connection(self._prefix)

    def set(self, entries: list[tuple[str, bytes]]) -> Pending:
        return self._helper.submit(
            lambda: [self._store.set(*entry) for entry in entries], _STORE_IS_GONE
        )

    def get(self, keys: list[str]) -> Pending:
        return self._helper.submit(lambda: [self._peek(key) for key in keys], _STORE_IS_GONE)

    def erase(self, keys: list[str]) -> Pending:
        return self._helper.submit(
            lambda: [self._store.delete_key(key) for key in keys], _STORE_IS_GONE
        )

    def claim(self, key: str, value: bytes) -> Pending:
        return self._helper.submit(lambda: self._store.compare_set(key, "", value), _STORE_IS_GONE)

    def _peek(self, key: str) -> bytes | None:
        # The store's one way to read without waiting. After check(), get() would wait if the key
        # were erased in between.
        value: bytes = self._store.compare_set(key, _ABSENT, _ABSENT)
        return None if value == _ABSENT.encode() else value

    def connect(self, name: str, timeout: float) -> Pending:
        helper = Helper()

        def open_link() -> _GlooLink:
            store = _RecordingStore(self._new_connection(f"{self._prefix}/{name}"))
            # A little late, so that the core times out first and names the right rank.
            limit = timedelta(seconds=max(timeout, 0) + 5)
            gloo = dist.ProcessGroupGloo(store, self._rank, self._size, limit)
            return _GlooLink(gloo, store, helper)

        return helper.submit(
            open_link,
            "cannot connect to the hosts that hold the other data files; if they reach each other "
            "on another network interface, name it in GLOO_SOCKET_IFNAME",
        )


class _RecordingStore(dist.Store):
    """Notes the keys by which Gloo's ranks find each other, which Gloo itself never deletes."""

    def __init__(self, store: Any) -> None:
        super().__init__()
        self._store = store
        self._own_keys: list[str] = []

    def set(self, key: str, value: Any) -> None:
        self._own_keys.append(key)
        self._store.set(key, value)

    def get(self, key: str) -> Any:
        return self._store.get(key)

    def wait(self, *arguments: Any) -> None:
        self._store.wait(*arguments)

    def check(self, keys: list[str]) -> Any:
        return self._store.check(keys)

    def delete_own_keys(self) -> None:
        for key in self._own_keys:
            self._store.delete_key(key)


class _GlooLink:
    def __init__(self, gloo: Any, store: _RecordingStore, helper: Helper) -> None:
        self._gloo = gloo
        self._store = store
        self._helper = helper

    def close(self) -> Pending:
        return self._helper.submit(self._store.delete_own_keys, _STORE_IS_GONE)

    def exchange(
        self, send: "_core._Transfer | None", receive: "_core._Transfer | None"
    ) -> Pending:
        calls = [(self._gloo.recv, receive), (self._gloo.send, send)]
        transfers = [(call, *transfer) for call, transfer in calls if transfer is not None]

        def run() -> None:
            for work in [call([torch.from_numpy(data)], peer, 0) for call, peer, data in transfers]:
                work.wait()

        peers = " and ".join(sorted({f"rank {peer}" for _, peer, _ in transfers}))
        return self._helper.submit(run, f"a transfer with {peers} broke off")
