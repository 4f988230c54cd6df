"""Draws the speed benchmark: a panel for each work and verb, with a bar for each contender."""

import statistics
from pathlib import Path
from typing import Any

import matplotlib as mpl
from contenders import OURS
from matplotlib.figure import Figure

# By contender and verb.
Times = dict[tuple[str, str], list[float]]
_VERBS = ("save", "load")


def best_settings(times: Times, verb: str) -> dict[str, list[float]]:
    """The times of each family's fastest setting. A contender is named "family, setting"."""
    best: dict[str, list[float]] = {}
    for (name, its_verb), values in times.items():
        family = name.partition(",")[0]
        if its_verb == verb:
            best[family] = min(best.get(family, values), values, key=statistics.median)
    return best


def draw(results: dict[str, Times], path: Path) -> None:
    style = {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    with mpl.rc_context(style):  # type: ignore[arg-type, unused-ignore]
        figure = Figure(figsize=(3.4 * len(results) + 1, 4.6), layout="constrained")
        panels = figure.subplots(len(_VERBS), len(results), sharey=True, squeeze=False)
        for row, verb in zip(panels, _VERBS, strict=True):
            for panel, (work, times) in zip(row, results.items(), strict=True):
                _draw_bars(panel, best_settings(times, verb))
                panel.set_title(
                    f"{verb.capitalize()}: {work}", loc="left", fontsize=9, weight="bold"
                )
        panels[0][0].invert_yaxis()
        figure.supxlabel(
            "Median seconds and range, each at its best setting. Shorter is faster.", fontsize=9
        )
        figure.savefig(
            path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None
        )


def _draw_bars(panel: Any, times: dict[str, list[float]]) -> None:
    medians = {name: statistics.median(values) for name, values in times.items()}
    end = 1.15 * max(map(max, times.values()))
    for name, values in times.items():
        color = {OURS: "#1f6feb", "fio": "#d8dee4"}.get(name, "#8c959f")
        label = "fio (the limit)" if name == "fio" else name
        panel.barh(label, medians[name], color=color)
        panel.plot([min(values), max(values)], [label] * 2, color="#24292f", linewidth=0.8)
        panel.text(max(values) + end / 50, label, f"{medians[name]:.2f}", va="center")
    panel.set_xlim(0, end)
    panel.set_xticks([])
    panel.tick_params(left=False)
    panel.spines[:].set_visible(False)
