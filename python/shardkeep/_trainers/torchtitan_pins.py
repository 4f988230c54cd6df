"""Keeps the steps that torchtitan's `purge_exempt` chooses, by pinning them."""

from collections.abc import Callable

from shardkeep._manager.api import Manager


class ExemptSteps:
    """Pins each exempt step just before the next save, so that no save is waited for.

    That is in time, as retention runs only after a save, and torchtitan keeps at least two steps.
    What a job leaves unpinned, the next one pins. All ranks make the same calls.
    """

    def __init__(self, manager: Manager, is_exempt: Callable[[int], bool]) -> None:
        self._manager, self._is_exempt = manager, is_exempt
        exempt = [one for one in manager.history() if is_exempt(one.step)]
        self._pinned = {one.step for one in exempt if one.pinned}
        self._unpinned = {one.step for one in exempt if one.state == "committed" and not one.pinned}

    def prepare_to_save(self, step: int) -> None:
        """Collective. Pins the steps so far, but lets a run that has gone back replace `step`."""
        if step in self._pinned:
            self._manager.unpin(step)
            self._pinned.remove(step)
        if not self._unpinned:
            return
        self._manager.wait()
        # A restore may have found a step lost, and a rollback deletes steps of the local tier.
        for earlier in sorted(self._unpinned):
            if earlier < step and earlier in self._manager.steps():
                self._manager.pin(earlier)
                self._pinned.add(earlier)
        self._unpinned.clear()

    def note_saved(self, step: int) -> None:
        if self._is_exempt(step):
            self._unpinned.add(step)
