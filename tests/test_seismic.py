"""The FWI example's physics against closed forms and plain JAX, and its model files."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
import segyio
from checks import assert_close, uses
from scipy import special
from seismic import inversion, models, wave
from seismic.survey import make_survey, ricker

import diskvjp

MODEL = models.layered_model(44, 20)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def in_open_water(wavelet, dt, distances, speed=1500):
    """The wavelet, convolved with Green's function of two dimensions."""
    padded = 8 * len(wavelet)
    omega = 2 * np.pi * np.fft.rfftfreq(padded, dt)[1:, None]
    spectra = np.fft.rfft(wavelet, padded)[1:, None] * special.hankel2(0, omega * distances / speed)
    return np.fft.irfft(np.pad(spectra / 4j, ((1, 0), (0, 0))), axis=0)[: len(wavelet)]


@pytest.mark.parametrize(("free_surface", "order"), [(False, 4), (True, 4), (True, 8)])
def test_gathers_match_the_closed_form(free_surface, order):
    grid = wave.Grid(20.0, 0.002, 3000.0, free_surface, order)
    wavelet = ricker(4, grid.dt, 700)
    gather = wave.shoot(grid, np.full((50, 12), 1500, np.float32), wavelet, 3)[:, 8:]
    offsets = grid.spacing * np.arange(5, 47)
    expected = in_open_water(wavelet, grid.dt, offsets)
    if free_surface:
        expected -= in_open_water(wavelet, grid.dt, np.hypot(offsets, 2 * wave.ROW * grid.spacing))
    assert max(map(relative_error, np.transpose(gather), expected.T)) < 0.01


def test_the_pml_reflects_under_a_thousandth(monkeypatch):
    """Against a grid so large that nothing returns from its edges in time."""
    grid, margin = wave.Grid(20.0, 0.003, 3000.0), 40
    wavelet, water = ricker(7.5, grid.dt, 330), np.full((30, 10), 1500, np.float32)
    small = wave.shoot(grid, water, wavelet, 3)
    monkeypatch.setattr(wave, "ROW", wave.ROW + margin)
    large = wave.shoot(grid, np.pad(water, margin, "edge"), wavelet, 3 + margin)[:, margin:-margin]
    assert (np.abs(small - large).max(axis=0) < 1e-3 * np.abs(large).max(axis=0)).all()


@pytest.mark.parametrize(("free_surface", "order"), [(False, 4), (True, 8)])
def test_waves_die_out_at_the_longest_time_step(free_surface, order):
    dt = 0.999 * wave.courant_limit(order) * 20 / MODEL.max()
    survey = make_survey(MODEL, dt=float(dt), seconds=12, free_surface=free_surface, order=order)
    assert survey.bounds[1] < 1.002 * MODEL.max()
    gather = np.abs(wave.shoot(survey.grid, MODEL, survey.wavelet, 20))
    assert gather[-200:].max() < 1e-3 * gather.max()


@pytest.fixture(scope="module")
def problem():
    survey = make_survey(MODEL, shots=3, free_surface=True)
    observed, _ = inversion.simulate(survey, survey.true, survey.wavelet)
    return survey, observed, inversion.make_gradient(survey.grid, jax.lax.scan)


def total(problem, value_and_grad, batch=1, change=0):
    survey, observed, _ = problem
    velocity = (survey.start + change).astype(np.float32)
    return inversion.add_up(value_and_grad, survey, batch, velocity, survey.wavelet, observed)


def test_the_gradient_matches_finite_differences(problem):
    gradient = total(problem, problem[2])[1]
    for change in 3 * np.random.default_rng(0).random((2, *MODEL.shape)):
        up, down = (total(problem, problem[2], change=sign * change)[0] for sign in (1, -1))
        assert np.sum(gradient * change) == pytest.approx((up - down) / 2, rel=5e-3)


def test_batches_on_disk_and_checkpoints_give_the_same_gradient(problem, store):
    survey, _, plain = problem
    value, gradient = total(problem, plain)
    on_disk = functools.partial(diskvjp.scan_with_disk_residuals, store=store)
    with uses(store):
        batched = total(problem, inversion.make_gradient(survey.grid, on_disk), batch=2)
    nested = total(problem, inversion.make_gradient(survey.grid, wave.checkpointed_scan))
    for other in (batched, nested):
        assert other[0] == pytest.approx(value, rel=1e-4)
        assert_close(other[1] / np.abs(gradient).max(), gradient / np.abs(gradient).max())


def test_sampling_within_the_printed_limit_keeps_the_gradient(problem, store):
    survey, _, plain = problem
    options = {"store": store, "sample_every": survey.longest_sampling}
    on_disk = functools.partial(diskvjp.scan_with_disk_residuals, **options)
    with uses(store):
        sampled = total(problem, inversion.make_gradient(survey.grid, on_disk))[1]
    assert survey.longest_sampling > 4
    assert 0 < relative_error(sampled, total(problem, plain)[1]) < 0.01


