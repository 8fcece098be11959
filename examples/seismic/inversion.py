"""Least-squares inversion by L-BFGS-B, from low frequencies to the full band."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from scipy import ndimage, optimize, signal
from tqdm import tqdm

from . import wave


@dataclasses.dataclass(frozen=True)
class Band:
    """A stage of the inversion. `corner` is that of its low-pass filter in Hz, or None."""

    corner: float | None
    iterations: int

    def __str__(self):
        return f"below {self.corner:.3g} Hz" if self.corner else "full band"

    def filter(self, traces, dt, axis):
        """The filter is causal, so filtering the wavelet is the same as filtering its gathers."""
        if self.corner is None:
            return traces
        sections = signal.butter(4, self.corner, fs=1 / dt, output="sos")
        return signal.sosfilt(sections, traces, axis).astype(np.float32)


def make_bands(corners, iterations, dt):
    """The low bands share up to a quarter of the iterations, and the full band has the rest."""
    corners = sorted(set(corners))
    if corners and corners[-1] >= 0.5 / dt:
        raise ValueError(f"--bands must lie below the Nyquist frequency, {0.5 / dt:.0f} Hz.")
    each = iterations // 4 // max(len(corners), 1)
    low = [Band(corner, each) for corner in corners if each]
    return [*low, Band(None, iterations - each * len(low))]


def make_misfit(grid, scan):
    """Return a function that gives a batch's misfit, with `scan` as time loop."""

    def misfit(velocity, wavelet, sources, observed):
        shoot = lambda source: wave.shoot(grid, velocity, wavelet, source, scan)
        # A vmap, even of one lane, would make lax.scan copy all its residuals.
        gathers = jax.vmap(shoot)(sources) if len(sources) > 1 else shoot(sources[0])
        return jnp.sum((gathers - observed) ** 2)

    return misfit


def make_gradient(grid, scan):
    return jax.jit(jax.value_and_grad(make_misfit(grid, scan)))


def batches(survey, batch):
    return [slice(first, first + batch) for first in range(0, len(survey.sources), batch)]


def total_of(results):
    """Return the sum of batches' misfits, and that of their gradients, in double precision."""
    total = gradient = 0.0
    for value, part in results:
        total += float(value)
        gradient += np.asarray(part, float)
    return total, gradient


def add_up(value_and_grad, survey, batch, velocity, wavelet, observed):
    """Return the misfit and gradient of all shots. The store holds one batch's runs at a time."""
    return total_of(
        value_and_grad(velocity, wavelet, survey.sources[shots], observed[shots])
        for shots in batches(survey, batch)
    )


def simulate_shot(grid, velocity, wavelet, source):
    shoot = jax.jit(wave.shoot_and_illuminate, static_argnums=0)
    return jax.device_get(shoot(grid, velocity, wavelet, source))


def simulate(survey, velocity, wavelet, cluster=None):
    """Return all gathers, indexed (shot, time, x), and the illumination by all sources."""
    shoot = functools.partial(simulate_shot, survey.grid, velocity, wavelet)
    gathers, illumination = [], np.zeros(velocity.shape)
    for gather, energy in (cluster.map if cluster else map)(shoot, list(survey.sources)):
        gathers.append(gather)
        illumination += energy
    return np.stack(gathers), illumination


def precondition(velocity, illumination):
    """Return, for each cell, a change of velocity that moves the gathers by about as much.

    The Hessian's diagonal goes as the sources' illumination times the receivers', which is alike
    since both lie along one line, and as 1 / c^6, since a change of c scatters as 1 / c^3.
    """
    smooth = ndimage.gaussian_filter(illumination, 2, mode="nearest")
    scale = (velocity / velocity.mean()) ** 3 / (smooth / smooth.max() + 1e-3)
    scale[[0, -1]] /= np.sqrt(1 + wave.PML_CELLS)  # These columns also fill the PML beside them.
    return scale


def descend(survey, objective, start, scale, iterations, report):
    """Return the model after some iterations of L-BFGS-B, whose unknowns are change / `scale`."""
    free = np.broadcast_to(~survey.water, start.shape)
    scale = scale[free]

    def model(unknowns):
        velocity = start.copy()
        velocity[free] = np.clip(start[free] + scale * unknowns, *survey.bounds)
        return velocity

    at_start = objective(start)
    report(at_start[0])
    if not (steepest := np.abs(scale**2 * at_start[1][free] / start[free]).max()):
        return start
    # With bounds, the first trial step is one gradient long. This makes it a change of 2%.
    weight = 0.02 / steepest

    def weighted(unknowns):
        value, gradient = objective(model(unknowns)) if unknowns.any() else at_start
        return weight * value, weight * scale * gradient[free]

    result = optimize.minimize(
        weighted,
        np.zeros(scale.size),
        jac=True,
        method="L-BFGS-B",
        bounds=optimize.Bounds(*((bound - start[free]) / scale for bound in survey.bounds)),
        callback=lambda intermediate_result: report(intermediate_result.fun / weight),
        options={"maxiter": iterations, "maxcor": 20, "ftol": 0, "gtol": 0},
    )
    return model(result.x)


def invert(survey, observed, value_and_grad, bands, batch, cluster=None):
    """Return the recovered model, and each band's misfits, as shares of its data's energy."""
    velocity, history = survey.start, {}
    with tqdm(total=sum(band.iterations for band in bands)) as bar:
        for band in bands:
            wavelet = band.filter(survey.wavelet, survey.grid.dt, axis=0)
            data = band.filter(observed, survey.grid.dt, axis=1)
            energy = float(np.sum(data**2))
            misfits = history[band] = []

            def report(value, misfits=misfits, energy=energy):
                bar.update(bool(misfits))
                misfits.append(value / energy)
                bar.set_postfix(misfit=f"{misfits[-1]:.3g}")

            bar.set_description(str(band))
            if cluster:
                objective = cluster.objective(wavelet, data)
            else:
                objective = functools.partial(
                    add_up, value_and_grad, survey, batch, wavelet=wavelet, observed=data
                )
            scale = precondition(velocity, simulate(survey, velocity, wavelet, cluster)[1])
            velocity = descend(survey, objective, velocity, scale, band.iterations, report)
    return velocity, history
