"""4D-Var: find a forced, turbulent flow from a rough first guess and observations full of gaps.

The simulator is exponax, whose rollout calls `lax.scan` and returns every frame. `diskvjp.offload`
differentiates it unchanged, while the forcing and the observations stream in from a Zarr dataset
and the analysis streams back into it. None of them is ever whole in memory, except for the one
comparison with plain JAX at the end.
"""

import argparse
import functools
import logging
import tempfile
from pathlib import Path

import exponax
import jax
import jax.numpy as jnp
import numpy as np
import xarray
import zarr
from matplotlib.figure import Figure
from scipy import optimize
from tqdm import tqdm

import diskvjp

DT = 0.005
NOISE = 0.5  # The standard deviation of an observation's error.
BACKGROUND_ERROR = 1.5  # And that of the first guess's.
DIMS = ("time", "x", "y")
CHUNK = 20  # Frames.


def make_model(cells):
    flow = exponax.stepper.NavierStokesVorticity(2, 2 * np.pi, cells, DT, diffusivity=0.003)
    return exponax.ForcedStepper(flow)


def forecast(model, start, forcing):
    """Return the vorticity after each step, as (time, x, y)."""
    step = lambda state, force: model(state, force[None])
    rollout = exponax.rollout(step, len(forcing), takes_aux=True, constant_aux=False)
    return rollout(start[None], forcing)[:, 0]


def eddies(white_noise):
    """Keep the large scales of a field, and its variance. This is the square root of B."""
    k = np.hypot(*np.meshgrid(*[np.fft.fftfreq(len(white_noise), 1 / len(white_noise))] * 2))
    spectrum = k * np.exp(-((k / 3.5) ** 2))
    return jnp.fft.ifft2(spectrum / np.sqrt(np.mean(spectrum**2)) * jnp.fft.fft2(white_noise)).real


def cost(model, control, background, forcing, observed, analysis=None):
    """The start is background + B^(1/2) control, so the background term is just |control|^2 / 2."""
    trajectory = forecast(model, background + BACKGROUND_ERROR * eddies(control), forcing)
    if analysis is not None:
        diskvjp.write_stream(analysis, trajectory)
    # Drop the gaps before squaring. After it, the gradient would be 0 * NaN.
    departures = jnp.where(jnp.isnan(observed), 0, trajectory - observed) / NOISE
    return (jnp.sum(control**2) + jnp.sum(departures**2)) / 2


def variable(path, name, shape):
    """Return a variable of the dataset as a Zarr array to write to. A new one is all NaN."""
    if name not in zarr.open_group(path, mode="r"):
        blank = xarray.Dataset({name: (DIMS, np.broadcast_to(np.float32("nan"), shape))})
        blank.to_zarr(path, mode="a", encoding={name: {"chunks": (CHUNK, *shape[1:])}})
    return zarr.open_array(path / name, mode="r+")


def make_dataset(path, cells, steps, store):
    """A twin experiment: a true flow, and what a satellite would see of it between the clouds."""
    random = np.random.default_rng(0)
    noise = lambda *shape: random.standard_normal((*shape, cells, cells), np.float32)
    start, error, one_wind, other_wind = np.asarray(jax.jit(jax.vmap(eddies))(noise(4)))
    start, space = 3 * start, np.linspace(0, 2 * np.pi, cells, endpoint=False)
    xarray.Dataset(
        {"background": (DIMS[1:], start + BACKGROUND_ERROR * error)},
        {"time": DT * np.arange(1, steps + 1), "x": space, "y": space},
    ).to_zarr(path, mode="w-", zarr_format=2)
    forcing, truth, observed = (
        variable(path, name, (steps, cells, cells)) for name in ("forcing", "truth", "observed")
    )

    chunks = np.split(np.arange(steps), range(CHUNK, steps, CHUNK))
    for frames in chunks:
        turn = 3 * DT * frames[:, None, None]
        forcing[frames] = 2 * (np.cos(turn) * one_wind + np.sin(turn) * other_wind)
    model = make_model(cells)
    simulate = lambda start, forcing: diskvjp.write_stream(truth, forecast(model, start, forcing))
    diskvjp.offload(simulate)(start, diskvjp.stream(forcing))
    store.flush()
    for frames in chunks:
        on_track = (np.arange(cells) - 7 * frames[:, None]) % cells == 0
        working = (frames < 0.4 * steps) | (frames >= 0.6 * steps)
        clear = random.random((len(frames), 1, cells)) < 0.5
        seen = on_track[:, :, None] & working[:, None, None] & clear
        observed[frames] = np.where(seen, truth[frames] + NOISE * noise(len(frames)), np.nan)


def open_dataset(path):
    dataset = xarray.open_zarr(path, chunks=None)
    for name, dims in {"forcing": DIMS, "observed": DIMS, "background": DIMS[1:]}.items():
        if name not in dataset or set(dataset[name].dims) != set(dims):
            raise ValueError(f"{path} needs a variable {name!r} with the dimensions {dims}.")
    if dataset.sizes["x"] != dataset.sizes["y"]:
        raise ValueError(f"The grid must be square, but {path} has {dict(dataset.sizes)}.")
    return dataset.transpose(*DIMS, ...)


