"""A picture of results.json: a panel of bars for each headline row."""

import json
import math
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from benchmarks.results import show

# Case, the number of its row, and which way is better.
PANELS = (
    ("throughput", 0, "more"),
    ("publishing", 0, "more"),
    ("recovery", 0, "less"),
    ("recovery", 2, "less"),
    ("s3", 0, "more"),
    ("straggler", 0, "less"),
)
_OURS, _OTHERS, _INK = "#1f6feb", "#b6bdc7", "#24292f"


def draw(results: Path, picture: Path) -> None:
    cases = json.loads(results.read_text()) if results.exists() else {}
    panels = [(cases[case]["rows"][number], better) for case, number, better in PANELS if case in cases]
    if not panels:
        raise SystemExit(f"{results} has nothing to draw yet. Run `make bench` first.")
    lines = math.ceil(len(panels) / 2)
    figure = Figure(figsize=(11, 2.3 * lines + 0.3), layout=ConstrainedLayoutEngine(h_pad=0.12, w_pad=0.15))
    for position, (row, better) in enumerate(panels, 1):
        _draw_panel(figure.add_subplot(lines, 2, position), row, better)
    machines = sorted({"{cores} cores of {processor}".format(**case["hardware"]) for case in cases.values()})
    figure.supxlabel(
        f"Medians, with ranges as lines. Sleeping stands in for GPU time. {'; '.join(machines)}.", fontsize=9
    )
    figure.savefig(picture, dpi=130)


def _draw_panel(axes: Axes, row: dict[str, Any], better: str) -> None:
    widest = max(map(max, row["figures"].values())) or 1
    for name, values in row["figures"].items():
        axes.barh(name, median(values), 0.62, color=_OURS if name.startswith("shardfleet") else _OTHERS)
        axes.plot([min(values), max(values)], [name, name], color=_INK, linewidth=1)
        axes.text(max(values) + widest / 60, name, show(median(values)), va="center", color=_INK)
    axes.set_title(f"{row['measure']}\n({better} is better)", loc="left", fontsize=11, color=_INK, pad=8)
    axes.set(xlim=(0, widest * 1.18), xticks=[])
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
