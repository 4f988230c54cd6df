import sys

from shardkeep._errors import CheckpointError


def install(*, strict: bool = False) -> None:
    """Routes the saves and loads of torch.distributed.checkpoint to shardkeep, in this process.

    It also reaches code that has imported them already, and the private loader that merge tools
    use. Call it on every rank. A further call only sets `strict`.

    Args:
        strict: Raise an error where stock DCP would go on silently and shardkeep would warn: for
            a cast, a class that could run code, saved keys left unloaded, large replicas that
            differ, or a call that only stock DCP can make.
    """
    try:
        from shardkeep._dcp import patch
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "torch":
            raise
        raise CheckpointError(
            "install() takes over from torch's checkpointing; install torch"
        ) from None
    patch.install(strict=bool(strict))


def uninstall() -> None:
    """Undoes `install`, if it was called. Stock DCP reads all that was saved meanwhile."""
    if patch := sys.modules.get("shardkeep._dcp.patch"):
        patch.uninstall()
