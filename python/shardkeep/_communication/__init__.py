"""Finds the ranks that take part in a call: those of torch.distributed or JAX, or this one alone.

No framework is imported here. A program that has not imported one cannot be using its ranks.
"""

import sys
from collections.abc import Callable
from typing import Any

from shardkeep import _core
from shardkeep._adapters.jax import private as jax_private
from shardkeep._errors import UsageError


def resolve_group(group: Any) -> _core.Group:
    """The core's Group for a caller's `group=`. One call at a time can be under way on it.

    `group` is "self", a torch process group, or None for all processes of the job.
    """
    if isinstance(group, _core.Group):
        return group
    if isinstance(group, str) and group == "self":
        return _core.Group.alone()
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        if isinstance(group, dist.ProcessGroup) or (group is None and dist.get_world_size() > 1):
            from shardkeep._communication.torch import group_of

            return group_of(group)
        if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
            raise UsageError("this rank is not in group=; only its members may make the call")
    if group is not None:
        raise UsageError(f'group= must be a torch process group or "self", not {group!r}')
    if _is_jax_distributed():
        from shardkeep._communication import jax

        return jax.group_of()
    return _core.Group.alone()


def preemption_notice() -> Callable[[int], bool]:
    """Returns a function that tells, at each step, whether the job has been told to stop.

    The function covers only JAX, which catches SIGTERM itself. A manager watches for signals too.
    """
    if not _is_jax_distributed():
        return lambda step: False
    from shardkeep._communication.jax import NOTICE

    return NOTICE.has_come_by


def _is_jax_distributed() -> bool:
    """Whether this process is one of several of a JAX job."""
    distributed = sys.modules.get("jax.distributed")
    if getattr(distributed, "is_initialized", bool)():
        return True
    # Processes that cannot reach each other must not each save alone to one path.
    return jax_private.has_started() and sys.modules["jax"].process_count() > 1
