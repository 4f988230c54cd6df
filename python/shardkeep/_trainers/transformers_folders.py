"""The folders checkpoint-N of a run of transformers' Trainer.

Each has a step's model as save_pretrained would write it. One that also has trainer_state.json was
saved by the Trainer itself, and is never changed or deleted here.
"""

import os
import re
from pathlib import Path
from typing import Any

from shardkeep._core import DEFAULT_MEMORY, DEFAULT_TIMEOUT
from shardkeep._huggingface.export import ExportRequest
from shardkeep._huggingface.find import models_in
from shardkeep._runtime.collective import Access, collective
from shardkeep._runtime.paths import locate
from shardkeep._runtime.pending_saves import PendingSave
from shardkeep._tools.toolbox import Toolbox, read_report
from shardkeep._trainers.chores import Chores

STEPS = "steps"
STATE_FILE = "trainer_state.json"
STEP_PATH = re.compile(rf"(?P<root>.*?)/?(checkpoint|{STEPS}/step)-(?P<step>\d+)/*")


class StepFolders:
    """Writes a folder for each step in the background, and deletes it once its step is gone."""

    def __init__(
        self, trainer: Any, root: str, *, is_wanted: bool, call_options: dict[str, Any]
    ) -> None:
        self._trainer, self._root, self._call_options = trainer, root, call_options
        is_exportable = [within for within, _ in models_in(trainer.model)] == [""]
        self._is_writing = is_wanted and is_exportable
        self._toolbox = Toolbox(storage_options=call_options.get("storage_options"))
        self.chores = Chores()
        # The steps that may have a folder.
        self.steps: set[int] = set()

    def path_of(self, step: int) -> str:
        return f"{self._root}/checkpoint-{step}"

    def publish(self, step: int, after: PendingSave[Any] | None) -> None:
        """Starts the step's folder, which appears only once the save `after` is committed.

        Without a save, it only makes up for a folder that a kill has left unfinished.
        """
        trainer, folder = self._trainer, self.path_of(step)
        if not self._is_writing:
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
            if call.session.rank == 0 and not is_trainers_own(folder):
                with self._toolbox.working("tidy", folder) as tools:
                    is_missing = tools.clear_unfinished_export(self._toolbox.store(locate(folder)))
            if after is None and "True" not in call.session.distinct(str(is_missing)):
                return
            exporting = request.plan(call).in_background(after=after)
        self.chores.add(exporting.result)

    def remove_old(self) -> None:
        """Deletes the folders of the steps that the manager has deleted."""
        if not (self.steps and self._trainer.is_world_process_zero()):
            return
        box = self._toolbox
        with box.working("tidy", f"{self._root}/{STEPS}") as tools:
            run = read_report(tools.list_run(*box.host_dirs([f"{self._root}/{STEPS}"])))
            for step in self.steps - {entry["step"] for entry in run["steps"]}:
                if not is_trainers_own(folder := self.path_of(step)):
                    tools.remove_export(box.store(locate(folder)))
                self.steps.discard(step)


def is_trainers_own(folder: str) -> bool:
    """Whether the Trainer has saved this checkpoint by itself."""
    return os.path.isfile(os.path.join(folder, STATE_FILE))


def numbered_folders(directory: str) -> dict[int, str]:
    """The local folders checkpoint-N, by their number."""
    found = (STEP_PATH.fullmatch(str(folder)) for folder in Path(directory).glob("checkpoint-*"))
    return {int(match["step"]): match[0] for match in found if match}
