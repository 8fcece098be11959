"""The models of `device.py`, at the sizes for an 80 GB device and for a CPU."""

from typing import Any, NamedTuple


class Model(NamedTuple):
    """The name of a function in `workloads.py`, and its arguments. The first is the steps."""

    workload: str
    large: tuple[Any, ...]
    small: tuple[Any, ...]
    must_win: bool = False  # Its target is to be ahead of every peer.


# The quick ones come first, and leave their time to the others.
MODELS = {
    "wave-512x512": Model("wave", (10_000, (512, 512)), (100, (32, 32))),
    "lstm": Model("lstm", (2000, 1024, 256), (36, 16, 4)),
    "flow": Model("flow", (500, 1024), (16, 16)),
    "wave-2048x2048": Model("wave", (10_000, (2048, 2048)), (100, (64, 64))),
    "wave-256x256x256": Model("wave", (4000, (256, 256, 256)), (64, (20, 20, 20))),
    "wave-512x512x512": Model("wave", (600, (512, 512, 512)), (64, (24, 24, 24))),
    "wave-512x512x512-long": Model("wave", (10_000, (512, 512, 512)), (100, (24, 24, 24)), True),
}
ON_REQUEST = {"wave-512x512x512-long"}  # At 2 ms a step, each method takes over a minute.
