"""Makes the record of a model: what the core needs to write the folder of its save_pretrained.

core/tools/convert/model_record.h describes the record. Nothing here changes the model.
"""

import copy
import tempfile
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import dynamic_module_utils, modeling_utils

from shardkeep import _core
from shardkeep._adapters.torch.tensors import dtype_name
from shardkeep._errors import UnsupportedError, explain
from shardkeep._huggingface import adapters, rules
from shardkeep._huggingface.find import bare_state, has_adapter
from shardkeep._huggingface.outline import Outline
from shardkeep._huggingface.tracing import Traced

# For each model that was saved: what its note depends on, and that note.
_notes: "weakref.WeakKeyDictionary[Any, tuple[Any, str]]" = weakref.WeakKeyDictionary()


class Folder(NamedTuple):
    """A model's folder, with no data.

    Attributes:
        files: The config and the like, by name.
        inputs: The model's tensors in memory.
        outputs: The folder's tensors, made of those.
        needed: The names of the inputs that an export has to be given.
    """

    is_adapter: bool
    files: dict[str, bytes]
    inputs: list[_core.RecordedInput]
    outputs: list[tuple[str, _core.MappedTensor]]
    needed: list[str]

    def note(self, within: str = "", refusal: str = "") -> str:
        """The record. Of the files it has only the configs, and no code."""
        return _core.model_record(
            within=within,
            is_adapter=self.is_adapter,
            files={
                name: text.decode() for name, text in self.files.items() if name.endswith(".json")
            },
            inputs=self.inputs,
            outputs=self.outputs,
            refusal=refusal,
        )


def note_for_save(within: str, model: Any, module_state: Mapping[str, Any]) -> str:
    """The record of a model that is being saved. It is made anew only if the model has changed."""
    state, _ = bare_state({str(key): one for key, one in module_state.items()}, within)
    signature = (
        within,
        [
            (name, getattr(one, "shape", None), getattr(one, "dtype", None))
            for name, one in state.items()
        ],
        [repr(getattr(model, name, None)) for name in ("generation_config", "peft_config")],
        repr(vars(model.config)),
        repr(getattr(model, "_weight_conversions", None)),
        len(list(model.parameters())),  # which changes with the ties
    )
    if model not in _notes or _notes[model][0] != signature:
        try:
            note = describe_folder(model, state).note(within)
        except Exception as error:  # the checkpoint is whole without it, so only an export may fail
            note = Folder(False, {}, [], [], []).note(within, refusal=explain(error))
        _notes[model] = signature, note
    return _notes[model][1]


def describe_folder(model: Any, state: Mapping[str, Any], others: Iterable[Any] = ()) -> Folder:
    """The folder of a model with this state dict. `others` add their save_pretrained's files."""
    outline = Outline(model, state)
    state = {name: one for name, one in state.items() if isinstance(one, torch.Tensor)}
    traced = {
        name: Traced(
            _core.MappedTensor.stored(position, list(one.size()), dtype_name(one.dtype), name),
            one.dtype,
        )
        for position, (name, one) in enumerate(state.items())
    }
    is_adapter = has_adapter(model)
    ties = {} if is_adapter else _dropped_ties(outline)
    try:
        if is_adapter:
            made = adapters.adapter_tensors(model, traced)
        else:
            unsaved = {*ties, *(outline.model._keys_to_ignore_on_save or ())}
            made = rules.to_folder(
                outline.model, {n: t for n, t in traced.items() if n not in unsaved}
            )
    except UnsupportedError as error:
        raise UnsupportedError(
            f"the folder of this {type(outline.model).__name__} has to be computed: {error}; use "
            "its save_pretrained"
        ) from error
    if computed := [name for name, one in made.items() if not isinstance(one, Traced)]:
        raise UnsupportedError(
            f"'{computed[0]}' has to be computed; use the model's save_pretrained", key=computed[0]
        )
    used = {one.mapped.label for one in made.values()}
    return Folder(
        is_adapter=is_adapter,
        files=_files(model, outline, others),
        inputs=_inputs(outline, state, ties),
        outputs=[(name, one.mapped) for name, one in made.items()],
        needed=[name for name in state if name in used or not is_adapter],
    )


def _dropped_ties(outline: Outline) -> dict[str, str]:
    """Each tied name that save_pretrained leaves out, with the one that it keeps."""
    state = outline.model.state_dict(keep_vars=True)
    kept = modeling_utils.remove_tied_weights_from_state_dict(dict(state), outline.model)
    first_names = {id(state[name]): name for name in reversed(kept)}
    return {name: first_names[id(one)] for name, one in state.items() if name not in kept}


def _inputs(
    outline: Outline, state: Mapping[str, Any], ties: Mapping[str, str]
) -> list[_core.RecordedInput]:
    positions = {name: position for position, name in enumerate(state)}
    float32 = {
        dtype_name(dtype): set(rules.kept_in_float32(outline.model, dtype, state))
        for dtype in (torch.float16, torch.bfloat16)
    }
    return [
        _core.RecordedInput(
            name=name,
            shape=list(tensor.size()),
            tied_to=positions.get(ties.get(name, ""), -1),
            float32_under=[dtype for dtype, names in float32.items() if name in names],
        )
        for name, tensor in state.items()
    ]


def _files(model: Any, outline: Outline, others: Iterable[Any]) -> dict[str, bytes]:
    """The small files that the model's save_pretrained writes, and those of `others`."""
    with tempfile.TemporaryDirectory() as folder:
        if has_adapter(model):
            adapters.write_adapter_config(model, outline.model, folder)
        else:
            _write_configs(outline.model, folder)
        for other in others:
            other.save_pretrained(folder)
        files = (file for file in Path(folder).rglob("*") if file.is_file())
        return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def _write_configs(model: Any, folder: str) -> None:
    config = copy.deepcopy(model.config)
    config.dtype = dtype_name(model.dtype)
    rules.forget_quantization(model, config)
    config.architectures = [type(model).__name__]
    if getattr(model, "_auto_class", None) is not None:
        dynamic_module_utils.custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        copy.deepcopy(model.generation_config).save_pretrained(folder)
