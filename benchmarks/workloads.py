"""The problems whose gradients are timed."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

MIB = 2**20


@dataclasses.dataclass(frozen=True)
class Workload:
    """`step(params, carry, x) -> (carry, y)`, from `start(params)`, over `xs`."""

    step: Callable[..., Any]
    start: Callable[..., Any]
    params: Any
    xs: Any
    budget_bytes: int

    @property
    def length(self) -> int:
        return len(self.xs)

    def loss(self, rollout: Callable[..., Any], params: Any) -> jax.Array:
        carry, ys = rollout(self.step, params, self.start(params), self.xs)
        outputs = jax.tree.leaves(ys) or jax.tree.leaves(carry)
        return sum((leaf**2).mean() for leaf in outputs)


def _laplacian(u: jax.Array) -> jax.Array:
    padded = jnp.pad(u, 1)
    total = -2 * u.ndim * u
    for axis in range(u.ndim):
        for start in (0, 2):
            starts = [start if other == axis else 1 for other in range(u.ndim)]
            total += lax.slice(padded, starts, [at + size for at, size in zip(starts, u.shape)])
    return total


def _wave(shape: tuple[int, ...], steps: int, budget_bytes: int) -> Workload:
    """Acoustic waves from a Ricker source, with a line of receivers as the output."""
    centre = tuple(size // 2 for size in shape)
    receivers = (centre[0] - 8, *centre[1:-1], slice(None, None, 4))

    def step(model: jax.Array, fields: Any, source: jax.Array) -> Any:
        before, now = fields
        after = (2 * now - before + model * _laplacian(now)).at[centre].add(source)
        return (now, after), after[receivers]

    phase = (np.arange(steps, dtype=np.float32) - 24) / 8
    wavelet = (1 - 2 * phase**2) * np.exp(-(phase**2))
    start = lambda model: (jnp.zeros_like(model), jnp.zeros_like(model))
    return Workload(step, start, jnp.full(shape, 0.2), jnp.asarray(wavelet), budget_bytes)


def wave(scale: float = 1) -> Workload:
    return _wave((512, 512), int(4096 * scale), 64 * MIB)


def wave3d(scale: float = 1) -> Workload:
    """The carry is 64 MiB, and the budget is twelve carries."""
    return _wave((128, 256, 256), int(64 * scale), 12 * 64 * MIB)


def flow(scale: float = 1) -> Workload:
    """Pseudo-spectral Navier-Stokes in vorticity form, with RK4."""
    size, dt = 128, 0.005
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
    return Workload(step, jnp.fft.rfft2, vorticity, jnp.zeros(int(1024 * scale)), 16 * MIB)


def implicit(scale: float = 1) -> Workload:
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
    return Workload(step, start, jnp.full((192, 192), 0.01), jnp.zeros(int(200 * scale)), 8 * MIB)


def tiny(scale: float = 1) -> Workload:
    """A ring of 128 oscillators: a carry of 512 bytes."""
    step = lambda rate, u, _: (u + 1e-4 * (jnp.sin(rate * jnp.roll(u, 1)) - u), None)
    start = lambda rate: jnp.linspace(0, 1, 128)
    return Workload(step, start, jnp.full(128, 1.5), jnp.zeros(int(262_144 * scale)), 16 * MIB)


def chain(scale: float = 1) -> Workload:
    """The same for 4,096 oscillators, to be run as a while loop."""
    start = lambda rate: jnp.linspace(0, 1, 4096)
    xs = jnp.zeros(int(100_000 * scale))
    return Workload(tiny().step, start, jnp.full(4096, 1.5), xs, 2 * MIB)


WORKLOADS = {each.__name__: each for each in (wave, wave3d, flow, implicit, tiny, chain)}
