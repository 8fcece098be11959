"""Notices when recomputed steps leave the trajectory that the forward sweep returned.

The backward sweep compares the end of each segment that it has run again with the start of the
next, which it read from the store; and the end of the last with the forward sweep's own, which the
receipt's *seal* stands for. Keeping a state for that would cost memory, so it compares signatures:

- Each integer and boolean leaf has a hash. These count or flag something, so any change matters.
- The floats have one number, which moves by about as much as they do relative to their size.
- If the logger is at level DEBUG, all leaves also have a hash together, which shows a single bit.
"""

import logging
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._bridge.lossy import LOSSY
from .._bridge.marks import as_uniform
from .._loop.loop import Inputs, Loop
from .._planner import Plan
from .._step.parts import Parts
from .._tracing import compat
from .._tracing.graph import producers
from .._tracing.trees import Tree, aligned, keep, to_physical
from .driver import Segment

_logger = logging.getLogger("diskvjp")

_MOST_LEAVES = 4
_MOST_ELEMENTS = 2**13
_TOLERANCE = 1e-3
_LOSSY_TOLERANCE = 0.3
_ROUNDINGS = 30


class Signature(NamedTuple):
    """Sums up a carry. Its `level` is NaN and its hashes are 0 where that is not known.

    Attributes:
        level: The number for the floats.
        bits: The hash of all leaves.
        leaves: That of each integer or boolean leaf of the loop's carry.
    """

    level: jax.Array
    bits: jax.Array
    leaves: jax.Array


class Findings(NamedTuple):
    """For the host. A *stop* is that of the earliest segment that ended otherwise, or 0 for none.

    Attributes:
        drift: The most that a level was off, beyond what rounding explains.
        bits_stop: The stop for the hash of all leaves.
        leaf_stops: That for each integer or boolean leaf.
    """

    drift: Any
    bits_stop: Any
    leaf_stops: Any


class Check(NamedTuple):
    """How the next segment should end, and whether that can be known at all; and what was found."""

    expected: Signature
    is_possible: jax.Array
    findings: Findings


class Signer:
    """Signs and compares the leaves of a loop's carry that are recomputed, which have `types`."""

    def __init__(self, loop: Loop, types: Tree, args: Inputs) -> None:
        self._loop, self._types, self._args = loop, types, args
        self._is_lossy = loop.options.compression in LOSSY

    def sign(self, carry: Tree) -> Signature:
        carry = keep(carry, self._types)
        # The extra pass over every float is only for those who ask.
        bits = _hash(carry) if _logger.isEnabledFor(logging.DEBUG) else jnp.uint32(0)
        hashes = [
            jnp.uint32(0) if leaf is None else _hash(leaf)
            for leaf in _discrete_leaves(carry, self._loop)
        ]
        level, bits, hashes = as_uniform((_level(carry, self._is_lossy), bits, hashes))
        return Signature(level, bits, jnp.array(hashes, np.uint32))

    def unknown(self) -> Signature:
        return blank_check(self._loop).expected

    def seal(self, carry: Tree) -> jax.Array:
        signature = self.sign(carry)
        level = lax.bitcast_convert_type(signature.level, np.uint32)
        fixed = jnp.stack([self._digest(), level, signature.bits])
        return lax.bitcast_convert_type(jnp.concatenate([fixed, signature.leaves]), np.int32)

    def first_check(self, seal: jax.Array | None) -> Check:
        blank = blank_check(self._loop)
        if seal is None:  # This sweep records for itself, so all but the last end can be checked.
            return blank
        # Under `vmap`, lanes may have been reordered, or have taken another branch of a `cond`.
        # Then these are not the inputs that the forward sweep had, and nothing can be checked.
        words = lax.bitcast_convert_type(as_uniform(seal), np.uint32)
        words = jnp.max(words.reshape(-1, seal.shape[-1]), 0, initial=0)
        (digest, level, bits), leaves = words[:_FIXED_WORDS], words[_FIXED_WORDS:]
        level = jnp.where(level == 0, np.nan, lax.bitcast_convert_type(level, np.float32))
        return Check(Signature(level, bits, leaves), digest == self._digest(), blank.findings)

    def compare(self, check: Check, segment: Segment, start: Signature, end: Signature) -> Check:
        """Take in a segment that was run again from `start` to `end`."""
        expected, found = check.expected, check.findings
        counts = segment.is_intact & check.is_possible

        def stops(ours: jax.Array, theirs: jax.Array, before: jax.Array) -> jax.Array:
            return jnp.where(counts & (theirs != 0) & (ours != theirs), segment.stop, before)

        distance = jnp.abs(end.level - expected.level)
        is_too_far = counts & (distance > self._tolerance())
        findings = Findings(
            jnp.where(is_too_far, jnp.maximum(found.drift, distance), found.drift),
            stops(end.bits, expected.bits, found.bits_stop),
            stops(end.leaves, expected.leaves, found.leaf_stops),
        )
        expected = jax.tree.map(lambda *both: jnp.where(segment.is_intact, *both), start, expected)
        return Check(expected, check.is_possible, findings)

    def _tolerance(self) -> float:
        coarsest = max((float(jnp.finfo(t.dtype).eps) for t in _largest(self._types)), default=0)
        return max(_LOSSY_TOLERANCE if self._is_lossy else _TOLERANCE, _ROUNDINGS * coarsest)

    def _digest(self) -> jax.Array:
        """Return a word that changes if the inputs' lanes are changed or moved."""
        if not self._loop.lanes:
            return jnp.uint32(0)
        needed = self._args._replace(carry=keep(self._args.carry, self._types))
        return as_uniform(_hash(list(map(_thinned, _floats(needed)))))


