"""Runs transformers' conversion rules, from a folder's tensors to a model's and back."""

import copy
import types
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from transformers import conversion_mapping, core_model_loading

from shardkeep._adapters.torch.tensors import dtype_name
from shardkeep._core import MappedTensor
from shardkeep._errors import MismatchError, UnsupportedError, explain
from shardkeep._huggingface.tracing import Traced


class FolderRules:
    """The rules by which from_pretrained reads a folder into one model.

    Args:
        model: The model's outline.
        wanted: A meta tensor for each of the model's keys, those of other pipeline stages too.
    """

    def __init__(self, model: Any, wanted: dict[str, torch.Tensor]) -> None:
        self._model, self._wanted = model, wanted
        self._rules: list[Any] = conversion_mapping.get_model_conversion_mapping(model)
        kind = core_model_loading.WeightConverter
        self._converters: list[Any] = [one for one in self._rules if isinstance(one, kind)]
        self._renamings: list[Any] = [one for one in self._rules if not isinstance(one, kind)]

    @property
    def used(self) -> list[Any]:
        """The rules that `apply` has needed. save_pretrained undoes just those."""
        return [rule for rule in self._rules if rule.was_used()]

    def apply(self, saved: Mapping[str, MappedTensor]) -> dict[str, MappedTensor]:
        """The folder's tensors under the model's keys, in its shapes and dtypes.

        One that the model has no place for keeps its name, unless transformers ignores it.
        """
        made: dict[str, MappedTensor] = {}
        converters: dict[str, Any] = {}
        strangers: dict[str, str] = {}
        for name in sorted(saved, key=core_model_loading.dot_natural_key):
            key, pattern = self._key_for(name)
            if key not in self._wanted:
                strangers[name] = key
                continue
            tensor = _in_dtype(saved[name], self._wanted[key].dtype)
            if pattern is None:
                _add_once(made, key, tensor)
                continue
            if key not in converters:
                owner = [one for one in self._converters if pattern in one.source_patterns][-1]
                converters[key] = copy.deepcopy(owner)
            traced = Traced(tensor, self._wanted[key].dtype)
            converters[key].add_tensor(key, name, pattern, traced)
        for key, converter in converters.items():
            for output, tensor in self._convert(key, converter).items():
                _add_once(made, output, tensor)
        _, unexpected = self._not_ignored(missing=(), unexpected=strangers.values())
        return {name: saved[name] for name, key in strangers.items() if key in unexpected} | made

    def may_be_missing(self, keys: Iterable[str]) -> set[str]:
        """The keys of the model that transformers does not expect in a folder."""
        keys = set(keys)
        unsaved = keys & set(self._model._keys_to_ignore_on_save or ())
        return unsaved | (keys - self._not_ignored(missing=keys, unexpected=())[0])

    def _key_for(self, name: str) -> tuple[str, str | None]:
        """The key that a saved tensor goes to, and the pattern of the converter that it takes."""
        rename, prefix = core_model_loading.rename_source_key, self._model.base_model_prefix
        key, pattern = rename(name, self._renamings, self._converters, prefix, self._wanted)
        if key not in self._wanted and name in self._wanted:  # it is in the model's layout already
            return rename(name, [], [], prefix, self._wanted)
        return key, pattern

    def _convert(self, key: str, converter: Any) -> dict[str, MappedTensor]:
        sources = converter.layer_targets[key]
        try:
            made = converter.convert(key, model=self._model, config=self._model.config)
        except UnsupportedError as error:
            raise UnsupportedError(
                f"transformers computes '{key}' from '{min(sources)}': {error}; load this model "
                "with from_pretrained",
                key=key,
            ) from error
        except Exception as error:
            raise MismatchError(
                f"'{key}' cannot be made of the folder's {len(sources)} tensors for it, from "
                f"'{min(sources)}' on ({explain(error)}); the folder is incomplete, or of "
                "another model",
                key=key,
            ) from error
        return {
            name: (one[0] if isinstance(one, list) else one).mapped for name, one in made.items()
        }

    def _not_ignored(
        self, *, missing: Iterable[str], unexpected: Iterable[str]
    ) -> tuple[set[str], set[str]]:
        report = types.SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unexpected))
        self._model._adjust_missing_and_unexpected_keys(report)
        return report.missing_keys, report.unexpected_keys


def to_folder(model: Any, tensors: dict[str, Traced]) -> dict[str, Any]:
    """What save_pretrained makes of a model's tensors. `model` is its outline."""
    made: dict[str, Any] = core_model_loading.revert_weight_conversion(model, dict(tensors))
    return made


def kept_in_float32(model: Any, dtype: torch.dtype, keys: Iterable[str]) -> list[str]:
    """The keys that transformers loads as float32 into a model of this dtype."""
    if not (plan := model._get_dtype_plan(dtype)):
        return []
    pattern = core_model_loading.build_glob_alternation(list(plan))[0]
    return [key for key in keys if pattern.search(key)]


def _in_dtype(tensor: MappedTensor, dtype: torch.dtype) -> MappedTensor:
    """The tensor in the model's dtype. Integers and 8-bit floats never become weights unasked."""
    is_weight = tensor.dtype in ("float16", "bfloat16", "float32", "float64")
    fits = dtype.itemsize > 1 and is_weight if dtype.is_floating_point else True
    return tensor.read_as(dtype_name(dtype)) if fits else tensor


def _add_once(made: dict[str, MappedTensor], key: str, tensor: MappedTensor) -> None:
    if made.setdefault(key, tensor) is not tensor:
        raise MismatchError(
            f"both '{made[key].label}' and '{tensor.label}' would fill '{key}'; remove one of them "
            "with layout_map=",
            key=key,
        )


def forget_quantization(model: Any, config: Any) -> None:
    """Takes the quantization out of a config that came from a folder, if the model is plain."""
    if getattr(model, "hf_quantizer", None) is None:
        vars(config).pop("quantization_config", None)
