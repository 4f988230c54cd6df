"""Notices a save that goes round DCP's functions, because a program drives a writer by itself.

Megatron's and nvidia-resiliency-ext's asynchronous saves do so. Such a save need not call any of
torch's code, but DCP's protocol has each rank call the writer's `set_up_storage_writer` before it
writes. A subclass may override that method, so it is caught where it is looked up: on the base
class of all writers.
"""

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from torch.distributed.checkpoint import StorageWriter

from shardkeep._dcp import routing, settings
from shardkeep._dcp.errors import as_dcp_errors

_is_announced = ContextVar("is_announced", default=False)


@contextlib.contextmanager
def announced() -> Iterator[None]:
    """Lets this thread drive writers in silence, for a save that is known to be left to stock."""
    token = _is_announced.set(True)
    try:
        yield
    finally:
        _is_announced.reset(token)


def watch() -> None:
    """From now on, setting up a writer gives a warning, or an error under install(strict=True)."""
    StorageWriter.__getattribute__ = _look_up  # type: ignore[method-assign, assignment]


def stop_watching() -> None:
    """Undoes `watch`, if it was called."""
    if vars(StorageWriter).get("__getattribute__") is _look_up:
        del StorageWriter.__getattribute__


def _look_up(writer: StorageWriter, name: str) -> Any:
    """Any writer's attribute. Its set_up_storage_writer is wrapped, to announce the save first."""
    found = super(StorageWriter, writer).__getattribute__(name)
    if name != "set_up_storage_writer" or routing.is_export(writer):
        return found

    @functools.wraps(found)
    def set_up(*arguments: Any, **options: Any) -> Any:
        if settings.current.is_installed and not _is_announced.get():
            reason = f"a {type(writer).__name__} that the program drives without dcp.save"
            with as_dcp_errors():
                routing.announce_stock("save", reason)
        with announced():  # the writer may pass the call on to another one
            return found(*arguments, **options)

    return set_up
