"""Fills torchtitan's objects from a step of the run, or from the checkpoint that it starts with."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from torchtitan.components.checkpointer import (
    DATALOADER,
    EMA,
    LR_SCHEDULER,
    MODEL,
    OPTIMIZER,
    TRAIN_STATE,
)

from shardkeep._errors import CheckpointError, MismatchError, UsageError, origin_of, reworded
from shardkeep._load.api import load
from shardkeep._load.reader import open as open_checkpoint
from shardkeep._manager.api import Manager
from shardkeep._runtime.collective import warn
from shardkeep._runtime.reports import LoadReport
from shardkeep._trainers.torchtitan_state import hand_to_model, state_for, weights_of

# The subtrees of a step that are no part of the model.
_TRAINING_STATE = (DATALOADER, EMA, LR_SCHEDULER, OPTIMIZER, TRAIN_STATE)
_WHERE_OPTIONS_GO = "a load's options go in the Config's load_options"
_WHERE_HF_OPTIONS_GO = f"{_WHERE_OPTIONS_GO}, but dequantize= is initial_load_in_hf_quantized"


def restore_step(
    manager: Manager, objects: Mapping[str, Any], step: int | None, options: Mapping[str, Any]
) -> int | None:
    """Collective. Loads a step, by default the latest. Returns its number, or None in a new run."""
    if objects.keys() == {MODEL}:  # a seed checkpoint, which is in export_dtype
        options = {"cast": True, **options}
    try:
        with _explaining_failure():
            restored = manager.restore(state_for(objects), step=step, missing_ok=True, **options)
    except MismatchError:
        tried = manager.latest_step() if step is None else step
        if tried and _has_only_the_model(manager.path(tried), objects):
            raise MismatchError(
                f"step {tried} has only the model, as last_save_model_only leaves a finished run, "
                "so training cannot resume from it; set load_step to an earlier step, or start a "
                f"run in another folder with initial_load_path={manager.path(tried)!r}"
            ) from None
        raise
    if restored is None:
        return None
    hand_to_model(objects, restored.state)
    return restored.step


def load_initial(path: str, objects: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    """Collective. Loads a checkpoint in torchtitan's own layout."""
    with _explaining_failure():
        loaded = _load_part(path, state_for(objects), options)
    hand_to_model(objects, loaded)


def load_hugging_face(
    path: str, objects: Mapping[str, Any], adapter: Any, options: Mapping[str, Any]
) -> None:
    """Collective. Loads the model from a folder, by the rules of its state dict adapter.

    The core dequantizes to the names and layouts of an unquantized folder, so the adapter is never
    asked for its quantized ones.
    """
    if adapter is None:
        raise UsageError(
            "initial_load_in_hf needs a model that has a state dict adapter; leave it out, and "
            "start from a checkpoint in torchtitan's layout"
        )
    target = adapter.to_hf(weights_of(objects))
    with _explaining_failure(_WHERE_HF_OPTIONS_GO):
        loaded = _load_part(path, target, options)
    hand_to_model(objects, adapter.from_hf(loaded))


def _load_part(path: str, target: dict[str, Any], options: Mapping[str, Any]) -> Any:
    """Loads another run's checkpoint, which may have other dtypes, and more than the model uses."""
    report = LoadReport()
    chosen = {"cast": True, "ignore_unexpected": True, **options}
    chosen.pop("fall_back", None)  # it chooses among the steps of a run
    loaded = load(path, target, report=report, **chosen)
    unused = [key for key in report.unexpected if key.partition(".")[0] not in _TRAINING_STATE]
    if unused and "ignore_unexpected" not in options:
        warn(
            f"the model has no place for {len(unused)} of the keys in {path}, such as "
            f"{unused[0]!r}; if that is meant, set "
            "load_options={'ignore_unexpected': True}"
        )
    return loaded


def _has_only_the_model(path: str, objects: Mapping[str, Any]) -> bool:
    """Whether a step is known to have none of the other objects. It reads on this rank alone."""
    others = objects.keys() - {MODEL}
    with suppress(CheckpointError):
        return not any(key.partition(".")[0] in others for key in open_checkpoint(path))
    return False


@contextmanager
def _explaining_failure(hint: str = _WHERE_OPTIONS_GO) -> Iterator[None]:
    """Tells where a torchtitan user sets the options that a failed load names."""
    try:
        yield
    except CheckpointError as error:
        context = f"cannot load ({hint}): "
        if (error.key or "").partition(".")[0] == DATALOADER:
            context = (
                "cannot restore the data loader; after a change of the data or of the "
                f"data-parallel degree, set exclude_from_loading=[{DATALOADER!r}]: "
            )
        raise reworded(error, context) from origin_of(error)
