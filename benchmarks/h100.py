"""Compiles a function for an NVIDIA H100 on a machine with no GPU, and reads the loops in it.

The result cannot run. Nothing is autotuned, and cuBLAS, cuDNN and cuFFT are absent, so programs
that need them may differ on a real device. Compiling a host callback without a device takes two
private details of JAX, which is why `locks/gpu.in` pins its version.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies
from jax.interpreters import mlir
from jax.stages import Compiled

_COMPUTATION = re.compile(r"^(?:ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_CALLED = re.compile(r"\b(?:body|condition|calls|to_apply|\w+_computations?)=(%[\w.-]+|\{[^}]*\})")
_WHILE = re.compile(r"^ +(?:ROOT )?%(\S+) = .* while\(.*", re.M)
_CONDITIONAL = re.compile(r"^ +(?:ROOT )?%\S+ = .* conditional\(", re.M)
_CALLBACK = re.compile(r'custom_call_target="\w*python\w*callback')
_TRIP_COUNT = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_ORIGIN = re.compile(r'op_name="([^"]*)"')
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?(%\S+) = (.*?) ([\w-]+)\((%[\w.-]+)?(.*)$", re.M)
_PINNED = "S(5)"  # XLA's name for that memory space.


class Copy(NamedTuple):
    """A copy between the device and pinned memory, in a loop that also has a loop of steps."""

    to_host: bool
    spans_steps: bool  # It starts before every loop beside it, and ends after them all.
    origin: str


class Loop(NamedTuple):
    """A `while` that holds no other."""

    name: str
    origin: str  # The JAX operations that it lies in.
    trip_count: int | None  # If unknown, each iteration copies the loop's predicate to the host.
    has_conditional: bool  # That copies its own predicate to the host.
    has_callback: bool


def compile_for_h100(function: Callable[..., Any], *args: Any) -> Compiled:
    """Return `jax.jit(function)` compiled for an H100. JAX must be confined to the CPU."""
    target = Path(__file__).with_suffix(".txtpb").read_text()
    topology = topologies.get_topology_desc("h100", "cuda", target_config=target, topology="1x1x1")
    sharding = jax.sharding.make_single_device_sharding(*topology.devices)
    shapes = jax.tree.map(lambda a: a.update(sharding=sharding), jax.eval_shape(lambda: args))
    with (
        # As on a machine that has the GPU.
        mock.patch.object(jax, "default_backend", return_value="gpu"),
        # Lowering a callback asks for a live backend, which it uses only on a TPU.
        mock.patch.object(mlir.ModuleContext, "get_backend", return_value=None),
    ):
        lowered = jax.jit(function).lower(*shapes)
    # A client that only compiles refuses the Python functions. The calls to them stay in the HLO.
    lowered._lowering.compile_args["host_callbacks"] = []
    return lowered.compile()


def innermost_loops(hlo: str) -> list[Loop]:
    """Return the innermost loops in the text of a compiled program."""
    computations = dict(_COMPUTATION.findall(hlo))

    def called_by(code: str) -> str:
        """Return the text of all that `code` calls, at any depth."""
        names = set(re.findall(r"%[\w.-]+", " ".join(_CALLED.findall(code))))
        return "".join(computations[name] + called_by(computations[name]) for name in names)

    loops = []
    for match in _WHILE.finditer(hlo):
        line, name = match.group(0, 1)
        if not _WHILE.search(within := called_by(line)):
            origin, count = _ORIGIN.search(line), _TRIP_COUNT.search(line)
            holds = (bool(pattern.search(within)) for pattern in (_CONDITIONAL, _CALLBACK))
            loops.append(Loop(name, origin[1] if origin else "", count and int(count[1]), *holds))
    return loops


def pinned_copies(hlo: str) -> list[Copy]:
    """Return the copies that could overlap steps. The text lists instructions as they will run."""
    copies = []
    for _, code in _COMPUTATION.findall(hlo):
        instructions = _INSTRUCTION.findall(code)
        loops = [at for at, each in enumerate(instructions) if each[2] == "while"]
        if not (loops and "buffer_python" in code):
            continue
        ends = {each[3]: at for at, each in enumerate(instructions) if each[2] == "copy-done"}
        origin = _ORIGIN.search(instructions[loops[0]][4])
        for at, (name, types, kind, *_) in enumerate(instructions):
            if kind in ("copy", "copy-start") and _PINNED in types:
                to_host = _PINNED in types.split("}")[0]
                spans = at < loops[0] and ends.get(name, at) > loops[-1]
                copies.append(Copy(to_host, spans, origin[1] if origin else ""))
    return copies


def unpinned_loans(hlo: str) -> int:
    """Count the calls that would be lent a buffer in the device's own memory."""
    calls = (each for each in _INSTRUCTION.findall(hlo) if each[2] == "custom-call")
    return sum("buffer_python" in rest and _PINNED not in types for _, types, _, _, rest in calls)
