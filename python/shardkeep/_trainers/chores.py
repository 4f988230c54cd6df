"""Work that has to follow a background save, such as deleting what it has made obsolete."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class Chores:
    """Runs functions in order, on one thread. After a failure it skips those that are queued.

    So nothing is deleted once the save that was to replace it has failed.
    """

    def __init__(self) -> None:
        self._executor: ThreadPoolExecutor | None = None
        self._last: Future[None] | None = None

    def add(self, chore: Callable[[], object]) -> None:
        before = self._last

        def run() -> None:
            if before is not None:
                before.result()
            chore()

        self._executor = self._executor or ThreadPoolExecutor(1, "shardkeep-chores")
        self._last = self._executor.submit(run)

    def wait(self) -> None:
        """Returns when all have run, or raises the first failure. No thread is left."""
        executor, last = self._executor, self._last
        if executor is None or last is None:
            return
        executor.shutdown()
        self._executor = self._last = None
        last.result()
