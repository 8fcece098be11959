"""Runs each example as a user would, and reads what it prints."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray
from matplotlib.image import imread
from seismic.models import read_model

EXAMPLES = Path(__file__).parents[1] / "examples"


class Report:
    """An example's output, which is lines of `label: numbers`."""

    def __init__(self, text):
        self.text = text

    def __getitem__(self, label):
        match = re.search(rf"^.*{re.escape(label)}[^:\n]*: (.*)$", self.text, re.MULTILINE)
        assert match, f"No line about {label!r} in:\n{self.text}"
        numbers = re.findall(r"nan|inf|\d[\d.]*(?:e[-+]\d+)?", match[1].replace(",", ""))
        return [float(number) for number in numbers]

    def ratio(self, label):
        before, after = self[label]
        return after / before

    def memory_ratio(self):
        return self["working memory"][0] / self["the same with"][0]


@pytest.fixture
def run(tmp_path):
    def run(name, *args, store="store", env=None):
        result = subprocess.run(
            [sys.executable, EXAMPLES / name, "--quick", "--store", store, *args],
            cwd=tmp_path,
            env=os.environ | (env or {}),
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        assert "Warning" not in result.stderr
        report = Report(result.stdout)
        assert report["records written"][0] > 0
        assert not list((tmp_path / store).rglob("*"))
        return report

    return run


def assert_is_picture(path):
    assert imread(path)[..., :3].std() > 0.1


def write_velocities(folder):
    true = np.full((64, 40), 2000, "<f4")
    true[:, :6] = 1500
    true.tofile(folder / "start.bin")
    true[20:44, 14:24] = 2200
    true.tofile(folder / "true.bin")
    np.save(folder / "true.npy", true)


def test_fwi_recovers_its_own_model(run, tmp_path):
    report = run("fwi.py", "--check", "--memory", "1MiB")
    assert report.ratio("misfit") < 0.3
    assert report.ratio("velocity error") < 0.95
    assert report["relative error"][0] < 1e-4
    assert report.memory_ratio() < 0.2
    assert report["nested jax.checkpoint, one shot"] < report["lax.scan, one shot"]
    assert_is_picture(tmp_path / "fwi.png")


@pytest.mark.slow
def test_fwi_reads_velocity_files_and_writes_to_zarr(run, tmp_path):
    write_velocities(tmp_path)
    files = "--velocity true.bin --start start.bin --shape 64 40 --spacing 10 --output block.png"
    files += " --save found.sgy"
    options = "--strategy residuals --compression zstd --bands 6 --batch 2 --sample-every 3"
    report = run("fwi.py", *files.split(), *options.split(), store="records.zarr")
    assert re.search(r"zarr://.*records\.zarr", report.text)
    assert "32 x 20 cells" in report.text
    assert report["velocity error"][0] == pytest.approx(200 * np.sqrt(240 / 2560), abs=0.1)
    assert report.ratio("velocity error") < 0.95
    assert report.ratio("misfit") < 0.5
    assert_is_picture(tmp_path / "block.png")
    true = np.fromfile(tmp_path / "true.bin", "<f4").reshape(64, 40)[::2, ::2]
    error = np.sqrt(np.mean((read_model(tmp_path / "found.sgy") - true) ** 2))
    assert error == pytest.approx(report["velocity error"][1], abs=0.1)


@pytest.mark.slow
def test_fwi_on_s3(run, s3):
    report = run("fwi.py", "--free-surface", store=s3.uri, env=s3.env)
    assert report.ratio("misfit") < 0.3
    assert s3.uri in report.text
    assert s3.keys() == []


@pytest.fixture
def run_here(tmp_path, monkeypatch, capsys):
    """Runs an example in this process, which spares the imports."""

    def run_here(name, args):
        monkeypatch.chdir(tmp_path)
        argv = [name, "--quick", "--store", str(tmp_path / "store"), *args.split()]
        monkeypatch.setattr(sys, "argv", argv)
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return Report(capsys.readouterr().out)

    return run_here


@pytest.mark.slow
def test_fwi_resumes(run_here, tmp_path):
    args = "--stride 2 --iterations 2 --resume job --resume-every 1min --save"
    first, second = (run_here("fwi.py", f"{args} {name}") for name in ("first.vp", "second.vp"))
    assert first["records written"][0] > second["records written"][0] == 0
    assert (tmp_path / "first.vp").read_bytes() == (tmp_path / "second.vp").read_bytes()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--velocity absent.bin --shape 64 40 --spacing 10", "No such file.*absent.bin"),
        ("--velocity true.bin --shape 64 41 --spacing 10", "10,240 bytes.*10,496. Check --shape"),
        ("--velocity zeros.bin --shape 8 8 --spacing 10", "zeros.bin does not hold"),
        ("--velocity true.bin", "needs --shape and --spacing"),
        ("--velocity true.npy", "needs --spacing"),
        ("--velocity true.npy --spacing 10 --start zeros.bin", "256 bytes.*10,240"),
        ("--velocity true.npy --spacing 0.01 --frequency 10", "Is --spacing in metres"),
        ("--velocity true.npy --spacing 10 --save ./true.npy", "would overwrite true.npy"),
        ("--start start.bin", "go with --velocity"),
        ("--dt 0.1", "unstable.*--dt below"),
        ("--bounds 1500 9000 --dt 0.005", "unstable at 9000 m/s"),
        ("--bounds 1.5 4.5", "must contain the starting model"),
        ("--bands 500", "below the Nyquist"),
        ("--stride 50", "Check --stride"),
        ("--resume-every 1min", "goes with --resume"),
        ("--shared .", "goes with --workers"),
        ("--workers 2 --shared absent", "no folder absent"),
        ("--save absent/found.npy", "no folder absent"),
        ("--shots 0", "not a positive number"),
        ("--output absent/fwi.png", "no folder absent"),
        ("--output fwi.picture", "--output must end in"),
        ("--store true.bin/records", "true.bin"),
        ("--memory 1KiB", "needs at least"),
    ],
)
def test_fwi_explains_bad_input(args, message, run_here, tmp_path, capsys):
    write_velocities(tmp_path)
    np.zeros((8, 8), "<f4").tofile(tmp_path / "zeros.bin")
    with pytest.raises(SystemExit, match="2"):
        run_here("fwi.py", args)
    assert re.search(f"error: .*{message}", capsys.readouterr().err)


