"""Times diskvjp beside other ways to get the same gradient, and checks each target as a ratio."""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from . import suites
from .compression import compression
from .resume import killed, resume
from .sampling import sampling
from .solver import solver
from .speed import TARGETS, TITLE, speed
from .streams import stream_beyond_ram, streams

USUAL = (speed, suites.wave, suites.flow, suites.implicit, suites.tiny, suites.wave3d)
USUAL += (suites.throttled, suites.backends, suites.while_loop, suites.flat, compression)
USUAL += (solver, streams, sampling)
USUAL += (resume, killed)
ON_REQUEST = (suites.beyond_ram, stream_beyond_ram)


def main() -> None:
    known = {suite.__name__: suite for suite in (*USUAL, *ON_REQUEST)}
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help=f"of {', '.join(known)} (default: all but the last two)")
    add("--models", nargs="+", choices=TARGETS, default=[*TARGETS], help="for speed (default: all)")
    add("--deepwave", metavar="PYTHON", help="a Python that has Deepwave, to race speed's wave")
    add("--folder", default=".", help="on the disk to be measured (default: here)")
    add("--rounds", type=int, default=3, help="timings of each method (default: 3)")
    add("--scale", type=float, default=1, help="of each loop's length; targets are for 1")
    add("--output", type=Path, default=Path("benchmark"), help="stem of the .json and .png files")
    args = parser.parse_args()
    if unknown := set(args.names) - set(known):
        parser.error(f"there is no benchmark {min(unknown)!r}")
    if args.rounds < 1 or not args.scale > 0 or not Path(args.folder).is_dir():
        parser.error("--rounds and --scale must be positive, and --folder must exist")
    if args.deepwave and not shutil.which(args.deepwave):
        parser.error(f"--deepwave must name a Python program, but {args.deepwave!r} cannot be run")

    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=args.folder) as folder:
        folder = str(Path(folder).resolve())
        bench = suites.Bench(folder, args.rounds, args.scale, args.models, args.deepwave)
        for suite in [known[name] for name in args.names] or USUAL:
            suite(bench)
            args.output.with_suffix(".json").write_text(json.dumps(bench.results, indent=1))
    if TITLE not in bench.results:
        return
    try:
        from .plot import plot
    except ImportError:
        print("\nInstall matplotlib to get a plot.")
    else:
        plot(bench.results[TITLE], args.output.with_suffix(".png"))
        print(f"\nPlot: {args.output.with_suffix('.png')}")


main()
