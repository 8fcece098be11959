"""4D-Var: find a turbulent flow's initial state from sparse, noisy observations of its future.

The simulator is exponax, whose rollouts call `lax.scan` themselves. `diskvjp.offload` moves their
residuals to a store without a change to exponax.
"""

import argparse
import logging

import exponax
import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from scipy import optimize
from tqdm import tqdm

import diskvjp

SENSOR_SPACING = 8  # In cells.
NOISE = 0.2


def make_problem(cells, windows, steps):
    """Return the cost and the flow as functions of a control vector, and the true vector."""
    stepper = exponax.stepper.NavierStokesVorticity(2, 2 * np.pi, cells, 0.01, diffusivity=0.003)
    forecast = exponax.rollout(exponax.repeat(stepper, steps), windows, include_init=True)

    # The prior: an initial state is white noise, filtered to keep its large eddies.
    k = np.hypot(*np.meshgrid(*[np.fft.fftfreq(cells, 1 / cells)] * 2))
    spectrum = k * np.exp(-((k / 3.5) ** 2))
    spectrum *= 3 / np.sqrt(np.mean(spectrum**2))

    def initial_state(control):
        return jnp.fft.ifft2(spectrum * jnp.fft.fft2(control.reshape(1, cells, cells))).real

    def observe(control):
        return forecast(initial_state(control))[1:, 0, ::SENSOR_SPACING, ::SENSOR_SPACING]

    random = np.random.default_rng(0)
    truth = random.standard_normal(cells**2, np.float32)
    exact = jax.jit(observe)(truth)
    observed = exact + NOISE * random.standard_normal(exact.shape, np.float32)

    def cost(control):
        return (jnp.sum(((observe(control) - observed) / NOISE) ** 2) + jnp.sum(control**2)) / 2

    return cost, jax.jit(lambda control: forecast(initial_state(control))[:, 0]), truth


def assimilate(value_and_grad, guess, iterations):
    """Return the best control vector, and the cost after each iteration."""
    costs = [float(value_and_grad(guess)[0])]
    with tqdm(total=iterations, desc="L-BFGS") as bar:

        def report(intermediate_result):
            costs.append(intermediate_result.fun)
            bar.update()

        result = optimize.minimize(
            lambda x: jax.tree.map(np.float64, value_and_grad(x.astype(np.float32))),
            guess,
            jac=True,
            method="L-BFGS-B",
            callback=report,
            options={"maxiter": iterations},
        )
    return result.x.astype(np.float32), costs


def draw(true, recovered, costs, path):
    figure = Figure(figsize=(12, 7), layout="constrained")
    grid = figure.add_gridspec(2, 3)
    limit = np.abs(true).max()
    sensors = np.meshgrid(*[np.arange(0, true.shape[-1], SENSOR_SPACING)] * 2)
    for row, (when, index) in enumerate({"start": 0, "end": -1}.items()):
        for column, (name, flow) in enumerate({"True": true, "Recovered": recovered}.items()):
            axes = figure.add_subplot(grid[row, column], xticks=[], yticks=[])
            axes.imshow(flow[index], cmap="RdBu_r", vmin=-limit, vmax=limit)
            axes.set_title(f"{name} vorticity at the {when}")
            if flow is true:
                axes.plot(*sensors, "k.", markersize=3)
    figure.add_subplot(grid[:, 2], title="Cost", xlabel="iteration").semilogy(costs)
    figure.supxlabel("Dots mark the sensors.")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", help="a folder or a URI")
    parser.add_argument("--output", default="four_d_var.png", help="the picture")
    parser.add_argument("--quick", action="store_true", help="a small grid and a short window")
    args = parser.parse_args()
    cells, windows, steps, iterations = (32, 4, 10, 10) if args.quick else (64, 10, 20, 100)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("diskvjp").setLevel(logging.INFO)

    cost, flow_of, truth = make_problem(cells, windows, steps)
    guess = np.zeros_like(truth)

    def compile_gradient(fun):
        return jax.jit(jax.value_and_grad(fun)).lower(guess).compile()

    plain = compile_gradient(cost)
    with diskvjp.use_store(args.store) as store:
        offloaded = compile_gradient(diskvjp.offload(cost, memory="4MiB"))
        control, costs = assimilate(offloaded, guess, iterations)
        gradient, expected = (each(control / 2)[1] for each in (offloaded, plain))
        error = np.linalg.norm(gradient - expected) / np.linalg.norm(expected)
        store.flush()
        stats = store.stats()

    true, first, recovered = (np.asarray(flow_of(each)) for each in (truth, guess, control))
    draw(true, recovered, costs, args.output)
    before, after = (np.sqrt(np.mean((flow[0] - true[0]) ** 2)) for flow in (first, recovered))
    ours, theirs = (each.memory_analysis().temp_size_in_bytes for each in (offloaded, plain))
    print(f"cost: {costs[0]:.0f} -> {costs[-1]:.0f}")
    print(f"initial vorticity's error (rms): {before:.2f} -> {after:.2f}")
    print(f"gradient's relative error against plain JAX: {error:.1e}")
    print(f"gradient's working memory, by XLA's analysis: {ours / 2**20:,.1f} MiB")
    print(f"the same without offload: {theirs / 2**20:,.1f} MiB")
    print(f"records written: {stats.records_written:,} ({stats.bytes_written / 2**20:,.1f} MiB)")
    print(f"picture: {args.output}")


if __name__ == "__main__":
    main()
