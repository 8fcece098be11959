import jax
import jax.numpy as jnp
import optimistix as optx


def denoising(steps):
    """Tune the weights of a denoiser, through the iterations of its solver."""
    rows, columns = jnp.indices((128, 128))
    clean = (jnp.hypot(rows - 64, columns - 64) < 40).astype(float)
    noisy = clean + jax.random.normal(jax.random.key(0), clean.shape) / 4

    def energy(image, args):
        noisy, weights = args
        slopes = [jnp.roll(image, 1, axis) - image for axis in (0, 1)]
        variation = jnp.sqrt(slopes[0] ** 2 + slopes[1] ** 2 + 0.01)
        return jnp.sum((image - noisy) ** 2 / 2 + weights * variation)

    def loss(weights, noisy, clean):
        solution = optx.minimise(
            energy,
            optx.GradientDescent(2e-3, rtol=1e-9, atol=1e-9),
            noisy,
            (noisy, weights),
            max_steps=steps,
            adjoint=optx.RecursiveCheckpointAdjoint(),
            throw=False,
        )
        return jnp.mean((solution.value - clean) ** 2)

    return loss, jnp.full(clean.shape, 0.2), noisy, clean
