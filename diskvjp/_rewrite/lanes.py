"""Gives a vmapped while loop one condition for all its lanes, so that it can be taken.

`vmap` leaves such a loop with a condition for each lane. It means: go on while any lane does, and
keep the carry of those that have stopped. This pass writes that out.

A stopped lane still runs the step, where it may give NaN, and `0 * NaN` would reach the cotangents
of constants. So it is given inputs that the true gradient also meets:

- If the step is known to treat each lane by itself, it *borrows* those of a lane that goes on.
- If an operation hides where the lanes are, it repeats its own last step, and borrows only if it
  has taken none. Each step checks that the other lanes' results do not notice.
- If lanes read each other, as through a `psum`, it keeps its own, since they count.

A disk loop meets `vmap` while it still has the step of one lane, so it needs none of this
(`_ad/lockstep.py`). Here that step is gone, and cannot be got back from the batched one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jax.lax import while_loop

from .._tracing import compat
from .._tracing.interpreter import staged_of
from .._tracing.staged import Staged
from .._tracing.trees import to_physical, types_of, zeros
from .lane_axes import Axes, layout_of


def with_one_condition(eqn: JaxprEqn, args: Sequence[Any]) -> Sequence[Any]:
    loop = compat.as_loop(eqn)
    assert loop is not None and loop.cond is not None
    consts, init, _ = loop.group(args)
    cond, body, split = staged_of(loop.cond), staged_of(loop.body), loop.cond_consts
    layout = layout_of(loop.body.jaxpr, loop.carry, rank := len(cond.out_types[0].shape))
    goes_on = lambda carry: cond(*consts[:split], *carry)[0]

    def borrowed(own: jax.Array, carry: Sequence[Any]) -> list[Any]:
        assert layout is not None
        return [_borrowing(own, *each) for each in zip([*consts[split:], *carry], layout.axes)]

    def step(state: Any) -> Any:
        alive, carry, past = state
        inputs = [*consts[split:], *carry]
        if past is not None:
            latest = [_where(alive, new, old) for new, old in zip(carry, past.carry)]
            past = _Past(past.has_run | alive, lax.stop_gradient(latest))
            safe = borrowed(past.has_run, latest)
            inputs = safe if layout and layout.is_sure else _if_unnoticed(body, alive, safe, inputs)
        elif layout is not None:
            inputs = borrowed(alive, carry)
        carry = tuple(_where(alive, new, old) for new, old in zip(body(*inputs), carry))
        return goes_on(carry), carry, past

    with compat.at_line_of(eqn):
        alive = goes_on(init)
        # With several `vmap`s, a lane cannot borrow what it shares with one that goes on.
        repeats = layout is not None and (rank > 1 or not layout.is_sure)
        past = _Past(alive, lax.stop_gradient(list(init))) if repeats else None
        return while_loop(lambda state: state[0].any(), step, (alive, init, past))[1]


class _Past(NamedTuple):
    """Whether each lane has taken a step, and the carry from which it took its last."""

    has_run: jax.Array
    carry: list[Any]


def _if_unnoticed(body: Staged, alive: jax.Array, safe: list[Any], true: list[Any]) -> list[Any]:
    """Return the safe inputs, unless a lane that goes on would get another result from them."""

    def chosen(is_safe: jax.Array) -> list[Any]:
        return [new if new is old else _where(is_safe, new, old) for new, old in zip(safe, true)]

    def is_noticed() -> jax.Array:
        # One piece of code makes both results, so they round alike.
        both = lax.map(lambda is_safe: body.muted()(*chosen(is_safe)), jnp.array([True, False]))
        noticed = jnp.zeros_like(alive)
        for leaf in lax.stop_gradient(both):
            is_plain = not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended)
            one, other = leaf if is_plain else to_physical(leaf)
            differs = (one != other) & ~(jnp.isnan(one) & jnp.isnan(other))
            noticed |= differs.any(range(alive.ndim, differs.ndim))
        return (noticed & alive).any()

    never = lambda: zeros(types_of(jax.eval_shape(is_noticed)))
    return chosen(~lax.cond(alive.all(), never, is_noticed))


def _where(alive: jax.Array, new: Any, old: Any, axes: Any = None) -> jax.Array:
    flags = lax.broadcast_in_dim(alive, jnp.shape(new), axes or range(alive.ndim))
    return compat.with_weak_type(lax.select(flags, new, old), jax.typeof(new).weak_type)


def _borrowing(alive: jax.Array, value: Any, axes: Axes) -> Any:
    if not any(isinstance(axis, int) for axis in axes):
        return value
    # With several `vmap`s, a value may be shared by lanes of which only some have stopped.
    own = [at for at, axis in enumerate(axes) if isinstance(axis, int)]
    lender, lent = jnp.unravel_index(jnp.argmax(alive), alive.shape), lax.stop_gradient(value)
    for at in own:
        lent = lax.dynamic_slice_in_dim(lent, lender[at], 1, axes[at])  # type: ignore[arg-type]
    needed = alive.any([at for at in range(alive.ndim) if at not in own])
    order = sorted(range(len(own)), key=lambda at: axes[own[at]])  # type: ignore[arg-type, return-value]
    lent = jnp.broadcast_to(lent, value.shape)
    return _where(needed.transpose(order), value, lent, [axes[own[at]] for at in order])
