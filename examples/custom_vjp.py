"""A hand-written `custom_vjp` that keeps its residuals in a store, with `save` and `load`.

A chain of pendulums swings for many steps of an ordinary `lax.scan`. Each step's forward rule
saves its three arguments, so the scan stacks only a small handle for it.
"""

import argparse

import jax
import jax.numpy as jnp

import diskvjp

DT = 0.01


def step(x, y, z):
    """Advance the angles `x` and their rates `y`, for pendulums of stiffness `z`."""
    springs = jnp.roll(x, 1) - 2 * x + jnp.roll(x, -1)
    y = y + DT * (springs - z * jnp.sin(x) - 0.1 * y)
    return x + DT * y, y


@jax.custom_vjp
def stored_step(x, y, z):
    return step(x, y, z)


def forward(x, y, z):
    return step(x, y, z), diskvjp.save((x, y, z))


def backward(handle, cotangent):
    x, y, z = diskvjp.load(handle, consume=True)
    _, pullback = jax.vjp(step, x, y, z)
    return pullback(cotangent)


stored_step.defvjp(forward, backward)


def compile_gradient(step, stiffness, steps):
    def loss(z):
        angles = jnp.sin(jnp.linspace(0, 6 * jnp.pi, z.size))
        body = lambda state, _: (step(*state, z), None)
        (x, _), _ = jax.lax.scan(body, (angles, jnp.zeros_like(z)), length=steps)
        return jnp.mean(x**2)

    return jax.jit(jax.grad(loss)).lower(stiffness).compile()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", help="a folder or a URI")
    parser.add_argument("--quick", action="store_true", help="fewer pendulums and steps")
    args = parser.parse_args()
    pendulums, steps = (1024, 100) if args.quick else (32_768, 1000)
    stiffness = jnp.linspace(1, 2, pendulums)

    plain = compile_gradient(step, stiffness, steps)
    with diskvjp.use_store(args.store) as store:
        stored = compile_gradient(stored_step, stiffness, steps)
        gradient = stored(stiffness).block_until_ready()
        store.flush()
        stats = store.stats()

    expected = plain(stiffness)
    error = jnp.linalg.norm(gradient - expected) / jnp.linalg.norm(expected)
    ours, theirs = (each.memory_analysis().temp_size_in_bytes / 2**20 for each in (stored, plain))
    print(f"{pendulums:,} pendulums, {steps:,} steps")
    print(f"gradient's relative error against plain JAX: {error:.1e}")
    print(f"gradient's working memory, by XLA's analysis: {ours:,.2f} MiB")
    print(f"the same with plain JAX: {theirs:,.2f} MiB")
    print(f"records written: {stats.records_written:,} ({stats.bytes_written / 2**20:,.1f} MiB)")
    print(f"records read: {stats.records_read:,} ({stats.bytes_read / 2**20:,.1f} MiB)")
    print(f"still stored: {stats.bytes_stored / 2**20:,.1f} MiB")
    print(f"waited for the store: {stats.stall_seconds:.2f} s")


if __name__ == "__main__":
    main()
