"""The options that `install` sets. They hold for all stand-ins, also those imported by name."""

import os
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import filesystem, metadata

from shardkeep import _core
from shardkeep._tree.decoder import Allow, Decoder

ALLOW_VARIABLE = "SHARDKEEP_ALLOW"
# The advice for a class that is refused. {0} stands for its name.
_WAY_OUT = f"call shardkeep.install(allow=[{{0!r}}]), or set {ALLOW_VARIABLE}={{0}}"

# The classes that DCP's index, the file .metadata, is made of.
_INDEX_CLASSES = [
    kind
    for kind in (*vars(metadata).values(), filesystem._StorageInfo)
    if isinstance(kind, type) and kind.__module__.startswith("torch.distributed.checkpoint")
]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of `install`, checked. The defaults hold while it has not been called."""

    is_installed: bool = False
    is_strict: bool = False
    allow: Allow = ()
    # None means the process group's timeout.
    timeout: float | None = None
    memory: int = _core.DEFAULT_MEMORY
    from_rank: int | None = None

    @property
    def policy(self) -> _core.Policy:
        return _core.Policy.dcp(is_strict=self.is_strict)

    def decoder(self) -> Decoder:
        """A new decoder, which allows `allow`, the classes in the variable, and DCP's index."""
        named = [name.strip() for name in os.environ.get(ALLOW_VARIABLE, "").split(",")]
        allow: Any = "all" if self.allow == "all" or "all" in named else [*self.allow, *named]
        decoder = Decoder(allow, _WAY_OUT, admits_data_classes=True)
        decoder.admit(_INDEX_CLASSES)
        decoder.restores_devices = True
        return decoder

    def timeout_for(self, process_group: Any) -> float:
        """The seconds for which a call waits while no rank makes progress."""
        if self.timeout is not None:
            return self.timeout
        group: Any = process_group or (dist.group.WORLD if dist.is_initialized() else None)
        seconds = []
        for device in getattr(group, "_device_types", ()):
            options = getattr(group._get_backend(torch.device(device)), "options", None)
            if limit := getattr(options, "_timeout", None):
                seconds.append(limit.total_seconds())
        return max(seconds, default=_core.DEFAULT_TIMEOUT)


current = Settings()