_FIXED_WORDS = 3


def seal_words(loop: Loop) -> int:
    """A seal is the inputs' digest, and then the last carry's signature."""
    return _FIXED_WORDS + len(_discrete_leaves(loop.types.carry, loop))


def blank_check(loop: Loop) -> Check:
    """Return the check that expects nothing yet, and has found nothing."""
    leaves = seal_words(loop) - _FIXED_WORDS
    unknown = Signature(jnp.float32(np.nan), jnp.uint32(0), jnp.zeros(leaves, np.uint32))
    findings = Findings(jnp.float32(0), jnp.int32(0), jnp.zeros(leaves, np.int32))
    return Check(unknown, jnp.bool_(True), findings)


def reporter_for(loop: Loop, parts: Parts, plan: Plan, is_resumable: bool) -> Callable[..., None]:
    """Return the function to which the host hands the `Findings` of each backward sweep."""
    # It lives as long as the compiled program, and must not keep the loop alive.
    source, stride, length = loop.source, loop.stride, plan.segment_length
    names = _discrete_leaves(_leaf_names(loop, parts), loop)
    causes = ["Chaotic steps amplify any rounding", "a pure_callback may not be pure"]
    if is_lossy := loop.options.compression in LOSSY:
        causes.append("lossy compression moves each segment's start")
    is_kept = is_resumable and not is_lossy  # With lossy records, the plan is in a result's name.
    afresh = " The job keeps this result under any plan, so rename it too." if is_kept else ""
    unsaid = [
        f"away from the state that the forward pass had reached, so the gradient of the loop at "
        f"{source} belongs to a different trajectory. {'; '.join(causes)}. Use "
        f"strategy='residuals', or a segment_length well below {length * stride}.{afresh}"
    ]

    def steps_up_to(stop: int) -> str:
        return f"steps {(stop - 1) // length * length * stride:,} to {stop * stride - 1:,}"

    def report(drift: np.ndarray, bits_stop: np.ndarray, leaf_stops: np.ndarray) -> None:
        if bits_stop:
            message = "The loop at %s was not bit for bit the same when it recomputed %s."
            _logger.debug(message, source, steps_up_to(int(bits_stop)))
        if leaf_stops.any():
            stop = int(leaf_stops[leaf_stops > 0].min())
            leaves = " and ".join(names[at] for at in np.flatnonzero(leaf_stops == stop))
            warnings.warn(
                f"When diskvjp recomputed {steps_up_to(stop)} of the loop at {source}, they "
                f"decided otherwise than in the forward pass: {leaves} ended with another value. "
                "So the gradient may be wrong. Use strategy='residuals', which recomputes no step."
                + afresh,
                RuntimeWarning,
                stacklevel=2,
            )
        elif drift and unsaid:
            start = f"Steps that diskvjp recomputed have drifted about {drift:.1g} (relative) "
            warnings.warn(start + unsaid.pop(), RuntimeWarning, stacklevel=2)

    return report


