"""torch_xla's CheckpointManager and prime_optimizer, on shardkeep's engine."""

import os
from typing import Any, TypeVar

import torch

from shardkeep._communication import require_all_processes
from shardkeep._dcp import loading, places, routing, settings
from shardkeep._dcp.errors import as_both_errors
from shardkeep._errors import CheckpointError
from shardkeep._manager.run import Run
from shardkeep._runtime.collective import LONGEST_TIMEOUT, check_count, collective
from shardkeep._save.operation import SaveOptions
from shardkeep._tree.tree import Dialect, Tree
from shardkeep._xla.planners import SPMDLoadPlanner

Optimizer = TypeVar("Optimizer", bound=torch.optim.Optimizer)


class _RefusalError(CheckpointError, AssertionError):
    """Where torch_xla's manager asserts."""


def _require(holds: bool, complaint: str) -> None:
    if not holds:
        raise _RefusalError(complaint)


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
        self._preemption: tuple[int, bool] | None = None
        timeout = min(settings.current.timeout_for(process_group), LONGEST_TIMEOUT)
        with (
            as_both_errors(),
            collective(
                "open a manager on",
                path,
                process_group,
                timeout,
                settings.current.memory,
                find=lambda at: places.locate_as_stock(at, None),
                waits_for_progress=True,
            ) as call,
        ):
            require_all_processes(process_group, call.session.size)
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
            from shardkeep._xla import arrays as xla

            xla.watch_for_preemption()

    def should_save(self, step: int) -> bool:
        is_preempted = self.chkpt_on_preemption and self.reached_preemption(step)
        return is_preempted or step % self.save_interval == 0

    def save(self, step: int, state_dict: dict[str, Any], force: bool | None = False) -> bool:
        return self._save(step, state_dict, force, is_async=False)

    def save_async(self, step: int, state_dict: dict[str, Any], force: bool | None = False) -> bool:
        return self._save(step, state_dict, force, is_async=True)

    @as_both_errors()
    def _save(
        self, step: int, state: dict[str, Any], force: bool | None, *, is_async: bool
    ) -> bool:
        if not (self.should_save(step) or force):
            return False
        step = check_count("the step", step, 0)
        request = routing.Request(state, None, None, self.pg, False, expands_stateful=True)
        options = SaveOptions(policy=settings.current.policy)
        expanded = request.expand()
        self._run.save(step, lambda: Tree(expanded, Dialect.XLA), options, in_background=is_async)
        return True

    def restore(self, step: int, state_dict: dict[str, Any]) -> None:
        with as_both_errors(), self._run.calling() as core:
            core.refresh()
        steps = self.all_steps()
        _require(
            step in steps, f"Cannot restore from untracked step {step}. Valid steps are: {steps}"
        )
        path = self._run.location_of(int(step))
        planner = SPMDLoadPlanner()
        loading.load(
            routing.Request(state_dict, None, planner, self.pg, False, path, expands_stateful=True)
        )

    def all_steps(self) -> list[int]:
        return self._run.core.history(is_fresh=False).listed()

    @as_both_errors()
    def join(self) -> None:
        """Unlike torch_xla's, it raises the failure of a save."""
        with self._run.calling() as core:
            core.wait()

    def reached_preemption(self, step: int) -> bool:
        _require(
            self.chkpt_on_preemption, "Preemption detection not enabled; set chkpt_on_preemption"
        )
        # A loop may ask, and then call save, which asks again.
        if self._preemption is None or self._preemption[0] != step:
            from shardkeep._xla import arrays as xla

            self._preemption = step, xla.reached_preemption(step)
        return self._preemption[1]


def prime_optimizer(optimizer: Optimizer) -> Optimizer:
    """Gives a new optimizer its state, sharded as the parameters are, by a step on zero gradients.

    Unlike torch_xla's, it leaves the weights and their gradients as they were.
    """
    from shardkeep._xla import arrays as xla

    groups = optimizer.param_groups
    parameters = [p for group in groups for p in group["params"] if p.requires_grad]
    gradients = [parameter.grad for parameter in parameters]
    decays = [(group, group["weight_decay"]) for group in groups if "weight_decay" in group]
    xla.settle(parameters)
    try:
        for group, _ in decays:
            group["weight_decay"] = 0
        for parameter in parameters:
            parameter.grad = xla.zeros_like(parameter)
        optimizer.step()
    finally:
        for group, decay in decays:
            group["weight_decay"] = decay
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
    xla.settle(parameters)
    return optimizer
