import jax
import jax.numpy as jnp
from jax_md import energy, simulate, space

PARTICLES, BOX = 128, 12.0


def soft_spheres(steps):
    """Tune the particles' diameters for the mean squared displacement along a trajectory."""
    displacement, shift = space.periodic(BOX)
    start = jax.random.uniform(jax.random.key(0), (PARTICLES, 2), maxval=BOX)

    def loss(diameters):
        potential = energy.soft_sphere_pair(displacement, sigma=diameters)
        init, apply = simulate.nve(potential, shift, dt=1e-3)

        def step(state, _):
            state = apply(state)
            return state, state.position

        _, positions = jax.lax.scan(step, init(jax.random.key(1), start, kT=0.1), length=steps)
        moved = jax.vmap(space.map_bond(displacement), (0, None))(positions, start)
        return jnp.mean(moved**2)

    return loss, jnp.linspace(0.8, 1.2, PARTICLES)
