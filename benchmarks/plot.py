"""Time against memory, with one panel for each workload."""

from pathlib import Path

from matplotlib.figure import Figure

from .measure import MIB, Row

STYLES = {
    "diskvjp": ("*", "tab:red", 220),
    "lax.scan": ("s", "tab:gray", 60),
    "nested checkpoint": ("o", "tab:blue", 60),
    "Equinox": ("^", "tab:green", 70),
    "np.save each step": ("D", "tab:orange", 50),
}


def plot(results: dict[str, dict[str, Row]], path: Path) -> bool:
    """Draw the races that `lax.scan` took part in. Return whether there were any."""
    races = {title: rows for title, rows in results.items() if "lax.scan" in rows}
    if not races:
        return False
    figure = Figure(figsize=(max(7, 3 * len(races)), 3.4), layout="constrained")
    handles = {}
    for axes, (title, rows) in zip(figure.subplots(1, len(races), squeeze=False)[0], races.items()):
        for method, (marker, colour, size) in STYLES.items():
            alike = [name for name in rows if name in (method, f"{method}, one more level")]
            if alike:
                row = min((rows[name] for name in alike), key=lambda row: row["seconds"])
                point = row["temporary_bytes"] / MIB, row["seconds"]
                handles[method] = axes.scatter(*point, size, colour, marker=marker, zorder=2)
        axes.set(title=title, xscale="log", xlabel="XLA's temporary memory, MiB")
        axes.xaxis.set_major_formatter("{x:,g}")
        axes.xaxis.set_minor_formatter("")
        axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
        least, most = axes.get_xlim()
        axes.set_xlim(min(least / 1.5, most / 30), max(most * 1.5, least * 30))
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("time of one gradient, s")
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=110)
    return True
