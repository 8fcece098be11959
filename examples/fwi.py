"""Acoustic full-waveform inversion, with the wavefield's history kept in a store.

Shots are fired through a true velocity model and recorded at the surface. Starting from a blurred
model, L-BFGS-B then looks for the velocities that reproduce the recordings. The parts are in the
folder `seismic`, and are plain JAX: all that diskvjp adds is the choice of `scan` in `run`. With
--workers or --scheduler, the shots run on a Dask cluster, as `seismic/cluster.py` shows.
"""

import argparse
import contextlib
import functools
import math
import os
import sys
import time
from pathlib import Path

import jax
import numpy as np
from seismic import inversion, models, plots, wave
from seismic.survey import make_survey

import diskvjp


def run(survey, options, cluster, args):
    store = options["store"]
    corners = [survey.frequency / 2, survey.frequency] if args.bands is None else args.bands
    bands = inversion.make_bands(corners, args.iterations, survey.grid.dt)
    shots, steps, (width, depth) = len(survey.sources), len(survey.wavelet), survey.true.shape
    print(f"{width} x {depth} cells, {shots} shots of {steps:,} steps; records go to {store}")
    print(f"--sample-every can be up to {survey.longest_sampling} without aliasing")
    observed, first = (
        inversion.simulate(survey, model, survey.wavelet, cluster)[0]
        for model in (survey.true, survey.start)
    )
    if np.array_equal(observed, first):
        raise ValueError(
            "The starting model already explains the recordings. "
            "Pass another --start, or more --seconds."
        )

    if cluster:
        on_disk = cluster.local_gradient()
    else:
        scan = functools.partial(diskvjp.scan_with_disk_residuals, **options)
        on_disk = inversion.make_gradient(survey.grid, scan)
    memory = working_memory(on_disk, first_shots(survey, observed, args.batch))

    recovered, history = inversion.invert(survey, observed, on_disk, bands, args.batch, cluster)
    if args.save:
        models.write_model(args.save, recovered, survey.grid.spacing, args.axes, args.units)
    fitted, _ = inversion.simulate(survey, recovered, survey.wavelet, cluster)
    plots.draw(args.output, survey, recovered, observed, first, fitted, history)

    store.flush()
    stats = cluster.stats() if cluster else store.stats()
    before, after = (rms(model - survey.true) for model in (survey.start, recovered))
    print(f"misfit: 1 -> {(rms(fitted - observed) / rms(first - observed)) ** 2:.3g}")
    print(f"velocity error (rms, m/s): {before:.1f} -> {after:.1f}")
    print(f"peak memory of this process, measured: {peak_process_memory()}")
    print(f"records written: {stats.records_written:,} ({mebibytes(stats.bytes_written)} in all)")
    if cluster:
        print(f"workers that took shots: {len(cluster.counts)}")
        print(f"records that they read: {stats.records_read:,}, with {stats.replays} replays")
        print(f"seconds that they waited for the store and the cube: {stats.stall_seconds:.1f}")
    print(f"picture: {args.output}")
    if args.resume:
        print("progress stays in the store until: diskvjp clean STORE --resume NAME")
    print(f"gradient's working memory, by XLA's analysis: {memory}")
    compare(survey, on_disk, first_shots(survey, observed, 1), args.check)


def compare(survey, on_disk, one_shot, check):
    """Set plain JAX beside diskvjp. It takes one shot at a time, which needs the least memory."""
    others = {"lax.scan": inversion.make_gradient(survey.grid, jax.lax.scan)}
    if check:
        nested = inversion.make_gradient(survey.grid, wave.checkpointed_scan)
        others["nested jax.checkpoint"] = nested
    for name, gradient in others.items():
        print(f"the same with {name}, one shot at a time: {working_memory(gradient, one_shot)}")
    if not check:
        return
    results = {}
    for name, gradient in {"diskvjp": on_disk, **others}.items():
        results[name] = np.asarray(gradient(*one_shot)[1])[:, ~survey.water]
        # Another model, since a store that resumes would remember the first.
        start = time.perf_counter()
        jax.block_until_ready(gradient(survey.true, *one_shot[1:]))
        print(f"seconds for one shot's gradient with {name}: {time.perf_counter() - start:.3f}")
    error = rms(results["diskvjp"] - results["lax.scan"]) / rms(results["lax.scan"])
    print(f"gradient's relative error against lax.scan: {error:.1e}")


def first_shots(survey, observed, count):
    return survey.start, survey.wavelet, survey.sources[:count], observed[:count]


def working_memory(jitted, arguments):
    return mebibytes(jitted.lower(*arguments).compile().memory_analysis().temp_size_in_bytes)


def rms(values):
    return np.sqrt(np.mean(np.square(values, dtype=float)))


def mebibytes(size):
    return f"{size / 2**20:,.1f} MiB"


