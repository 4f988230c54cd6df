"""The ranks that take part in a call."""

import sys
from typing import Any

from shardkeep import _core
from shardkeep._errors import CheckpointError


def resolve_group(group: Any, channel: int = 0) -> _core.Group:
    """One call at a time can be under way on each channel."""
    if isinstance(group, str) and group == "self":
        return _core.Group.alone()
    # A program that never imported it has no process group.
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        if group is None or isinstance(group, dist.ProcessGroup):
            from shardkeep._ranks.torch import group_of

            return group_of(group, channel)
        if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
            raise CheckpointError("this rank is not in group=; only its members may make the call")
    if group is not None:
        raise CheckpointError(f'group= must be a torch process group or "self", not {group!r}')
    return _core.Group.alone()