@pytest.mark.slow
def test_custom_vjp(run):
    report = run("custom_vjp.py")
    assert report["relative error"][0] < 1e-5
    assert report["records written"] == report["records read"]
    assert report["records written"][0] == 100
    assert report.memory_ratio() < 0.2


@pytest.mark.slow
def test_adaptive_ode(run):
    report = run("adaptive_ode.py")
    assert report["relative error"][0] < 1e-10
    assert report.ratio("misfit") < 0.05
    assert report["fitted rates"] == pytest.approx(report["true rates"], rel=0.03)


@pytest.mark.slow
def test_four_d_var(run, tmp_path):
    report = run("four_d_var.py", "--check")
    assert report["relative error"][0] < 1e-3
    assert report["cost"][1] == pytest.approx(report["the minimum to expect"][0], rel=0.2)
    assert report.ratio("vorticity's error") < 0.3
    assert report.ratio("model error") < 0.85
    assert report.memory_ratio() < 0.25
    assert_is_picture(tmp_path / "four_d_var.png")
    dataset = xarray.open_zarr(tmp_path / "four_d_var_quick.zarr", chunks=None)
    errors = np.sqrt(np.mean((dataset.analysis - dataset.truth).values ** 2, axis=(1, 2)))
    assert errors[0] == pytest.approx(report["vorticity's error"][1], abs=0.01)
    assert errors.max() < 0.5
    assert dataset.control[1:].std() > 0 and dataset.gradient[1:].std() > 0


def test_four_d_var_minimises_with_one_chunk_in_memory(tmp_path):
    example = runpy.run_path(str(EXAMPLES / "four_d_var.py"))

    class Chunked:
        shape, chunks = (50, 2), (example["CHUNK"], 2)

        def __init__(self):
            self.values = np.zeros(self.shape, np.float32)

        def __getitem__(self, rows):
            assert len(self.values[rows]) <= example["CHUNK"]
            return self.values[rows]

        def __setitem__(self, rows, values):
            self.values[rows] = values

    control, gradient = Chunked(), Chunked()
    best, weights = np.linspace(0, 0.02, 100).reshape(50, 2), np.array([1, 100])

    def evaluate():
        gradient.values[:] = weights * (control.values - best)
        has_blown_up = np.abs(control.values).max() > 0.1  # As the first trial has.
        return np.nan if has_blown_up else np.sum(weights * (control.values - best) ** 2) / 2

    costs = example["minimise"](evaluate, control, gradient, 8, tmp_path)
    assert costs == sorted(costs, reverse=True)
    np.testing.assert_allclose(control.values, best, atol=2e-4)


def test_four_d_var_leaves_a_dataset_that_it_cannot_use(run_here, tmp_path, capsys):
    theirs = xarray.Dataset({"forcing": ("time", np.arange(3.0))})
    theirs.to_zarr(tmp_path / "theirs.zarr", zarr_format=2)
    with pytest.raises(SystemExit, match="2"):
        run_here("four_d_var.py", "--dataset theirs.zarr")
    assert "needs a variable 'forcing' with the dimensions" in capsys.readouterr().err
    assert xarray.open_zarr(tmp_path / "theirs.zarr", chunks=None).identical(theirs)


@pytest.mark.slow
def test_sharded_wave(run):
    report = run("sharded_wave.py", env={"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"})
    assert report["devices"][0] == 4
    assert report["relative error"][0] < 1e-4
    assert report["records written"][0] % 4 == 0
    assert report.memory_ratio() < 0.5
