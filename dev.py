"""Runs the example, the tests or the benchmarks, in an environment that it sets up on first use.

python3 dev.py example [options of examples/fwi.py]
python3 dev.py test [options of pytest]
python3 dev.py benchmark [options of python -m benchmarks]
python3 dev.py check
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / os.environ.get("DISKVJP_VENV", ".venv")
BIN = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")

# name: (the extra that it needs, its commands)
TASKS = {
    "example": ("examples", [["python", "examples/fwi.py"]]),
    "test": ("test", [["pytest", "--numprocesses=auto", "--maxprocesses=8", "--dist=worksteal"]]),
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


def run(program: str, *args: str) -> None:
    if status := subprocess.call([BIN / program, *args], cwd=ROOT):
        sys.exit(status)


def install(extra: str) -> None:
    stamp = ENVIRONMENT / f"installed-{extra}"
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing diskvjp[{extra}] in {ENVIRONMENT}", flush=True)
    if not any(BIN.glob("pip*")):
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    run("python", "-m", "pip", "install", "--quiet", "--editable", f".[{extra}]")
    stamp.write_text(wanted)


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("diskvjp needs Python 3.11 or later.")
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(__doc__)
    extra, commands = TASKS[sys.argv[1]]
    install(extra)
    for command in commands:
        run(*command, *sys.argv[2:])
