import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from shardkeep import _core
from shardkeep._errors import CheckpointError
from shardkeep._load.api import FromRank, Preference, StepChoice, core_from_rank
from shardkeep._runtime.collective import LONGEST_TIMEOUT, check_choice, warn
from shardkeep._runtime.paths import PathLike, locate
from shardkeep._storage import StorageOptions
from shardkeep._tools import model_trial
from shardkeep._tools.toolbox import Toolbox, parse_size

TARGETS = {
    "hf": _core.Target.HUGGING_FACE,
    "safetensors": _core.Target.SAFETENSORS,
    "torch": _core.Target.TORCH,
    "shardkeep": _core.Target.SHARDKEEP,
}


@dataclass(kw_only=True)
class ConvertReport:
    """What a conversion wrote.

    Attributes:
        path: The destination.
        files: Their names within it, or for a single file its own.
        tensors: How many names of tensors it has.
        bytes: Of the files with tensors.
        unchecked_because: For "hf" with a config: why transformers has not checked that the
            export fills its model, or None if it has.
    """

    __module__ = "shardkeep"

    path: str
    files: list[str]
    tensors: int
    bytes: int
    unchecked_because: str | None = None


def convert(
    source: PathLike | Sequence[PathLike],
    destination: PathLike,
    *,
    to: Literal["hf", "safetensors", "torch", "shardkeep"],
    step: StepChoice = None,
    prefix: str = "",
    rename: Mapping[str, str] | None = None,
    exclude: str | Iterable[str] = (),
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
    """Writes a checkpoint of any format in another, on this rank alone and without torch.

    Args:
        source: The checkpoint or a run's root, or a list of the hosts' private directories of it.
        destination: A file for "torch" and "safetensors", and a directory for the others.
        prefix: The dotted name of the subtree to take. That name is stripped.
        rename: Dotted names, globs or their beginnings, as they are after that, with what they
            become.
        exclude: Saved names or globs to leave out.
        dtype: For all floating-point tensors, as a name or as torch's or NumPy's dtype.
        max_shard_size: In bytes, or as "2GB". With it, "safetensors" makes a directory too.
        config_from: For "hf": a folder whose config and tokenizer files are copied.
        force: Replace an earlier output of `convert`, once the new one is whole.
        memory: Bytes for buffers.

    The others are as for `load`, except that there is no timeout by default.

    Raises:
        CheckpointError: Nothing at the destination then looks like the whole new checkpoint.
    """
    request = Request(
        to, prefix, rename, exclude, dtype, max_shard_size, config_from, force, from_rank, step
    )
    sources = list(source) if isinstance(source, (list, tuple)) else [source]
    done = request.run(Toolbox(memory, timeout, prefer, storage_options), sources, destination)
    for message in done.pop("warnings"):
        warn(message)
    return ConvertReport(**done)


@dataclass
class Request:
    """The options as they were given, by `convert` or by the command."""

    to: str
    prefix: str
    rename: Mapping[str, str] | None
    exclude: str | Iterable[str]
    dtype: Any
    max_shard_size: int | str | None
    config_from: PathLike | None
    force: bool
    from_rank: FromRank
    step: StepChoice

    def run(self, box: Toolbox, sources: Sequence[Any], destination: PathLike) -> dict[str, Any]:
        if not sources:
            raise CheckpointError("cannot convert: the list of sources is empty")
        with box.working("convert", sources[0]) as tools:
            check_choice("to", self.to, *TARGETS)
            size = self.max_shard_size
            place = locate(destination)
            is_file = self.to in ("safetensors", "torch") and size is None
            if is_file and os.fsencode(destination).endswith(b"/"):
                raise CheckpointError(f"{self.to} is one file; add its name to the destination")
            if os.path.exists(place) and not os.path.isfile(place) and not os.path.isdir(place):
                raise CheckpointError("the destination is a device or a pipe; pass a file's path")
            done = tools.convert(
                box.checkpoint(tools, sources, self.step),
                (
                    box.store(place),
                    box.store(place.parent() if is_file else place),
                    os.path.basename(place.resolved),
                ),
                TARGETS[self.to],
                self._choice(),
                None if size is None else parse_size("the largest shard size", size),
                None if self.config_from is None else box.store(locate(self.config_from)),
                bool(self.force),
                functools.partial(model_trial.try_in_new_process, timeout=box.timeout),
            )
        return {"path": os.fspath(place), **done}

    def _choice(self) -> "_core._Choice":
        is_several = isinstance(self.exclude, Iterable) and not isinstance(self.exclude, str)
        excluded: list[Any] = list(self.exclude) if is_several else [self.exclude]
        if not isinstance(self.rename or {}, Mapping):
            raise CheckpointError(f"rename= must be a dict, not {self.rename!r}")
        renames = list((self.rename or {}).items())
        for name in (self.prefix or "", *excluded, *(name for pair in renames for name in pair)):
            if not isinstance(name, str):
                raise CheckpointError(f"prefix=, exclude= and rename= take names, not {name!r}")
        dtype = None if self.dtype is None else str(getattr(self.dtype, "__name__", self.dtype))
        return excluded, self.prefix or "", renames, dtype, core_from_rank(self.from_rank)
