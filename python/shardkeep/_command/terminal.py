"""The screen for a terminal, drawn by Rich.

Rich is handed only Text objects, so nothing from a checkpoint is ever read as its markup."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from shardkeep._command.screen import Cell, Screen, text_of

_LONGEST_TABLE = 2000  # Rich takes seconds for more rows


def _text(cell: Cell) -> Text:
    return Text(text_of(cell), "" if isinstance(cell, str) else cell.style)


class Terminal(Screen):
    """A Screen with colours, and with tables that fit the terminal's width."""

    is_terminal = True

    def __init__(self) -> None:
        self._console = Console(markup=False, emoji=False, highlight=False)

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