def test_a_filtered_wavelet_gives_the_filtered_gathers(problem):
    survey, observed, _ = problem
    low_pass = functools.partial(inversion.Band(4.0, 1).filter, dt=survey.grid.dt)
    gathers, _ = inversion.simulate(survey, survey.true, low_pass(survey.wavelet, axis=0))
    assert relative_error(gathers, low_pass(observed, axis=1)) < 1e-4
    assert np.linalg.norm(gathers) < np.linalg.norm(observed) / 2


@pytest.mark.slow
def test_an_inversion_keeps_the_water_and_the_bounds_and_repeats_itself(problem):
    survey, observed, plain = problem
    rock = survey.start[:, ~survey.water]
    survey = dataclasses.replace(survey, bounds=(float(rock.min()), float(rock.max())))
    bands = inversion.make_bands([6.0, 3.0], 8, survey.grid.dt)
    found, history = inversion.invert(survey, observed, plain, bands, 1)
    assert [(band.corner, len(each) - 1) for band, each in history.items()] == [
        (3.0, 1),
        (6.0, 1),
        (None, 6),
    ]
    assert all((np.diff(each) < 0).all() for each in history.values())
    assert (found[:, survey.water] == 1500).all()
    assert rock.min() <= found[:, ~survey.water].min() and found.max() == rock.max()
    assert found.tobytes() == inversion.invert(survey, observed, plain, bands, 1)[0].tobytes()


def test_a_frequency_too_high_for_the_grid_warns():
    with pytest.warns(UserWarning, match="only 1.5 cells"):
        make_survey(MODEL, frequency=20)


def npy(values):
    def write(path):
        with path.open("wb") as file:
            np.save(file, values)

    return write


def segy(sample_format, endian="big", traces=MODEL, label=None, **headers):
    def write(path):
        spec = segyio.spec()
        spec.format, spec.endian = sample_format, endian
        spec.tracecount, spec.samples = len(traces), range(traces.shape[1])
        with segyio.create(path, spec) as file:
            file.trace = traces.astype(file.dtype)
            for at in range(len(traces)):
                file.header[at] = {getattr(segyio.su, k): int(v[at]) for k, v in headers.items()}
            file.bin.update(format=label or sample_format)

    return write


def raw(values):
    return lambda path: path.write_bytes(values.tobytes())


