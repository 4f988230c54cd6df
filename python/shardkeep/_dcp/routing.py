"""Whether a call is shardkeep's to make, and what its planner and storage object then mean."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as stock
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.stateful import Stateful

from shardkeep import _core
from shardkeep._dcp import places, settings
from shardkeep._errors import CheckpointError
from shardkeep._runtime.collective import Call, collective, warn
from shardkeep._tree.tree import Dialect

# Taken before install() can replace them.
STOCK_SAVE = state_dict_saver._save_state_dict
STOCK_LOAD = state_dict_loader._load_state_dict
STOCK_ASYNC_SAVE = state_dict_saver.async_save

_XLA_PLANNER_MODULES = ("torch_xla.experimental.distributed_checkpoint", "shardkeep.xla")


@dataclass
class Request:
    """The arguments that saves and loads have in common."""

    state_dict: dict[str, Any]
    storage: Any
    planner: Any
    process_group: Any
    no_dist: bool
    checkpoint_id: Any = None
    coordinator_rank: int = 0
    # The older and the private functions take the state as it is.
    expands_stateful: bool = False

    @property
    def path(self) -> Any:
        return self.checkpoint_id or getattr(self.storage, "path", None)

    @property
    def group(self) -> Any:
        if self.no_dist:
            return "self"
        # Without one, a save must notice the other processes of torch_xla.
        return self.process_group if dist.is_initialized() else None

    def statefuls(self) -> dict[str, Any]:
        return {key: one for key, one in self.state_dict.items() if self.is_stateful(key)}

    def is_stateful(self, key: str) -> bool:
        return self.expands_stateful and isinstance(self.state_dict[key], Stateful)

    def expand(self) -> dict[str, Any]:
        """In one order on all ranks, as a state_dict() may run collectives."""
        if not self.expands_stateful:
            return self.state_dict
        expanded = dict(self.state_dict)
        for key in filter(self.is_stateful, sorted(expanded, key=str)):
            expanded[key] = expanded[key].state_dict()
        return expanded

    @contextmanager
    def meeting(self, verb: str, first: Callable[[], Any]) -> Iterator[tuple[Call, Any]]:
        """A collective call, and the result of the user's code that runs before it.

        That code may make calls of its own. What it raises goes unchanged to this rank's caller,
        as with stock, and fails the other ranks.
        """
        result, failure = None, None
        try:
            result = first()
        except Exception as error:
            failure = error
        try:
            with collective(
                verb,
                self.path,
                self.group,
                settings.current.timeout_for(self.process_group),
                settings.current.memory,
                find=lambda path: places.locate_as_stock(path, self.storage),
                waits_for_progress=True,
            ) as call:
                call.session.enter("running a Stateful object")
                if failure is not None:
                    raise failure
                yield call, result
        except CheckpointError:
            if failure is None:
                raise
        if failure is not None:
            raise failure

    def for_stock(self, state: dict[str, Any], *, is_load: bool) -> tuple[Any, ...]:
        """The arguments of stock's private functions."""
        from torch.distributed.checkpoint._storage_utils import _storage_setup

        places.require_fit_for_stock(self.storage, self.checkpoint_id)
        storage = _storage_setup(self.storage, self.checkpoint_id, reader=is_load)
        is_alone = self.no_dist or not dist.is_initialized()
        return state, storage, self.process_group, self.coordinator_rank, is_alone, self.planner


def find_obstacle(request: Request, base: type, *known: Any) -> str:
    """Why shardkeep cannot take this call; empty if it can. `known` are storage classes."""
    storage = request.storage
    if storage is not None and not isinstance(storage, base):
        raise CheckpointError(
            f"expected a {known[0].__name__}, not a {type(storage).__name__}; pass the state dict "
            "first, and a path as checkpoint_id="
        )
    if not hasattr(request.state_dict, "keys"):
        raise CheckpointError(
            f"the state must be a dict, not a {type(request.state_dict).__name__}"
        )
    if storage is not None and type(storage) not in known:
        return f"its {type(storage).__name__}"
    if request.path is None:
        raise CheckpointError("pass checkpoint_id=, or a FileSystemWriter or FileSystemReader")
    transforms = getattr(storage, "transforms", None)
    readable = getattr(getattr(transforms, "extension_registry", None), "extensions", {})
    if getattr(transforms, "extensions", None) or readable.keys() - {"stream.zstd"}:
        return "its extensions"
    if getattr(getattr(storage, "serialization_format", None), "name", "") == "SAFETENSORS":
        return "its serialization_format"
    if storage is not None and request.checkpoint_id is not None:
        places.point_at(storage, request.checkpoint_id)
    return ""


def stock_class(name: str) -> Any:
    """None if this version of torch lacks it."""
    return getattr(stock, name, None)


def rules_of(planner: Any, default_type: type, xla_name: str) -> Dialect | None:
    """None for a planner whose hooks have to be run."""
    if planner is None or (type(planner) is default_type and vars(planner)["flatten_state_dict"]):
        return Dialect.DCP
    return Dialect.XLA if type(planner) in xla_planners(xla_name) else None


def xla_planners(name: str) -> tuple[type, ...]:
    found = (getattr(sys.modules.get(module), name, None) for module in _XLA_PLANNER_MODULES)
    return tuple(filter(None, found))


def has_paths_by_rank(error: CheckpointError) -> bool:
    return error._code is _core.ErrorCode.PATHS_DIFFER


def leave_to_stock(verb: str, obstacle: str) -> None:
    if settings.current.is_strict:
        raise CheckpointError(
            f"only stock DCP can do this {verb}, because of {obstacle}, and install(strict=True) "
            "does not allow that"
        )
    warn(f"stock DCP does this {verb}, without shardkeep's guarantees, because of {obstacle}")
