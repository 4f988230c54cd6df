"""transformers' Trainer on shardkeep.

The Trainer has no place to plug a checkpointer in, so `attach` puts a class with overrides in front
of the trainer's own. Under the root, a Manager keeps the run in steps/step-N. Beside that,
checkpoint-N has the model of each step as save_pretrained would write it.
"""

import dataclasses
import inspect
import json
import os
import re
import signal
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_callback import ExportableState

from shardkeep._adapters.torch import fsdp1
from shardkeep._core import DEFAULT_MEMORY, DEFAULT_TIMEOUT
from shardkeep._errors import ConflictError, NotFoundError, UnsupportedError, UsageError
from shardkeep._huggingface.export import ExportRequest
from shardkeep._huggingface.find import models_in
from shardkeep._load.api import load
from shardkeep._manager.api import Manager
from shardkeep._runtime.collective import Access, collective, warn
from shardkeep._runtime.paths import PathLike, is_url, locate
from shardkeep._runtime.pending_saves import PendingSave
from shardkeep._tools.toolbox import Toolbox, read_report
from shardkeep._trainers.chores import Chores
from shardkeep._tree.markers import PerRank

_STEPS = "steps"
_STATE_FILE = "trainer_state.json"
_STEP_PATH = re.compile(rf"(?P<root>.*?)/?(checkpoint|{_STEPS}/step)-(?P<step>\d+)/*")
# A Manager's `every` that no run reaches, as the Trainer decides when a step is due.
_NEVER = 10**17
_CALL_OPTIONS = ("group", "timeout", "memory", "storage_options")


def attach_to_transformers(trainer: Any, root: PathLike | None, options: Mapping[str, Any]) -> None:
    if isinstance(trainer, _Overrides):
        raise UsageError("this trainer is attached already")
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_xla_enabled:
        raise UnsupportedError("attach does not know a Trainer under DeepSpeed or XLA's FSDP")
    if trainer.args.push_to_hub and trainer.args.hub_strategy != "end":
        raise UnsupportedError(
            'a checkpoint that is saved in the background cannot be pushed; set hub_strategy="end"'
        )
    if unknown := options.keys() - {"folders", *inspect.signature(Manager).parameters}:
        raise UsageError(f"with transformers, attach takes no {min(unknown)}=")
    kind = type(trainer)
    trainer.__class__ = type(kind.__name__, (_Overrides, kind), {"__module__": kind.__module__})
    trainer._shardkeep = _Run(trainer, os.fsdecode(root or trainer.args.output_dir), dict(options))
    trainer.add_callback(_PreemptionCheck(trainer._shardkeep))


