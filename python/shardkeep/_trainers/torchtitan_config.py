"""The options of the checkpoint manager for torchtitan, and their checks."""

import dataclasses
import signal
from dataclasses import dataclass, field
from typing import Any, Literal

from torchtitan.components.checkpointer import BaseCheckpointManager

from shardkeep import _core
from shardkeep._errors import UnsupportedError, UsageError
from shardkeep._runtime.collective import check_choice

# The fields of torchtitan's base Config that the manager acts on. A later release may have more.
_HONOURED = frozenset(
    {
        "enable_first_step_checkpoint",
        "exclude_from_loading",
        "export_dtype",
        "folder",
        "initial_load_in_hf",
        "initial_load_in_hf_quantized",
        "initial_load_model_only",
        "initial_load_path",
        "interval",
        "keep_latest_k",
        "last_save_in_hf",
        "last_save_model_only",
        "load_only",
        "load_step",
        "purge_exempt",
    }
)
_LOAD_OPTIONS = (
    "allow",
    "cast",
    "fall_back",
    "from_rank",
    "ignore_missing",
    "ignore_unexpected",
    "per_rank",
    "rename",
    "share_reads",
)


@dataclass(kw_only=True, slots=True)
class Config(BaseCheckpointManager.Config):  # type: ignore[misc]
    """All options of torchtitan's own manager, with the same defaults, and those of a Manager.

    Attributes:
        async_mode: How long a save holds up training. "disabled": until the step is written.
            "async": until it has a snapshot. "async_with_pinned_mem": the snapshot too is taken in
            the background, and the optimizer's next step waits for it.
        local: A directory on each host. Steps are saved there, and drained to `folder`.
        local_every: Also save the multiples of this to `local`. `interval` is for `folder`.
        local_keep: How many of the newest steps `local` keeps. By default, two.
        copies: On how many hosts each file of a private directory is.
        signals: After one of these on any rank, all ranks save the step and exit.
        timeout: Seconds for any one save or load.
        load_options: Options of `Manager.restore`, such as {"fall_back": True}.
    """

    async_mode: Literal["disabled", "async", "async_with_pinned_mem"] = "disabled"
    local: str | None = None
    local_every: int | None = None
    local_keep: int | None = None
    copies: int = 1
    signals: tuple[int, ...] = (int(signal.SIGTERM),)
    timeout: float = _core.DEFAULT_TIMEOUT
    load_options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def like(cls, config: Any, **changes: Any) -> "Config":
        """The Config with the options of another manager's, such as a recipe's, and `changes`."""
        if not isinstance(config, BaseCheckpointManager.Config):
            raise UsageError(
                f"like() takes the Config of a checkpoint manager, not a {type(config).__name__}; "
                "for a recipe without one, use CheckpointManager.Config(...)"
            )
        given = {one.name: getattr(config, one.name) for one in dataclasses.fields(config)}
        if lacking := sorted(given.keys() - {one.name for one in dataclasses.fields(cls)}):
            raise UnsupportedError(
                f"shardkeep's manager has no option {', '.join(lacking)}; pass the options that "
                "you need to CheckpointManager.Config(...)"
            )
        return cls(**given | changes)

    def __post_init__(self) -> None:
        BaseCheckpointManager.Config.__post_init__(self)  # super() fails in a class with slots
        self.async_mode = str(self.async_mode).lower()  # type: ignore[assignment]
        check_choice("async_mode", self.async_mode, "disabled", "async", "async_with_pinned_mem")
        check_choice("export_dtype", self.export_dtype, "float16", "bfloat16", "float32")
        if unknown := [name for name in self.load_options if name not in _LOAD_OPTIONS]:
            raise UsageError(f"load_options takes {', '.join(_LOAD_OPTIONS)}, not {unknown[0]!r}")
        if self.load_only and self.local is not None:
            raise UsageError(
                "load_only writes nothing, but a job with local= drains that directory; leave "
                "local= out, and the job loads from the folder"
            )
        for one in dataclasses.fields(BaseCheckpointManager.Config):
            if one.name not in _HONOURED and getattr(self, one.name) != _default_of(one):
                raise UnsupportedError(
                    f"shardkeep's manager does not know torchtitan's option {one.name}; leave it "
                    "at its default, or use torchtitan's own manager with shardkeep.install()"
                )


def _default_of(one: "dataclasses.Field[Any]") -> Any:
    return one.default if one.default_factory is dataclasses.MISSING else one.default_factory()
