"""The public `load`."""

import functools
from collections.abc import Iterable
from typing import Any, Literal

from shardkeep import _core
from shardkeep._huggingface.hub import locate_or_download
from shardkeep._load.options import (
    FromRank,
    Preference,
    Rename,
    StepChoice,
    core_step,
)
from shardkeep._load.request import LoadRequest
from shardkeep._runtime.collective import collective
from shardkeep._runtime.paths import PathLike
from shardkeep._runtime.progress import ProgressOption
from shardkeep._runtime.reports import LoadReport
from shardkeep._storage import StorageOptions
from shardkeep._tree.decoder import Allow
from shardkeep.maps import LayoutMap


def load(
    path: PathLike,
    into: Any = None,
    *,
    step: StepChoice = None,
    group: Any = None,
    timeout: float = _core.DEFAULT_TIMEOUT,
    memory: int = _core.DEFAULT_MEMORY,
    select: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] = (),
    rename: Rename = None,
    layout_map: LayoutMap | None = None,
    dequantize: bool = False,
    ignore_unexpected: bool = False,
    ignore_missing: bool = False,
    partial: bool = False,
    report: LoadReport | None = None,
    cast: bool = False,
    per_rank: Literal["skip", "all"] | None = None,
    from_rank: FromRank = None,
    allow: Allow = (),
    prefer: Preference = None,
    storage_options: StorageOptions = None,
    share_reads: bool | None = None,
    progress: ProgressOption = None,
) -> Any:
    """Loads the checkpoint at `path`, on any number of ranks and any layout, and returns the state.

    All ranks of the group call it together. Every byte that has a checksum is checked.

    Args:
        path: The directory that shardkeep or stock DCP saved to, a torch.save or safetensors file,
            a Hugging Face folder, a checkpoint of DeepSpeed, Orbax, Megatron or verl, or the root
            of a run. Any of them may be a URL.
            "hf://org/name" is a model on the Hugging Face Hub.
        into: A state to fill. Tensors, dicts and Stateful objects are filled in place, and
            values are replaced. It may leave out top-level subtrees. Without it, the whole tree is
            built, with every tensor whole and in host memory. A module may be on the meta device.
        step: For a run's root: a step's number, "best", or by default "latest".
        group: A torch process group, or "self" for this rank alone. By default, all ranks.
        timeout: Seconds for the whole call.
        memory: Bytes of host memory for buffers, and for tensors on their way to a device.
        select: The saved dotted names or globs to load, each with all that lies below it.
        exclude: The same, of what is not to be loaded. It stays as it is in `into`.
        rename: Saved dotted names or globs, or their beginnings up to a dot, with what they are to
            become. Or a function from each saved name to its new one.
        layout_map: A function that makes other tensors of the saved ones, as `shardkeep.maps`
            describes. It applies before the three options above.
        dequantize: Apply the scales of FP8 and MXFP4 weights, before anything else.
        ignore_unexpected: Let the checkpoint have keys that `into` lacks.
        ignore_missing: Let `into` have keys that the checkpoint lacks. They stay as they are.
        partial: Both of those.
        report: Receives the load's figures, and the keys that went unmatched on either side.
        cast: Convert tensors to the dtypes and tensor classes of `into`.
        per_rank: For PerRank state at another world size: "skip" leaves it as it is, and "all"
            gives every rank a list of all ranks' values.
        from_rank: For replicas that differed when they were saved, on another layout: the rank
            whose version to take, or "lowest". Large state needs this choice.
        allow: Classes and functions, or their dotted names, that values may use beyond the
            built-in list and those of the objects in `into`. "all" trusts the checkpoint to run
            any code.
        prefer: Whose checkpoint to load where stock DCP saved to the directory after shardkeep,
            or where a model's weights lie beside it.
        storage_options: For a URL: credentials, an endpoint and the like, if not the environment's.
        share_reads: Whether ranks that want the same bytes read them once, and pass them on. By
            default they do on a bucket, and between the hosts of a slow network file system.
        progress: As for `save`.

    Raises:
        CheckpointError: On every rank. If `into` does not match, it is left unchanged.
    """
    request = LoadRequest(
        select=select,
        exclude=exclude,
        rename=rename,
        layout_map=layout_map,
        dequantize=dequantize,
        ignore_unexpected=ignore_unexpected,
        ignore_missing=ignore_missing,
        partial=partial,
        report=report,
        cast=cast,
        per_rank=per_rank,
        from_rank=from_rank,
        allow=allow,
        prefer=prefer,
        share_reads=share_reads,
    )
    state = None
    find = functools.partial(locate_or_download, into=into)

    def call_once() -> None:
        nonlocal state
        with collective(
            "load", path, group, timeout, memory, storage_options, find, progress=progress
        ) as call:
            state = request.run(call, into, step=core_step(step))

    _core.retry_if_step_deleted(call_once)
    return state
