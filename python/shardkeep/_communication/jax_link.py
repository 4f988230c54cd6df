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

from shardkeep._adapters.jax import private as jax_private
from shardkeep._communication.peers import Failure, KeyValueStore, Transfer, Worker
from shardkeep._runtime.pending_result import Pending

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.01


class TransferLink:
    """A Link on which the sender offers an array under a number, and the receiver pulls it.

    The receiver then posts the key "pulled/NUMBER", which is how the sender learns that it is done.
    """

    def __init__(self, store: KeyValueStore, name: str, worker: Worker) -> None:
        self._store = store
        self._name = name
        self._current: Pending | None = None
        self._worker = worker
        self._rank = jax.process_index()
        self._counts: Counter[tuple[int, int]] = Counter()
        store.set(f"address/{self._rank}", _server().address().encode())

    def exchange(self, send: Transfer | None, receive: Transfer | None) -> Pending:
        self._current = self._worker.submit(
            lambda: self._exchange(send, receive), Failure.of_exchange(send, receive)
        )
        return self._current

    def close(self) -> Pending:
        """Erases nothing: the link's one key, this rank's address, serves every link."""
        done = Pending()
        done.succeed(None)
        return done

    def _wait_for(self, check: Callable[[], Any]) -> Any:
        """Polls `check` until its result is true, or the transfer is given up.

        JAX's own blocking waits will not do: a thread that is in one when the interpreter ends
        aborts the process.
        """
        pause = _SHORTEST_PAUSE
        while not (found := check()):
            if self._current is not None and self._current.is_given_up:
                raise TimeoutError
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE)
        return found

    @jax.transfer_guard("allow")
    def _exchange(self, send: Transfer | None, receive: Transfer | None) -> None:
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
        """The number of the next transfer between two ranks. Both work it out by themselves."""
        self._counts[sender, receiver] += 1
        name = repr((self._name, sender, receiver, self._counts[sender, receiver]))
        return int(hashlib.sha256(name.encode()).hexdigest()[:15], 16)


@functools.cache
def _device() -> Any:
    """The device through which the bytes pass: the CPU, if JAX has it."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves it out
        return jax.local_devices()[0]


@functools.cache
def _server() -> Any:
    """This process's transfer server, which all links share."""
    address = f"{_local_address()}:0"
    return transfer.start_transfer_server(_device().client, address, [address])


@functools.cache
def _connection(address: str) -> Any:
    return _server().connect(address)


def _local_address() -> str:
    """The address from which this host reaches the coordinator, as the others do."""
    host, _, port = jax_private.coordinator_address().rpartition(":")
    routes = socket.getaddrinfo(host.strip("[]"), int(port), type=socket.SOCK_DGRAM)
    family, *_, address = min(routes, key=lambda route: route[0] != socket.AF_INET)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # sends nothing
        own: str = probe.getsockname()[0]
    return f"[{own}]" if family == socket.AF_INET6 else own
