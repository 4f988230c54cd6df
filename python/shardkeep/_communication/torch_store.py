"""shardkeep's keys in one of torch.distributed's key-value stores."""

import functools
from contextlib import suppress
from typing import Any

import torch.distributed as dist

# Stands for a key without a value. Every value that is stored is longer.
_ABSENT = "-"


def peek(store: Any, key: str) -> bytes | None:
    """The key's value, or None if it has none.

    This is the store's one way to read without waiting. After check(), get() would wait if the key
    were erased in between.
    """
    value: bytes = store.compare_set(key, _ABSENT, _ABSENT)
    return None if value == _ABSENT.encode() else value


class TorchStore:
    """The keys below a prefix, as a KeyValueStore. `is_shared` says that torch uses `store` too."""

    def __init__(self, store: Any, prefix: str, *, is_shared: bool = True) -> None:
        self._store = store
        self._is_shared = is_shared
        self._prefix = prefix

    @functools.cached_property
    def _connection(self) -> Any:
        """A connection serves one call at a time, and training may be waiting in torch's own.

        So this is a new one. It is made at first use, on a worker's thread, as that may block.
        """
        store = self._store
        with suppress(AttributeError, NotImplementedError):  # an early torch, or a user's own store
            store = store.clone() if self._is_shared else store
        return dist.PrefixStore(self._prefix, store)

    def below(self, name: str) -> Any:
        """torch's store of the keys below `name`. Nothing may wait in it."""
        return dist.PrefixStore(name, self._connection)

    def set(self, key: str, value: bytes) -> None:
        self._connection.set(key, value)

    def append(self, key: str, value: bytes) -> None:
        self._connection.append(key, value)

    def peek(self, key: str) -> bytes | None:
        return peek(self._connection, key)

    def erase(self, key: str) -> None:
        self._connection.delete_key(key)

    def claim(self, key: str, value: bytes) -> bytes:
        held: bytes = self._connection.compare_set(key, "", value)
        return held
