"""Draws the stop's figures from the benchmark's JSON: `chart.py FIGURES.json CHART.svg`."""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib import pyplot

CONFIRMED, UNCONFIRMED, FLOOR = "#c62828", "#78909c", "#cfd8dc"
# A figure's name, its label and its colour.
BARS = [
    ("floor: confirmed", "the floor, with answers", FLOOR),
    ("Killcord, embedded: confirmed", "Killcord, confirmed", CONFIRMED),
    ("Killcord, on three members: confirmed", "Killcord on 3 members, confirmed", CONFIRMED),
    ("Redis publish: the last knows", "Redis publish, unconfirmed", UNCONFIRMED),
    ("etcd watch, one member: the last knows", "etcd watch, unconfirmed", UNCONFIRMED),
    ("etcd watch, three members: the last knows", "the same on 3 members", UNCONFIRMED),
]


def draw(figures: list[dict[str, Any]], chart: str) -> None:
    stops: dict[str, dict[str, Any]] = {}
    for figure in figures:
        if figure["group"].startswith("A stop of"):
            stops.setdefault(figure["group"], {})[figure["name"]] = figure
    if not stops:
        return
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "killcord", "font.size": 10})
    page, panels = pyplot.subplots(
        1, len(stops), figsize=(11, 3), sharey=True, squeeze=False, layout="constrained"
    )
    names, labels, colours = zip(*reversed(BARS), strict=True)
    for panel, (title, by_name) in zip(panels[0], stops.items(), strict=True):
        shown = [by_name[name] for name in names]
        medians = [figure["median"] for figure in shown]
        spread = [[abs(f["quartiles"][side] - f["median"]) for f in shown] for side in (0, 1)]
        bars = panel.barh(labels, medians, xerr=spread, color=colours)
        panel.bar_label(bars, fmt="%.3g", padding=3)
        panel.set(title=title, xlabel="ms: median and quartiles")
        panel.margins(x=0.2)
        panel.spines[["top", "right"]].set_visible(False)
    page.savefig(chart, metadata={"Date": None})


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text())["figures"], sys.argv[2])
