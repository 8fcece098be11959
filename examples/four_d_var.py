"""Weak-constraint 4D-Var: find a turbulent flow, and its model's errors, from satellite tracks.

The unknown, or *control*, has a frame for the error of the first state and one for the error of
each step's forcing, so it is as long as the run. It stays in a Zarr dataset, and so do its
gradient, the forcing and the analysis. None of them is ever whole in memory, except for `--check`.

The simulator is exponax, whose rollout calls `lax.scan` and returns every frame. `diskvjp.offload`
differentiates it unchanged.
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
from jax.scipy.ndimage import map_coordinates
from matplotlib.figure import Figure
from tqdm import trange

import diskvjp

DT = 0.005
LENGTH = 2 * np.pi  # Of each side of the periodic domain.
NOISE = 0.5  # The standard deviation of an observation's error.
BACKGROUND_ERROR = 1.5  # That of the first guess's.
FORCING_ERROR = 15.0  # That of the forcing's, which is independent from step to step.
FIELD = ("time", "x", "y")
CONTROL = ("start_and_steps", "x", "y")
TRACK = ("track_time", "track_x", "track_y")
CHUNK = 20  # Frames.

# The model and the cost, in plain JAX.


def make_model(cells):
    flow = exponax.stepper.NavierStokesVorticity(2, LENGTH, cells, DT, diffusivity=0.003)
    return exponax.ForcedStepper(flow)


def eddies(white_noise):
    """Keep the large scales of a field, and its variance: the root of the errors' correlation."""
    cells = white_noise.shape[-1]
    k = np.hypot(*np.meshgrid(*[np.fft.fftfreq(cells, 1 / cells)] * 2))
    spectrum = k * np.exp(-((k / 3.5) ** 2))
    return jnp.fft.ifft2(spectrum / np.sqrt(np.mean(spectrum**2)) * jnp.fft.fft2(white_noise)).real


def forecast(model, control, background, forcing):
    """Return the vorticity after each step, as (time, x, y)."""
    start = background + BACKGROUND_ERROR * eddies(control[0])
    forcing = forcing + FORCING_ERROR * eddies(control[1:])
    step = lambda state, force: model(state, force[None])
    rollout = exponax.rollout(step, len(forcing), takes_aux=True, constant_aux=False)
    return rollout(start[None], forcing)[:, 0]


def along_track(trajectory, time, x, y):
    """Interpolate in time and space. The first frame is the state after one step."""
    spacing = LENGTH / trajectory.shape[1]
    return map_coordinates(trajectory, [time / DT - 1, x / spacing, y / spacing], 1, mode="wrap")


def cost(model, control, background, forcing, track, observed):
    """The control is white noise, so the background and model terms are together |control|^2/2."""
    trajectory = forecast(model, control, background, forcing)
    departures = (along_track(trajectory, *track) - observed) / NOISE
    return (jnp.sum(control**2) + jnp.sum(departures**2)) / 2


# Conjugate gradients, on Zarr arrays of which one chunk at a time is in memory.


def chunks(array):
    return [slice(start, start + CHUNK) for start in range(0, array.shape[0], CHUNK)]


def dot(first, second):
    return sum(float(np.sum(first[rows] * second[rows], dtype=float)) for rows in chunks(first))


def assign(target, function, *arrays):
    for rows in chunks(target):
        target[rows] = function(*(array[rows] for array in arrays))


def line_search(evaluate, control, direction, cost, slope, step):
    """Move the control to a lower cost. Return the step and that cost, or None if there is none."""
    position = 0.0

    def cost_at(step):
        nonlocal position
        assign(control, lambda x, d: x + (step - position) * d, control, direction)
        position = step
        return evaluate()

    # The cost is nearly quadratic, so one trial gives a parabola whose bottom is a good step.
    above_tangent = cost_at(step) - (cost + slope * step)
    if 0 < above_tangent < np.inf:
        step *= -slope * step / (2 * above_tangent)
    for _ in range(10):
        if (lower := cost_at(step)) < cost:  # Not so for the NaN of a model that blew up.
            return step, lower
        step /= 4
    cost_at(0.0)
    return None


def minimise(evaluate, control, gradient, iterations, folder):
    """Improve the control in place, by Polak and Ribiere's method. Return each iteration's cost.

    `evaluate()` returns the cost of what is in `control`, and fills `gradient`.
    """
    costs = [evaluate()]
    if not np.isfinite(costs[0]):
        raise ValueError("The cost is not finite. Only `observed` may have gaps.")
    direction, previous = (
        zarr.create_array(folder / name, shape=control.shape, chunks=control.chunks, dtype="f4")
        for name in ("direction", "previous")
    )
    squared_norm = dot(gradient, gradient)
    step, momentum = 1 / np.sqrt(squared_norm), 0.0
    for _ in trange(iterations, desc="conjugate gradients"):
        assign(direction, lambda d, g, momentum=momentum: momentum * d - g, direction, gradient)
        assign(previous, np.copy, gradient)
        slope = dot(gradient, direction)
        if not (found := line_search(evaluate, control, direction, costs[-1], slope, step)):
            break
        step, cost = found
        costs.append(cost)
        previous_norm, squared_norm = squared_norm, dot(gradient, gradient)
        momentum = max(0.0, (squared_norm - dot(gradient, previous)) / previous_norm)
        if momentum * dot(gradient, direction) >= squared_norm:  # That way would lead uphill.
            momentum = 0.0
    return costs


