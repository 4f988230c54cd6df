"""Draws a picture of one tensor's shards, and of who wrote them."""

import itertools
from typing import Any

from shardkeep._command.screen import Screen, Styled

_COLORS = ("cyan", "green", "yellow", "magenta", "blue", "red")
_MOST_ROWS, _MOST_COLUMNS = 16, 8


def _spans(shards: list[dict[str, Any]], shape: list[int], axis: int) -> list[tuple[int, int]]:
    """The intervals into which the edges of the shards cut one axis."""
    edges = sorted({0, shape[axis], *(edge for shard in shards for edge in shard["range"][axis])})
    return list(itertools.pairwise(edges))


def _thinned(spans: list[tuple[int, int]], most: int) -> list[tuple[int, int] | None]:
    """At most `most` of the spans, with None in the place of those that are left out."""
    return [*spans] if len(spans) <= most else [*spans[: most - 2], None, spans[-1]]


def draw(entry: dict[str, Any], screen: Screen) -> None:
    """Draws the entry of an `inspect` report as a grid.

    The first two axes that are cut run down and across. Any other axis is seen at index 0.
    """
    shape, shards = entry["shape"], entry["shards"]
    if not shape or 0 in shape:
        return
    spans = [_spans(shards, shape, axis) for axis in range(len(shape))]
    axes = sorted(sorted(range(len(shape)), key=lambda axis: len(spans[axis]) == 1)[:2])
    files = {file: n for n, file in enumerate(dict.fromkeys(shard["file"] for shard in shards))}

    def cell(*starts: int) -> Styled:
        at = dict(zip(axes, starts, strict=False))
        for shard in shards:
            if all(low <= at.get(axis, 0) < end for axis, (low, end) in enumerate(shard["range"])):
                number = files[shard["file"]] if shard["rank"] is None else shard["rank"]
                label = f"file {number}" if shard["rank"] is None else f"rank {number}"
                return Styled(label, f"#000000 on {_COLORS[number % len(_COLORS)]}")
        return Styled("MISSING", "bold red")

    def label(span: tuple[int, int] | None) -> str:
        return f"{span[0]}:{span[1]}" if span else "..."

    rows = _thinned(spans[axes[0]], _MOST_ROWS)
    columns = _thinned(spans[axes[1]], _MOST_COLUMNS) if len(axes) > 1 else [(0, 0)]
    grid = [
        [cell(row[0], column[0]) if row and column else Styled("...") for column in columns]
        for row in rows
    ]
    corner = " \\ ".join(f"axis {axis}" for axis in axes)
    margin = max(len(corner), *(len(label(row)) for row in rows))
    width = 2 + max(9, *(len(label(column)) for column in columns))
    screen.say(
        Styled(corner.rjust(margin), "dim"),
        *(f" {label(c):^{width}}" for c in columns if len(axes) > 1),
    )
    left, right = "  " if screen.is_terminal else "[]"
    for row, cells in zip(rows, grid, strict=True):
        boxes = (Styled(f"{left}{text:^{width - 2}}{right}", style) for text, style in cells)
        screen.say(label(row).rjust(margin), *(part for one in boxes for part in (" ", one)))
