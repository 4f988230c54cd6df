"""Loads a transformers model as from_pretrained would, but into the shards that it already has."""

import functools
import json
import re
import weakref
from collections.abc import Collection, Mapping
from typing import Any

import torch

from shardkeep import _core
from shardkeep._adapters.torch.layouts import is_meta
from shardkeep._adapters.torch.tensors import dtype_name
from shardkeep._errors import MismatchError
from shardkeep._huggingface import adapters, computed
from shardkeep._huggingface.find import bare_state, has_adapter
from shardkeep._huggingface.outline import Outline
from shardkeep._huggingface.rules import FolderRules, forget_quantization, kept_in_float32
from shardkeep._huggingface.ties import Ties
from shardkeep._load.meta import fsdp_parameters
from shardkeep._runtime.collective import Call

_Tensors = dict[str, _core.MappedTensor]

_MODEL_TYPE = re.compile(rb'"model_type"\s*:\s*"([^"]+)"')
# The settings for generation that each model has got from a folder, and so are not its own.
_taken_settings: "weakref.WeakKeyDictionary[Any, dict[str, Any]]" = weakref.WeakKeyDictionary()


class ModelLoad:
    """What one load does for one model. ModuleLoads calls the public methods in order.

    A model's folder goes through transformers' rules. Any other checkpoint has the keys that the
    model has in memory, and only a model on the meta device then needs anything.

    Args:
        prefix: The dotted name of the module in the state, with a final dot unless it is empty.
        within: The dotted name of the model within that module.
        state: The module's state dict.

    Attributes:
        optional_keys: The dotted names in the state that the checkpoint need not have.
    """

    def __init__(
        self,
        call: Call,
        checkpoint: _core.Checkpoint,
        model: Any,
        prefix: str,
        within: str,
        state: Mapping[str, Any],
    ) -> None:
        self._call, self._checkpoint, self._model = call, checkpoint, model
        self._state, keys = bare_state(state, within)
        self._keys = {name: prefix + key for name, key in keys.items()}
        self._saved_prefix = f"{prefix}{within}." if within else prefix
        self._is_on_meta = any(map(is_meta, self._state.values()))
        self._rules: FolderRules | None = None
        self._ties: Ties | None = None
        self._other_types: list[str] = []
        self._generation_config = b""
        self._seed = 0
        self._is_pipeline = False
        self._computed: computed.Computed = []
        self.optional_keys: set[str] = set()

    @functools.cached_property
    def _outline(self) -> Outline:
        return Outline(self._model, self._state)

    @property
    def has_changed_ties(self) -> bool:
        return self._ties is not None and self._ties.has_changed

    def map_checkpoint(self, *, is_exact: bool) -> None:
        """Collective. Gives the tensors of a model's or an adapter's folder the model's keys.

        `is_exact` says that the caller expects the folder to be of just this model.
        """
        session, checkpoint = self._call.session, self._checkpoint
        config = checkpoint.read_model_config(session, "config.json")
        if not config and not (checkpoint.is_model_weights and has_adapter(self._model)):
            return
        tensors = dict(checkpoint.mappable_tensors())
        start = self._saved_prefix
        saved = {n.removeprefix(start): t for n, t in tensors.items() if n.startswith(start)}
        mapped = self._map_adapter(saved) if has_adapter(self._model) else None
        if mapped is not None:
            adapters.require_same_scaling(
                self._model, checkpoint.read_model_config(session, "adapter_config.json")
            )
        elif config and saved:
            mapped = self._map_model(saved)
            self._generation_config = checkpoint.read_model_config(
                session, "generation_config.json"
            )
            if is_exact and not checkpoint.path.endswith((b".safetensors", b".bin", b".json")):
                self._note_other_types(config)
        if mapped is not None:
            others = [(name, one) for name, one in tensors.items() if not name.startswith(start)]
            checkpoint.replace_tensors(others + [(start + n, t) for n, t in mapped.items()])

    def float32_tensors(self) -> dict[int, torch.dtype]:
        """By id, the meta tensors that from_pretrained would keep in float32."""
        if not self._is_on_meta or self._rules is None:
            return {}
        return {
            id(self._outline.slots[key][0].tensor): torch.float32 for key in self._float32_keys()
        }

    def require_same_architecture(self) -> None:
        """Raises if the folder is of another kind of model, although its tensors fit."""
        if self._other_types:
            raise MismatchError(
                f"the folder's model_type is '{self._other_types[0]}', but this model's is "
                f"'{self._outline.model.config.model_type}'; to take its weights all the same, "
                "pass the path of their file or index",
                key="model_type",
            )

    def compute_tensors(self, lacking: Collection[int]) -> list[Any]:
        """Computes the tensors that no checkpoint has, and returns the live ones they are for.

        `lacking` has the ids of the tensors from the meta device that the load does not fill.
        """
        is_folder = self._rules is not None
        if not lacking and not is_folder:
            return []
        keys = []
        for key, (slot, *_) in self._outline.slots.items():
            is_buffer = slot.attribute in slot.module._non_persistent_buffers_set
            is_lacking = id(slot.tensor) in lacking
            # After to_empty(), nothing tells that a buffer has no values.
            if (is_buffer and is_folder) or (is_lacking and (is_buffer or is_folder)):
                keys.append(key)
        self._computed = computed.compute(
            self._outline, keys, lacking if is_folder else (), self._seed
        )
        return [tensor for tensor, _ in self._computed]

    def finish(self) -> None:
        computed.fill(self._computed)
        if self._rules is None or self._ties is None:
            return
        self._ties.finish()
        model = self._outline.live_model
        model._weight_conversions = self._rules.used
        forget_quantization(model, model.config)
        if self._generation_config and model.can_generate():
            self._take_generation_config(model)

    def undo(self) -> None:
        if self._ties is not None:
            self._ties.undo()

    def _map_adapter(self, saved: _Tensors) -> _Tensors | None:
        """None unless the tensors are those of an adapter's folder."""
        tensors = {n: torch.empty(t.shape, device="meta") for n, t in self._state.items()}
        names = {id(tensor): name for name, tensor in tensors.items()}

        def chosen(with_embeddings: bool) -> dict[str, str]:
            found = adapters.adapter_tensors(self._model, tensors, with_embeddings=with_embeddings)
            return {key: names[id(one)] for key, one in found.items() if id(one) in names}

        if not any(key.startswith("base_model.") and key not in self._state for key in saved):
            return None
        required = chosen(with_embeddings=False)
        if required.keys().isdisjoint(saved.keys() - self._state.keys()):
            return None
        known = chosen(with_embeddings=True)
        self.optional_keys = {self._keys[n] for n in self._state.keys() - required.values()}
        return {
            known.get(key, key): tensor.read_as(dtype_name(self._state[known[key]].dtype))
            if key in known and "float" in tensor.dtype
            else tensor
            for key, tensor in saved.items()
        }

    def _map_model(self, saved: _Tensors) -> _Tensors:
        outline = self._outline
        wanted = self._keys_of_all_ranks()
        if getattr(outline.model, "hf_quantizer", None) is None:
            for tensor in saved.values():
                self._checkpoint.require_no_quantized(tensor)
        self._rules = FolderRules(outline.model, wanted)
        tensors = self._rules.apply(saved)
        self._ties = Ties(outline, self._call.warn)
        self._ties.resolve(
            tensors,
            functools.partial(
                self._checkpoint.are_equal, self._call.session, memory=self._call.memory
            ),
        )
        optional = self._rules.may_be_missing(wanted)
        own = {
            slot.name
            for key, slots in outline.slots.items()
            if key not in optional
            for slot in slots
        }
        if has_adapter(self._model) and not tensors.keys().isdisjoint(wanted):
            adapters.require_plain_lora(self._model)
        is_tensor = {name for name, one in self._state.items() if hasattr(one, "shape")}
        self.optional_keys = {self._keys[name] for name in is_tensor - own}
        return self._under_live_names(tensors)

    def _under_live_names(self, tensors: _Tensors) -> _Tensors:
        """The tensors under the names that the live model has for them, each tied one just once."""
        renamed: _Tensors = {}
        filled: set[tuple[int, int]] = set()
        for key, tensor in tensors.items():
            for slot in self._outline.slots.get(key, ()):
                # All ranks must show the same tensors. Only a pipeline's differ in their ties.
                if (id(slot.tensor), id(tensor)) not in filled or self._is_pipeline:
                    renamed[slot.name] = tensor
                filled.add((id(slot.tensor), id(tensor)))
            if key not in self._outline.slots:
                renamed[key] = tensor
        return renamed

    def _keys_of_all_ranks(self) -> dict[str, torch.Tensor]:
        """Collective. A meta tensor for each key of the model, and one seed for all ranks."""
        float32 = set(self._float32_keys()) if self._is_on_meta else set()
        own = {
            key: [list(one.shape), "float32" if key in float32 else dtype_name(one.dtype)]
            for key, one in self._outline.model.state_dict().items()
            if isinstance(one, torch.Tensor)
        }
        session = self._call.session
        stages = session.distinct(json.dumps(own))
        self._is_pipeline = len(stages) > 1
        self._seed = int(session.distinct(str(torch.initial_seed()))[0])
        return {
            key: torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
            for stage in stages
            for key, (shape, dtype) in json.loads(stage).items()
        }

    def _float32_keys(self) -> list[str]:
        model, managed = self._outline.model, fsdp_parameters(self._model)
        keys = [
            key
            for key, (slot, *_) in self._outline.slots.items()
            if slot.name in self._state
            and slot.tensor.is_floating_point()
            and id(slot.tensor) not in managed
        ]
        return kept_in_float32(model, model.dtype, keys)

    def _note_other_types(self, config: bytes) -> None:
        types = [found.decode(errors="replace") for found in _MODEL_TYPE.findall(config)]
        if self._outline.model.config.model_type not in ("", *types):
            self._other_types = types

    def _take_generation_config(self, model: Any) -> None:
        """Gives the model the folder's settings for generation, unless it has some of its own."""
        kind = type(model.generation_config)
        default = kind.from_model_config(model.config).to_diff_dict()
        if model.generation_config.to_diff_dict() in (default, _taken_settings.get(model)):
            model.generation_config = kind.from_dict(json.loads(self._generation_config))
            _taken_settings[model] = model.generation_config.to_diff_dict()
