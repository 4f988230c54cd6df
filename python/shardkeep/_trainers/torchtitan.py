"""torchtitan's checkpoint manager, on a shardkeep Manager."""

import signal
import sys
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist
from torchtitan.components.checkpointer import (
    EMA,
    LR_SCHEDULER,
    MODEL,
    OPTIMIZER,
    BaseCheckpointManager,
    ModelWrapper,
)
from torchtitan.observability import structured_logger
from torchtitan.tools import filesystem
from torchtitan.tools.garbage_collector import GarbageCollector

from shardkeep._errors import (
    CheckpointError,
    MismatchError,
    UnsupportedError,
    UsageError,
    origin_of,
    reworded,
)
from shardkeep._manager.api import Manager
from shardkeep._runtime.collective import warn
from shardkeep._runtime.reports import log
from shardkeep._trainers import torchtitan_config, torchtitan_loads
from shardkeep._trainers.torchtitan_hf import export_weights
from shardkeep._trainers.torchtitan_pins import ExemptSteps
from shardkeep._trainers.torchtitan_state import state_for, weights_of


class _ForegroundManager(Manager):
    """A Manager whose saves return when they are durable, and need no memory for a snapshot."""

    _saves_in_background = False


class CheckpointManager(BaseCheckpointManager):  # type: ignore[misc]
    """Saves and restores a torchtitan job, in place of torchtitan's own manager.

    torchtitan builds it on all ranks from `config.checkpointer = CheckpointManager.Config(...)`,
    and makes all calls of it. Steps are `folder/step-N`, and either manager loads the other's.
    After a signal, `save` saves the whole state and raises SystemExit(143).
    """

    __module__ = "shardkeep.torchtitan"

    Config = torchtitan_config.Config

    def __init__(
        self,
        config: torchtitan_config.Config,
        *,
        model_parts: list[torch.nn.Module],
        optimizers: Any,
        lr_schedulers: Any,
        ema: Any,
        extra_states: dict[str, Any],
        sd_adapter: Any,
        base_folder: str = "",
        **others: Any,
    ) -> None:
        _require_supported(config, sd_adapter, others)
        self._validate_extra_state_keys(extra_states)
        self._config = config
        # The methods of the base class read these.
        self.states = {
            **extra_states,
            MODEL: ModelWrapper(model_parts),
            OPTIMIZER: optimizers,
            LR_SCHEDULER: lr_schedulers,
            **({} if ema is None else {EMA: ema}),
        }
        self.folder: str = filesystem.join(base_folder, config.folder)
        self.interval, self.load_only = config.interval, config.load_only
        self.enable_first_step_checkpoint = config.enable_first_step_checkpoint
        self.exclude_from_loading = config.exclude_from_loading
        self.sd_adapter = sd_adapter
        self.save_future: Future[Any] | None = None

        kind = _ForegroundManager if config.async_mode == "disabled" else Manager
        self._manager = kind(
            self.folder,
            keep=config.keep_latest_k or None,
            every=config.interval,
            local=config.local,
            local_every=config.local_every,
            local_keep=config.local_keep,
            copies=config.copies,
            signals=() if config.load_only else config.signals,
            overlap=config.async_mode == "async_with_pinned_mem",
            timeout=config.timeout,
        )
        is_exempt = config.purge_exempt.build() if config.purge_exempt else lambda step: False
        self._exempt = ExemptSteps(self._manager, is_exempt)

    @torch.no_grad()
    def load(self, step: int = -1) -> bool:
        """Restores a step, or for -1 the latest. A new run loads its initial checkpoint, if any.

        Returns:
            Whether anything was loaded.
        """
        with structured_logger.log_trace_span("checkpoint_load"):
            loaded = self._resume(None if step == -1 else step) or self._start()
            if loaded is None:
                log.info("%s has no step, so training starts afresh", self.folder)
                return False
            if EMA in self.states and EMA not in loaded:
                self.states[EMA].load_state_dict({})  # which starts it from the model's weights
            GarbageCollector.collect("The collection after a load")
            return True

    def close(self) -> None:
        """Waits for the last save, drains the local tier, and raises if either has failed."""
        self._close()

    def _resume(self, step: int | None) -> dict[str, Any] | None:
        """Loads a step of the run. Returns the objects that it has filled, or None in a new run."""
        is_seed = (self._manager.latest_step() if step is None else step) == 0
        objects: dict[str, Any] = self._states_to_load(model_only=is_seed)
        options = self._config.load_options
        try:
            restored = torchtitan_loads.restore_step(self._manager, objects, step, options)
        except MismatchError:
            # Only now may it turn out that the local tier has lost all that came after the seed.
            if is_seed or step is not None or self._manager.latest_step() != 0:
                raise
            warn("no later step is whole, so training starts from the seed checkpoint again")
            return self._resume(0)
        return None if restored is None else objects

    def _start(self) -> dict[str, Any] | None:
        """Loads the initial checkpoint. Returns the objects that it has filled, if there is one."""
        config = self._config
        path = config.initial_load_path
        if config.initial_load_in_hf and not path:
            path = getattr(self.sd_adapter, "hf_assets_path", None)
            if not path:
                raise UsageError("initial_load_in_hf needs initial_load_path, or hf_assets_path")
        if not path:
            return None
        objects: dict[str, Any] = self._states_to_load(config.initial_load_model_only)
        self._load_checkpoint(
            objects,
            path,
            from_hf=config.initial_load_in_hf,
            from_quantized=config.initial_load_in_hf_quantized,
        )
        return objects

    def _load_checkpoint(
        self, states: dict[str, Any], checkpoint_id: str, *, from_hf: bool, from_quantized: bool
    ) -> None:
        options = {"timeout": self._config.timeout, **self._config.load_options}
        if from_hf:
            options["dequantize"] = from_quantized
            torchtitan_loads.load_hugging_face(checkpoint_id, states, self.sd_adapter, options)
        else:
            torchtitan_loads.load_initial(checkpoint_id, states, options)

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        if self.load_only:
            return False
        is_for_folder = self._should_save(curr_step, last_step)
        # The Manager hears of every step, as that is how the ranks agree on one after a signal.
        if not (self._manager.should_save(curr_step) or is_for_folder):
            return False
        structured_logger.add_step_tag("checkpoint_save")
        if last_step:
            self._save_last_step(curr_step)
        else:
            self._save_step(curr_step, state_for(self.states), is_for_folder=is_for_folder)
        GarbageCollector.collect("The collection after a save")  # torchtitan has turned them off
        if self._manager.should_stop and not last_step:
            log.warning("step %d is saved after a signal, and the job ends", curr_step)
            self.close()
            # To return would let the script go on as if training were complete.
            raise SystemExit(128 + signal.SIGTERM)
        return True

    def _save_step(self, step: int, state: dict[str, Any], *, is_for_folder: bool) -> None:
        self._exempt.prepare_to_save(step)
        self.save_future = self._manager.save(step, state, force=is_for_folder)
        if is_for_folder:
            self._exempt.note_saved(step)

    def _save_last_step(self, step: int) -> None:
        """Returns when the result of the run is in the folder."""
        if not self._config.last_save_model_only:
            self._save_step(step, state_for(self.states), is_for_folder=True)
        else:
            # A drain that is behind skips to the newest step, but this one cannot be resumed from.
            self._manager.drain()
            weights = weights_of(self.states, getattr(torch, self._config.export_dtype))
            if self._config.last_save_in_hf:
                self._export(step, weights)
            else:
                self._save_step(step, weights, is_for_folder=True)
        self._manager.drain()

    def _export(self, step: int, weights: dict[str, Any]) -> None:
        """Writes the Hugging Face folder. If that fails, it saves the step, to keep the result."""
        converted = self.sd_adapter.to_hf(weights)
        try:
            export_weights(self._create_checkpoint_id(step), converted, self._config.timeout)
        except CheckpointError as error:
            self._save_step(step, state_for(self.states), is_for_folder=True)
            self._manager.drain()
            context = f"the export has failed, so step {step} was saved as a checkpoint instead: "
            raise reworded(error, context) from origin_of(error)

    def _maybe_wait_for_staging(self) -> None:
        self._manager.wait_for_snapshot()

    def _wait_for_saving(self) -> None:
        self.save_future = None
        self._manager.wait()

    def _close(self) -> None:
        # torchtitan also closes while it handles an exception, perhaps on this rank alone. The
        # Manager then does not wait long for the other ranks.
        self.save_future = None
        self._manager.__exit__(*sys.exc_info())

    def _is_resumable_checkpoint(self, checkpoint_dir: str) -> bool:
        return checkpoint_dir in map(self._create_checkpoint_id, self._manager.steps())

    def _is_valid_checkpoint(self, checkpoint_dir: str) -> bool:
        index = filesystem.join(checkpoint_dir, "model.safetensors.index.json")
        return self._is_resumable_checkpoint(checkpoint_dir) or bool(filesystem.isfile(index))


def _require_supported(
    config: torchtitan_config.Config, sd_adapter: Any, others: dict[str, Any]
) -> None:
    """Refuses what would otherwise be ignored, hang, or fail only at the end of training."""
    if others:
        raise UnsupportedError(
            f"shardkeep's manager cannot use {', '.join(others)}; give this trainer its own "
            "manager, with shardkeep.install()"
        )
    if config.last_save_in_hf and sd_adapter is None:
        raise UsageError(
            "last_save_in_hf needs a model that has a state dict adapter; leave it out, and the "
            "last step is a checkpoint in torchtitan's layout"
        )
    if dist.is_initialized() and dist.get_backend() == "fake":
        raise UnsupportedError(
            "the other ranks of comm.backend 'fake' do not exist, so no checkpoint can be whole; "
            "set checkpointer=None for such a run"
        )
