"""Asks transformers what `from_pretrained` would make of an export. The core decides what follows.

The trial runs in a process of its own, because `from_pretrained` patches torch, draws random
numbers and logs, and the caller may be a training job. It loads tensors that have only shapes onto
the meta device, so no weights take memory. It uses no network and no code from the model's folder.
"""

import contextlib
import importlib.util
import inspect
import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from shardkeep import _core
from shardkeep._errors import CheckpointError, TimedOutError

Shapes = Mapping[str, Sequence[int]]

_LONGEST_WAIT = 3600.0  # seconds


@dataclass
class Fit:
    """How the tensors fit one model class. The fields are those of the core's ModelFit."""

    architecture: str
    missing: Sequence[str] = ()
    unused: Sequence[str] = ()
    mismatched: Shapes = field(default_factory=dict)
    error: str = ""
    ties: Sequence[tuple[str, str]] = ()
    computes_with_tie_flag: bool = False


@dataclass
class TrialResult:
    """What transformers has answered. The fields are those of the core's TrialResult."""

    skip_reason: str = ""
    is_first_named: bool = False
    fits: Sequence[Fit] = ()


def run_trial(config: str, tensors: Shapes, *, timeout: float) -> _core.TrialResult:
    """The trial as the core calls it, with the text of config.json and the shapes to export."""
    result = try_in_new_process(config, tensors, timeout=timeout)
    fits = [_core.ModelFit(**asdict(fit)) for fit in result.fits]
    return _core.TrialResult(result.skip_reason, result.is_first_named, fits)


def try_in_new_process(config: str, tensors: Shapes, *, timeout: float) -> TrialResult:
    """Runs `try_here` in a child process, with this process's packages."""
    for package in ("transformers", "torch"):
        if importlib.util.find_spec(package) is None:
            return TrialResult(f"{package} is not installed")
    # The working directory may be a model's folder, whose Python files must not be imported. It
    # stays on the path only if shardkeep itself was imported from there.
    is_home = Path(__file__).resolve().parents[2] == Path.cwd()
    paths = [path for path in sys.path if is_home or os.path.abspath(path) != os.getcwd()]
    start = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as trial; trial.answer()"
    try:
        done = subprocess.run(
            [sys.executable, "-c", start, *paths],
            input=json.dumps([config, tensors]).encode(),
            capture_output=True,
            timeout=min(timeout, _LONGEST_WAIT),
            env=os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""},
        )
    except OSError as error:  # an embedded Python has no program to start
        return TrialResult(f"no process could be started for it ({_summary(error)})")
    except subprocess.TimeoutExpired:
        raise TimedOutError("transformers did not finish its check before the timeout") from None
    if done.returncode != 0:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise CheckpointError(
            f"the process in which transformers checks the export ended with status "
            f"{done.returncode} ({last_words}); repair or remove that package, and try again"
        )
    fields = json.loads(done.stdout.splitlines()[-1])
    return TrialResult(**fields | {"fits": [Fit(**fit) for fit in fields["fits"]]})


def answer() -> None:
    """The child's side: one question on stdin, and the result as the last line of stdout."""
    print(f"\n{json.dumps(asdict(try_here(*json.load(sys.stdin))))}", flush=True)
    os._exit(0)  # to unload torch would take another second


def try_here(config_text: str, tensors: Shapes) -> TrialResult:
    """Loads the tensors into the class that the config names, and into others if they misfit."""
    try:
        import transformers

        if int(transformers.__version__.partition(".")[0]) < 5:
            return TrialResult("transformers is older than version 5")
        fields = json.loads(config_text)
        if fields.get("model_type") not in transformers.CONFIG_MAPPING:
            return TrialResult("transformers does not know this model_type")
        named = [getattr(transformers, name, None) for name in fields.get("architectures") or ()]
        if named and named[0] is None:
            return TrialResult("transformers does not know this architecture")
        fits = [_fit(model_class, config_text, tensors) for model_class in named[:1]]
        if not fits or fits[0].missing or fits[0].unused:
            fits += _fit_others(fields["model_type"], named[:1], config_text, tensors)
    except Exception as error:  # a model's constructor may raise anything
        return TrialResult(f"transformers cannot build the model ({_summary(error)})")
    skip_reason = "" if fits else "transformers has no class for this config"
    return TrialResult(skip_reason, is_first_named=bool(named), fits=fits)


def _fit_others(model_type: str, tried: list[Any], config_text: str, tensors: Shapes) -> list[Fit]:
    """The fits of all classes that an AutoModel would choose for this type of model."""
    import transformers
    from transformers.models.auto import modeling_auto

    names: set[str] = set()
    for title, mapping in vars(modeling_auto).items():
        if title.startswith("MODEL_") and title.endswith("_MAPPING_NAMES"):
            found = mapping.get(model_type, ())
            names.update([found] if isinstance(found, str) else found)
    fits = []
    for name in sorted(names - {model_class.__name__ for model_class in tried}):
        with contextlib.suppress(Exception):  # not every class can be built from every config
            fits.append(_fit(getattr(transformers, name), config_text, tensors))
    return fits


def _fit(model_class: Any, config_text: str, tensors: Shapes) -> Fit:
    """How the tensors fit one class. Raises if no tensors could be loaded with this config."""
    import torch

    def new_config() -> Any:
        return model_class.config_class.from_dict(json.loads(config_text))

    state = {name: torch.empty(tuple(shape), device="meta") for name, shape in tensors.items()}
    try:
        model, report = _load(model_class, new_config(), state)
    except Exception as error:
        with torch.device("meta"):
            own_state = model_class(new_config()).state_dict()
        _load(model_class, new_config(), own_state)  # if this works, the tensors are at fault
        return Fit(model_class.__name__, error=_summary(error))
    return Fit(
        model_class.__name__,
        missing=sorted(report["missing_keys"]),
        unused=sorted(report["unexpected_keys"]),
        mismatched={name: list(expected) for name, _, expected in report["mismatched_keys"]},
        ties=list(model.get_expanded_tied_weights_keys(all_submodels=True).items()),
        computes_with_tie_flag=_computes_with_tie_flag(model),
    )


def _load(model_class: Any, config: Any, state: dict[str, Any]) -> Any:
    """Calls `from_pretrained` on the meta device, and returns the model and its loading info."""
    from unittest import mock

    import torch

    # transformers' check of `device_map` is skipped: it only insists on the accelerate package,
    # which a single device does not need.
    check = "transformers.modeling_utils.check_and_set_device_map"
    with mock.patch(check, lambda device_map: device_map, create=True):
        return model_class.from_pretrained(
            None,
            config=config,
            state_dict=state,
            device_map={"": torch.device("meta")},
            attn_implementation="eager",
            use_kernels=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )


def _computes_with_tie_flag(model: Any) -> bool:
    """Whether a forward pass reads tie_word_embeddings, or the field that T5 derives from it."""
    for module_class in {type(module) for module in model.modules()}:
        try:
            source = inspect.getsource(module_class.forward)
        except (OSError, TypeError):
            return True  # it cannot be ruled out
        if "tie_word_embeddings" in source or "scale_decoder_outputs" in source:
            return True
    return False


def _summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"
