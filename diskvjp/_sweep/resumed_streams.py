"""What streams add to a sweep's name, and what it takes to skip steps that write.

A stream enters a loop as a key, which means nothing to another process. So the data is hashed in
its place. A key that is not recognised is hashed as it is, which can only cause a miss.

A target of `write_stream` is the user's, and may be new and empty in the next run. So a point notes
the hash of the rows that were written, read back, and is used only while the target still has them.
"""

import functools
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import xxhash

from .._bridge.shards import Shards
from .._loop.loop import Inputs, Loop
from .._step.parts import take_apart
from .._streams.handles import key_in, may_hold_key
from .._streams.ops import Put
from .._streams.sources import is_source, source_at
from .._streams.targets import Part, Target, drain, watchers
from .._tracing.fingerprint import NoFingerprintError
from .._tracing.jaxprs import all_equations, op_of
from .._tracing.staged import Staged
from .._tracing.trees import Tree, fill, keep, nothing_of

_DIGEST = jax.ShapeDtypeStruct((4,), np.uint32)


def with_data_for_keys(loop: Loop, args: Inputs, shards: Shards) -> Tree:
    """Return a loop's inputs with a digest in the place of each leaf that may name a stream."""
    if not any(map(op_of, all_equations(loop.step.jaxpr))):
        return args

    patience_seconds = loop.options.store.assumed_profile().patience_seconds
    digest = functools.partial(_digest_of_leaf, patience_seconds)

    def replaced(leaf: jax.Array) -> jax.Array:
        return shards.ask(digest, [_DIGEST], leaf)[0] if may_hold_key(leaf) else leaf

    # A key that steps may change would be part of a point, which is of no use to another process.
    fixed = keep(args, take_apart(loop).fixed._replace(xs=nothing_of(args.xs)))
    return fill(jax.tree.map(replaced, fixed), args)


def targets_of(loop: Loop) -> list[Target]:
    """Return the arrays that a loop writes, at any depth."""
    return list(dict.fromkeys(_targets_in(loop.step)))


def _targets_in(function: Staged) -> Iterator[Target]:
    for eqn in all_equations(function.jaxpr):
        if (op := op_of(eqn)) is None or not op.traits.effects:
            continue
        if isinstance(op.innermost, Put):
            yield op.innermost.target
        elif inner := getattr(op.innermost, "loop", None):
            yield from _targets_in(inner.step)
        else:  # Such as the derivative of an inner loop, which runs as a loop of its own.
            types = eqn.params["structure"].unflatten(var.aval for var in eqn.invars)
            if not isinstance(code := op.essence(*types), Staged):
                raise NoFingerprintError(f"an effect of diskvjp's {op!r} operation")
            yield from _targets_in(code)


class _Span(NamedTuple):
    """Rows of one part of a target. `corners` are the start and stop of that along each axis."""

    target: int
    corners: list[list[int]]
    start: int
    stop: int

    def reaches(self, later: "_Span") -> bool:
        is_same_part = (later.target, later.corners) == (self.target, self.corners)
        return is_same_part and later.start <= self.stop


class WrittenRows:
    """The rows that one shard of a sweep has put in its targets. A note is a span and its hash."""

    def __init__(self, targets: list[Target], shard: int) -> None:
        self._targets, self._shard = targets, shard
        self._hashed: list[Any] = []
        self._fresh: list[_Span] = []
        watchers.add(weakref.ref(self, watchers.discard))

    def __call__(self, target: Target, part: Part, start: int, stop: int) -> None:
        if part.shard == self._shard and target in self._targets:
            corners = [[each.start, each.stop] for each in part.box or ()]
            self._fresh.append(_Span(self._targets.index(target), corners, start, stop))

    def notes(self) -> Any:
        drain()
        fresh, self._fresh = self._fresh, []
        self._hashed += [[*span, self._hash(span) or "unread"] for span in _joined(fresh)]
        return self._hashed

    def holds(self, notes: Any) -> bool:
        try:
            return all(self._hash(_Span(*span)) == digest for *span, digest in notes)
        except (TypeError, ValueError):
            return False

    def go_on_from(self, notes: Any) -> None:
        self._hashed = list(notes)

    def _hash(self, span: _Span) -> str | None:
        """Return `None` if the rows cannot be read, which only means that they are written anew."""
        digest = xxhash.xxh3_128()
        try:
            part = Part(self._shard, tuple(itertools.starmap(range, span.corners)))
            for frames in self._targets[span.target].read_back(span.start, span.stop, part):
                digest.update(frames.tobytes())
        except Exception:
            return None
        return digest.hexdigest()


def _joined(spans: list[_Span]) -> Iterator[_Span]:
    spans = sorted(spans, reverse=True)
    while spans:
        span = spans.pop()
        while spans and span.reaches(spans[-1]):
            span = span._replace(stop=max(span.stop, spans.pop().stop))
        yield span


def _digest_of_leaf(patience_seconds: float, _shard: np.ndarray, leaf: np.ndarray) -> Sequence[Any]:
    key, rest = key_in(leaf)
    if is_source(key):
        content = _digest_of_data(key, patience_seconds) + rest.tobytes()
    else:
        content = leaf.tobytes()
    return (np.frombuffer(xxhash.xxh3_128_digest(content), "<u4"),)


@functools.lru_cache(maxsize=256)
def _digest_of_data(key: tuple[int, ...], patience_seconds: float) -> bytes:
    """Once a tick has seen the data, it reads that very data or raises. So one reading will do."""
    return source_at(key).digest(key[1], patience_seconds)