SHAPE = {"shape": MODEL.shape}
LINE = np.arange(len(MODEL))
MIXED = np.roll(LINE, 12)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "write", "options"),
    [
        ("plain.vp", raw(MODEL), SHAPE),
        ("big-endian.bin", raw(MODEL.astype(">f4")), SHAPE),
        ("x-fastest", raw(MODEL.T), SHAPE | {"axes": "zx"}),
        ("km.bin", raw(MODEL / 1000), SHAPE | {"units": "km/s"}),
        ("UPPER CASE.NPY", npy(MODEL), SHAPE),
        ("big-endian.npy", npy(MODEL.astype(">f8")), {}),
        ("fortran.npy", npy(np.asfortranarray(MODEL)), {}),
        ("integers.npy", npy(MODEL.astype(np.int16)), {}),
        ("slice-of-3d.npy", npy(MODEL[:, None]), {}),
        ("depth-first.npy", npy(MODEL.T.copy()), {"axes": "zx"}),
        ("feet.npy", npy(MODEL / 0.3048), {"units": "ft/s"}),
        ("ibm.SGY", segy(1), {}),
        ("integers.sgy", segy(3), {}),
        ("ieee.segy", segy(5), {"axes": "zx"}),
        ("little-endian.segy", segy(5, "little"), {}),
        ("km.sgy", segy(1, traces=MODEL / 1000), {"units": "km/s"}),
        ("by-cdp.sgy", segy(5, traces=MODEL[MIXED], cdp=MIXED + 1, cdpx=20 * MIXED), {}),
        ("by-crossline.sgy", segy(5, traces=MODEL[MIXED], xline=MIXED, iline=0 * LINE + 7), {}),
        ("by-place.sgy", segy(5, traces=MODEL[MIXED], sx=3 * MIXED, sy=20 * MIXED), {}),
        ("backwards-diagonal.sgy", segy(5, cdp=99 - LINE, iline=LINE // 2, xline=LINE), {}),
    ],
)
def test_files_as_people_have_them_give_the_same_model(name, write, options, tmp_path):
    write(tmp_path / name)
    velocity = models.read_model(tmp_path / name, **options)
    assert velocity.dtype == np.float32
    np.testing.assert_allclose(velocity, MODEL, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "write", "options", "message"),
    [
        ("km.npy", npy(MODEL / 1000), {}, "1.5 to 2.8.*--units km/s"),
        ("km.bin", raw((MODEL / 1000).astype(">f4")), SHAPE, "--units km/s"),
        ("m.npy", npy(MODEL), {"units": "km/s"}, "not hold velocities in km/s"),
        ("gap.npy", npy(np.where(MODEL == 1500, np.nan, MODEL)), {}, "nan.*Every cell"),
        ("depth-first.npy", npy(MODEL.T), {}, "--axes zx"),
        ("depth-first.npy", npy(MODEL.T), SHAPE, "20 x 44 cells.*Check --axes"),
        ("small.npy", npy(MODEL[1:]), SHAPE, "43 x 20 cells.*44 x 20"),
        ("cube.npy", npy(np.stack([MODEL, MODEL])), {}, r"\(2, 44, 20\), not a 2-D"),
        ("pickle.npy", npy(MODEL.astype(object)), {}, "not a .npy file of numbers"),
        ("raw.npy", raw(MODEL), {}, "not a .npy file"),
        ("raw.sgy", raw(np.tile(MODEL, 2)), {}, "not SEG-Y"),
        ("cube.sgy", segy(5, iline=LINE // 11, xline=LINE % 11), {}, "4 inlines and 11 cross"),
        ("cube.sgy", segy(5, cdp=LINE % 11), {}, "only 11 CDP numbers"),
        ("cube.sgy", segy(5, cdp=LINE, cdpx=LINE // 4, cdpy=LINE % 4), {}, "3-D cube"),
        ("renumbered.sgy", segy(5, cdp=LINE, cdpx=MIXED), {}, "Sort and renumber"),
        ("ibm.sgy", segy(1, label=5), {}, "code 5.*IBM floats"),
        ("ibm.sgy", segy(1, traces=MODEL / 1000, label=5), {"units": "km/s"}, "IBM floats"),
        ("ieee.sgy", segy(5, "little", label=1), {}, "code 1.*IEEE floats"),
        ("integers.sgy", segy(2, label=5), {}, "32-bit integers"),
        ("short.sgy", segy(3, label=5), {}, "format code is wrong"),
        ("empty.sgy", raw(MODEL[:0]), {}, "not SEG-Y"),
        ("doubles.bin", raw(MODEL.astype(float)), SHAPE, "must hold float32"),
        ("swapped.bin", raw(MODEL), {"shape": MODEL.shape[::-1]}, "scrambled.*--shape"),
        ("two-to-one.bin", raw(MODEL[:40]), {"shape": (20, 40)}, "scrambled.*--shape"),
        (
            "x-fastest.bin",
            raw(models.layered_model().T),
            {"shape": (160, 56)},
            "scrambled.*--axes zx",
        ),
    ],
)
def test_a_wrong_file_gets_its_cause(name, write, options, message, tmp_path):
    write(tmp_path / name)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        models.read_model(tmp_path / name, **options)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (MODEL / 0.3048, "--units ft/s"),
        (MODEL.T, "--axes zx"),
        (MODEL.T.reshape(MODEL.shape), "--axes zx"),
    ],
)
def test_an_unlikely_raw_file_warns(values, message, tmp_path):
    raw(values)(tmp_path / "model.bin")
    with pytest.warns(UserWarning, match=message):
        models.read_model(tmp_path / "model.bin", values.shape)


def test_a_slow_segy_model_is_read_once_its_units_are_given(tmp_path):
    segy(5, traces=MODEL / 8)(tmp_path / "soil.sgy")
    with pytest.warns(UserWarning, match="IBM floats"):
        assert (models.read_model(tmp_path / "soil.sgy", units="m/s") == MODEL / 8).all()


@pytest.mark.parametrize("options", [{}, {"axes": "zx", "units": "km/s"}])
@pytest.mark.parametrize("name", ["found.NPY", "found.sgy", "found.vp"])
def test_a_saved_model_reads_back(name, options, tmp_path):
    models.write_model(tmp_path / name, MODEL, 12.5, **options)
    velocity = models.read_model(tmp_path / name, MODEL.shape, **options)
    np.testing.assert_allclose(velocity, MODEL, rtol=1e-6)


@pytest.mark.parametrize(("spacing", "interval"), [(12.5, 12_500), (40.0, 40)])
def test_saved_segy_has_its_geometry(spacing, interval, tmp_path):
    models.write_model(tmp_path / "found.sgy", MODEL, spacing)
    with segyio.open(tmp_path / "found.sgy", ignore_geometry=True) as file:
        assert segyio.dt(file) == interval
        assert list(file.attributes(segyio.su.cdpx)[:] / 100) == list(spacing * np.arange(44))
