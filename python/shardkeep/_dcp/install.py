"""`shardkeep.install` and `uninstall`. Unlike its neighbours, this module imports no torch."""

import sys
from collections.abc import Iterable
from typing import Any

from shardkeep import _core
from shardkeep._errors import UnsupportedError
from shardkeep._load.options import FromRank, core_from_rank
from shardkeep._runtime.collective import check_positive
from shardkeep._tree.decoder import Allow, Decoder


def install(
    *,
    strict: bool = False,
    allow: Allow = (),
    timeout: float | None = None,
    memory: int = _core.DEFAULT_MEMORY,
    from_rank: FromRank = None,
) -> None:
    """Routes the saves and loads of torch.distributed.checkpoint to shardkeep, in this process.

    This also reaches code that has imported them already, and the private loader that merge tools
    use. Call it on every rank. A further call only sets the options anew.

    Args:
        strict: Raise an error where stock DCP would go on silently and shardkeep would warn: for
            a cast, saved keys left unloaded, or a call that only stock DCP can make.
        allow: Classes and functions that values may use, as for `shardkeep.load`. The program's
            data classes and enums need not be given. The variable SHARDKEEP_ALLOW adds more.
        timeout: Seconds for which a call waits while no rank makes progress. By default, the
            process group's timeout.
        memory: Bytes of host memory for buffers, and for tensors on their way to or from a device.
        from_rank: As for `shardkeep.load`.
    """
    is_several = isinstance(allow, Iterable) and not isinstance(allow, (str, type))
    allowed: Any = list(allow) if is_several else allow if allow == "all" else [allow]
    Decoder(allowed)  # raises now for an entry that is no class, function or name
    try:
        from shardkeep._dcp import patch, settings
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "torch":
            raise
        raise UnsupportedError(
            "install() takes over from torch's checkpointing; install torch"
        ) from None
    patch.install(
        settings.Settings(
            is_installed=True,
            is_strict=bool(strict),
            allow=allowed,
            timeout=None if timeout is None else check_positive("timeout", timeout, "seconds"),
            memory=int(min(check_positive("memory", memory, "bytes"), sys.maxsize)),
            from_rank=core_from_rank(from_rank),
        )
    )


def uninstall() -> None:
    """Undoes `install`, if it was called. Stock DCP reads all that was saved meanwhile."""
    if patch := sys.modules.get("shardkeep._dcp.patch"):
        patch.uninstall()
