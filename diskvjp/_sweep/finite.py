"""`check_finite`: finds the first step after which a leaf is not finite.

Every step is looked at, since an infinity may be gone again by the end of a segment. The steps of a
segment leave *marks*, from which follow its `faults`: for each leaf, the step at which it ceased to
be finite. Then `ports/faults.py` raises. Two things keep that cheap.

- No step reduces an array to one flag, which takes XLA longer than a simple step does. It folds the
  array a few times, and keeps a mark for each element that is left.
- A *buffer* is a large leaf of which a step changes only a little. There, each step looks at what
  it writes, and the whole is looked at once, after the segment.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import KeyPath

from .._bridge.marks import as_uniform
from .._loop.loop import Loop, Outputs, write_only
from .._loop.names import ADDED_BY_A_PASS
from .._tracing.cost import count_work
from .._tracing.staged import Staged
from .._tracing.trees import Tree, aligned, drop, is_float, keep, moved_to, size_bytes
from .driver import Index

NO_FAULT = -1
SOME_STEP = -2
"""A buffer ceased to be finite within the segment, but no step was seen to write that."""

_FOLDS = 8
_FEWEST_BUFFER_ELEMENTS = 2**14
# A leaf that the loop only fills is a buffer if it is this many times the rest of the carry.
_BUFFER_OVER_REST = 4
# Which operand of these primitives is written into the first.
_UPDATES = {"dynamic_update_slice": 1, "scatter": 2, "scatter-add": 2}


class _Leaf(NamedTuple):
    """One of a step's results.

    Attributes:
        place: Its position among them.
        first: Its value before the first step, if it is in the carry.
    """

    place: int
    name: str
    first: Any


class Watch:
    """Looks at some results of one step.

    Attributes:
        names: What a message calls each leaf.
        reverse: The steps run last to first.
    """

    def __init__(self, loop: Loop, step: Staged, leaves: Sequence[_Leaf], reverse: bool) -> None:
        jaxpr, self._leaves, self.reverse = step.jaxpr, leaves, reverse
        self.names = [leaf.name for leaf in leaves]
        results = [jaxpr.outvars[leaf.place] for leaf in leaves]
        carried, is_large = len(jax.tree.leaves(step.out_types.carry)), _buffer_test(loop, step)
        is_buffer = lambda at, var: leaves[at].place < carried and is_large(var.aval)
        self._buffers = [at for at, var in enumerate(results) if is_buffer(at, var)]
        shown = [
            _written_into(step, var.aval) if at in self._buffers else (var,)
            for at, var in enumerate(results)
        ]
        self._showing = dataclasses.replace(
            step,
            jaxpr=jaxpr.replace(
                outvars=[*jaxpr.outvars, *jax.tree.leaves(shown)],
                debug_info=jaxpr.debug_info.with_unknown_names(),
            ),
            out_types=(step.out_types, jax.tree.map(lambda var: var.aval, shown)),
        )
        self._counts = [leaf.first is None or _is_finite(leaf.first) for leaf in leaves]

    def no_marks(self) -> Tree:
        unmarked = lambda aval: jnp.full(_folded_shape(aval), NO_FAULT, np.int32)
        return jax.tree.map(unmarked, self._showing.out_types[1])

    def over(self, run: Callable[[Staged], Tree], at: Index, marks: Tree) -> tuple[Tree, Tree]:
        """Return `run(step)`, which is step number `at`, and the marks with any of its own."""
        results, shown = run(self._showing)

        def marked(old: jax.Array, array: jax.Array) -> jax.Array:
            return jnp.where((old != NO_FAULT) | _is_finite_folded(array), old, at)

        return results, jax.tree.map(marked, marks, shown)

    def faults(self, marks: Tree, carry: Tree) -> jax.Array:
        """Return the faults of a segment that has ended with these marks and this carry."""
        leaves = jax.tree.leaves(carry)  # The carry comes first among a step's results.
        found = []
        for at, leaf in enumerate(self._leaves):
            step, counts = self._earliest(marks[at]), self._counts[at]
            if at in self._buffers:  # What a step wrote may have been dropped or overwritten.
                step = jnp.where(step == NO_FAULT, SOME_STEP, step)
                counts &= ~_is_finite(leaves[leaf.place])
            found.append(jnp.where(counts, step, NO_FAULT))
        return jnp.stack(found).astype(np.int32)

    def _earliest(self, marks: Sequence[jax.Array]) -> jax.Array:
        steps = jnp.concatenate([jnp.full(1, NO_FAULT, np.int32), *map(jnp.ravel, marks)])
        last = jnp.max(steps)
        return last if self.reverse else jnp.min(jnp.where(steps == NO_FAULT, last, steps))


def watch_carry(loop: Loop, step: Staged, first: Tree) -> Watch | None:
    """Return the watch for a forward step whose carry starts as `first`, if there is to be one."""

    def name(path: KeyPath) -> str | None:
        own = _name_in_carry(loop, path)
        if own == ADDED_BY_A_PASS:  # It may hold observations with gaps, which the loss masks.
            return None
        return f"the carry's {own}" if own else "a derivative of the carry"

    if not loop.options.check_finite:
        return None
    leaves = _leaves_of(step, step.out_types.carry, keep(first, step.out_types.carry), name)
    return Watch(loop, step, leaves, reverse=False) if leaves else None


def watch_cotangents(loop: Loop, step: Staged, first: Tree) -> Watch | None:
    """The same for a backward step, whose `ys` are the cotangents of the loop's `xs`."""

    def name(path: KeyPath) -> str:
        part, *within = path
        if part.name == "ys":
            return "the cotangent of a leaf of xs"
        own = _name_in_carry(loop, tuple(within))
        if own and own != ADDED_BY_A_PASS:
            return f"the cotangent of the carry's {own}"
        return "the cotangent of a value that the loop uses"

    if not loop.options.check_finite:
        return None
    types = Outputs(*step.out_types)
    firsts = Outputs(first, jax.tree.map(lambda _: None, types.ys))
    leaves = _leaves_of(step, types, firsts, name)
    return Watch(loop, step, leaves, reverse=True) if leaves else None


