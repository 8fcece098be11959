"""Fit a predator-prey model's rates through an ODE solver that chooses its own steps.

The number of steps depends on the rates, so the solver is a while loop, which JAX cannot
differentiate in reverse. `while_loop_with_disk_residuals` can, and needs no limit on that number.
"""

import argparse
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

import diskvjp

jax.config.update("jax_enable_x64", True)

TRUE_RATES = np.array([1.5, 1.0, 3.0, 1.0])
FIRST_GUESS = np.array([1.2, 0.7, 3.5, 1.4])
POPULATIONS = np.array([2.0, 1.0])


class State(NamedTuple):
    t: jax.Array
    y: jax.Array
    dt: jax.Array
    samples: jax.Array
    sampled: jax.Array
    steps: jax.Array


def lotka_volterra(y, rates):
    prey, predators = y
    birth, predation, death, feeding = rates
    return jnp.stack([prey * (birth - predation * predators), predators * (feeding * prey - death)])


def bogacki_shampine(f, y, dt):
    """Return a third-order step, and its distance from a second-order one."""
    k1 = f(y)
    k2 = f(y + dt / 2 * k1)
    k3 = f(y + 3 * dt / 4 * k2)
    after = y + dt * (2 * k1 + 3 * k2 + 4 * k3) / 9
    rough = y + dt * (7 * k1 + 6 * k2 + 8 * k3 + 3 * f(after)) / 24
    return after, jnp.max(jnp.abs(after - rough) / (1 + jnp.abs(y)))


def solve(rates, times, tolerance, while_loop=diskvjp.while_loop_with_disk_residuals):
    """Return the populations at `times`, and the number of steps that were tried."""

    def attempt(state):
        remaining = times[state.sampled] - state.t
        dt = jnp.minimum(state.dt, remaining)
        y, error = bogacki_shampine(lambda y: lotka_volterra(y, rates), state.y, dt)
        # The choice of steps is no part of the model, so it has no derivative.
        error = jax.lax.stop_gradient(error) / tolerance
        accept = error <= 1
        return State(
            t=jnp.where(accept, state.t + dt, state.t),
            y=jnp.where(accept, y, state.y),
            dt=dt * jnp.clip(0.9 * error ** (-1 / 3), 0.2, 5),
            samples=state.samples.at[state.sampled].set(y),
            sampled=state.sampled + (accept & (dt == remaining)),
            steps=state.steps + 1,
        )

    def unfinished(state):
        return (state.sampled < len(times)) & (state.dt > 0)

    first = State(0.0, POPULATIONS, 0.01, jnp.zeros((len(times), 2)), 0, 0)
    last = while_loop(unfinished, attempt, first)
    return last.samples, last.steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", help="a folder or a URI")
    parser.add_argument("--quick", action="store_true", help="a looser tolerance")
    args = parser.parse_args()
    tolerance = 1e-6 if args.quick else 1e-12
    times = jnp.linspace(0.2, 6, 30)
    noise = 0.02 * np.random.default_rng(0).standard_normal((len(times), 2))
    observed = jnp.log(solve(TRUE_RATES, times, tolerance)[0]) + noise

    def loss(rates, **loop):
        samples, steps = solve(rates, times, tolerance, **loop)
        return jnp.mean((jnp.log(samples) - observed) ** 2), steps

    value_and_grad = jax.jit(jax.value_and_grad(loss, has_aux=True))
    history = []

    def objective(rates):
        (value, steps), gradient = value_and_grad(rates)
        history.append((float(value), int(steps)))
        return value, gradient

    with diskvjp.use_store(args.store) as store:
        gradient = value_and_grad(FIRST_GUESS)[1]
        fit = optimize.minimize(objective, FIRST_GUESS, jac=True, bounds=[(0.3, 5)] * 4)
        store.flush()
        stats = store.stats()

    plain = jax.jacfwd(lambda rates: loss(rates, while_loop=jax.lax.while_loop)[0])
    expected = jax.jit(plain)(FIRST_GUESS)
    error = np.linalg.norm(gradient - expected) / np.linalg.norm(expected)
    misfits, steps = zip(*history)
    print(f"{len(history)} solves of {min(steps):,} to {max(steps):,} steps")
    print(f"misfit: {misfits[0]:.3g} -> {fit.fun:.3g}")
    for name, rates in {"first": FIRST_GUESS, "fitted": fit.x, "true": TRUE_RATES}.items():
        print(f"{name} rates:", *(f"{rate:.3f}" for rate in rates))
    print(f"gradient's relative error against forward mode on lax.while_loop: {error:.1e}")
    print(f"records written: {stats.records_written:,} ({stats.bytes_written / 2**20:,.2f} MiB)")


if __name__ == "__main__":
    main()
