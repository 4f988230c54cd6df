"""`shardkeep.convert`, and the checks of its arguments that the command shares."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from shardkeep import _core
from shardkeep._errors import UsageError
from shardkeep._load.layout_map import core_layout_map
from shardkeep._load.options import FromRank, Preference, StepChoice, core_from_rank
from shardkeep._runtime.collective import LONGEST_TIMEOUT, check_choice, warn
from shardkeep._runtime.paths import PathLike, locate
from shardkeep._storage import StorageOptions
from shardkeep._tools import model_trial
from shardkeep._tools.toolbox import Report, Toolbox, parse_size, read_report
from shardkeep.maps import LayoutMap

TARGETS = {
    "hf": _core.Target.HUGGING_FACE,
    "safetensors": _core.Target.SAFETENSORS,
    "torch": _core.Target.TORCH,
    "shardkeep": _core.Target.SHARDKEEP,
}


KEYWORDS = _core.ConvertOptionNames(
    prefix="prefix=",
    exclude="exclude=",
    rename="rename=",
    config_from="config_from=",
    force="force=True",
)


@dataclass(kw_only=True)
class ConvertReport:
    """What a conversion wrote.

    Attributes:
        path: The destination.
        files: The names of the files within it, or for a single file its own.
        tensors: How many names of tensors it has.
        bytes: The size of the files with tensors.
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
    """Writes a checkpoint of any format in another, on this rank alone and without torch.

    Args:
        source: The checkpoint or a run's root, or a list of the hosts' private directories of it.
        destination: A file for "torch" and "safetensors", and a directory for the others.
        prefix: The dotted name of the subtree to take. That name is stripped.
        rename: Dotted names, globs or their beginnings, as they are after that, with what they
            become.
        exclude: Saved names or globs to leave out.
        layout_map: A function that makes other tensors of the saved ones, as `shardkeep.maps`
            describes. It applies before the three options above.
        dequantize: Apply the scales of FP8 and MXFP4 weights, before anything else.
        dtype: For all floating-point tensors, as a name or as torch's or NumPy's dtype.
        max_shard_size: In bytes, or as "2GB". With it, "safetensors" makes a directory too.
        config_from: For "hf": a folder whose config and tokenizer files are copied.
        force: Replace an earlier output of `convert`, once the new one is whole.
        memory: Bytes for buffers.

    The others are as for `load`, except that there is no timeout by default.

    Raises:
        CheckpointError: Nothing at the destination then looks like the whole new checkpoint.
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
    sources = list(source) if isinstance(source, (list, tuple)) else [source]
    return report_of(request.run(box, sources, destination))


def report_of(done: Report) -> ConvertReport:
    """Shows the warnings of a conversion, and returns the rest."""
    for message in done.pop("warnings"):
        warn(message)
    return ConvertReport(**done)


@dataclass(kw_only=True)
class ConvertRequest:
    """The options of one conversion, unchecked, as `convert` or the command was given them."""

    to: str
    prefix: str
    rename: Mapping[str, str] | None
    exclude: str | Iterable[str]
    layout_map: LayoutMap | None
    dequantize: bool
    dtype: Any
    max_shard_size: int | str | None
    config_from: PathLike | None
    force: bool
    from_rank: FromRank
    step: StepChoice
    # How messages spell these options for the caller.
    option_names: _core.ConvertOptionNames

    def run(self, box: Toolbox, sources: Sequence[Any], destination: PathLike) -> Report:
        """Checks the options, and converts. The caller has to show the report's "warnings"."""
        if not sources:
            raise UsageError("cannot convert: the list of sources is empty")
        with box.working("convert", sources[0]) as tools:
            place = self.destination(box, destination)
            done = tools.convert(
                box.checkpoint(tools, sources, self.step), place, self.options(box)
            )
        return {"path": os.fspath(locate(destination))} | read_report(done)

    def destination(self, box: Toolbox, path: PathLike) -> _core.Destination:
        """Checks that the format can be written to the path, and opens it."""
        check_choice("to", self.to, *TARGETS)
        place = locate(path)
        is_file = self.to in ("safetensors", "torch") and self.max_shard_size is None
        if is_file and os.fsencode(path).endswith(b"/"):
            raise UsageError(f"{self.to} is one file; add its name to the destination")
        if os.path.exists(place) and not os.path.isfile(place) and not os.path.isdir(place):
            raise UsageError("the destination is a device or a pipe; pass a file's path")
        return _core.Destination(
            directory=box.store(place),
            parent=box.store(place.parent() if is_file else place),
            name=os.path.basename(place.resolved),
        )

    def options(self, box: Toolbox) -> _core.ConvertOptions:
        """Checks the other options, and returns them as the core takes them."""
        return _core.ConvertOptions(
            target=TARGETS[self.to],
            dequantizes=bool(self.dequantize),
            layout_map=core_layout_map(self.layout_map),
            choice=self._choice(),
            max_shard_bytes=shard_bytes(self.max_shard_size),
            companions=None if self.config_from is None else box.store(locate(self.config_from)),
            overwrites=bool(self.force),
            trial=functools.partial(model_trial.run_trial, timeout=box.timeout),
            names=self.option_names,
        )

    def _choice(self) -> _core.ExportChoice:
        is_several = isinstance(self.exclude, Iterable) and not isinstance(self.exclude, str)
        excluded: list[Any] = list(self.exclude) if is_several else [self.exclude]
        if not isinstance(self.rename or {}, Mapping):
            raise UsageError(f"rename= must be a dict, not {self.rename!r}")
        renames = list((self.rename or {}).items())
        for name in (self.prefix or "", *excluded, *(name for pair in renames for name in pair)):
            if not isinstance(name, str):
                raise UsageError(f"prefix=, exclude= and rename= take names, not {name!r}")
        return _core.ExportChoice(
            excluded=excluded,
            prefix=self.prefix or "",
            renames=renames,
            dtype=name_of_dtype(self.dtype),
            from_rank=core_from_rank(self.from_rank),
        )


def shard_bytes(max_shard_size: int | str | None) -> int | None:
    return None if max_shard_size is None else parse_size("the largest shard size", max_shard_size)


def name_of_dtype(dtype: Any) -> str | None:
    """The name of a dtype that was given as one, or as torch's or NumPy's."""
    return None if dtype is None else str(getattr(dtype, "__name__", dtype))
