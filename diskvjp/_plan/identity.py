"""The name by which a later run knows a loop: all that decides its results and its records."""

import sys
from typing import Any

import jax

from .._bridge.lossy import LOSSY
from .._bridge.shards import Shards
from .._loop.loop import Loop
from .._step.parts import take_apart
from .._tracing.fingerprint import NoFingerprintError, essence, fingerprint
from .._tracing.staged import memoized


def software() -> dict[str, str]:
    return {name: sys.modules[name].__version__ for name in ("diskvjp", "jax", "jaxlib")}


@memoized
def name_of(loop: Loop) -> str:
    """Return a taped loop's fingerprint, or raise `NoFingerprintError`.

    What is stored for each step is decided apart from the step itself, so it counts too.
    """
    if loop.traits.makes_handles:
        raise NoFingerprintError("a call of diskvjp.save, whose handles end with the process")
    parts, bits = take_apart(loop), jax.config.jax_threefry_partitionable
    stored = parts.step, parts.rebuild, parts.needed, loop.options.compression in LOSSY
    return fingerprint(loop, stored, Shards.of(loop.types).mesh, software(), bits)


@essence.register
def _(loop: Loop) -> Any:
    options = loop.options
    lossy = options.compression, options.strategy, options.segment_length, options.memory_bytes
    steps = loop.step, loop.cond, loop.length, loop.reverse, loop.masked, loop.lanes
    return steps, options.x64, lossy if options.compression in LOSSY else None
