"""Prints lines and tables as plain text, for a pipe. terminal.py extends that for a terminal."""

import sys
from collections.abc import Sequence
from typing import NamedTuple


class Styled(NamedTuple):
    """A text with a style of Rich's, such as "bold red", which only a terminal shows."""

    text: str
    style: str = ""


Cell = str | Styled


def harmless(text: str) -> str:
    """Escapes all that is not printable.

    A key may hold escapes for the terminal, line breaks, or marks that turn the text around.
    """
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def text_of(cell: Cell) -> str:
    return harmless(cell if isinstance(cell, str) else cell.text)


def size(count: float) -> str:
    """A number of bytes in decimal units, as in "480 kB"."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} PB"


class Screen:
    """Where results go. Every text that it prints has passed `harmless`."""

    is_terminal = False

    def say(self, *cells: Cell) -> None:
        """Prints the cells as one line."""
        print("".join(map(text_of, cells)))

    def table(self, headings: Sequence[str], rows: Sequence[Sequence[Cell]]) -> None:
        """Prints a table without its empty columns. A heading that starts with ">" aligns right."""
        used = [n for n in range(len(headings)) if any(text_of(row[n]) for row in rows)]
        self._draw([headings[n] for n in used], [[row[n] for n in used] for row in rows])

    def _draw(self, headings: Sequence[str], rows: Sequence[Sequence[Cell]]) -> None:
        lines = [
            [heading.lstrip(">") for heading in headings],
            *([*map(text_of, row)] for row in rows),
        ]
        widths = [min(max(map(len, column)), 100) for column in zip(*lines, strict=True)]
        for line in lines:
            cells = (
                cell.rjust(width) if heading.startswith(">") else cell.ljust(width)
                for cell, width, heading in zip(line, widths, headings, strict=True)
            )
            print("  ".join(cells).rstrip())

    def complain(self, message: str) -> None:
        """Prints an error or a warning on stderr."""
        print(f"shardkeep: {harmless(message)}", file=sys.stderr)
