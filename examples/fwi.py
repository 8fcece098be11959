"""Acoustic full-waveform inversion, with the wavefield's history kept in a store.

Shots are fired through a true velocity model and recorded at the surface. Starting from a blurred
model, L-BFGS then looks for the velocities that reproduce the recordings. The only line that
differs from a plain JAX program is the choice of `scan` in `make_loss`.
"""

import argparse
import dataclasses
import functools
import math
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage, optimize
from tqdm import tqdm

import diskvjp

BORDER = 16  # Cells of absorbing sponge on each side.
SURFACE = BORDER + 1  # The row of the sources and receivers.
COURANT_LIMIT = math.sqrt(3 / 8)  # Of this stencil, in two dimensions.


@dataclasses.dataclass(frozen=True)
class Survey:
    """An experiment. Models are indexed (x, depth), and units are metres and seconds."""

    true: np.ndarray
    start: np.ndarray
    water: np.ndarray
    bounds: tuple[float, float]
    spacing: float
    dt: float
    wavelet: np.ndarray
    sources: np.ndarray


def layered_model(width=160, depth=56):
    """Return folded and faulted layers under water, with a slow lens among them."""
    x, z = np.meshgrid(np.linspace(0, 1, width), np.linspace(0, 1, depth), indexing="ij")
    folded = z + 0.12 * np.exp(-(((x - 0.35) / 0.2) ** 2)) * z - 0.09 * (x > 0.82 - 0.25 * z)
    speeds = np.array([1800, 2150, 1950, 2450, 2250, 2800])
    velocity = speeds[np.digitize(folded, [0.24, 0.38, 0.52, 0.66, 0.8])]
    velocity[((x - 0.35) / 0.09) ** 2 + ((z - 0.55) / 0.06) ** 2 < 1] = 1800
    velocity[z < 0.1] = 1500
    return velocity.astype(np.float32)


def read_model(path, shape):
    size, expected = Path(path).stat().st_size, 4 * math.prod(shape)
    if size != expected:
        raise ValueError(
            f"{path} has {size:,} bytes, but {shape[0]} x {shape[1]} float32 values take "
            f"{expected:,}. Check --shape."
        )
    velocity = np.fromfile(path, "<f4").reshape(shape)
    if not np.all((velocity > 10) & (velocity < 20_000)):
        raise ValueError(f"{path} does not hold little-endian float32 velocities in m/s.")
    return velocity


def make_survey(
    true=None, start=None, spacing=20.0, shots=8, frequency=None, seconds=None, dt=None
):
    """Lay out a survey over a model. What is left out is chosen to suit the model."""
    true = layered_model() if true is None else true
    if start is None:
        start = 1 / ndimage.gaussian_filter(1 / true, (12, 5), mode="nearest")
    water = np.logical_and.accumulate((true == true[0, 0]).all(axis=0))
    if water.all():
        raise ValueError("The velocity is the same everywhere, so there is nothing to recover.")
    start = np.where(water, true, start)
    slowest, fastest = float(np.min([true, start])), float(np.max([true, start]))
    bounds = (0.95 * slowest, 1.05 * fastest)

    longest_dt = COURANT_LIMIT * spacing / bounds[1]
    dt = dt or 0.95 * longest_dt
    if dt > longest_dt:
        raise ValueError(
            f"A time step of {dt:g} s is unstable at {bounds[1]:.0f} m/s on a {spacing:g} m grid. "
            f"Pass a --dt below {longest_dt:.3g}, or leave it out."
        )
    frequency = frequency or slowest / (10 * spacing)
    seconds = seconds or 3 * true.shape[1] * spacing / float(start.mean()) + 3 / frequency
    phase = (np.pi * (frequency * dt * np.arange(math.ceil(seconds / dt)) - 1.2)) ** 2
    ricker = ((1 - 2 * phase) * np.exp(-phase)).astype(np.float32)
    sources = ((np.arange(shots) + 0.5) * true.shape[0] / shots).astype(np.int32)
    return Survey(true, start, water, bounds, spacing, dt, ricker, sources)


def laplacian(u):
    """Fourth order, for a spacing of one."""
    p = jnp.pad(u, 2)
    near = p[1:-3, 2:-2] + p[3:-1, 2:-2] + p[2:-2, 1:-3] + p[2:-2, 3:-1]
    far = p[:-4, 2:-2] + p[4:, 2:-2] + p[2:-2, :-4] + p[2:-2, 4:]
    return 4 / 3 * near - far / 12 - 5 * u


