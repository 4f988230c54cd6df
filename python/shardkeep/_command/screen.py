"""Where results go: plain text in a pipe, and Rich's tables on a terminal."""

import io
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple


class Styled(NamedTuple):
    text: str
    style: str = ""


Cell = str | Styled


def harmless(text: str) -> str:
    """A key may hold escapes for the terminal, line breaks, or marks that turn the text around."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def text_of(cell: Cell) -> str:
    return harmless(cell if isinstance(cell, str) else cell.text)


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} PB"


class Screen:
    """Every text passes `harmless`. As it is, this is the one for a pipe."""

    is_terminal = False

    def say(self, *cells: Cell) -> None:
        print("".join(map(text_of, cells)))

    def table(self, headings: Sequence[str], rows: Sequence[Sequence[Cell]]) -> None:
        """A heading that starts with ">" is of a column of numbers. Empty columns are left out."""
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
        print(f"shardkeep: {harmless(message)}", file=sys.stderr)

    def progress(
        self, title: str, ask: Callable[[], tuple[int, int]]
    ) -> AbstractContextManager[Any]:
        if not sys.stderr.isatty():
            return nullcontext()
        from shardkeep._command.terminal import progress_bar

        return progress_bar(title, ask)


def open_screen() -> Screen:
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # it was closed
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    if not sys.stdout.isatty():
        return Screen()
    from shardkeep._command.terminal import Terminal

    return Terminal()
