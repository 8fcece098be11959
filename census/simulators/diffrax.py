"""Fit the diffusivity of each cell in a 2-D reaction-diffusion equation."""

import diffrax
import jax
import jax.numpy as jnp

SHAPE = (128, 128)


def allen_cahn(t, u, diffusivity):
    laplacian = sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1)) - 4 * u
    return diffusivity * laplacian + (u - u**3) / 100


def solve(diffusivity, duration, **settings):
    start = jax.random.uniform(jax.random.key(0), SHAPE, minval=-1)
    term, solver = diffrax.ODETerm(allen_cahn), diffrax.Tsit5()
    return diffrax.diffeqsolve(term, solver, 0, duration, y0=start, args=diffusivity, **settings).ys


def constant_steps(steps, checkpoints=None):
    """The loss is on the last frame."""
    adjoint = diffrax.RecursiveCheckpointAdjoint(checkpoints)

    def loss(diffusivity, observed):
        frames = solve(diffusivity, steps / 8, dt0=1 / 8, adjoint=adjoint)
        return jnp.mean((frames[-1] - observed) ** 2)

    return loss, jnp.ones(SHAPE), jnp.full(SHAPE, 0.1)


def adaptive_steps(steps):
    """The loss is on eight saved frames. Stability keeps the mean step near 0.44."""
    duration = 0.44 * steps
    saveat = diffrax.SaveAt(ts=jnp.linspace(duration / 8, duration, 8))
    controller = diffrax.PIDController(rtol=1e-4, atol=1e-6)

    def loss(diffusivity, observed):
        frames = solve(
            diffusivity, duration, dt0=0.1, saveat=saveat, stepsize_controller=controller
        )
        return jnp.mean((frames - observed) ** 2)

    return loss, jnp.ones(SHAPE), jnp.full((8, *SHAPE), 0.1)
