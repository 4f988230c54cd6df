"""`shardkeep.average`, and the part of it that the command shares."""

import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from shardkeep import _core
from shardkeep._errors import UsageError
from shardkeep._load.options import FromRank, Preference, StepChoice
from shardkeep._runtime.collective import LONGEST_TIMEOUT, check_count
from shardkeep._runtime.paths import PathLike, locate
from shardkeep._storage import StorageOptions
from shardkeep._tools.convert import KEYWORDS, ConvertReport, ConvertRequest, report_of
from shardkeep._tools.toolbox import Report, Toolbox, read_report
from shardkeep.maps import LayoutMap


def average(
    sources: PathLike | Sequence[PathLike | Sequence[PathLike]],
    destination: PathLike,
    *,
    to: Literal["hf", "safetensors", "torch", "shardkeep"],
    weights: Iterable[float] | None = None,
    last: int | None = None,
    step: StepChoice = None,
    prefix: str = "",
    rename: Mapping[str, str] | None = None,
    exclude: str | Iterable[str] = (),
    layout_map: LayoutMap | None = None,
    dequantize: bool = False,
    dtype: Any = None,
    max_shard_size: int | str | None = None,
    config_from: PathLike | None = None,
    force: bool = False,
    from_rank: FromRank = None,
    memory: int = _core.TOOL_MEMORY,
    timeout: float = LONGEST_TIMEOUT,
    prefer: Preference = None,
    storage_options: StorageOptions = None,
) -> ConvertReport:
    """Writes the mean of checkpoints of any layout and format, on this rank alone, without torch.

    Floating-point tensors are summed in float64 and rounded once. Optimizers are left out, and
    anything else is the last source's.

    Args:
        sources: The checkpoints. Each may be a list of the hosts' private directories of one. With
            `last`, it is a run's root, or a list of the hosts' directories of that.
        weights: One for each checkpoint, in order. They are divided by their sum.
        last: Take so many steps from the end of the run, the oldest first.

    The others are as for `convert`, and apply to each source.

    Raises:
        MismatchError: If the sources differ in a key or a shape, before anything is written.
    """
    request = ConvertRequest(
        to=to,
        step=step,
        prefix=prefix,
        rename=rename,
        exclude=exclude,
        layout_map=layout_map,
        dequantize=dequantize,
        dtype=dtype,
        max_shard_size=max_shard_size,
        config_from=config_from,
        force=force,
        from_rank=from_rank,
        option_names=KEYWORDS,
    )
    box = Toolbox(memory=memory, timeout=timeout, prefer=prefer, storage_options=storage_options)
    return report_of(
        run_average(box, request, _listed(sources), destination, weights=weights, last=last)
    )


def run_average(
    box: Toolbox,
    request: ConvertRequest,
    sources: Sequence[Any],
    destination: PathLike,
    *,
    weights: Iterable[float] | None,
    last: int | None,
) -> Report:
    """Checks the options, and averages. The caller has to show the report's "warnings"."""
    if not sources or not all(map(_listed, sources)):
        raise UsageError("cannot average: the list of sources is empty")
    with box.working("average into", destination, find=locate) as tools:
        shares = [] if weights is None else list(weights)
        if not all(isinstance(share, numbers.Real) for share in shares):
            raise UsageError(f"the weights must be numbers, not {shares!r}")
        place = request.destination(box, destination)
        if last is None:
            stores = [box.checkpoint(tools, _listed(one), request.step) for one in sources]
        elif request.step is not None:
            raise UsageError("choose either the last steps or one step, and not both")
        else:
            count = check_count("the number of last steps", last, 1)
            steps = tools.last_steps(box.host_dirs(sources), count)
            stores = [box.step_dirs(sources, directory) for directory in steps]
        if len(stores) == 1 and last is None:
            raise UsageError("there is only one checkpoint; pass several, or a run's last steps")
        done = tools.average(stores, list(map(float, shares)), place, request.options(box))
    return {"path": os.fspath(locate(destination))} | read_report(done)


def _listed(paths: Any) -> list[Any]:
    return list(paths) if isinstance(paths, (list, tuple)) else [paths]
