"""Shows how far a long save or load has come: as a bar on a terminal, or through a callback."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from shardkeep import _core
from shardkeep._errors import UsageError

# A call that ends sooner than this shows no bar.
_SECONDS_BEFORE_BAR = 2.0


@dataclass(frozen=True, kw_only=True)
class Progress:
    """What a `progress=` callback gets: how far this rank has come in a save or a load.

    Attributes:
        phase: What the rank is doing, such as "writing data". The report's `phases` has the same
            names.
        done: The bytes that it has written, or has filled of its tensors.
        total: The bytes that it has to. It is 0 until that is known.
        seconds: The time since the call began.
    """

    __module__ = "shardkeep"

    phase: str
    done: int
    total: int
    seconds: float


ProgressOption: TypeAlias = Callable[[Progress], object] | Literal[False] | None


def check_progress(progress: object) -> None:
    if not (progress is None or progress is False or callable(progress)):
        raise UsageError(f"progress= must be a function, False or None, not {progress!r}")


@contextmanager
def showing_progress(
    session: _core.Session, progress: ProgressOption, title: str
) -> Iterator[None]:
    """Has the session report to a callback from now on, or by default to a bar during the body."""
    check_progress(progress)
    if callable(progress):
        report_to(session, progress)
    if progress is not None or session.rank != 0 or not _is_terminal():
        yield
        return
    with ExitStack() as ending:
        session.observe(_Bar(title, ending).show)
        ending.callback(session.observe, None)
        yield


def report_to(session: _core.Session, callback: Callable[[Progress], object]) -> None:
    def observe(phase: str, done: int, total: int, seconds: float) -> None:
        callback(Progress(phase=phase, done=done, total=total, seconds=seconds))

    session.observe(observe)


def new_bar(*leading_columns: Any) -> Any:
    """A Rich progress display for bytes, on stderr, that is erased when it ends."""
    # Rich is slow to import, and a quick call never needs it.
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        *leading_columns,
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )


def _is_terminal() -> bool:
    return bool(getattr(sys.stderr, "isatty", bool)())


class _Bar:
    """A bar that appears once a call has taken long. `ending` takes it down again."""

    def __init__(self, title: str, ending: ExitStack) -> None:
        self._title = title
        self._ending = ending
        self._display: Any = None

    def show(self, phase: str, done: int, total: int, seconds: float) -> None:
        if self._display is None:
            if seconds < _SECONDS_BEFORE_BAR:
                return
            self._display = self._ending.enter_context(new_bar("{task.description}"))
            self._task = self._display.add_task("", total=None)
        self._display.update(
            self._task,
            description=f"{self._title}: {phase}",
            completed=done,
            total=total or None,
            refresh=True,
        )