class _Run:
    """The checkpoints of one trainer. `manager` is set while it trains."""

    def __init__(self, trainer: Any, root: str, options: dict[str, Any]) -> None:
        self._trainer, self.root = trainer, root.rstrip("/") or "/"
        is_exportable = [within for within, _ in models_in(trainer.model)] == [""]
        self._writes_folders = options.pop("folders", True) and is_exportable
        self._toolbox = Toolbox(storage_options=options.get("storage_options"))
        self._options = options
        self._call_options = {name: options[name] for name in _CALL_OPTIONS if name in options}
        self._chores = Chores()
        # The steps that may have a folder.
        self._published: set[int] = set()
        self.manager: Manager | None = None
        # The root and the step that training resumes from, while it does.
        self.origin: tuple[str, int] | None = None

    def open(self) -> Manager:
        args = self._trainer.args
        defaults: dict[str, Any] = {"every": _NEVER, "keep": args.save_total_limit or None}
        if args.metric_for_best_model is not None:
            defaults["best"] = "max" if args.greater_is_better else "min"
            defaults["keep_best"] = 1 if (defaults | self._options)["keep"] else 0
        self.manager = Manager(f"{self.root}/{_STEPS}", **defaults | self._options)
        self._published = set(self.manager.steps())
        return self.manager

    def find_origin(self, resume: Any) -> Any:
        """Sets `origin` if `resume_from_checkpoint` stands for a step. Otherwise returns what the
        Trainer is to resume from by itself."""
        assert self.manager is not None
        latest, self.origin = self.manager.latest_step(), None
        if not resume:
            if latest is not None:
                raise UsageError(
                    f"{self.root} has a run at step {latest} already; pass "
                    "resume_from_checkpoint=True to go on with it, or choose another directory"
                )
            return None
        if resume is True:
            folders = _numbered_folders(self._trainer.args.output_dir)
            own = max((step for step in folders if _is_trainers_own(folders[step])), default=None)
            if own is not None and (latest is None or own > latest):
                return folders[own]
            if latest is None:
                warn(f"{self.root} has no checkpoint to resume from, so training starts afresh")
            self.origin = None if latest is None else (self.root, latest)
            return None
        path = os.fsdecode(resume)
        if _is_trainers_own(path):
            return path
        if not (found := _STEP_PATH.fullmatch(path)):
            raise NotFoundError(f"{path} has no training state; pass a checkpoint-N of a run")
        if not is_url(path) and not os.path.isdir(os.path.join(found["root"], _STEPS)):
            raise NotFoundError(
                f"{path} has at most a model; the rest of its step is in the directory "
                f"'{_STEPS}' beside it, so copy the two together"
            )
        self.origin = found["root"] or ".", int(found["step"])
        # Scripts pass the highest folder, which a kill may have left without its step.
        is_gone = self._is_this_run(self.origin[0]) and self.origin[1] not in self.manager.steps()
        if is_gone and self.origin[1] == max(_numbered_folders(self.root), default=None):
            warn(f"step {self.origin[1]} is not whole, so training resumes from step {latest or 0}")
            self.origin = None if latest is None else (self.root, latest)
        return None

    def require_no_later_checkpoint(self, resume: Any) -> None:
        """Raises if the Trainer's own checkpoints go beyond the step that training starts from.

        They would be in the way of this run's folders, and a later resume would take them.
        """
        start = 0 if self.origin is None else self.origin[1]
        if resume is not None:
            start = json.loads(Path(resume, _STATE_FILE).read_bytes())["global_step"]
        for step, folder in sorted(_numbered_folders(self._trainer.args.output_dir).items()):
            if step > start and _is_trainers_own(folder):
                raise ConflictError(
                    f"training would start after step {start}, but {folder} is a later checkpoint; "
                    "pass resume_from_checkpoint=True, move that away, or choose another directory"
                )

    def write_resume_files(self, folder: str) -> None:
        """Writes the small files that the Trainer reads by itself as it resumes."""
        files = self._load(
            {"trainer": None, "folders": None, "random": PerRank(None)}, per_rank="skip"
        )
        if self.origin is not None and self._is_this_run(self.origin[0]):
            self._published.update(json.loads(files["folders"]))
        Path(folder, _STATE_FILE).write_text(files["trainer"], encoding="utf-8")
        for name, contents in (files["random"].value or {}).items():
            Path(folder, os.path.basename(name)).write_bytes(contents)

    def restore(self) -> None:
        """Loads the model, and all that trains it."""
        state = self._load(self._objects(), is_final=True)
        if fsdp1.is_fsdp1(self._trainer.model):
            moments = [state["optimizer"]] if "optimizer" in state else []
            optimizers = [self._optimizer()] if moments else []
            fsdp1.set_state(self._trainer.model, optimizers, state["model"], moments)
        if self.origin is not None and self._is_this_run(self.origin[0]):
            self._publish(self.origin[1], after=None)

    def load_best(self) -> None:
        model, step = self._trainer.model, self._trainer.state.best_global_step
        is_flat = fsdp1.is_fsdp1(model)
        into = {"model": fsdp1.get_state(model, [])[0] if is_flat else model}
        load(f"{self.root}/{_STEPS}", into, step=step, **self._call_options)
        if is_flat:
            fsdp1.set_state(model, [], into["model"], [])

    def note_best(self) -> None:
        """Names the best step's folder in the Trainer's state, as the Trainer's own save does."""
        state = self._trainer.state
        if state.best_global_step in self._published:
            state.best_model_checkpoint = self._folder(state.best_global_step)

    def save(self) -> None:
        """Starts the step's save. After a signal it waits for that, and ends the process."""
        assert self.manager is not None
        trainer, step = self._trainer, self._trainer.state.global_step
        self._chores.wait()
        self._published.add(step)
        self.note_best()
        state = self._objects() | {"random": PerRank(self._random_files())}
        if trainer.is_world_process_zero():  # each rank logs its own times
            state["trainer"] = self._trainer_state()
            # So that a resumed job deletes the folders that a kill has left.
            state["folders"] = json.dumps(sorted(self._published))
        is_best = trainer.state.best_global_step == step
        saving = self.manager.save(
            step, state, metric=trainer.state.best_metric if is_best else None, force=True
        )
        assert saving is not None
        if trainer.is_world_process_zero() and not is_url(self.root):  # callbacks write into it
            os.makedirs(self._folder(step), exist_ok=True)
        self._publish(step, after=saving)
        self._chores.add(self._remove_old_folders)
        if self.manager.should_stop:
            self.wait()
            # To return would let the script go on as if training were complete.
            raise SystemExit(128 + signal.SIGTERM)

    def wait(self) -> None:
        assert self.manager is not None
        self.manager.wait()
        self._chores.wait()
        self._remove_old_folders()  # the manager deletes a step some time after the next is whole

    def _is_this_run(self, root: str) -> bool:
        return locate(root).resolved == locate(self.root).resolved

    def _folder(self, step: int) -> str:
        return f"{self.root}/checkpoint-{step}"

    def _optimizer(self) -> Any:
        """The optimizer within accelerate's wrapper."""
        return getattr(self._trainer.optimizer, "optimizer", self._trainer.optimizer)

    def _objects(self) -> dict[str, Any]:
        trainer = self._trainer
        objects = {"model": trainer.model}
        if not trainer.args.save_only_model:
            objects |= {"optimizer": self._optimizer(), "scheduler": trainer.lr_scheduler}
            if (scaler := getattr(trainer.accelerator, "scaler", None)) is not None:
                objects["scaler"] = scaler
        if fsdp1.is_fsdp1(trainer.model):
            optimizers = [objects["optimizer"]] if "optimizer" in objects else []
            objects["model"], moments = fsdp1.get_state(trainer.model, optimizers)
            if moments:
                objects["optimizer"] = moments[0]
        return objects

    def _load(self, into: Any, *, is_final: bool = False, **options: Any) -> Any:
        """Loads from the origin. After the final load of its own step, a run goes on from it."""
        assert self.origin is not None
        assert self.manager is not None
        root, step = self.origin
        if is_final and self._is_this_run(root):
            if (restored := self.manager.restore(into, step=step, **options)) is None:
                raise NotFoundError(f"{root} has no step {step}")
            return restored.state
        return load(f"{root}/{_STEPS}", into, step=step, **self._call_options, **options)

    def _random_files(self) -> dict[str, bytes]:
        """The file in which the Trainer keeps this rank's random generators, for any device."""
        with tempfile.TemporaryDirectory() as folder:
            self._trainer._save_rng_state(folder)
            return {file.name: file.read_bytes() for file in Path(folder).iterdir()}

    def _trainer_state(self) -> str:
        """The text of trainer_state.json, with the callbacks' state as it is now."""
        trainer = self._trainer
        by_class: dict[str, list[Any]] = {}
        for one in (*trainer.callback_handler.callbacks, trainer.control):
            if isinstance(one, ExportableState):
                by_class.setdefault(type(one).__name__, []).append(one.state())
        trainer.state.stateful_callbacks = {
            name: states if len(states) > 1 else states[0] for name, states in by_class.items()
        }
        return json.dumps(dataclasses.asdict(trainer.state), indent=2, sort_keys=True) + "\n"

    def _publish(self, step: int, after: PendingSave[Any] | None) -> None:
        """Starts the step's folder, which appears only once the save `after` is committed.

        Without a save, it only makes up for a folder that a kill has left unfinished.
        """
        trainer, folder = self._trainer, self._folder(step)
        if not self._writes_folders:
            return
        tokenizer = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
        request = ExportRequest(trainer.model, tokenizer=tokenizer, force=True)
        options: dict[str, Any] = {
            "group": None,
            "timeout": DEFAULT_TIMEOUT,
            "memory": DEFAULT_MEMORY,
        }
        # Training would stall if this call waited for the step's save, as calls usually do.
        options |= self._call_options | {"access": Access.LOOKS}
        with collective("export", folder, **options) as call:
            is_missing = False
            if call.session.rank == 0 and not _is_trainers_own(folder):
                with self._toolbox.working("tidy", folder) as tools:
                    is_missing = tools.clear_unfinished_export(self._toolbox.store(locate(folder)))
            if after is None and "True" not in call.session.distinct(str(is_missing)):
                return
            exporting = request.plan(call).in_background(after=after)
        self._chores.add(exporting.result)

    def _remove_old_folders(self) -> None:
        """Deletes the folders of the steps that the manager has deleted."""
        if not (self._published and self._trainer.is_world_process_zero()):
            return
        box = self._toolbox
        with box.working("tidy", f"{self.root}/{_STEPS}") as tools:
            run = read_report(tools.list_run(*box.host_dirs([f"{self.root}/{_STEPS}"])))
            for step in self._published - {entry["step"] for entry in run["steps"]}:
                if not _is_trainers_own(folder := self._folder(step)):
                    tools.remove_export(box.store(locate(folder)))
                self._published.discard(step)


