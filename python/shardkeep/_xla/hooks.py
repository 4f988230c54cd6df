"""The places where the rest of the package must treat torch_xla specially.

This module imports neither torch nor torch_xla, and no hook makes a program import torch_xla.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from shardkeep._errors import UsageError

if TYPE_CHECKING:
    from shardkeep._adapters.base import Array, Dims

_PLANNER_MODULES = ("torch_xla.experimental.distributed_checkpoint", "shardkeep.xla")


def is_in_use() -> bool:
    return "torch_xla" in sys.modules


def adapters_for(tensors: dict[int, Any], *, for_load: bool) -> "dict[int, Callable[[], Array]]":
    """For each XLA tensor among these, a function that makes its Array, under the same key.

    XLA tensors cannot be told by their class, nor adapted one by one: their pending computations
    are run here, together.
    """
    if not is_in_use():
        return {}
    from shardkeep._xla import arrays

    unwrapped = ((number, arrays.unwrap(tensor)) for number, tensor in tensors.items())
    on_xla = {number: tensor for number, tensor in unwrapped if arrays.is_plain_xla(tensor)}
    if on_xla:
        arrays.run_pending(list(on_xla.values()))
    return {
        number: functools.partial(arrays.adapt, tensor, for_load=for_load)
        for number, tensor in on_xla.items()
    }


def allocate_like(parameter: Any, dtype: Any, shape: "Dims") -> "tuple[Any, Array] | None":
    """A new tensor for an optimizer's moment, sharded as its XLA parameter is, and its Array.

    None if the parameter has another shape, or is not sharded.
    """
    from shardkeep._xla import arrays

    is_alike = list(parameter.shape) == list(shape)
    return arrays.allocate_like(arrays.unwrap(parameter), dtype) if is_alike else None


def prepare_for_save(state: "Iterable[Array]", ranks: int) -> None:
    """Adjusts the arrays of a state for a save by this many ranks."""
    if is_in_use():
        from shardkeep._xla import arrays

        arrays.hash_on_host_unless_all_take_part(state, ranks)


def require_process_group(group: Any, ranks: int) -> None:
    """Refuses a save that each of several processes would make alone, unless group= asks for that.

    torch_xla's processes can train without a process group, and then each has a group of one rank.
    """
    if group is not None or ranks > 1 or not is_in_use():
        return
    from shardkeep._xla import arrays

    if (count := arrays.process_count()) > 1:
        raise UsageError(
            f"torch_xla has {count} processes, but they have no process group, and each would save "
            'over the others; call torch.distributed.init_process_group("gloo", '
            'init_method="xla://") first, or pass group="self" (to DCP, no_dist=True) if this one '
            "is to save alone"
        )


def planner_classes(*, for_load: bool) -> tuple[type, ...]:
    """torch_xla's SPMD planner and its stand-in, as far as the program has imported them."""
    name = "SPMDLoadPlanner" if for_load else "SPMDSavePlanner"
    found = (getattr(sys.modules.get(module), name, None) for module in _PLANNER_MODULES)
    return tuple(filter(None, found))