def _leaf_names(loop: Loop, parts: Parts) -> Tree:
    """Name each leaf of the carry as the user's step does, and by the line that computes it."""
    jaxpr = parts.step.jaxpr
    makers = producers(jaxpr.eqns)
    results = jax.tree.unflatten(jax.tree.structure(parts.step.out_types), jaxpr.outvars).carry
    types, structure = jax.tree.flatten(loop.types.carry)
    names = []
    for at, (aval, var) in enumerate(zip(types, aligned(results, loop.types.carry), strict=True)):
        name = dict(enumerate(loop.leaf_names)).get(at) or f"leaf {at}"
        is_made = _is_discrete(aval) and isinstance(var, jax.extend.core.Var) and var in makers
        line = f", from {compat.source_of(makers[var])}" if is_made else ""
        names.append(f"the carry's {name} ({aval.str_short()}{line})")
    return jax.tree.unflatten(structure, names)


def _discrete_leaves(carry: Tree, loop: Loop) -> list[Any]:
    """Return what `carry` has, or a hole, in the place of each integer, boolean or key."""
    types = loop.types.carry
    pairs = zip(aligned(carry, types), jax.tree.leaves(types), strict=True)
    return [leaf for leaf, aval in pairs if _is_discrete(aval)]


def _is_discrete(aval: Any) -> bool:
    return aval.dtype != jax.dtypes.float0 and not jnp.issubdtype(aval.dtype, jnp.inexact)


def _level(carry: Tree, as_one_leaf: bool) -> jax.Array:
    """Sum, over the largest leaves, the log of the norm and the cosine with a random direction.

    Lossy compression swamps a leaf that is still nearly zero, so then the leaves count as one.
    """
    squares, alongs = [], []
    for leaf in map(_thinned, _largest(carry)):
        x = (leaf.real + leaf.imag if jnp.iscomplexobj(leaf) else leaf).astype(np.float32)
        squares.append(jnp.sum(x * x))
        alongs.append(jnp.sum(jnp.where(_scrambled_positions(x) >= np.uint32(2**31), x, -x)))
    if squares and as_one_leaf:
        squares, alongs = [sum(squares[1:], squares[0])], [sum(alongs[1:], alongs[0])]
    total = jnp.float32(0)
    for norm, along in zip(map(jnp.sqrt, squares), alongs):
        total += jnp.where(norm > 0, jnp.log(norm) + along / norm, 0)
    return total


def _hash(tree: Tree) -> jax.Array:
    """Return a word that depends on every bit and its place, and is never 0."""
    total = jnp.uint32(1)
    for leaf in jax.tree.leaves(tree):
        for words in _words_of(leaf):
            mixed = _mixed(words ^ _scrambled_positions(words))
            total = total * np.uint32(31) + jnp.sum(mixed, dtype=np.uint32)
    return jnp.maximum(total, np.uint32(1))


def _words_of(leaf: jax.Array) -> list[jax.Array]:
    if leaf.dtype == jax.dtypes.float0:
        return []
    if jnp.issubdtype(leaf.dtype, jax.dtypes.extended):
        return _words_of(to_physical(leaf))
    if jnp.iscomplexobj(leaf):
        return [*_words_of(leaf.real), *_words_of(leaf.imag)]
    if leaf.dtype.itemsize < 4:
        leaf = leaf.astype(np.float32 if jnp.issubdtype(leaf.dtype, jnp.floating) else np.int32)
    return [lax.bitcast_convert_type(leaf, np.uint32)]


def _floats(tree: Tree) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.inexact)]


def _largest(carry: Tree) -> list[jax.Array]:
    return sorted(_floats(carry), key=lambda leaf: -leaf.size)[:_MOST_LEAVES]


def _thinned(leaf: jax.Array) -> jax.Array:
    """Return evenly spaced rows of a large leaf, unless that would move data between devices."""
    if leaf.size <= _MOST_ELEMENTS or jax.typeof(leaf).sharding.mesh.size > 1:
        return leaf
    axis = int(np.argmax(leaf.shape))
    return lax.slice_in_dim(leaf, 0, None, leaf.size // _MOST_ELEMENTS | 1, axis)


def _scrambled_positions(like: jax.Array) -> jax.Array:
    """Return a hash of each element's position."""
    sharding = jax.typeof(like).sharding
    sharding = sharding if any(sharding.spec) else None
    position = jnp.uint32(1)
    for axis in range(like.ndim):
        at = lax.broadcasted_iota(np.uint32, like.shape, axis, out_sharding=sharding)
        position = (position + at) * np.uint32(0x9E3779B1)
    return _mixed(position)


def _mixed(words: jax.Array) -> jax.Array:
    """A bijection in which high bits reach low ones, and low bits high ones."""
    return (words ^ (words >> np.uint32(15))) * np.uint32(0x85EBCA6B)
