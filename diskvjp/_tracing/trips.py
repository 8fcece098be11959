"""A guess at the most trips of a while loop. No result may depend on it."""

import numpy as np
from jax.extend.core import Jaxpr, Literal

from .jaxprs import all_equations


def likely_bound(cond: Jaxpr) -> int | None:
    """Return the largest `n` of any `count < n` in a condition, such as a solver's stages."""
    limits = [eqn.invars[1] for eqn in all_equations(cond) if eqn.primitive.name == "lt"]
    numbers = [np.asarray(atom.val) for atom in limits if isinstance(atom, Literal)]
    bounds = [int(n) for n in numbers if n.dtype.kind in "iu" and not n.shape and n > 0]
    return max(bounds, default=None)
