"""Keeps the workers of torch's DataLoader alive while a preempted job saves its last step.

torchrun and Slurm signal the workers too, and torch fails the training loop as soon as one dies.
So each worker gets a handler that waits for its trainer: see core/manager/worker_signals.h. Workers
often start before the Manager does, which is why this is set up as early as torch allows. Unless
the trainer catches the signal, a worker dies of it as before.
"""

import contextlib
import functools
import importlib.util
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from shardkeep import _core

# What schedulers send, and whatever else a Manager has been told to watch for.
_signals: set[int] = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_is_patched = False
_patching = threading.Lock()


def protect_workers(signals: Iterable[int] = ()) -> None:
    """Protects the workers that start from now on, once torch has been imported."""
    global _is_patched
    _signals.update(signals)
    loader = sys.modules.get("torch.utils.data.dataloader")
    iterator = getattr(loader, "_MultiProcessingDataLoaderIter", None)
    if _is_patched or iterator is None:
        return
    _is_patched = True
    from torch.utils.data._utils import signal_handling, worker

    # torch's own handlers, which a worker installs first thing, would replace ours.
    signal_handling._set_worker_signal_handlers = _then_outliving(
        signal_handling._set_worker_signal_handlers
    )
    iterator.__init__ = _with_signals_blocked(iterator.__init__)
    worker._worker_loop = _WorkerLoop(worker._worker_loop)


def _then_outliving(set_handlers: Callable[[], None]) -> Callable[[], None]:
    def set_all_handlers() -> None:
        trainer = multiprocessing.parent_process()
        signal.pthread_sigmask(signal.SIG_BLOCK, _signals)
        set_handlers()
        if trainer is not None and trainer.pid is not None:
            # A handler or SIG_IGN that the program has chosen for another signal stays.
            free = [
                n for n in _signals if n == signal.SIGTERM or signal.getsignal(n) is signal.SIG_DFL
            ]
            _core.outlive_signals(trainer.pid, free)
            if trainer.pid != os.getppid():
                _follow_trainer(trainer)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _signals)

    return set_all_handlers


def _follow_trainer(trainer: multiprocessing.process.BaseProcess) -> None:
    """A worker ends with its parent, which is too soon if that is a fork server."""
    from torch.utils.data._utils import worker

    worker.ManagerWatchdog.is_alive = lambda self: trainer.is_alive()  # type: ignore[method-assign]


def _with_signals_blocked(start_workers: Callable[..., None]) -> Callable[..., None]:
    """A new worker inherits the mask, so a signal that comes while it starts up waits for it."""

    @functools.wraps(start_workers)
    def start(self: Any, loader: Any) -> None:
        method = (loader.multiprocessing_context or multiprocessing).get_start_method()
        if method == "spawn":  # as it starts this helper, Python unblocks SIGTERM
            from multiprocessing import resource_tracker

            resource_tracker.ensure_running()
        if method == "forkserver":
            with _blocking_in_new_processes():
                return start_workers(self, loader)
        earlier = signal.pthread_sigmask(signal.SIG_BLOCK, _signals)
        try:
            return start_workers(self, loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, earlier)

    return start


@contextlib.contextmanager
def _blocking_in_new_processes() -> Iterator[None]:
    """For a fork server, which would pass its own mask on to all its children, workers or not.

    Instead, each child blocks the signals as it unpickles its first message, before any import.
    """
    from multiprocessing import spawn

    thread = threading.get_ident()

    def prepare_and_block(name: str) -> dict[str, Any]:
        is_worker = threading.get_ident() == thread
        return prepare(name) | ({"blocked": _SignalBlocker()} if is_worker else {})

    with _patching:
        prepare = spawn.get_preparation_data
        spawn.get_preparation_data = prepare_and_block
        try:
            yield
        finally:
            spawn.get_preparation_data = prepare


class _SignalBlocker:
    def __reduce__(self) -> tuple[Any, ...]:
        return signal.pthread_sigmask, (signal.SIG_BLOCK, sorted(_signals))


class _WorkerLoop:
    """torch's function. A worker that is a new interpreter is patched as it unpickles this."""

    def __init__(self, loop: Callable[..., None]) -> None:
        self._loop = loop

    def __call__(self, *arguments: Any, **options: Any) -> None:
        self._loop(*arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return _patched_worker_loop, (sorted(_signals),)


def _patched_worker_loop(signals: list[int]) -> Any:
    from torch.utils.data._utils import worker

    protect_workers(signals)
    return worker._worker_loop


class _ImportHook:
    """Protects the workers as soon as torch has been imported, if that comes after shardkeep."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != "torch.utils.data":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_protect(module: ModuleType) -> None:
                execute(module)
                protect_workers()

            spec.loader.exec_module = execute_and_protect  # type: ignore[method-assign]
        return spec


protect_workers()
if not _is_patched:
    sys.meta_path.insert(0, _ImportHook())
