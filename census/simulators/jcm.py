import jax.numpy as jnp
from jcm.model import Model
from jcm.physics.speedy.speedy_coords import get_speedy_coords

STEPS_A_DAY = 48


def forecast(steps):
    """Fit the initial temperature of a global atmosphere to its temperature every six hours."""
    model = Model(coords=get_speedy_coords(spectral_truncation=21), time_step=24 * 60 / STEPS_A_DAY)
    state = model.initial_state()

    def loss(temperature):
        start = state.replace(temperature_variation=temperature)
        predictions = model.run(start, save_interval=0.25, total_time=steps / STEPS_A_DAY)
        return jnp.mean((predictions.dynamics.temperature - 270) ** 2)

    return loss, state.temperature_variation
