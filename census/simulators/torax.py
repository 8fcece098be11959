import jax.numpy as jnp
import torax
from torax import experimental
from torax.examples import basic_config

STEP_SECONDS = 0.02


def fusion_gain(steps):
    """The derivative of a discharge's last fusion gain with respect to its plasma current."""
    timing = {
        "numerics": {"t_final": steps * STEP_SECONDS, "fixed_dt": STEP_SECONDS},
        "time_step_calculator": {"calculator_type": "fixed"},
    }
    step = experimental.make_step_fn(torax.ToraxConfig.from_dict(basic_config.CONFIG | timing))

    def loss(megaamperes):
        overrides = step.runtime_params_provider.update_provider(
            lambda provider: (provider.profile_conditions.Ip,),
            (experimental.TimeVaryingScalarUpdate(value=1e6 * megaamperes),),
        )
        _, outputs, last = experimental.run_loop_jit(step, steps, overrides)
        return outputs.Q_fusion[last]

    return loss, jnp.array([15.0])