def simulate(survey, velocity, scan=jax.lax.scan):
    """Return the pressure at the surface, indexed (shot, time, x)."""
    courant = jnp.pad(velocity, BORDER, mode="edge") * (survey.dt / survey.spacing)
    ramp = np.pad(np.zeros(velocity.shape, np.float32), BORDER, "linear_ramp", end_values=1)
    damping = 1 / (1 + 0.2 * ramp**2)
    stiffness = courant**2

    def shoot(source):
        def step(fields, amplitude):
            before, now = fields
            force = laplacian(now).at[BORDER + source, SURFACE].add(amplitude)
            after = damping * (2 * now + stiffness * force) - (2 * damping - 1) * before
            return (now, after), now[BORDER:-BORDER, SURFACE]

        silence = jnp.zeros_like(stiffness)
        return scan(step, (silence, silence), survey.wavelet)[1]

    return jax.lax.map(shoot, survey.sources)


def make_loss(survey, *, in_memory=False, **options):
    """Return the misfit as a function of the velocity. It is 1 at `survey.start`.

    `options` go to `scan_with_disk_residuals`. With `in_memory`, the loop is `lax.scan` instead.
    """
    disk_scan = functools.partial(diskvjp.scan_with_disk_residuals, **options)
    scan = jax.lax.scan if in_memory else disk_scan
    record = jax.jit(functools.partial(simulate, survey))
    observed = record(survey.true)
    initial = jnp.sum((record(survey.start) - observed) ** 2)
    if initial == 0:
        raise ValueError(
            "The starting model already explains the recordings. "
            "Pass another --start, or more --seconds."
        )
    return lambda velocity: jnp.sum((simulate(survey, velocity, scan) - observed) ** 2) / initial


def invert(survey, value_and_grad, iterations):
    """Return the recovered model, and the misfit after each iteration."""
    # Deep, fast rock moves the recordings least, so a unit of the unknowns changes it the most.
    depth = np.linspace(0.05, 1, survey.start.shape[1])
    scale = (survey.start * np.sqrt(depth) * (survey.start / survey.start.mean())).ravel()
    start = survey.start.ravel()
    fixed = np.broadcast_to(survey.water, survey.start.shape).ravel()
    lower, upper = (np.where(fixed, 0, (bound - start) / scale) for bound in survey.bounds)

    def model(x):
        return (start + scale * x).reshape(survey.start.shape).astype(np.float32)

    # With bounds, L-BFGS-B's first trial is one gradient long. Make that a change of about 2%.
    weight = 0.02 / np.abs(np.ravel(value_and_grad(survey.start)[1]) * scale)[~fixed].max()

    def objective(x):
        value, gradient = value_and_grad(model(x))
        return weight * float(value), weight * scale * np.ravel(gradient)

    misfits = [1.0]
    with tqdm(total=iterations, desc="L-BFGS") as bar:

        def report(intermediate_result):
            misfits.append(intermediate_result.fun / weight)
            bar.set_postfix(misfit=f"{misfits[-1]:.3g}", refresh=False)
            bar.update()

        result = optimize.minimize(
            objective,
            np.zeros(start.size),
            jac=True,
            method="L-BFGS-B",
            bounds=optimize.Bounds(lower, upper),
            callback=report,
            options={"maxiter": iterations, "ftol": 0, "gtol": 0},
        )
    return model(result.x), misfits


def draw(survey, recovered, misfits, path):
    figure = Figure(figsize=(12, 6), layout="constrained")
    *panels, curve = figure.subplots(2, 2).ravel()
    width, depth = np.array(survey.true.shape) * survey.spacing / 1000
    style = {"vmin": survey.true.min(), "vmax": survey.true.max(), "cmap": "turbo"}
    models = {"True": survey.true, "Starting": survey.start, "Recovered": recovered}
    for axes, (name, velocity) in zip(panels, models.items()):
        image = axes.imshow(velocity.T, extent=(0, width, depth, 0), aspect="auto", **style)
        axes.set(title=f"{name} model", xlabel="x (km)", ylabel="depth (km)")
    figure.colorbar(image, ax=[*panels, curve], label="velocity (m/s)", aspect=40)
    curve.semilogy(misfits, marker=".")
    curve.set(title="Misfit", xlabel="iteration")
    figure.savefig(path, dpi=110)


def mebibytes(size):
    return f"{size / 2**20:,.1f} MiB"


