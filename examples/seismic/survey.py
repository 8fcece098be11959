"""The experiment: shots along the top of the model, and a receiver in every column."""

import dataclasses
import math
import warnings

import numpy as np
from scipy import ndimage

from .models import layered_model
from .wave import ROW, Grid, courant_limit

BANDWIDTH = 2.5  # A Ricker wavelet's spectrum is down to 3% at this multiple of its peak.
FEWEST_CELLS = {4: 3.0, 8: 2.35}  # By order. A wave of so few cells is about 8% too slow.


@dataclasses.dataclass(frozen=True)
class Survey:
    true: np.ndarray
    start: np.ndarray
    water: np.ndarray  # For each row, whether it is known and stays fixed.
    bounds: tuple[float, float]
    grid: Grid
    frequency: float
    wavelet: np.ndarray
    sources: np.ndarray

    @property
    def longest_sampling(self):
        """The most steps between snapshots that still gives two to the shortest period."""
        return max(1, int(1 / (2 * BANDWIDTH * self.frequency * self.grid.dt)))


def ricker(frequency, dt, steps):
    phase = (np.pi * (frequency * dt * np.arange(steps) - 1.2)) ** 2
    return ((1 - 2 * phase) * np.exp(-phase)).astype(np.float32)


def make_survey(
    true=None,
    start=None,
    spacing=20.0,
    shots=8,
    frequency=None,
    seconds=None,
    dt=None,
    bounds=None,
    free_surface=False,
    order=4,
):
    """Lay out a survey over a model. What is left out is chosen to suit the model."""
    true = layered_model() if true is None else true
    if true.shape[1] <= ROW + 1:
        raise ValueError(f"The model is only {true.shape[1]} cells deep. Check --stride.")
    if start is None:
        start = 1 / ndimage.gaussian_filter(1 / true, (12, 5), mode="nearest")
    water = np.logical_and.accumulate((true == true[0, 0]).all(axis=0))
    if water.all():
        raise ValueError("The velocity is the same everywhere, so there is nothing to recover.")
    start = np.where(water, true, start)
    slowest, fastest = float(np.min([true, start])), float(np.max([true, start]))

    if bounds and not bounds[0] <= start[:, ~water].min() <= start.max() <= bounds[1]:
        raise ValueError(
            f"--bounds {bounds[0]:g} {bounds[1]:g} must contain the starting model, which runs "
            f"from {start[:, ~water].min():.1f} to {start.max():.1f} m/s below the water."
        )
    lowest, highest = bounds or (0.95 * slowest, 1.05 * fastest)
    reach = courant_limit(order) * spacing  # The farthest that a wave may go in one step.
    dt = dt or 0.95 * reach / max(highest, fastest)
    if reach / dt <= (needed := max(highest, fastest) if bounds else fastest):
        raise ValueError(
            f"A time step of {dt:g} s is unstable at {needed:.0f} m/s on a {spacing:g} m grid. "
            f"Pass a --dt below {reach / needed:.3g}, or leave it out."
        )
    highest = min(highest, reach / dt)

    frequency = frequency or slowest / (10 * spacing)
    check_wavelength(slowest / frequency, spacing, true.shape, order)
    seconds = seconds or 3 * true.shape[1] * spacing / float(start.mean()) + 3 / frequency
    return Survey(
        true,
        start,
        water,
        (lowest, highest),
        Grid(spacing, dt, max(highest, fastest), free_surface, order),
        frequency,
        ricker(frequency, dt, math.ceil(seconds / dt)),
        ((np.arange(shots) + 0.5) * true.shape[0] / shots).astype(np.int32),
    )


def check_wavelength(wavelength, spacing, shape, order):
    if wavelength > 10 * spacing * max(shape):
        raise ValueError(
            f"A wavelength is {wavelength:g} m, but the whole model only {spacing * max(shape):g} "
            "m. Is --spacing in metres, and --frequency in Hz?"
        )
    if (cells := wavelength / BANDWIDTH / spacing) < FEWEST_CELLS[order]:
        warnings.warn(
            f"The shortest waves span only {cells:.1f} cells, so the grid will distort them. "
            "Lower --frequency or --stride, or use --order 8.",
            stacklevel=2,
        )