# The dataset.


def zeros(path, name, dims, shape):
    """Add or overwrite a variable of the dataset, and return it as a Zarr array to write to."""
    if name not in zarr.open_group(path, mode="r"):
        blank = xarray.Dataset({name: (dims, np.broadcast_to(np.float32("nan"), shape))})
        blank.to_zarr(path, mode="a", encoding={name: {"chunks": (CHUNK, *shape[1:])}})
    array = zarr.open_array(path / name, mode="r+")
    assign(array, np.zeros_like, array)
    return array


def simulate(target, control, background, forcing, track, store):
    """Write the forecast from a control to `target`, and return its values along the track."""
    model = make_model(len(background))

    @diskvjp.offload
    def write(control, forcing):
        trajectory = forecast(model, control, background, forcing)
        diskvjp.write_stream(target, trajectory)
        return along_track(trajectory, *track)

    values = np.asarray(write(diskvjp.stream(control), diskvjp.stream(forcing)))
    store.flush()
    return values


def make_track(cells, steps, random):
    """A satellite crosses the domain aslant every two steps. It has an outage, and clouds."""
    frames = np.arange(0, steps - 1, 1 / cells)
    is_working = (frames < 0.45 * steps) | (frames >= 0.55 * steps)
    frames = frames[is_working & (random.random(len(frames)) < 0.7)]
    track = DT * (frames + 1), LENGTH * (0.191 * frames % 1), LENGTH * (0.5 * frames % 1)
    return [each.astype(np.float32) for each in track]


def make_dataset(path, cells, steps, store):
    """A twin experiment: a true flow, with errors as the cost assumes, and what is seen of it."""
    random = np.random.default_rng(0)
    noise = lambda *shape: random.standard_normal(shape, np.float32)
    background, one_wind, other_wind = np.asarray(jax.jit(eddies)(noise(3, cells, cells)))
    background, space = 3 * background, np.linspace(0, LENGTH, cells, endpoint=False)
    times = DT * np.arange(1, steps + 1)
    xarray.Dataset(
        {"background": (FIELD[1:], background)}, {"time": times, "x": space, "y": space}
    ).to_zarr(path, mode="w-", zarr_format=2)

    forcing = zeros(path, "forcing", FIELD, (steps, cells, cells))
    wind = lambda turn: 2 * (np.cos(turn) * one_wind + np.sin(turn) * other_wind)
    assign(forcing, wind, 3 * times[:, None, None])
    control = zeros(path, "true_control", CONTROL, (steps + 1, cells, cells))
    assign(control, lambda chunk: noise(*chunk.shape), control)

    truth, track = zeros(path, "truth", FIELD, forcing.shape), make_track(cells, steps, random)
    seen = simulate(truth, control, background, forcing, track, store)
    xarray.Dataset(
        {"observed": ("point", seen + NOISE * noise(len(seen)))},
        {name: ("point", values) for name, values in zip(TRACK, track, strict=True)},
    ).to_zarr(path, mode="a")


def open_dataset(path):
    dataset = xarray.open_zarr(path, chunks=None)
    points = dict.fromkeys(["observed", *TRACK], ("point",))
    for name, dims in {"forcing": FIELD, "background": FIELD[1:], **points}.items():
        if name not in dataset or set(dataset[name].dims) != set(dims):
            raise ValueError(f"{path} needs a variable {name!r} with the dimensions {dims}.")
    if dataset.sizes["x"] != dataset.sizes["y"]:
        raise ValueError(f"The grid must be square, but {path} has {dict(dataset.sizes)}.")
    end = DT * dataset.sizes["time"]
    in_window = (dataset.track_time >= np.float32(DT)) & (dataset.track_time <= np.float32(end))
    is_usable = in_window & dataset.observed.notnull()
    if not is_usable.any():
        raise ValueError(f"{path} has no observation with a track_time from {DT} to {end}.")
    return dataset.isel(point=is_usable.values).transpose(..., *FIELD[1:])


# The experiment.


def total_model_error(control):
    """Return the vorticity that the forcing's errors have added over the whole window."""
    total = sum(np.sum(control[rows].values, axis=0) for rows in chunks(control))
    return FORCING_ERROR * DT * np.asarray(eddies(total - control[0].values))