def _leaves_of(
    step: Staged, types: Tree, firsts: Tree, name: Callable[[KeyPath], str | None]
) -> list[_Leaf]:
    """Return those of a step's first results, which have `types`, that are worth a look."""
    inputs = step.in_types[0]
    start = len(jax.tree.leaves(inputs.consts))
    old_carry = step.jaxpr.invars[start : start + len(jax.tree.leaves(inputs.carry))]
    found = []
    pairs = zip(jax.tree.leaves_with_path(types), aligned(firsts, types), strict=True)
    for place, ((path, aval), first) in enumerate(pairs):
        # What a step only moves within its carry has been looked at before.
        is_moved = any(step.jaxpr.outvars[place] is var for var in old_carry)
        if is_float(aval) and not is_moved and not aval.sharding.spec.unreduced and name(path):
            found.append(_Leaf(place, f"{name(path)} ({aval.str_short()})", first))
    return found


def _name_in_carry(loop: Loop, path: KeyPath) -> str | None:
    """Each transformation makes the carry the first of a tuple, so the user's is innermost."""
    *outer, last = (key.idx for key in path)
    if any(outer):
        return None
    return dict(enumerate(loop.leaf_names)).get(last) or f"leaf {last}"


def _buffer_test(loop: Loop, step: Staged) -> Callable[[Any], bool]:
    """A cotangent is a buffer if its value is one, so this goes by shape."""
    operations = count_work(step.jaxpr).operations

    @functools.cache
    def filled_shapes() -> set[tuple[int, ...]]:
        carry, filled = loop.types.carry, write_only(loop.step)
        least_bytes = _BUFFER_OVER_REST * size_bytes(drop(carry, filled))
        leaves = jax.tree.leaves(keep(carry, filled))
        return {aval.shape for aval in leaves if size_bytes(aval) >= least_bytes}

    def is_buffer(aval: Any) -> bool:
        if aval.size < _FEWEST_BUFFER_ELEMENTS:
            return False
        return aval.size > operations or aval.shape in filled_shapes()

    return is_buffer


def _written_into(step: Staged, buffer: Any) -> tuple[Any, ...]:
    """Return all that the step writes into any array of this shape and dtype."""
    is_alike = lambda aval: (aval.shape, aval.dtype) == (buffer.shape, buffer.dtype)
    return tuple(
        eqn.invars[_UPDATES[eqn.primitive.name]]
        for eqn in step.jaxpr.eqns
        if eqn.primitive.name in _UPDATES and is_alike(eqn.outvars[0].aval)
    )


def _plain(value: Any) -> jax.Array:
    array = as_uniform(moved_to(jnp.asarray(value), jax.memory.Space.Device))
    return array.astype(np.float32) if array.dtype.itemsize < 4 else array


def _is_finite(value: Any) -> jax.Array:
    return jnp.all(jnp.isfinite(_plain(value)))


def _folded_shape(aval: Any) -> tuple[int, ...]:
    """Folding would move the parts of a sharded array between devices."""
    return () if aval.sharding.mesh.size > 1 else (-(-aval.size // _FOLDS),)


def _is_finite_folded(value: Any) -> jax.Array:
    """Zero times a number is zero, unless that is not finite. The last parts may overlap."""
    # Or XLA would compute the value a second time, within this test of it.
    value = lax.optimization_barrier(value)
    if not (shape := _folded_shape(jax.typeof(value))):
        return _is_finite(value)
    flat, (size,) = _plain(value).ravel(), shape
    starts = sorted({min(fold * size, flat.size - size) for fold in range(_FOLDS)})
    return functools.reduce(jnp.add, (0 * flat[start : start + size] for start in starts)) == 0