def assimilate(value_and_grad, guess, iterations):
    """Return the best control, and the cost after each iteration."""
    costs = [float(value_and_grad(guess)[0])]
    if not np.isfinite(costs[0]):
        raise ValueError("The forecast is not finite. Only `observed` may have gaps.")
    control = lambda x: x.reshape(guess.shape).astype(np.float32)

    def objective(x):
        value, gradient = value_and_grad(control(x))
        if not np.isfinite(value):  # A trial so wild that the model blew up: take a shorter one.
            return 10 * costs[0], np.zeros_like(x)
        return float(value), np.ravel(gradient).astype(float)

    with tqdm(total=iterations, desc="L-BFGS") as bar:

        def report(intermediate_result):
            costs.append(intermediate_result.fun)
            bar.update()

        result = optimize.minimize(
            objective,
            guess.ravel(),
            jac=True,
            method="L-BFGS-B",
            callback=report,
            options={"maxiter": iterations},
        )
    return control(result.x), costs


def draw(dataset, costs, path):
    first, last = dataset.isel(time=0), dataset.isel(time=-1)
    panels = {
        "Background": dataset.background,
        "Analysis at the start": first.analysis,
        "Truth at the start": first.get("truth"),
        f"Observed in the last {CHUNK} steps": dataset.observed[-CHUNK:].mean("time"),
        "Analysis at the end": last.analysis,
        "Truth at the end": last.get("truth"),
    }
    figure = Figure(figsize=(14, 7), layout="constrained")
    grid = figure.add_gridspec(2, 4)
    limit = float(abs(first.analysis).max())
    for index, (title, field) in enumerate(panels.items()):
        if field is not None:
            place = grid[divmod(index, 3)]
            axes = figure.add_subplot(place, title=title, xticks=[], yticks=[], facecolor="grey")
            axes.imshow(field.T, cmap="RdBu_r", vmin=-limit, vmax=limit, origin="lower")
    figure.add_subplot(grid[:, 3], title="Cost", xlabel="iteration").semilogy(costs)
    figure.savefig(path, dpi=100)


def run(path, store, iterations, picture):
    dataset = open_dataset(path)
    background, guess = dataset.background.values, np.zeros(dataset.background.shape, np.float32)
    series = dataset.forcing, dataset.observed
    analysis = variable(path, "analysis", dataset.observed.shape)

    def prepare(fun, *data):
        """Return the gradient as a function of the control, and its working memory in MiB."""
        compiled = jax.jit(jax.value_and_grad(fun)).lower(guess, background, *data).compile()
        memory = compiled.memory_analysis().temp_size_in_bytes / 2**20
        return lambda control: compiled(control, background, *data), memory

    loss = functools.partial(cost, make_model(len(guess)))
    flat = diskvjp.offload(functools.partial(loss, analysis=analysis), memory=256 * guess.nbytes)
    streamed, ours = prepare(flat, *map(diskvjp.stream, series))
    control, costs = assimilate(streamed, guess, iterations)

    plain, theirs = prepare(loss, *(each.values for each in series))
    gradient, expected = (each(control / 2)[1] for each in (streamed, plain))
    error = np.linalg.norm(gradient - expected) / np.linalg.norm(expected)

    streamed(control)  # Every call writes its trajectory, so the best one must come last.
    store.flush()
    stats, dataset = store.stats(), open_dataset(path)
    draw(dataset, costs, picture)
    print(f"cost: {costs[0]:.0f} -> {costs[-1]:.0f}")
    if "truth" in dataset:
        guesses = dataset.background, dataset.analysis[0]
        before, after = (np.sqrt(((each - dataset.truth[0]) ** 2).mean()) for each in guesses)
        print(f"initial vorticity's error (rms): {before:.2f} -> {after:.2f}")
    print(f"gradient's relative error against plain JAX: {error:.1e}")
    print(f"gradient's working memory, by XLA's analysis: {ours:,.1f} MiB")
    print(f"the same without offload: {theirs:,.1f} MiB")
    print(f"records written: {stats.records_written:,} ({stats.bytes_written / 2**20:,.1f} MiB)")
    print(f"analysis: {path}")
    print(f"picture: {picture}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--dataset", type=Path, help="a Zarr folder, made if absent (default: four_d_var.zarr)")
    add("--store", help="a folder or a URI")
    add("--output", default="four_d_var.png", help="the picture")
    add("--quick", action="store_true", help="a small grid and a short window")
    args = parser.parse_args()
    cells, steps, iterations = (32, 40, 10) if args.quick else (64, 200, 60)
    path = args.dataset or Path("four_d_var_quick.zarr" if args.quick else "four_d_var.zarr")
    try:
        with diskvjp.use_store(args.store) as store:
            if not path.exists():
                with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # All or nothing.
                    make_dataset(draft := Path(folder, path.name), cells, steps, store)
                    draft.rename(path)
            run(path, store, iterations, args.output)
    except (ValueError, OSError, diskvjp.StoreError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("diskvjp").setLevel(logging.INFO)
    main()
