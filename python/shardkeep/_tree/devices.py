"""The devices of tensors inside pickled values.

torch.save writes a tensor's device, such as "cuda:3", into its pickle. The same value would then
differ from rank to rank, and return to the saver's GPU. So a save keeps just the kind of device,
and a load takes the current one of that kind.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from shardkeep._xla import hooks as xla_hooks

_is_saving = ContextVar("is_saving", default=False)


@contextmanager
def without_device_numbers() -> Iterator[None]:
    """Within the body, torch.save on this thread writes "cuda" in place of "cuda:3"."""
    _register_tagger()
    token = _is_saving.set(True)
    try:
        yield
    finally:
        _is_saving.reset(token)


@functools.cache
def _register_tagger() -> None:
    # torch sorts these by priority, so it must be one that no other package has.
    torch.serialization.register_package(-1234, _tag, lambda storage, location: None)


def _tag(storage: Any) -> str | None:
    """The kind of a storage's device. Outside our saves, None leaves it to torch's own taggers."""
    if not _is_saving.get():
        return None
    token = _is_saving.set(False)  # location_tag() asks every tagger, also this one
    try:
        return _kind_of(torch.serialization.location_tag(storage))
    finally:
        _is_saving.reset(token)


def _kind_of(location: str) -> str:
    return location.partition(":")[0]


class CurrentDevices(dict[Any, str]):
    """A `map_location` for torch.load: the current device of the saved kind, or else the host.

    The class is a dict, as torch refuses a function there for tensor subclasses.
    """

    def get(self, location: Any, default: Any = None) -> str:
        kind = _kind_of(str(location))
        return kind if _is_present(kind) else "cpu"


def _is_present(kind: str) -> bool:
    """Whether this host has a device of that kind."""
    try:
        torch.serialization.default_restore_location(torch.UntypedStorage(0), kind)
    except (RuntimeError, AssertionError, ImportError):
        return False
    return True


def rebuild_on_device(
    data: Any, dtype: Any, device: str, requires_grad: bool, *, moves: bool
) -> Any:
    """Takes the place of torch's function for devices without storages, such as XLA's.

    The tensor stays on the host unless `moves` is set.
    """
    tensor = torch.as_tensor(data).to(dtype)
    kind = _kind_of(str(device))
    if moves and (kind != "xla" or xla_hooks.is_in_use()):
        tensor = tensor.to(kind)
    return tensor.requires_grad_(requires_grad)
