"""Acoustic waves of constant density in two dimensions: p_tt = c^2 (p_xx + p_zz + source).

The equation is solved as a first-order system on a staggered grid, to second order in time and
fourth or eighth in space. With v the particle velocity and e the compression along each axis,

    p = c^2 (e_x + e_z)
    (d/dt + s_x) v_x = dp/dx        (d/dt + s_x) e_x = dv_x/dx
    (d/dt + s_z) v_z = dp/dz        (d/dt + s_z) e_z = dv_z/dz

The damping s is zero within the model. Around it, each axis damps only its own pair, which makes a
perfectly matched layer (PML). A step is linear in these four fields, and its derivative for c needs
just one array, e_x + e_z.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

PML_CELLS = 12
PML_REFLECTION = 1e-6  # In theory, head on. So small a value also absorbs waves that graze it.
ROW = 1  # Of the model, in which the sources and the receivers lie.
# By order of accuracy: the weights of the differences across 1, 3, 5 and 7 cells.
STENCILS = {4: (9 / 8, -1 / 24), 8: (1225 / 1024, -245 / 3072, 49 / 5120, -5 / 7168)}


def courant_limit(order):
    """Return the largest stable c dt / spacing."""
    return 1 / (math.sqrt(2) * sum(map(abs, STENCILS[order])))


@dataclasses.dataclass(frozen=True)
class Grid:
    spacing: float
    dt: float
    fastest: float  # The velocity for which the PML is made.
    free_surface: bool = False  # The pressure is zero in the top row, which has no PML above it.
    order: int = 4

    @property
    def margins(self):
        """The cells of PML before and after the model, along each axis."""
        return (PML_CELLS, PML_CELLS), (0 if self.free_surface else PML_CELLS, PML_CELLS)


def derivative(u, weights, axis, ahead, mirror):
    """Return du/dx, for a spacing of one, half a cell ahead of `u` or half a cell behind it.

    Beyond the grid `u` is zero. With `mirror`, the image in a free surface comes before it instead:
    odd for the pressure, which is differenced ahead, and even for the velocity.
    """
    part = lambda u, first, count: lax.slice_in_dim(u, first, first + count, axis=axis)
    cells, reach, widths = u.shape[axis], len(weights), [(0, 0), (0, 0)]
    before, after = (reach - 1, reach) if ahead else (reach, reach - 1)
    if mirror:
        image = -part(u, 1, before) if ahead else part(u, 0, before)
        u, before = jnp.concatenate([jnp.flip(image, axis), u], axis), 0
    widths[axis] = before, after
    u = jnp.pad(u, widths)
    across = (part(u, reach + i, cells) - part(u, reach - 1 - i, cells) for i in range(reach))
    return sum(weight * difference for weight, difference in zip(weights, across))


def make_update(grid, cells, axis, ahead):
    """Return the function that takes y one step along (d/dt + s) y = du/dx, given y and u."""
    before, after = grid.margins[axis]
    position = np.arange(-before, cells + after) + ahead / 2
    depth = np.maximum(0, np.maximum(-position, position - (cells - 1))) / PML_CELLS
    peak = -2 * math.log(PML_REFLECTION) * grid.fastest / (PML_CELLS * grid.spacing)
    half_damping = np.expand_dims(peak * depth**3 * grid.dt / 2, 1 - axis)
    keep = (1 - half_damping) / (1 + half_damping)
    gain = grid.dt / grid.spacing / (1 + half_damping)
    weights = STENCILS[grid.order]
    return lambda y, u: keep * y + gain * derivative(u, weights, axis, ahead, mirror=before == 0)


def make_step(grid, velocity, source):
    """Return the fields at rest, and a step from (fields, injection) to (fields, pressure)."""
    (left, _), (top, _) = grid.margins
    stiffness = jnp.pad(velocity, grid.margins, mode="edge") ** 2
    move_x, move_z, squeeze_x, squeeze_z = (
        make_update(grid, velocity.shape[axis], axis, ahead)
        for ahead in (True, False)
        for axis in (0, 1)
    )

    def step(fields, injection):
        v_x, v_z, e_x, e_z = fields
        pressure = stiffness * (e_x + e_z)
        v_x, v_z = move_x(v_x, pressure), move_z(v_z, pressure)
        e_x = squeeze_x(e_x, v_x).at[left + source, top + ROW].add(injection)
        e_z = squeeze_z(e_z, v_z)
        return (v_x, v_z, e_x, e_z), pressure[left:-PML_CELLS, top:-PML_CELLS]

    return (jnp.zeros_like(stiffness),) * 4, step


def injections(grid, wavelet):
    """Return what each step adds to the compression, for a point source of this wavelet."""
    return jnp.cumsum(wavelet) * (grid.dt / grid.spacing) ** 2


def shoot(grid, velocity, wavelet, source, scan=lax.scan):
    """Return the gather, indexed (time, x), of a shot in the column `source`."""
    rest, step = make_step(grid, velocity, source)

    def record(fields, injection):
        fields, pressure = step(fields, injection)
        return fields, pressure[:, ROW]

    return scan(record, rest, injections(grid, wavelet))[1]


def shoot_and_illuminate(grid, velocity, wavelet, source):
    """Return a shot's gather, and the sum over time of the squared pressure in each cell."""
    rest, step = make_step(grid, velocity, source)

    def record(carry, injection):
        fields, pressure = step(carry[0], injection)
        return (fields, carry[1] + pressure**2), pressure[:, ROW]

    dark = jnp.zeros_like(velocity)
    (_, illumination), gather = lax.scan(record, (rest, dark), injections(grid, wavelet))
    return gather, illumination


def checkpointed_scan(step, init, xs):
    """The usual way to save memory without a disk: a scan over checkpointed scans.

    It runs on to a whole number of segments, so it returns no final carry.
    """
    # A checkpoint is four fields and a step's residual is one, so this length needs least memory.
    segments = math.ceil(math.sqrt(len(xs)) / 2)
    padded = jnp.pad(xs, (0, -len(xs) % segments)).reshape(segments, -1)
    segment = jax.checkpoint(lambda carry, xs: lax.scan(step, carry, xs), prevent_cse=False)
    return None, lax.collapse(lax.scan(segment, init, padded)[1], 0, 2)[: len(xs)]