def draw(dataset, costs, path):
    estimates = {
        "Analysis at the start": dataset.analysis[0],
        "Analysis at the end": dataset.analysis[-1],
        "Total model error, estimated": total_model_error(dataset.control),
    }
    truths = {}
    if "truth" in dataset and "true_control" in dataset:
        truths = {
            "Truth at the start": dataset.truth[0],
            "Truth at the end": dataset.truth[-1],
            "Total model error, true": total_model_error(dataset.true_control),
        }
    figure = Figure(figsize=(14, 7), layout="constrained")
    grid = figure.add_gridspec(2, 4)
    limits = [float(abs(field).max()) for field in estimates.values()]
    colours = [{"cmap": "RdBu_r", "vmin": -limit, "vmax": limit} for limit in limits]
    for row, panels in enumerate([estimates, truths]):
        for column, (title, field) in enumerate(panels.items()):
            axes = figure.add_subplot(grid[row, column], title=title, xticks=[], yticks=[])
            axes.imshow(field.T, origin="lower", **colours[column])

    last = dataset.isel(point=dataset.track_time.values > DT * (dataset.sizes["time"] - CHUNK))
    title = f"Observed in the last {CHUNK} steps"
    axes = figure.add_subplot(grid[0, 3], title=title, xticks=[], yticks=[], facecolor="grey")
    axes.set(xlim=(0, LENGTH), ylim=(0, LENGTH), aspect="equal")
    axes.scatter(last.track_x, last.track_y, 12, last.observed, **colours[1])
    figure.add_subplot(grid[1, 3], title="Cost", xlabel="iteration").semilogy(costs)
    figure.savefig(path, dpi=100)


def compile_gradient(fun, *args):
    """Return the compiled value and gradient, and its working memory in MiB."""
    compiled = jax.jit(jax.value_and_grad(fun)).lower(*args).compile()
    return compiled, compiled.memory_analysis().temp_size_in_bytes / 2**20


def run(path, store, iterations, picture, check):
    dataset = open_dataset(path)
    background, observed = dataset.background.values, dataset.observed.values
    track = [dataset[name].values for name in TRACK]
    steps, *grid = dataset.forcing.shape
    control = zeros(path, "control", CONTROL, (steps + 1, *grid))
    gradient = zeros(path, "gradient", CONTROL, control.shape)

    loss = functools.partial(cost, make_model(len(background)))
    flat = diskvjp.offload(loss, memory=256 * background.nbytes)
    forcing = diskvjp.stream(dataset[["forcing"]])["forcing"]
    args = diskvjp.stream(control, gradient=gradient), background, forcing, track, observed
    value_and_grad, memory = compile_gradient(flat, *args)

    def evaluate():
        value, _ = value_and_grad(*args)  # Each call reads the control anew.
        store.flush()  # Now `gradient` is complete.
        return float(value)

    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        costs = minimise(evaluate, control, gradient, iterations, Path(folder))
    analysis = zeros(path, "analysis", FIELD, dataset.forcing.shape)
    simulate(analysis, control, background, dataset.forcing, track, store)

    stats, dataset = store.stats(), open_dataset(path)
    draw(dataset, costs, picture)
    print(f"cost: {costs[0]:.0f} -> {costs[-1]:.0f}")
    print(f"the minimum to expect, half the number of observations: {len(observed) // 2}")
    if "truth" in dataset:
        guesses = dataset.background, dataset.analysis[0]
        before, after = (np.sqrt(((each - dataset.truth[0]) ** 2).mean()) for each in guesses)
        print(f"initial vorticity's error (rms): {before:.2f} -> {after:.2f}")
    if "true_control" in dataset:
        true, found = map(total_model_error, (dataset.true_control, dataset.control))
        before, after = (np.sqrt(np.mean(each**2)) for each in (true, true - found))
        print(f"total model error that is not explained (rms): {before:.2f} -> {after:.2f}")
    print(f"gradient's working memory, by XLA's analysis: {memory:,.1f} MiB")
    if check:
        loaded = control[:], background, dataset.forcing.values, track, observed
        plain, plain_memory = compile_gradient(loss, *loaded)
        expected = plain(*loaded)[1]
        error = np.linalg.norm(gradient[:] - expected) / np.linalg.norm(expected)
        print(f"the same without offload: {plain_memory:,.1f} MiB")
        print(f"gradient's relative error against plain JAX: {error:.1e}")
    print(f"records written: {stats.records_written:,} ({stats.bytes_written / 2**20:,.1f} MiB)")
    print(f"analysis, control and gradient: {path}")
    print(f"picture: {picture}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--dataset", type=Path, help="a Zarr folder, made if absent (default: four_d_var.zarr)")
    add("--store", help="a folder or a URI")
    add("--output", default="four_d_var.png", help="the picture")
    add("--check", action="store_true", help="compare the last gradient with plain JAX's")
    add("--quick", action="store_true", help="a small grid and a short window")
    args = parser.parse_args()
    cells, steps, iterations = (48, 80, 15) if args.quick else (64, 200, 60)
    path = args.dataset or Path("four_d_var_quick.zarr" if args.quick else "four_d_var.zarr")
    try:
        with diskvjp.use_store(args.store) as store:
            if not path.exists():
                with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # All or nothing.
                    make_dataset(draft := Path(folder, path.name), cells, steps, store)
                    draft.rename(path)
            run(path, store, iterations, args.output, args.check)
    except (ValueError, OSError, diskvjp.StoreError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("diskvjp").setLevel(logging.INFO)
    main()
