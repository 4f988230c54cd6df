"""Puts a resumed Lightning job where the saved one was: in its data, and in its random numbers.

Lightning by itself starts the interrupted epoch's data from its beginning. An epoch's order follows
from the random generators at two moments: when its iterator is made, and at its first batch. So
both are recorded. A resumed job makes that iterator again, and skips the batches that it has had.
"""

import ast
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch


class Replay:
    """Wraps methods of a trainer's loops, to record and to restore those moments."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._at_iterator: Any = None
        self._at_first_batch: Any = None
        # While validation runs, the state that training will get back.
        self._before_validation: Any = None
        self._saved: dict[str, Any] | None = None
        self._needs_iterator = False
        fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        # Lightning calls this one just before it makes the iterator of a new loader.
        self._load_loader_states = fit_loop._load_combined_loader_states
        self._start_epoch = epoch_loop.on_run_start
        fit_loop._load_combined_loader_states = self._before_new_loader
        epoch_loop.on_run_start = self._on_epoch_start
        # A resumed job calls the second in the place of a validation that it leaves out.
        for name in ("run", "increment_progress_to_evaluation_end"):
            validate = getattr(epoch_loop.val_loop, name)
            setattr(epoch_loop.val_loop, name, functools.partial(self._validate_apart, validate))

    def state(self) -> dict[str, Any]:
        """What this rank has to save."""
        return {
            "now": self._before_validation or self._capture(),
            "at_iterator": self._at_iterator,
            "at_first_batch": self._at_first_batch,
        }

    def resume(self, saved: dict[str, Any] | None) -> None:
        """Takes a saved `state`, to apply when training starts."""
        self._saved = saved

    def _before_new_loader(self) -> None:
        self._load_loader_states()
        self._at_iterator = self._capture()

    def _on_epoch_start(self, fetcher: Any) -> None:
        saved, self._saved = self._saved, None
        done = self._trainer.fit_loop.epoch_loop.batch_progress.current.ready
        if saved is not None:
            self._restore(saved["now"])
            self._needs_iterator = True
        before, iterator = self._capture(), fetcher.combined_loader._iterator
        self._start_epoch(fetcher)
        is_new = fetcher.combined_loader._iterator is not iterator
        if saved is not None and done > 0:
            self._skip_batches(fetcher, done, saved)
            return
        if self._needs_iterator and not is_new:  # that one was made before the job was restored
            iter(fetcher)
        if self._needs_iterator or is_new:
            self._at_iterator = before
        self._at_first_batch, self._needs_iterator = self._capture(), False

    def _skip_batches(self, fetcher: Any, count: int, saved: dict[str, Any]) -> None:
        self._at_iterator, self._at_first_batch = saved["at_iterator"], saved["at_first_batch"]
        # Lightning has restored a loader that knows its own position.
        knows_position = any(hasattr(one, "load_state_dict") for one in self._loaders())
        if knows_position or count >= self._trainer.num_training_batches:
            return
        self._restore(self._at_iterator)
        iter(fetcher)
        self._restore(self._at_first_batch)
        for _ in range(count):
            next(fetcher)
        self._restore(saved["now"])

    def _validate_apart(self, validate: Callable[[], Any]) -> Any:
        """Runs validation, and puts the generators back: a resumed job may leave it out."""
        self._before_validation = self._capture()
        try:
            return validate()
        finally:
            self._restore(self._before_validation)
            self._before_validation = None

    def _loaders(self) -> list[Any]:
        combined = self._trainer.fit_loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    def _generators(self) -> Iterator[torch.Generator]:
        yield torch.default_generator
        for loader in self._loaders():
            for owner in (loader, getattr(loader, "sampler", None)):
                if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
                    yield generator

    def _capture(self) -> dict[str, Any]:
        device = self._trainer.strategy.root_device
        name, keys, *rest = np.random.get_state()
        return {
            "python": repr(random.getstate()),  # as one value, and not 625
            "numpy": (name, np.array(keys), *rest),
            "torch": [generator.get_state() for generator in self._generators()],
            "device": [] if device.type == "cpu" else [_backend(device).get_rng_state(device)],
        }

    def _restore(self, state: dict[str, Any]) -> None:
        random.setstate(ast.literal_eval(state["python"]))
        np.random.set_state(state["numpy"])
        for generator, one in zip(self._generators(), state["torch"], strict=False):
            generator.set_state(one)
        device = self._trainer.strategy.root_device
        for one in state["device"] if device.type != "cpu" else ():
            _backend(device).set_rng_state(one, device)


def _backend(device: torch.device) -> Any:
    return getattr(torch, device.type)
