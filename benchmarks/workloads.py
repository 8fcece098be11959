"""The problems whose gradients are timed."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

MIB = 2**20


def _mean_square(carry: Any, ys: Any) -> jax.Array:
    return sum((leaf**2).mean() for leaf in jax.tree.leaves(ys) or jax.tree.leaves(carry))


@dataclasses.dataclass(frozen=True, eq=False)
class Workload:
    """`step(params, carry, x) -> (carry, y)`, from `start(params)`, over `xs`, into `misfit`."""

    step: Callable[..., Any]
    start: Callable[..., Any]
    params: Any
    xs: Any
    budget_bytes: int
    misfit: Callable[[Any, Any], jax.Array] = _mean_square
    unpack: Callable[[Any], Any] = lambda params: params  # Runs once, before the loop.

    @property
    def length(self) -> int:
        return len(self.xs)

    @property
    def carry_bytes(self) -> int:
        leaves = jax.tree.leaves(jax.eval_shape(self.start, self.params))
        return sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)

    def loss(self, rollout: Callable[..., Any], params: Any) -> jax.Array:
        return self.misfit(*rollout(self.step, self.unpack(params), self.start(params), self.xs))


def _normal(*shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).standard_normal(shape, dtype=np.float32))


def _laplacian(u: jax.Array) -> jax.Array:
    padded = jnp.pad(u, 1)
    total = -2 * u.ndim * u
    for axis in range(u.ndim):
        for start in (0, 2):
            starts = [start if other == axis else 1 for other in range(u.ndim)]
            total += lax.slice(padded, starts, [at + size for at, size in zip(starts, u.shape)])
    return total


def survey(shape: tuple[int, ...]) -> tuple[tuple, tuple]:
    """Return the indices of a wave's source, and of its line of receivers."""
    centre = tuple(size // 2 for size in shape)
    return centre, (centre[0] - 8, *centre[1:-1], slice(None, None, 4))


def _wave(shape: tuple[int, ...], steps: int, budget_bytes: int) -> Workload:
    """Acoustic waves from a Ricker source, with the receivers as the output."""
    centre, receivers = survey(shape)

    def step(model: jax.Array, fields: Any, source: jax.Array) -> Any:
        before, now = fields
        after = (2 * now - before + model * _laplacian(now)).at[centre].add(source)
        return (now, after), after[receivers]

    phase = (np.arange(steps, dtype=np.float32) - 24) / 8
    wavelet = (1 - 2 * phase**2) * np.exp(-(phase**2))
    start = lambda model: (jnp.zeros_like(model), jnp.zeros_like(model))
    return Workload(step, start, jnp.full(shape, 0.2), jnp.asarray(wavelet), budget_bytes)


def wave(steps: int, shape: tuple[int, ...] = (512, 512)) -> Workload:
    return _wave(shape, steps, 64 * MIB)


def wave3d(steps: int) -> Workload:
    """The carry is 64 MiB, and the budget is twelve carries."""
    return _wave((128, 256, 256), steps, 12 * 64 * MIB)


def flow(steps: int, size: int = 128) -> Workload:
    """Pseudo-spectral Navier-Stokes in vorticity form, with RK4."""
    dt = 0.005 * min(1, (128 / size) ** 2)  # Or the viscosity would be unstable.
    kx = np.fft.fftfreq(size, 1 / size).astype(np.float32)[:, None]
    ky = np.fft.rfftfreq(size, 1 / size).astype(np.float32)[None]
    k2 = kx**2 + ky**2
    inverse, dealias = 1 / np.maximum(k2, 1), (k2 < (size / 3) ** 2).astype(np.float32)

    def slope(w: jax.Array) -> jax.Array:
        u, v, wx, wy = (jnp.fft.irfft2(1j * k * w) for k in (ky * inverse, -kx * inverse, kx, ky))
        return -dealias * jnp.fft.rfft2(u * wx + v * wy) - 0.002 * k2 * w

    def step(_params: Any, w: jax.Array, _x: Any) -> Any:
        a = slope(w)
        b = slope(w + dt / 2 * a)
        c = slope(w + dt / 2 * b)
        w = w + dt / 6 * (a + 2 * b + 2 * c + slope(w + dt * c))
        return w, jnp.abs(w[1:5, 1:5])

    vorticity = jax.random.normal(jax.random.key(0), (size, size))
    return Workload(step, jnp.fft.rfft2, vorticity, jnp.zeros(steps), 16 * MIB)


def implicit(steps: int) -> Workload:
    """A stiff reaction by Newton's method, whose adjoint is one division, after diffusion."""
    slope = lambda v, rate: 1 + rate * jnp.cosh(v)

    @jax.custom_vjp
    def react(u: jax.Array, rate: jax.Array) -> jax.Array:
        newton = lambda _, v: v - (v + rate * jnp.sinh(v) - u) / slope(v, rate)
        return lax.fori_loop(0, 30, newton, u)

    def forward(u: jax.Array, rate: jax.Array) -> Any:
        v = react(u, rate)
        return v, (v, rate)

    def backward(saved: Any, cotangent: jax.Array) -> Any:
        v, rate = saved
        adjoint = cotangent / slope(v, rate)
        return adjoint, -adjoint * jnp.sinh(v)

    react.defvjp(forward, backward)
    step = lambda rate, u, _: (react(u + 0.2 * _laplacian(u) + 0.01, rate), None)
    start = lambda rate: jax.random.normal(jax.random.key(0), rate.shape)
    return Workload(step, start, jnp.full((192, 192), 0.01), jnp.zeros(steps), 8 * MIB)


def tiny(steps: int) -> Workload:
    """A ring of 128 oscillators: a carry of 512 bytes."""
    step = lambda rate, u, _: (u + 1e-4 * (jnp.sin(rate * jnp.roll(u, 1)) - u), None)
    start = lambda rate: jnp.linspace(0, 1, 128)
    return Workload(step, start, jnp.full(128, 1.5), jnp.zeros(steps), 16 * MIB)


def chain(steps: int) -> Workload:
    """The same for 4,096 oscillators, to be run as a while loop."""
    start = lambda rate: jnp.linspace(0, 1, 4096)
    xs = jnp.zeros(steps)
    return Workload(tiny(0).step, start, jnp.full(4096, 1.5), xs, 2 * MIB)


def _velocity_stress(
    difference: Callable[..., jax.Array], modulus: float, noise: float, wavelet: jax.Array
) -> Workload:
    """Elastic waves on a staggered grid. The parameters are two moduli and the buoyancy."""
    size = 256
    ahead, behind = (functools.partial(difference, ahead=ahead) for ahead in (True, False))

    def step(params: Any, fields: Any, source: jax.Array) -> Any:
        (lam, mu, buoyancy), (vx, vz, xx, zz, xz) = params, fields
        vx = 0.999 * vx + buoyancy * (ahead(xx, 1) + behind(xz, 0))
        vz = 0.999 * vz + buoyancy * (behind(xz, 1) + ahead(zz, 0))
        vz = vz.at[20, size // 2].add(source)
        ex, ez = behind(vx, 1), behind(vz, 0)
        xx, zz = xx + lam * (ex + ez) + 2 * mu * ex, zz + lam * (ex + ez) + 2 * mu * ez
        return (vx, vz, xx, zz, xz + mu * (ahead(vx, 0) + ahead(vz, 1))), vz[20, ::4]

    start = lambda params: tuple(noise * _normal(5, size, size))
    misfit = lambda fields, traces: (traces**2).sum()
    params = jnp.full((3, size, size), modulus)
    return Workload(step, start, params, wavelet, 48 * MIB, misfit, unpack=tuple)


def elastic(steps: int) -> Workload:
    """At second order, written with rolls."""

    def difference(u: jax.Array, axis: int, ahead: bool) -> jax.Array:
        return jnp.roll(u, -1, axis) - u if ahead else u - jnp.roll(u, 1, axis)

    return _velocity_stress(difference, 0.3, 1e-4, jnp.exp(-(((jnp.arange(steps) - 40) / 12) ** 2)))


def staggered(steps: int) -> Workload:
    """At fourth order, written with pads and slices."""

    def difference(u: jax.Array, axis: int, ahead: bool) -> jax.Array:
        padded = jnp.pad(u, [(2, 2) if each == axis else (0, 0) for each in range(2)])
        at = lambda k: lax.slice_in_dim(padded, k + ahead, k + ahead + u.shape[axis], axis=axis)
        return 9 / 8 * (at(2) - at(1)) - (at(3) - at(0)) / 24

    return _velocity_stress(difference, 0.25, 1e-3, jnp.sin(0.1 * jnp.arange(steps)))


def shallow(steps: int) -> Workload:
    """Shallow water over a bed, with a Rusanov flux: many cheap nonlinear operations."""

    def step(bed: jax.Array, state: Any, _x: Any) -> Any:
        h, mx, my = state
        new = list(state)
        for axis, momentum in enumerate((mx, my)):
            up = functools.partial(jnp.roll, shift=-1, axis=axis)
            u, pressure = momentum / h, 0.5 * h * h
            fluxes = momentum, u * mx + (axis == 0) * pressure, u * my + (axis == 1) * pressure
            speed = jnp.sqrt(u * u + 1e-4) + jnp.sqrt(h)
            speed = 0.5 * (speed + up(speed))
            for k, (field, flux) in enumerate(zip(state, fluxes)):
                face = 0.5 * (flux + up(flux) - speed * (up(field) - field))
                new[k] -= 0.2 * (face - jnp.roll(face, 1, axis))
            new[1 + axis] -= 0.2 * h * (up(bed) - bed)
        return tuple(new), new[0][::24, ::24]

    line = np.linspace(0, 2 * np.pi, 192, endpoint=False, dtype=np.float32)
    depth = jnp.asarray(1 + 0.1 * np.outer(np.sin(line), np.cos(2 * line)))
    start = lambda bed: (depth, 0 * depth + 0.1, 0 * depth)
    misfit = lambda state, gauges: ((gauges - 1) ** 2).mean()
    return Workload(step, start, 0.02 * depth.T, jnp.zeros(steps), 32 * MIB, misfit)


def lstm(steps: int, width: int = 192, batch: int = 32) -> Workload:
    """An LSTM over a long sequence: matrix products with shared weights."""
    inputs = 4

    def step(weights: jax.Array, state: Any, x: jax.Array) -> Any:
        h, c = state
        i, f, g, o = jnp.split(jnp.concatenate([h, x], 1) @ weights, 4, 1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), (h**2).mean()

    start = lambda weights: (jnp.zeros((batch, width)),) * 2
    weights, xs = _normal(width + inputs, 4 * width) / width**0.5, _normal(steps, batch, inputs)
    return Workload(step, start, weights, xs, 16 * MIB, lambda state, ys: ys.mean())


def particles(steps: int) -> Workload:
    """Gravity between all pairs of 256 masses: a small carry and large residuals."""

    def step(mass: jax.Array, state: Any, _x: Any) -> Any:
        x, v = state
        apart = x[None] - x[:, None]
        pull = mass[None, :, None] * apart * ((apart * apart).sum(-1, keepdims=True) + 1) ** -1.5
        v = v + 2e-3 * pull.sum(1)
        return (x + 2e-3 * v, v), None

    places = 3 * _normal(256, 3)
    start = lambda mass: (places, 0 * places)
    misfit = lambda state, _ys: state[0].var()
    return Workload(step, start, jnp.ones(256), jnp.zeros(steps), 16 * MIB, misfit)


# Each with its length, for the benchmarks that give none.
_LENGTHS = {wave: 4096, wave3d: 64, flow: 1024, implicit: 200, tiny: 262_144, chain: 100_000}
_LENGTHS |= {elastic: 300, staggered: 300, shallow: 200, lstm: 1000, particles: 300}


def make(name: str, scale: float = 1, steps: int | None = None) -> Workload:
    (function,) = (each for each in _LENGTHS if each.__name__ == name)
    return function(max(2, int((steps or _LENGTHS[function]) * scale)))
