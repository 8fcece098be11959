import dynamiqs as dq
import jax.numpy as jnp

LEVELS = 48


def cavity(steps):
    """Tune a driven, lossy cavity's last population. The adaptive steps are about 0.07 long."""

    def loss(parameters):
        detuning, drive, decay = parameters
        a = dq.destroy(LEVELS)
        hamiltonian = detuning * a.dag() @ a + drive * (a + a.dag())
        times = jnp.linspace(0, 0.07 * steps, 101)
        result = dq.mesolve(hamiltonian, [jnp.sqrt(decay) * a], dq.coherent(LEVELS, 1.0), times)
        return dq.expect(dq.number(LEVELS), result.states[-1]).real

    return loss, jnp.array([1.0, 1.0, 0.05])
