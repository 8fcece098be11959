import os
import subprocess
import sys
import textwrap
import time
import traceback

import numpy as np
import psutil

from diskvjp._backends import open_backend

PRELUDE = """
import atexit, importlib.util, os, signal, sys
import numpy as np

# The package without its __init__.py, which would spend seconds on importing JAX.
sys.modules["diskvjp"] = importlib.util.module_from_spec(importlib.util.find_spec("diskvjp"))
from diskvjp._backends import open_backend

def open_with_record(uri, storage_options=None):
    backend = open_backend(uri, storage_options)
    backend.start_run("a", 1000)
    backend.write("a", 0, np.ones(1000, np.uint8))
    return backend
"""


def record(size_bytes, seed=0):
    return np.random.default_rng(seed).integers(256, size=size_bytes, dtype=np.uint8)


def read(backend, index, size_bytes):
    return backend.read("a", index, np.empty(size_bytes, np.uint8))


def open_with_record(*args):
    backend = open_backend(*args)
    backend.start_run("a", 1000)
    backend.write("a", 0, record(1000))
    return backend


def has_its_record(backend):
    return np.array_equal(read(backend, 0, 1000), record(1000))


def tree(path):
    return sorted(str(found.relative_to(path)) for found in path.rglob("*"))


def make_old(path, days):
    for file in path.rglob("*"):
        os.utime(file, (time.time() - days * 86400,) * 2)


def connections_to(url):
    peers = [found.raddr for found in psutil.Process().net_connections()]
    return sum(bool(peer) and url.endswith(f":{peer.port}") for peer in peers)


def as_printed(error):
    """Return an error's traceback, with those of chained errors even if they are suppressed."""
    text = "".join(traceback.format_exception(error)) + repr(error)
    return text + (as_printed(error.__context__) if error.__context__ else "")


def python_command(code, *args):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(code), *map(str, args)]


def run_python(code, *args, env=None):
    command = python_command(code, *args)
    env = os.environ | (env or {})
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
