"""The arguments of one DCP call, and the collective call that shardkeep makes of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint._storage_utils import _storage_setup
from torch.distributed.checkpoint.stateful import Stateful

from shardkeep._dcp import locations, settings
from shardkeep._errors import CheckpointError
from shardkeep._runtime.collective import Call, collective


@dataclass(kw_only=True)
class DcpArguments:
    """The arguments that DCP's saves and loads have in common, under DCP's names."""

    state_dict: dict[str, Any]
    # The StorageWriter or the StorageReader.
    storage: Any = None
    checkpoint_id: Any = None
    planner: Any = None
    process_group: Any = None
    no_dist: bool = False
    coordinator_rank: int = 0
    # False for DCP's older and private functions, to which a Stateful object is just a value.
    expands_stateful: bool = True

    @property
    def path(self) -> Any:
        return self.checkpoint_id or getattr(self.storage, "path", None)

    @property
    def group(self) -> Any:
        """The ranks of the call, as `shardkeep.save` takes them in group=."""
        if self.no_dist:
            return "self"
        # Unlike "self", None lets a save notice processes that lack a process group.
        return self.process_group if dist.is_initialized() else None

    def is_stateful(self, key: str) -> bool:
        return self.expands_stateful and isinstance(self.state_dict[key], Stateful)

    def statefuls(self) -> dict[str, Any]:
        """The Stateful objects at the top level of the state, by key."""
        return {key: one for key, one in self.state_dict.items() if self.is_stateful(key)}

    def expand(self) -> dict[str, Any]:
        """The state, with each of those objects replaced by its state_dict().

        All ranks ask the objects in the same order, as a state_dict() may run collectives.
        """
        if not self.expands_stateful:
            return self.state_dict
        expanded = dict(self.state_dict)
        for key in filter(self.is_stateful, sorted(expanded, key=str)):
            expanded[key] = expanded[key].state_dict()
        return expanded

    @contextmanager
    def collective_after(
        self, user_code: Callable[[], Any], *, verb: str, may_go_on: bool = False
    ) -> Iterator[tuple[Call, Any]]:
        """Runs `user_code`, and then the body as a collective call. Yields the call and the result.

        The user's code runs outside the call, so that it may save or load by itself. If it raises,
        this rank's caller gets that very exception, as with stock, and the other ranks fail too.
        A long call shows a bar, unless it `may_go_on` in the background.
        """
        result, failure = None, None
        try:
            result = user_code()
        except Exception as error:
            failure = error
        try:
            with collective(
                verb,
                self.path,
                self.group,
                timeout=settings.current.timeout_for(self.process_group),
                memory=settings.current.memory,
                find=lambda path: locations.locate_as_stock(path, self.storage),
                waits_for_progress=True,
                progress=False if may_go_on else None,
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

    def for_stock(self, state: dict[str, Any], *, is_load: bool) -> dict[str, Any]:
        """The keyword arguments for stock's `_load_state_dict` or `_save_state_dict`."""
        locations.require_fit_for_stock(self.storage, self.checkpoint_id)
        storage = _storage_setup(self.storage, self.checkpoint_id, reader=is_load)
        return {
            "state_dict": state,
            "storage_reader" if is_load else "storage_writer": storage,
            "process_group": self.process_group,
            "coordinator_rank": self.coordinator_rank,
            "no_dist": self.no_dist or not dist.is_initialized(),
            "planner": self.planner,
        }
