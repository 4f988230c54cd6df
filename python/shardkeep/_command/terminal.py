"""Rich is handed only Text objects, so nothing from a checkpoint is ever read as its markup."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from shardkeep._command.screen import Cell, Screen, text_of

_LONGEST_TABLE = 2000  # Rich takes seconds for more rows
_SECONDS_BETWEEN_FRAMES = 0.15


def _text(cell: Cell) -> Text:
    return Text(text_of(cell), "" if isinstance(cell, str) else cell.style)


class Terminal(Screen):
    is_terminal = True

    def __init__(self, console: Console | None = None) -> None:
        self._console = console or Console(markup=False, emoji=False, highlight=False)

    def say(self, *cells: Cell) -> None:
        self._console.print(Text.assemble(*map(_text, cells)), soft_wrap=True)

    def _draw(self, headings: Sequence[str], rows: Sequence[Sequence[Cell]]) -> None:
        if len(rows) > _LONGEST_TABLE:
            super()._draw(headings, rows)
            return
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, border_style="dim")
        for heading in headings:
            is_number = heading.startswith(">")
            table.add_column(
                heading.lstrip(">"),
                justify="right" if is_number else "left",
                overflow="fold",
                no_wrap=is_number,
            )
        for row in rows:
            table.add_row(*map(_text, row))
        self._console.print(table)


@contextmanager
def progress_bar(title: str, ask: Callable[[], tuple[int, int]]) -> Iterator[None]:
    """It appears once there are bytes to count, and leaves no trace."""
    ended = threading.Event()
    thread = threading.Thread(target=_animate, args=(title, ask, ended), daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _animate(title: str, ask: Callable[[], tuple[int, int]], ended: threading.Event) -> None:
    while not ask()[1]:
        if ended.wait(_SECONDS_BETWEEN_FRAMES):
            return
    from rich import progress

    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
    with progress.Progress(
        title,
        *columns,
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task(title)
        while not ended.is_set():
            done, total = ask()
            bar.update(task, completed=min(done, total), total=total, refresh=True)
            ended.wait(_SECONDS_BETWEEN_FRAMES)
