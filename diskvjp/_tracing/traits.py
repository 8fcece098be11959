"""What an operation must tell its surroundings about the code inside it."""

import dataclasses
from collections.abc import Hashable
from typing import Any

from jax.extend.core import JaxprEqn

from . import compat
from .jaxprs import all_equations
from .staged import Staged, memoized
from .trees import mask_of

_STATEFUL = ("io_callback", "buffer_callback", "rng_uniform")
_NO_COMMUNICATION = ("axis_index", "pvary")


@dataclasses.dataclass(frozen=True)
class Traits:
    """The traits of some code.

    Attributes:
        effects: Its effects, as JAX knows them.
        axis_names: The axes of `vmap` or `shard_map` that it names.
        collective_axes: Those along which it communicates. `ppermute` has no effect to show that.
        repeatable: Running it again gives the same results.
        x64: It was made with 64-bit types, perhaps in a scope that ends before it is compiled.
    """

    effects: frozenset[Any] = frozenset()
    axis_names: frozenset[Hashable] = frozenset()
    collective_axes: frozenset[Hashable] = frozenset()
    repeatable: bool = True
    x64: bool = False

    def __or__(self, other: "Traits") -> "Traits":
        return Traits(
            self.effects | other.effects,
            self.axis_names | other.axis_names,
            self.collective_axes | other.collective_axes,
            self.repeatable and other.repeatable,
            self.x64 or other.x64,
        )

    def outside(self, name: Hashable) -> "Traits":
        """Return them as seen from outside the `vmap` of this name."""
        is_bound = lambda effect: compat.is_named_axis(effect) and effect.name == name
        return dataclasses.replace(
            self,
            effects=frozenset(effect for effect in self.effects if not is_bound(effect)),
            axis_names=self.axis_names - {name},
            collective_axes=self.collective_axes - {name},
        )


@memoized
def traits_of(function: Staged) -> Traits:
    names: set[Hashable] = set()
    collective: set[Hashable] = set()
    for eqn in all_equations(function.jaxpr):
        if inner := _inner_traits(eqn):
            names |= inner.axis_names
            collective |= inner.collective_axes
        for axes in (eqn.params.get("axis_name", ()), eqn.params.get("axes", ())):
            axes = axes if isinstance(axes, tuple | list | frozenset) else (axes,)
            found = {axis for axis in axes if not hasattr(axis, "__index__")}
            names |= found
            collective |= found if eqn.primitive.name not in _NO_COMMUNICATION else set()
    needed = function.muted().only(mask_of(function.out_types)).jaxpr
    repeatable = not any(map(compat.is_internal_ref, needed.effects))
    repeatable = repeatable and all(map(_is_repeatable, all_equations(needed)))
    effects = frozenset(function.jaxpr.effects)
    return Traits(effects, frozenset(names), frozenset(collective), repeatable)


def _inner_traits(eqn: JaxprEqn) -> Traits | None:
    return getattr(eqn.params.get("op"), "traits", None)


def _is_repeatable(eqn: JaxprEqn) -> bool:
    if inner := _inner_traits(eqn):
        return inner.repeatable
    return eqn.primitive.name not in _STATEFUL and not eqn.params.get("has_side_effect")
