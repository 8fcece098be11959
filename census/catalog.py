"""The cases. Each `memory` is a fraction of what all residuals of `steps` steps would take."""

import dataclasses
import importlib
from typing import Any

Row = dict[str, Any]

NEW, OLD = "census-new", "census-old"


@dataclasses.dataclass(frozen=True)
class Case:
    """One program built on a simulator.

    Attributes:
        package: The simulator's name on PyPI.
        builder: `module.function` in `census.simulators`.
        lock: The environment in which it runs.
        steps: The shorter of its two lengths. The other is four times as long.
        memory: What `offload` is given.
        reversible: Whether plain JAX has a reverse mode for it. If not, `jacfwd` is the reference.
    """

    package: str
    builder: str
    lock: str
    steps: int
    memory: str
    reversible: bool = True

    def build(self, steps: int, **settings: Any) -> tuple[Any, ...]:
        module, function = self.builder.split(".")
        builder = getattr(importlib.import_module(f"census.simulators.{module}"), function)
        return builder(steps, **settings)


@dataclasses.dataclass(frozen=True)
class Race:
    """A case against its simulator's own adjoint, whose memory is `offload`'s budget.

    Attributes:
        settings: The builder's keywords, which choose that adjoint.
        most_ratio: The target for `offload`'s time over the rival's.
    """

    rival: str
    case: str
    steps: int
    settings: dict[str, Any]
    most_ratio: float


CASES = {
    "exponax": Case("exponax", "exponax.rollout", NEW, 200, "4MiB"),
    "flax": Case("flax", "flax.lstm", NEW, 256, "8MiB"),
    "diffrax-constant": Case("diffrax", "diffrax.constant_steps", NEW, 250, "8MiB"),
    "diffrax-adaptive": Case("diffrax", "diffrax.adaptive_steps", NEW, 250, "8MiB"),
    "optimistix": Case("optimistix", "optimistix.denoising", NEW, 250, "4MiB"),
    "fdtdx": Case("fdtdx", "fdtdx.inverse_design", NEW, 100, "16MiB"),
    "jaxley": Case("jaxley", "jaxley.cell", NEW, 1000, "4MiB"),
    "jax-md": Case("jax-md", "jax_md.soft_spheres", NEW, 200, "8MiB"),
    "mjx": Case("mujoco-mjx", "mjx.arms", NEW, 100, "4MiB", reversible=False),
    "dynamax-kalman": Case("dynamax", "dynamax.kalman_filter", NEW, 1000, "4MiB"),
    "dynamax-hmm": Case("dynamax", "dynamax.hidden_markov_model", NEW, 2000, "16MiB"),
    "dynamiqs": Case("dynamiqs", "dynamiqs.cavity", NEW, 250, "16MiB"),
    "brax": Case("brax", "brax.policy", OLD, 50, "8MiB"),
    "torax": Case("torax", "torax.fusion_gain", OLD, 50, "4MiB"),
    "jcm": Case("jcm", "jcm.forecast", OLD, 48, "128MiB"),
    "jax-cfd": Case("jax-cfd", "jax_cfd.turbulence", OLD, 100, "8MiB"),
    "vbjax": Case("vbjax", "vbjax.network", OLD, 1000, "4MiB"),
}

RACES = [
    Race("Diffrax's default adjoint", "diffrax-constant", 1000, {}, 1.1),
    Race("Diffrax with 8 checkpoints", "diffrax-constant", 1000, {"checkpoints": 8}, 1.0),
    Race("fdtdx with 8 checkpoints", "fdtdx", 400, {"checkpoints": 8}, 0.7),
]