def peak_process_memory():
    if sys.platform == "win32":
        return "unknown"
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return mebibytes(unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def run(survey, store, args):
    shots, steps, (width, depth) = len(survey.sources), len(survey.wavelet), survey.true.shape
    print(f"{width} x {depth} cells, {shots} shots of {steps:,} steps; records go to {store}")

    def compile_gradient(**options):
        return (
            jax.jit(jax.value_and_grad(make_loss(survey, **options))).lower(survey.start).compile()
        )

    on_disk = compile_gradient(
        store=store, strategy=args.strategy, memory=args.memory, compression=args.compression
    )
    in_memory = compile_gradient(in_memory=True)

    recovered, misfits = invert(survey, on_disk, args.iterations)
    draw(survey, recovered, misfits, args.output)
    store.flush()
    stats = store.stats()
    before, after = (
        np.sqrt(np.mean((model - survey.true) ** 2)) for model in (survey.start, recovered)
    )
    ours, theirs = (each.memory_analysis().temp_size_in_bytes for each in (on_disk, in_memory))
    print(f"misfit: 1 -> {misfits[-1]:.3g}")
    print(f"velocity error (rms, m/s): {before:.1f} -> {after:.1f}")
    print(f"gradient's working memory, by XLA's analysis: {mebibytes(ours)}")
    print(f"the same with lax.scan: {mebibytes(theirs)}")
    print(f"peak memory of this process, measured: {peak_process_memory()}")
    print(f"records written: {stats.records_written:,} ({mebibytes(stats.bytes_written)} in all)")
    print(f"picture: {args.output}")

    if args.check:  # Last, so that lax.scan's memory is not part of the peak above.
        gradient, expected = on_disk(survey.start)[1], in_memory(survey.start)[1]
        error = jnp.linalg.norm(gradient - expected) / jnp.linalg.norm(expected)
        print(f"gradient's relative error against lax.scan: {error:.1e}")


def positive(kind):
    def number(text):
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return kind(text)

    return number


def make_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    count, amount = positive(int), positive(float)
    add = parser.add_argument_group("model (default: built-in layers)").add_argument
    add("--velocity", help="true model: raw little-endian float32 in m/s, depth varying fastest")
    add("--start", help="starting model in the same format (default: the true one, blurred)")
    add("--shape", type=count, nargs=2, metavar=("NX", "NZ"), help="cells in the files")
    add("--spacing", type=amount, help="size of a cell in the files, in metres")
    add("--stride", type=count, default=1, help="keep every Nth cell, for a faster run")
    add = parser.add_argument_group("survey (default: chosen to suit the model)").add_argument
    add("--shots", type=count, help="number of sources")
    add("--frequency", type=amount, help="peak frequency of the source, in Hz")
    add("--seconds", type=amount, help="length of a recording")
    add("--dt", type=amount, help="time step in seconds")
    add = parser.add_argument_group("diskvjp").add_argument
    add("--store", help="a folder, a path ending in .zarr, or a URI such as s3://bucket/scratch")
    add("--strategy", choices=["auto", "carries", "residuals"], default="auto")
    add("--memory", default="32MiB", help="budget for the loop (default: %(default)s)")
    add("--compression", choices=["zstd", "lz4", "bfloat16", "int16", "int8"])
    add = parser.add_argument
    add("--iterations", type=count, help="of L-BFGS (default: 40)")
    add("--check", action="store_true", help="compare one gradient with lax.scan's, in memory")
    add("--output", type=Path, default="fwi.png", help="the picture (default: %(default)s)")
    add("--quick", action="store_true", help="a coarser grid, 2 shots and 4 iterations")
    return parser


def survey_from(args):
    if args.velocity:
        if not (args.shape and args.spacing):
            raise ValueError("--velocity needs --shape and --spacing.")
        true, spacing = read_model(args.velocity, args.shape), args.spacing
    elif args.start or args.shape or args.spacing:
        raise ValueError("--start, --shape and --spacing go with --velocity.")
    else:
        true, spacing = layered_model(), 20.0
    stride = args.stride * (2 if args.quick else 1)
    start = read_model(args.start, args.shape)[::stride, ::stride] if args.start else None
    true, shots = true[::stride, ::stride], args.shots or (2 if args.quick else 8)
    return make_survey(true, start, spacing * stride, shots, args.frequency, args.seconds, args.dt)


def main():
    parser = make_parser()
    args = parser.parse_args()
    args.iterations = args.iterations or (4 if args.quick else 40)
    try:
        if not args.output.parent.is_dir():
            raise ValueError(f"--output: there is no folder {args.output.parent}.")
        if args.output.suffix not in (".png", ".jpg", ".pdf", ".svg"):
            raise ValueError("--output must end in .png, .jpg, .pdf or .svg.")
        survey = survey_from(args)
        with diskvjp.use_store(args.store) as store:
            run(survey, store, args)
    except (ValueError, OSError, diskvjp.StoreError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")


if __name__ == "__main__":
    main()