def peak_process_memory():
    if sys.platform == "win32":
        return "unknown"
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return mebibytes(unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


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
    add("--velocity", type=Path, help="true model: .npy, .sgy or .segy, or else raw float32")
    add("--start", type=Path, help="starting model (default: the true one, blurred)")
    add("--shape", type=count, nargs=2, metavar=("NX", "NZ"), help="cells in raw files")
    add("--spacing", type=amount, help="size of a cell in the files, in metres")
    add("--axes", type=str.lower, choices=["xz", "zx"], help="zx: arrays are indexed (depth, x)")
    add("--units", type=str.lower, choices=models.UNITS, help="of the files (default: m/s)")
    add("--stride", type=count, default=1, help="keep every Nth cell, for a faster run")
    add = parser.add_argument_group("survey (default: chosen to suit the model)").add_argument
    add("--shots", type=count, help="number of sources")
    add("--frequency", type=amount, help="peak frequency of the source, in Hz")
    add("--seconds", type=amount, help="length of a recording")
    add("--dt", type=amount, help="time step in seconds")
    add("--order", type=int, choices=wave.STENCILS, default=4, help="of accuracy in space")
    add("--free-surface", action="store_true", help="the top reflects, with ghosts and multiples")
    add = parser.add_argument_group("inversion").add_argument
    add("--iterations", type=count, help="of L-BFGS-B, over all bands (default: 40)")
    add("--bands", type=amount, nargs="*", metavar="HZ", help="low-pass corners to start with")
    add("--bounds", type=amount, nargs=2, metavar=("MIN", "MAX"), help="on the velocity, in m/s")
    add("--batch", type=count, default=1, help="shots that run together (default: %(default)s)")
    add = parser.add_argument_group("diskvjp").add_argument
    add("--store", help="a folder, a path ending in .zarr, or a URI such as s3://bucket/scratch")
    add("--strategy", choices=["auto", "carries", "residuals"], default="auto")
    add("--memory", help="budget for the loop, such as 32MiB (default: 64 wavefields a shot)")
    add("--compression", choices=["zstd", "lz4", "bfloat16", "int16", "int8"])
    add("--sample-every", type=count, metavar="K", help="form the gradient from every Kth step")
    add("--resume", metavar="NAME", help="catch up with a killed run of this name")
    add("--resume-every", metavar="DURATION", help="how often to save progress, such as 5min")
    group = parser.add_argument_group("Dask (default: shots run in this process)")
    add = group.add_mutually_exclusive_group().add_argument
    add("--workers", type=count, metavar="N", help="start so many workers on this machine")
    add("--scheduler", metavar="ADDRESS", help="of a running cluster, such as tcp://node1:8786")
    add = group.add_argument
    add("--shared", type=Path, metavar="FOLDER", help="that workers can read (default: --output's)")
    add = parser.add_argument
    add("--check", action="store_true", help="compare with lax.scan and nested checkpoints")
    add("--output", type=Path, default="fwi.png", help="the picture (default: %(default)s)")
    add("--save", type=Path, metavar="FILE", help="the recovered model, in any format above")
    add("--quick", action="store_true", help="a coarser grid, 2 shots and 4 iterations")
    return parser


def survey_from(args):
    if args.velocity:
        if models.is_raw(args.velocity) and not (args.shape and args.spacing):
            raise ValueError("--velocity needs --shape and --spacing for a file of raw floats.")
        if not args.spacing:
            raise ValueError("--velocity needs --spacing.")
        true = models.read_model(args.velocity, args.shape, args.axes, args.units)
    elif args.start or args.shape or args.spacing:
        raise ValueError("--start, --shape and --spacing go with --velocity.")
    else:
        true = models.layered_model()
    stride, start = args.stride * (2 if args.quick else 1), None
    if args.start:
        start = models.read_model(args.start, true.shape, args.axes, args.units)[::stride, ::stride]
    return make_survey(
        true[::stride, ::stride],
        start,
        spacing=(args.spacing or 20.0) * stride,
        shots=args.shots or (2 if args.quick else 8),
        frequency=args.frequency,
        seconds=args.seconds,
        dt=args.dt,
        bounds=args.bounds,
        free_surface=args.free_surface,
        order=args.order,
    )


def check_outputs(args):
    """Fail now, rather than after the inversion."""
    for flag, path in {"--output": args.output, "--save": args.save}.items():
        if path and not path.parent.is_dir():
            raise ValueError(f"{flag}: there is no folder {path.parent}.")
        if path and path.is_dir():
            raise ValueError(f"{flag}: {path} is a folder. Name a file.")
    if args.output.suffix.lower() not in (".png", ".jpg", ".pdf", ".svg"):
        raise ValueError("--output must end in .png, .jpg, .pdf or .svg.")
    taken = [path.resolve() for path in (args.velocity, args.start, args.output) if path]
    if args.save and args.save.resolve() in taken:
        raise ValueError(f"--save would overwrite {args.save}. Choose another name.")


def store_from(args):
    if not args.resume:
        if args.resume_every:
            raise ValueError("--resume-every goes with --resume.")
        return diskvjp.use_store(args.store)
    if not (uri := args.store or os.environ.get("DISKVJP_STORE")):
        raise ValueError("--resume needs a --store that outlasts this run.")
    return diskvjp.open_store(uri, resume=args.resume, resume_every=args.resume_every)


def options_from(args, survey, store):
    wavefield_bytes = np.pad(survey.true, survey.grid.margins).nbytes
    return {
        "store": store,
        "strategy": args.strategy,
        "memory": args.memory or 64 * wavefield_bytes * args.batch,
        "compression": args.compression,
        "sample_every": args.sample_every,
    }


def cluster_from(args, survey, options):
    if not (args.scheduler or args.workers):
        if args.shared:
            raise ValueError("--shared goes with --workers or --scheduler.")
        return contextlib.nullcontext()
    if not (shared := args.shared or args.output.parent).is_dir():
        raise ValueError(f"--shared: there is no folder {shared}.")
    from seismic import cluster  # Nothing else needs Dask.

    return cluster.connect(args.scheduler, args.workers, shared, survey, args.batch, options)


def main():
    parser = make_parser()
    args = parser.parse_args()
    args.iterations = args.iterations or (4 if args.quick else 40)
    try:
        check_outputs(args)
        survey = survey_from(args)
        with store_from(args) as store:
            options = options_from(args, survey, store)
            with cluster_from(args, survey, options) as cluster:
                run(survey, options, cluster, args)
    except (ValueError, OSError, diskvjp.StoreError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")


if __name__ == "__main__":
    main()