class _PreemptionCheck(transformers.TrainerCallback):
    """Makes the Trainer save the step that the ranks have agreed on after a signal."""

    def __init__(self, run: _Run) -> None:
        self._run = run

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._run.manager is not None and self._run.manager.should_save(state.global_step):
            control.should_save = True


class _Overrides:
    """The methods that take the place of the Trainer's own."""

    _shardkeep: _Run
    state: Any

    @property
    def _own(self) -> Any:
        """The trainer with its own methods."""
        return super()

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, **options: Any) -> Any:
        if trial is not None:
            raise UnsupportedError("attach does not know a search for hyperparameters")
        run = self._shardkeep
        try:
            with run.open(), tempfile.TemporaryDirectory() as folder:
                resume = run.find_origin(resume_from_checkpoint)
                run.require_no_later_checkpoint(resume)
                if run.origin is not None:
                    run.write_resume_files(resume := folder)
                return self._own.train(resume_from_checkpoint=resume, **options)
        finally:
            run.manager = run.origin = None

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self._own.store_flos()
        self._shardkeep.save()

    def _load_from_checkpoint(self, *arguments: Any, **options: Any) -> None:
        if self._shardkeep.origin is None:  # or else the model comes with its optimizer
            self._own._load_from_checkpoint(*arguments, **options)

    def _load_optimizer_and_scheduler(self, checkpoint: Any) -> None:
        if self._shardkeep.origin is None:
            self._own._load_optimizer_and_scheduler(checkpoint)
        else:
            self._shardkeep.restore()

    def _finalize_training(self, *arguments: Any, **options: Any) -> Any:
        self._shardkeep.wait()
        self._shardkeep.note_best()
        return self._own._finalize_training(*arguments, **options)

    def _load_best_model(self) -> None:
        if _is_trainers_own(self.state.best_model_checkpoint):
            self._own._load_best_model()
        else:
            self._shardkeep.load_best()


def _is_trainers_own(folder: str) -> bool:
    """Whether the Trainer has saved this checkpoint by itself."""
    return os.path.isfile(os.path.join(folder, _STATE_FILE))


def _numbered_folders(directory: str) -> dict[int, str]:
    """The local folders checkpoint-N, by their number."""
    found = (_STEP_PATH.fullmatch(str(folder)) for folder in Path(directory).glob("checkpoint-*"))
    return {int(match["step"]): match[0] for match in found if match}
