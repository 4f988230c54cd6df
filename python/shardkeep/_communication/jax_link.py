"""Bulk bytes between JAX's processes, through jax.experimental.transfer."""

import functools
import hashlib
import socket
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import transfer

from shardkeep import _core
from shardkeep._adapters.jax import private as jax_private
from shardkeep._communication.helper import Helper, Pending
from shardkeep._communication.jax import KeyValues

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.01


class TransferLink:
    def __init__(self, store: KeyValues, name: str, helper: Helper) -> None:
        self._store = store
        self._name = name
        self._current: Pending | None = None
        self._helper = helper
        self._rank = jax.process_index()
        self._counts: Counter[tuple[int, int]] = Counter()
        store.set(f"address/{self._rank}", _server().address().encode())

    def exchange(
        self, send: "_core._Transfer | None", receive: "_core._Transfer | None"
    ) -> Pending:
        peers = " and ".join(sorted({f"rank {one[0]}" for one in (send, receive) if one}))
        self._current = self._helper.submit(
            lambda: self._exchange(send, receive), f"a transfer with {peers} broke off"
        )
        return self._current

    def close(self) -> Pending:
        """Erases nothing: the link's one key, this rank's address, serves every link."""
        return self._helper.submit(lambda: None, "")

    def _wait_for(self, look: Callable[[], Any]) -> Any:
        """A thread that is blocked within JAX when the interpreter ends would abort the process."""
        pause = _SHORTEST_PAUSE
        while not (found := look()):
            if self._current is not None and self._current.is_given_up:
                raise TimeoutError
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE)
        return found

    @jax.transfer_guard("allow")
    def _exchange(self, send: "_core._Transfer | None", receive: "_core._Transfer | None") -> None:
        if send is not None:
            offer = self._next_number(self._rank, send[0])
            _server().await_pull(offer, [jax.device_put(send[1], _device())])
        if receive is not None:
            self._pull(*receive)
        if send is not None:
            # An offer returns at once, and the buffer is the core's again after this call.
            self._wait_for(lambda: self._store.peek(f"pulled/{offer}"))
            self._store.erase(f"pulled/{offer}")

    def _pull(self, peer: int, buffer: Any) -> None:
        number = self._next_number(peer, self._rank)
        address = self._wait_for(lambda: self._store.peek(f"address/{peer}")).decode()
        sharding = jax.sharding.SingleDeviceSharding(_device())
        wanted = jax.ShapeDtypeStruct(buffer.shape, np.uint8, sharding=sharding)
        (pulled,) = _connection(address).pull(number, [wanted])
        self._wait_for(pulled.is_ready)
        np.copyto(buffer, np.asarray(pulled))
        self._store.set(f"pulled/{number}", b"1")

    def _next_number(self, sender: int, receiver: int) -> int:
        self._counts[sender, receiver] += 1
        name = repr((self._name, sender, receiver, self._counts[sender, receiver]))
        return int(hashlib.sha256(name.encode()).hexdigest()[:15], 16)


@functools.cache
def _device() -> Any:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves it out
        return jax.local_devices()[0]


@functools.cache
def _server() -> Any:
    address = f"{_own_host()}:0"
    return transfer.start_transfer_server(_device().client, address, [address])


@functools.cache
def _connection(address: str) -> Any:
    return _server().connect(address)


def _own_host() -> str:
    """The address from which this host reaches the coordinator, as the others do."""
    host, _, port = jax_private.coordinator_address().rpartition(":")
    routes = socket.getaddrinfo(host.strip("[]"), int(port), type=socket.SOCK_DGRAM)
    family, *_, address = min(routes, key=lambda route: route[0] != socket.AF_INET)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # sends nothing
        own: str = probe.getsockname()[0]
    return f"[{own}]" if family == socket.AF_INET6 else own
