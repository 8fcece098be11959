"""Runs the example, the tests or the benchmarks, in an environment that it sets up on first use.

python3 dev.py example [options of examples/fwi.py]
python3 dev.py test [options of pytest]
python3 dev.py fuzz [options of python -m fuzz]
python3 dev.py benchmark [options of python -m benchmarks]
python3 dev.py census [options of python -m census]
python3 dev.py gpu [options of python -m benchmarks.gpu]
python3 dev.py emulators [options of pytest]
python3 dev.py check
python3 dev.py lock [--upgrade, or other options of uv pip compile]

DISKVJP_VENV is the environment's folder (.venv); census and gpu keep their own beside it.
DISKVJP_LOCK names the environment's versions in locks/: newest (the default), oldest, middle
or lagging.
"""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / os.environ.get("DISKVJP_VENV", ".venv")

# name: (the extra that it needs, its commands)
TASKS = {
    "example": ("examples", [["python", "examples/fwi.py"]]),
    "test": ("test", [["pytest", "--numprocesses=auto", "--maxprocesses=8", "--dist=worksteal"]]),
    "emulators": ("emulators", [["pytest", "tests/backends/test_emulators.py"]]),
    "fuzz": ("test", [["python", "-m", "fuzz"]]),
    "benchmark": ("test", [["python", "-m", "benchmarks"]]),
    "check": (
        "dev",
        [
            ["ruff", "check", "."],
            ["ruff", "format", "--check", "."],
            ["mypy"],
            ["lint-imports", "--no-logo"],
            ["mkdocs", "build", "--strict"],
        ],
    ),
}

# name: the options that, with pyproject.toml and locks/NAME.in, make locks/NAME.txt
TEST_LOCKS = {
    "newest": ["--universal", "--extra=dev", "--extra=emulators"],
    "oldest": ["--extra=test"],
    "lagging": ["--universal", "--extra=test"],
    "middle": ["--extra=test"],
}
CENSUS_LOCKS = {"census-new": ["--universal"], "census-old": ["--universal"]}
GPU_LOCKS = {"gpu": ["--python-platform=x86_64-manylinux_2_28"]}


def executable(program: str, environment: Path = ENVIRONMENT) -> Path:
    return environment / ("Scripts" if os.name == "nt" else "bin") / program


def run(program: str, *args: str, environment: Path = ENVIRONMENT) -> None:
    if status := subprocess.call([executable(program, environment), *args], cwd=ROOT):
        sys.exit(status)


def pip_install(*args: str, environment: Path = ENVIRONMENT) -> None:
    if not any(executable("pip", environment).parent.glob("pip*")):
        venv.create(environment, with_pip=True, symlinks=os.name != "nt")
    run("python", "-m", "pip", "install", "--quiet", *args, environment=environment)


def install(extra: str | None, lock_name: str, environment: Path = ENVIRONMENT) -> None:
    """Install diskvjp with an extra, at a lock's versions; or with no extra, the whole lock."""
    lock = ROOT / "locks" / f"{lock_name}.txt"
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + lock.read_bytes()).hexdigest()
    for stamp in environment.glob("installed-*"):
        if stamp.read_text() != wanted:
            stamp.unlink()
    stamp = environment / f"installed-{extra or lock_name}"
    if stamp.exists():
        return
    print(f"Installing {f'diskvjp[{extra}]' if extra else lock_name} in {environment}", flush=True)
    if extra:
        # Most of what is installed is never imported, and compiling it all takes a minute.
        options = "--no-compile", f"--constraint={lock}", "--editable", f".[{extra}]"
        pip_install(*options, environment=environment)
    else:
        pip_install("--no-deps", f"--requirement={lock}", environment=environment)
    stamp.write_text(wanted)
    if extra == "dev":  # It includes the tests' packages.
        stamp.with_name("installed-test").write_text(wanted)


def install_azurite() -> None:
    """Azure's emulator comes from npm."""
    program = ENVIRONMENT / "node_modules" / ".bin" / "azurite-blob"
    if not program.exists():
        npm = shutil.which("npm") or sys.exit("The emulators need npm, which comes with Node.js.")
        quietly = ["--no-audit", "--no-fund", "--ignore-scripts"]
        subprocess.check_call([npm, "install", "--prefix", ENVIRONMENT, *quietly, "azurite@3.35.0"])
    os.environ["DISKVJP_TEST_AZURITE"] = str(program)


def run_task(task: str, options: list[str]) -> None:
    lock_name = os.environ.get("DISKVJP_LOCK") or "newest"
    if lock_name not in TEST_LOCKS:
        sys.exit(f"DISKVJP_LOCK is {lock_name!r}, but must be one of {', '.join(TEST_LOCKS)}.")
    extra, commands = TASKS[task]
    install(extra, lock_name)
    if task == "emulators":
        install_azurite()
    for command in commands:
        run(*command, *options)


def run_census(options: list[str]) -> None:
    for name in CENSUS_LOCKS:
        environment = Path(f"{ENVIRONMENT}-{name}")
        install(None, name, environment)
        options = ["--python", name, str(executable("python", environment)), *options]
    run("python", "-m", "census", *options, environment=environment)


def run_gpu_check(options: list[str]) -> None:
    if sys.version_info < (3, 12) or (sys.platform, platform.machine()) != ("linux", "x86_64"):
        sys.exit("The GPU check needs Python 3.12 or later on x86-64 Linux, though no GPU.")
    environment = Path(f"{ENVIRONMENT}-gpu")
    install(None, "gpu", environment)
    run("python", "-m", "benchmarks.gpu", *options, environment=environment)


def write_locks(options: list[str]) -> None:
    pip_install("uv")
    for name, own_options in (TEST_LOCKS | CENSUS_LOCKS | GPU_LOCKS).items():
        python = f"--python-version={'3.12' if name in (*GPU_LOCKS, 'middle') else '3.11'}"
        files = ["pyproject.toml", f"locks/{name}.in", f"--output-file=locks/{name}.txt"]
        style = ["--quiet", "--no-annotate", "--custom-compile-command=python3 dev.py lock"]
        run("uv", "pip", "compile", python, *files, *style, *own_options, *options)


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("diskvjp needs Python 3.11 or later.")
    # Nothing is compiled when it is installed, so every worker and script would do that anew.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    task, *options = sys.argv[1:] or [""]
    if task == "lock":
        write_locks(options)
    elif task == "census":
        run_census(options)
    elif task == "gpu":
        run_gpu_check(options)
    elif task in TASKS:
        run_task(task, options)
    else:
        sys.exit(__doc__)
