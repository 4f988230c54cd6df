"""torch_xla's CheckpointManager and prime_optimizer, on shardkeep's engine."""

import os
from typing import Any, TypeVar

import torch

from shardkeep._dcp import loading, locations, settings
from shardkeep._dcp.arguments import DcpArguments
from shardkeep._dcp.errors import as_dcp_errors
from shardkeep._errors import NotFoundError, UsageError
from shardkeep._manager.run import Run
from shardkeep._runtime.collective import LONGEST_TIMEOUT, check_count, collective
from shardkeep._save.operation import SaveOptions
from shardkeep._tree.tree import Dialect, Tree
from shardkeep._xla.hooks import require_process_group
from shardkeep._xla.planners import SPMDLoadPlanner

Optimizer = TypeVar("Optimizer", bound=torch.optim.Optimizer)


class _UsageAssertionError(UsageError, AssertionError):
    """A wrong argument. torch_xla's manager asserts there, and a program may catch that."""


class _NotFoundAssertionError(NotFoundError, AssertionError):
    """A step that the run lacks, for which torch_xla's manager asserts too."""


def _require(holds: bool, complaint: str) -> None:
    if not holds:
        raise _UsageAssertionError(complaint)


class CheckpointManager:
    """As torch_xla's, and each resumes from the other's directories. All ranks make it together.

    `num_of_threads` has no effect, and `process_group` need not be a Gloo group.
    """

    __module__ = "shardkeep.xla"

    def __init__(
        self,
        path: str | os.PathLike[str],
        save_interval: int,
        max_to_keep: int | None = 0,
        max_pending_async: int | None = 1,
        num_of_threads: int | None = 1,
        process_group: Any = None,
        chkpt_on_preemption: bool = True,
    ) -> None:
        _require(save_interval > 0, "save_interval must be positive")
        _require(
            max_pending_async is None or max_pending_async > 0, "max_pending_async must be positive"
        )
        _require((max_to_keep or 0) >= 0, "max_to_keep must be non-negative")
        self.base_path = os.path.join(path, "")
        self.save_interval = save_interval
        self.max_to_keep = max_to_keep
        self.num_of_threads = num_of_threads
        self.chkpt_on_preemption = chkpt_on_preemption
        self.pg = process_group
        # The step that the coordinator was last asked about, and its answer.
        self._preemption: tuple[int, bool] | None = None
        timeout = min(settings.current.timeout_for(process_group), LONGEST_TIMEOUT)
        with (
            as_dcp_errors(),
            collective(
                "open a manager on",
                path,
                process_group,
                timeout=timeout,
                memory=settings.current.memory,
                find=lambda root: locations.locate_as_stock(root, storage=None),
                waits_for_progress=True,
            ) as call,
        ):
            require_process_group(process_group, call.session.size)
            self._run = Run(
                call,
                process_group,
                storage_options=None,
                is_xla=True,
                timeout=timeout,
                waits_for_progress=True,
                keep=max_to_keep or 0,
                pending_saves=max_pending_async or 1,
            )
        if chkpt_on_preemption:
            from shardkeep._xla import arrays

            arrays.watch_for_preemption()

    def should_save(self, step: int) -> bool:
        """True if the step is due, or is the last before a preemption."""
        is_preempted = self.chkpt_on_preemption and self.reached_preemption(step)
        return is_preempted or step % self.save_interval == 0

    def save(self, step: int, state_dict: dict[str, Any], force: bool | None = False) -> bool:
        """Collective. Saves the step if it is due or forced, and returns whether it was."""
        return self._save(step, state_dict, force, is_async=False)

    def save_async(self, step: int, state_dict: dict[str, Any], force: bool | None = False) -> bool:
        """Collective. As `save`, but it returns as soon as it has a snapshot of the state."""
        return self._save(step, state_dict, force, is_async=True)

    @as_dcp_errors()
    def _save(
        self, step: int, state: dict[str, Any], force: bool | None, *, is_async: bool
    ) -> bool:
        if not (self.should_save(step) or force):
            return False
        step = check_count("the step", step, 0)
        options = SaveOptions(policy=settings.current.policy)
        expanded = DcpArguments(state_dict=state).expand()
        self._run.save(step, lambda: Tree(expanded, Dialect.XLA), options, in_background=is_async)
        return True

    def restore(self, step: int, state_dict: dict[str, Any]) -> None:
        """Collective. Loads a step into the state, in place."""
        with as_dcp_errors(), self._run.calling() as core:
            core.refresh()
        if step not in (steps := self.all_steps()):
            raise _NotFoundAssertionError(
                f"Cannot restore from untracked step {step}. Valid steps are: {steps}",
                path=os.fspath(self._run.root),
            )
        path = self._run.location_of(int(step))
        arguments = DcpArguments(
            state_dict=state_dict,
            checkpoint_id=path,
            planner=SPMDLoadPlanner(),
            process_group=self.pg,
        )
        loading.load(arguments)

    def all_steps(self) -> list[int]:
        """The steps that have been saved, in ascending order."""
        return self._run.core.history(is_fresh=False).listed()

    @as_dcp_errors()
    def join(self) -> None:
        """Waits for the background saves. Unlike torch_xla's, it raises the failure of one."""
        self._run.wait()

    def reached_preemption(self, step: int) -> bool:
        """True if a host has got SIGTERM, and this is the step at which all are to save."""
        _require(
            self.chkpt_on_preemption, "Preemption detection not enabled; set chkpt_on_preemption"
        )
        # A loop may ask and then call save, which asks again. Both must get the same answer.
        if self._preemption is None or self._preemption[0] != step:
            from shardkeep._xla import arrays

            self._preemption = step, arrays.reached_preemption(step)
        return self._preemption[1]


def prime_optimizer(optimizer: Optimizer) -> Optimizer:
    """Gives a new optimizer its state, sharded as the parameters are, by a step on zero gradients.

    Unlike torch_xla's, it leaves the weights and their gradients as they were.
    """
    from shardkeep._xla import arrays

    groups = optimizer.param_groups
    parameters = [p for group in groups for p in group["params"] if p.requires_grad]
    gradients = [parameter.grad for parameter in parameters]
    decays = [(group, group["weight_decay"]) for group in groups if "weight_decay" in group]
    arrays.run_pending(parameters)
    try:
        for group, _ in decays:
            group["weight_decay"] = 0
        for parameter in parameters:
            parameter.grad = arrays.zeros_like(parameter)
        optimizer.step()
    finally:
        for group, decay in decays:
            group["weight_decay"] = decay
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
    arrays.run_pending(parameters)
    return optimizer
