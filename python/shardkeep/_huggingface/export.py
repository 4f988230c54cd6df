"""The public functions `export` and `async_export`."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardkeep import _core
from shardkeep._adapters.torch import fsdp1
from shardkeep._errors import UnsupportedError, UsageError
from shardkeep._huggingface.find import bare_state, models_in
from shardkeep._runtime.collective import Call, collective
from shardkeep._runtime.paths import PathLike
from shardkeep._runtime.pending_saves import PendingSave
from shardkeep._runtime.reports import SaveReport
from shardkeep._save.operation import SaveOperation, SaveOptions
from shardkeep._storage import StorageOptions
from shardkeep._tools.convert import KEYWORDS, name_of_dtype, shard_bytes
from shardkeep._tree.tree import Dialect, Tree


def export(
    folder: PathLike,
    model: Any,
    *,
    dtype: Any = None,
    tokenizer: Any = None,
    max_shard_size: int | str | None = None,
    force: bool = False,
    group: Any = None,
    timeout: float = _core.DEFAULT_TIMEOUT,
    memory: int = _core.DEFAULT_MEMORY,
    storage_options: StorageOptions = None,
) -> SaveReport:
    """Writes the folder that the model's save_pretrained would, straight from its shards.

    All ranks of the group call it together. When it returns, the folder is whole and durable.

    Args:
        folder: A directory or a URL. If each host has its own directory, rank 0's gets the model.
        model: A transformers model, however it is sharded or wrapped. Of a peft model, the active
            adapter is written.
        dtype: For floating-point tensors, as a name or as torch's dtype. By default, their own.
        tokenizer: A tokenizer or a processor, whose files go into the folder too.
        max_shard_size: The most that one file holds, in bytes or as "2GB". By default, 5GB.
        force: Replace an earlier export, once the new one is whole.

    The others are as for `save`.

    Raises:
        CheckpointError: On every rank. Nothing in the folder then looks like the whole new model.
    """
    with collective(
        "export", folder, group, timeout, memory, storage_options, progress=None
    ) as call:
        operation = ExportRequest(model, dtype, tokenizer, max_shard_size, force).plan(call)
        operation.run()
    return operation.report


def async_export(
    folder: PathLike,
    model: Any,
    *,
    dtype: Any = None,
    tokenizer: Any = None,
    max_shard_size: int | str | None = None,
    force: bool = False,
    group: Any = None,
    timeout: float = _core.DEFAULT_TIMEOUT,
    memory: int = _core.DEFAULT_MEMORY,
    storage_options: StorageOptions = None,
) -> PendingSave[SaveReport]:
    """As `export`, but returns a Future as soon as it has copied this rank's part of the model.

    It takes its turn among background saves, and fails as `async_save` does.
    """
    with collective("export", folder, group, timeout, memory, storage_options) as call:
        return (
            ExportRequest(model, dtype, tokenizer, max_shard_size, force).plan(call).in_background()
        )


@dataclass
class ExportRequest:
    """The arguments of one export, unchecked."""

    module: Any
    dtype: Any = None
    tokenizer: Any = None
    max_shard_size: int | str | None = None
    force: bool = False

    def plan(self, call: Call) -> SaveOperation:
        """Collective."""
        call.session.enter("collecting the state")
        model = self._model()
        from shardkeep._huggingface.record import describe_folder

        if self.tokenizer is not None and not hasattr(self.tokenizer, "save_pretrained"):
            kind = type(self.tokenizer).__name__
            raise UsageError(f"tokenizer= must be a tokenizer or a processor, not a {kind}")
        has_tokenizer = self.tokenizer is not None and call.session.rank == 0
        state = self._state()
        folder = describe_folder(model, state, others=[self.tokenizer] if has_tokenizer else [])
        options = _core.ModelExportOptions(
            memory=call.memory,
            dtype=name_of_dtype(self.dtype),
            max_shard_bytes=shard_bytes(self.max_shard_size),
            overwrites=bool(self.force),
            record=folder._replace(files={}).note(),
            files=folder.files,
            names=KEYWORDS,
        )
        return SaveOperation(
            call,
            Tree({name: state[name] for name in folder.needed}, Dialect.NATIVE),
            SaveOptions(),
            plan=lambda state, stager: _core.ModelExport(
                call.session, call.store, state, stager, options
            ),
        )

    def _model(self) -> Any:
        is_module = isinstance(self.module, getattr(sys.modules.get("torch.nn"), "Module", ()))
        found = models_in(self.module) if is_module else []
        if [within for within, _ in found] != [""]:
            hint = f"pass its '{found[0][0]}'" if found else "use save, and then convert"
            raise UsageError(
                f"it takes a model of transformers 5 or of peft, not a "
                f"{type(self.module).__name__}; {hint}"
            )
        model = found[0][1]
        if getattr(model, "hf_quantizer", None) is not None and not hasattr(model, "peft_config"):
            raise UnsupportedError("the model is quantized; use its save_pretrained")
        return model

    def _state(self) -> Mapping[str, Any]:
        is_flat = fsdp1.is_fsdp1(self.module)
        state = fsdp1.stand_ins(self.module, [])[0] if is_flat else self.module.state_dict()
        return bare_state(state, within="")[0]
