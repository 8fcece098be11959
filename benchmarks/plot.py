"""Draws the results of `speed`, with one panel for each model."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .measure import MIB, Row
from .speed import PEERS

_COLUMNS = 3


def _panel(axes: Axes, model: str, row: Row) -> None:
    methods = row["methods"]
    names = [name for name in ("diskvjp", *PEERS, "Deepwave") if name in methods]
    multiples = [methods[name]["seconds"] / methods["forward"]["seconds"] for name in names]
    sizes = [methods[name]["temporary_bytes"] for name in names]
    labels = [
        f"{multiple:.1f}" + ("" if size is None else f" in {math.ceil(size / MIB):,} MiB")
        for multiple, size in zip(multiples, sizes)
    ]
    bars = axes.barh(names, multiples, color=["tab:red"] + ["darkgray"] * (len(names) - 1))
    axes.bar_label(bars, labels, padding=3, fontsize=9)
    axes.set(xlim=(0, 1.8 * max(multiples)), xticks=[])
    axes.set_title(f"{model}, {row['steps']:,} steps", loc="left", fontsize=11, weight="bold")
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def plot(rows: dict[str, Row], path: Path) -> None:
    shape = math.ceil(len(rows) / _COLUMNS), _COLUMNS
    figure = Figure(figsize=(4 * _COLUMNS, 0.4 + 1.8 * shape[0]), layout="constrained")
    for place, (model, row) in enumerate(rows.items(), 1):
        _panel(figure.add_subplot(*shape, place), model, row)
    figure.suptitle("Time of one gradient, in forward runs, and XLA's temporary memory")
    figure.savefig(path, dpi=110)
