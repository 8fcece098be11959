"""One picture of the models, of one shot's gathers, and of the misfit."""

import numpy as np
from matplotlib.figure import Figure


def draw(path, survey, recovered, observed, first, fitted, history):
    """`observed`, `first` and `fitted` are the gathers of the true, starting and final models."""
    figure = Figure(figsize=(14, 10), layout="constrained")
    top, middle, bottom = figure.subfigures(3, height_ratios=(3, 4, 2))
    draw_models(
        top, survey, {"True": survey.true, "Starting": survey.start, "Recovered": recovered}
    )
    shot = len(survey.sources) // 2
    gathers = {
        "Observed": observed[shot],
        "Fitted": fitted[shot],
        "Residual at the start": first[shot] - observed[shot],
        "Residual at the end": fitted[shot] - observed[shot],
    }
    draw_gathers(middle, survey, gathers)
    curve, log = bottom.subplots(1, 2)
    draw_misfits(curve, history)
    draw_profile(log, survey, recovered)
    figure.savefig(path, dpi=100)


def draw_models(figure, survey, models):
    kilometres = survey.grid.spacing / 1000
    width, depth = np.array(survey.true.shape) * kilometres
    style = {"vmin": survey.true.min(), "vmax": survey.true.max(), "cmap": "turbo"}
    panels = figure.subplots(1, len(models), sharey=True)
    for axes, (name, velocity) in zip(panels, models.items()):
        image = axes.imshow(velocity.T, extent=(0, width, depth, 0), aspect="auto", **style)
        axes.set(title=f"{name} model", xlabel="x (km)")
    panels[0].plot(survey.sources * kilometres, 0 * survey.sources, "r*", clip_on=False)
    panels[0].set(ylabel="depth (km)")
    figure.colorbar(image, ax=panels, label="velocity (m/s)", pad=0.01)


def draw_gathers(figure, survey, gathers):
    """All on one scale, which clips the direct wave so that reflections show."""
    width = len(survey.true) * survey.grid.spacing / 1000
    extent = (0, width, len(survey.wavelet) * survey.grid.dt, 0)
    clip = np.percentile(np.abs(gathers["Observed"]), 92)
    panels = figure.subplots(1, len(gathers), sharey=True)
    for axes, (name, gather) in zip(panels, gathers.items()):
        axes.imshow(gather, "gray", extent=extent, aspect="auto", vmin=-clip, vmax=clip)
        axes.set(title=name, xlabel="x (km)")
    panels[0].set(ylabel="time (s)")


def draw_misfits(axes, history):
    done = 0
    for band, misfits in history.items():
        axes.semilogy(done + np.arange(len(misfits)), misfits, marker=".", label=str(band))
        done += len(misfits) - 1
    axes.set(title="Misfit", xlabel="iteration", ylabel="share of the data's energy")
    axes.legend()


def draw_profile(axes, survey, recovered):
    column, kilometres = len(recovered) // 2, survey.grid.spacing / 1000
    depth = np.arange(recovered.shape[1]) * kilometres
    for name, model in {"true": survey.true, "start": survey.start, "recovered": recovered}.items():
        axes.plot(depth, model[column], label=name)
    axes.set(title=f"At x = {column * kilometres:g} km", xlabel="depth (km)", ylabel="m/s")
    axes.legend()
