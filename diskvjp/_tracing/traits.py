"""What an operation must tell its surroundings about the code inside it."""

import dataclasses
from collections.abc import Hashable
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn

from . import compat
from .jaxprs import all_equations, inner_jaxprs, op_of, outside_effects, without_effects
from .staged import Staged, memoized

_STATEFUL = ("io_callback", "buffer_callback", "rng_uniform")
_SIDE_EFFECTS = ("has_side_effect", "has_side_effects")
_NO_COMMUNICATION = ("axis_index", "pvary")


@dataclasses.dataclass(frozen=True)
class Traits:
    """The traits of some code.

    Attributes:
        effects: Its effects, as JAX knows them.
        axis_names: The axes of `vmap` or `shard_map` that it names.
        collective_axes: Those along which it communicates. `ppermute` has no effect to show that.
        repeatable: Running it again gives the same results.
        makes_handles: It calls `save`, whose handles differ each time, as their contents do not.
        x64: It was made with 64-bit types, perhaps in a scope that ends before it is compiled.
    """

    effects: frozenset[Any] = frozenset()
    axis_names: frozenset[Hashable] = frozenset()
    collective_axes: frozenset[Hashable] = frozenset()
    repeatable: bool = True
    makes_handles: bool = False
    x64: bool = False

    def __or__(self, other: "Traits") -> "Traits":
        return Traits(
            self.effects | other.effects,
            self.axis_names | other.axis_names,
            self.collective_axes | other.collective_axes,
            self.repeatable and other.repeatable,
            self.makes_handles or other.makes_handles,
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
    saves = False
    for eqn in all_equations(function.jaxpr):
        if op := op_of(eqn):
            saves = saves or op.traits.makes_handles or getattr(op, "makes_handles", False)
            names |= op.traits.axis_names
            collective |= op.traits.collective_axes
        for axes in (eqn.params.get("axis_name", ()), eqn.params.get("axes", ())):
            axes = axes if isinstance(axes, tuple | list | frozenset) else (axes,)
            found = {axis for axis in axes if not hasattr(axis, "__index__")}
            names |= found
            collective |= found if eqn.primitive.name not in _NO_COMMUNICATION else set()
    effects, repeatable = frozenset(function.jaxpr.effects), is_repeatable(function.jaxpr)
    return Traits(effects, frozenset(names), frozenset(collective), repeatable, saves)


def is_repeatable(jaxpr: Jaxpr) -> bool:
    """Return whether equal arguments are known to give equal results.

    They are not if a result depends on an equation with any effect on the world, whether or not
    that effect is one that we know. An equation without effects is pure by JAX's own contract,
    apart from the few in `_STATEFUL`. Every jaxpr that an equation holds is searched.
    """
    stateful = {eqn.primitive for eqn in all_equations(jaxpr) if _is_stateful(eqn)}
    seen = set()

    def check(jaxpr: Jaxpr) -> bool:
        if id(jaxpr) in seen or any(compat.is_ref(var.aval) for var in jaxpr.invars):
            return True  # A kernel's refs are its own; any other ref shows in an effect.
        seen.add(id(jaxpr))
        needed = without_effects(jaxpr)
        if stateful or needed.effects:
            needed, _ = compat.eliminate_dead_code(needed, [True] * len(jaxpr.outvars))
            alive.append(needed)
        return not any(map(compat.is_internal_ref, needed.effects)) and all(
            op.traits.repeatable
            if (op := op_of(eqn))
            else eqn.primitive not in stateful and all(map(check, inner_jaxprs(eqn)))
            for eqn in needed.eqns
        )

    alive: list[Jaxpr] = []  # So that no id is used twice.
    return check(jaxpr)


def _is_stateful(eqn: JaxprEqn) -> bool:
    """Return whether the equation itself is, as opposed to a jaxpr that it holds."""
    if op_of(eqn):
        return False
    if eqn.primitive.name in _STATEFUL or any(eqn.params.get(name) for name in _SIDE_EFFECTS):
        return True
    own = outside_effects(eqn)
    return bool(own and own.difference(*(inner.effects for inner in inner_jaxprs(eqn))))
