"""Size, time and gradient error of each codec, on the FWI example's default problem."""

import itertools
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np

import diskvjp

from .measure import MIB
from .suites import Bench

CODECS = (None, "zstd", "lz4", "bfloat16", "int16", "int8")


def compression(bench: Bench) -> None:
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    from seismic import inversion
    from seismic.survey import make_survey

    survey = make_survey()
    observed, _ = inversion.simulate(survey, survey.true, survey.wavelet)

    def gradient(scan):
        of_batch = inversion.make_gradient(survey.grid, scan)
        return lambda v: inversion.add_up(of_batch, survey, 1, v, survey.wavelet, observed)[1]

    expected = gradient(jax.lax.scan)(survey.start)
    print("\n## Compression\n\n| strategy | codec | written, MiB | time, s | gradient error |")
    print("|---|---|---|---|---|")
    with diskvjp.open_store(bench.folder) as store:
        for strategy, codec in itertools.product(("residuals", "carries"), CODECS):
            options = {"strategy": strategy, "compression": codec, "segment_length": 32}
            ours = gradient(partial(diskvjp.scan_with_disk_residuals, store=store, **options))
            before = store.stats().bytes_written
            error = np.linalg.norm(ours(survey.start) - expected) / np.linalg.norm(expected)
            store.flush()
            written = store.stats().bytes_written - before
            times = []
            for _ in range(bench.rounds):
                start = time.perf_counter()
                ours(survey.start)
                times.append(time.perf_counter() - start)
            seconds = statistics.median(times)
            print(f"| {strategy} | {codec} | {written / MIB:.1f} | {seconds:.2f} | {error:.1e} |")
