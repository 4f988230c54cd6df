"""Writes the weights of a torchtitan model as a Hugging Face folder, straight from their shards."""

from typing import Any

from shardkeep import _core
from shardkeep._errors import ConflictError
from shardkeep._runtime.collective import collective, warn
from shardkeep._save.operation import SaveOperation, SaveOptions
from shardkeep._tree.tree import Dialect, Tree

# torchtitan has no config.json to give, so the export's warning names the command that adds one.
_OPTION_NAMES = _core.ConvertOptionNames(
    prefix="",
    exclude="",
    rename="",
    config_from="shardkeep convert --to hf --config-from",
    force="",
)


def export_weights(folder: str, weights: dict[str, Any], timeout: float) -> None:
    """Collective. `weights` have Hugging Face's names and layouts already.

    It replaces an earlier export of shardkeep's. If anything else is in the way, that stays, and
    the weights go to a folder beside it: they are the result of the whole run.
    """
    try:
        _export(folder, weights, timeout)
    except ConflictError:
        _export(f"{folder}-hf", weights, timeout)
        warn(f"{folder} holds another checkpoint or model, so the export is in {folder}-hf")


def _export(folder: str, weights: dict[str, Any], timeout: float) -> None:
    with collective("export", folder, None, timeout, _core.DEFAULT_MEMORY, progress=None) as call:
        # A record that names no tensor leaves each as it is.
        record = _core.model_record(
            within="", is_adapter=False, files={}, inputs=[], outputs=[], refusal=""
        )
        options = _core.ModelExportOptions(
            memory=call.memory,
            dtype=None,
            max_shard_bytes=None,
            overwrites=True,
            record=record,
            files={},
            names=_OPTION_NAMES,
        )
        SaveOperation(
            call,
            Tree(weights, Dialect.NATIVE),
            SaveOptions(),
            plan=lambda state, stager: _core.ModelExport(
                call.session, call.store, state, stager, options
            ),
        ).run()
