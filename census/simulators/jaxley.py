import jax
import jax.numpy as jnp
import jaxley as jx
from jaxley.channels import HH

jax.config.update("jax_enable_x64", True)

STEP_MS = 0.025


def cell(steps):
    """Fit the conductances of a branched neuron to a voltage trace."""
    neuron = jx.Cell(jx.Branch(jx.Compartment(), ncomp=4), parents=[-1, 0, 0, 1, 1, 2, 2])
    neuron.insert(HH())
    duration = steps * STEP_MS
    soma = neuron.branch(0).loc(0.0)
    soma.stimulate(jx.step_current(1.0, duration - 2, 0.1, STEP_MS, duration), verbose=False)
    soma.record("v", verbose=False)
    for name in ("HH_gNa", "HH_gK"):
        neuron.branch("all").make_trainable(name, verbose=False)

    def loss(parameters, observed):
        voltages = jx.integrate(neuron, params=parameters, delta_t=STEP_MS)
        return jnp.mean((voltages[0, :steps] - observed) ** 2)

    return loss, neuron.get_parameters(), jnp.full(steps, -60.0)
