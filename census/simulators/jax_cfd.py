import jax
import jax.numpy as jnp
import jax_cfd.base as cfd

STEPS_A_FRAME = 10


def turbulence(steps):
    """The gradient of decaying turbulence's mean kinetic energy, over frames ten steps apart."""
    grid = cfd.grids.Grid((64, 64), domain=((0, 2 * jnp.pi),) * 2)
    velocity = cfd.initial_conditions.filtered_velocity_field(jax.random.key(0), grid, 1.0)
    step = cfd.equations.semi_implicit_navier_stokes(density=1, viscosity=1e-2, dt=0.01, grid=grid)
    frame = cfd.funcutils.repeated(step, STEPS_A_FRAME)

    def loss(velocity):
        _, (u, v) = cfd.funcutils.trajectory(frame, steps // STEPS_A_FRAME)(velocity)
        return jnp.mean(u.data**2 + v.data**2) / 2

    return loss, velocity
