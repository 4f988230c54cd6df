"""The public functions `save` and `async_save`."""

from typing import Any, Literal

from shardkeep import _core
from shardkeep._runtime.collective import Call, collective
from shardkeep._runtime.paths import PathLike
from shardkeep._runtime.pending_saves import PendingSave
from shardkeep._runtime.progress import ProgressOption
from shardkeep._runtime.reports import SaveReport
from shardkeep._save.operation import SaveOperation, SaveOptions
from shardkeep._storage import StorageOptions
from shardkeep._tree.tree import Dialect, Tree


def save(
    path: PathLike,
    state: Any,
    *,
    group: Any = None,
    timeout: float = _core.DEFAULT_TIMEOUT,
    memory: int = _core.DEFAULT_MEMORY,
    compare: Literal["full", "sample"] = "full",
    copies: int = 1,
    storage_options: StorageOptions = None,
    progress: ProgressOption = None,
) -> SaveReport:
    """Saves `state` to the directory `path`, replacing any checkpoint there in one step.

    All ranks of the group call it together. When it returns, the checkpoint is whole and durable.

    Args:
        path: A directory that the hosts share, one that each has for itself, or a URL.
        state: Any tree of dicts, lists and tuples that holds arrays, picklable values, and
            objects with `state_dict` and `load_state_dict`.
        group: A torch process group, or "self" for this rank alone. By default, all ranks.
        timeout: Seconds for the whole call.
        memory: Bytes of host memory for buffers, and for tensors on their way from a device.
        compare: Has no effect, as replicas are always compared in every byte. The first release
            offered this choice.
        copies: With 2, each data file in a private directory also goes to another host.
        storage_options: For a URL: credentials, an endpoint and the like, if not the environment's.
        progress: A function that gets this rank's `Progress` a few times a second. By default a
            long call shows a bar, if rank 0 has a terminal. False shows nothing.

    Raises:
        CheckpointError: On every rank. `path` then holds the previous checkpoint or the new one.
    """
    with collective(
        "save", path, group, timeout, memory, storage_options, progress=progress
    ) as call:
        operation = _plan(call, state, SaveOptions.native(compare, copies))
        operation.run()
    return operation.report


def async_save(
    path: PathLike,
    state: Any,
    *,
    overlap: bool = False,
    group: Any = None,
    timeout: float = _core.DEFAULT_TIMEOUT,
    memory: int = _core.DEFAULT_MEMORY,
    compare: Literal["full", "sample"] = "full",
    copies: int = 1,
    storage_options: StorageOptions = None,
    progress: ProgressOption = None,
) -> PendingSave[SaveReport]:
    """As `save`, but returns a Future as soon as it has copied what this rank will write.

    The call first waits for the save before it. At exit, the process waits for the save to end.

    Args:
        overlap: Return before tensors above 1 MiB are copied. Those must not change until the
            result's `wait_for_snapshot` has returned. The step of any torch optimizer waits for
            that by itself.
        progress: Is also called on the background thread. There is no bar.

    Raises:
        CheckpointError: If the state cannot be saved, or the save before failed unseen. Any
            failure of the storage comes from the Future.
    """
    shown = False if progress is None else progress
    with collective("save", path, group, timeout, memory, storage_options, progress=shown) as call:
        operation = _plan(call, state, SaveOptions.native(compare, copies))
        return operation.in_background(overlap=bool(overlap))


def _plan(call: Call, state: Any, options: SaveOptions) -> SaveOperation:
    """Collects the caller's state into a tree, and plans its save. Collective."""
    call.session.enter("collecting the state")
    return SaveOperation(call, Tree(state, Dialect.NATIVE), options)
