"""What streams add to a sweep's name, and what it takes to skip steps that write.

A stream enters a loop as a key, which means nothing to another process. So the data is hashed in
its place. A key that is not recognised is hashed as it is, which can only cause a miss.

A target of `write_stream` is the user's, and may be new and empty in the next run. So a point notes
the hash of the rows that were written, read back, and is used only while the target still has them.
"""

import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import xxhash

from .._bridge.shards import Shards
from .._loop.loop import Inputs, Loop
from .._step.parts import take_apart
from .._streams.handles import key_in, may_hold_key
from .._streams.ops import Put
from .._streams.sources import is_source, source_at
from .._streams.targets import Target, drain, watchers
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


class WrittenRows:
    """The rows that one sweep has put in its targets, as `[target, start, stop, hash]`."""

    def __init__(self, targets: list[Target]) -> None:
        self._targets = targets
        self._hashed: list[Any] = []
        self._fresh: list[tuple[int, int, int]] = []
        watchers.add(weakref.ref(self, watchers.discard))

    def __call__(self, target: Target, start: int, stop: int) -> None:
        if target in self._targets:
            self._fresh.append((self._targets.index(target), start, stop))

    def notes(self) -> Any:
        drain()
        fresh, self._fresh = self._fresh, []
        self._hashed += [[*span, self._hash(*span) or "unread"] for span in _joined(fresh)]
        return self._hashed

    def holds(self, notes: Any) -> bool:
        try:
            return all(self._hash(*span) == digest for *span, digest in notes)
        except (TypeError, ValueError):
            return False

    def go_on_from(self, notes: Any) -> None:
        self._hashed = list(notes)

    def _hash(self, number: int, start: int, stop: int) -> str | None:
        """Return `None` if the rows cannot be read, which only means that they are written anew."""
        try:
            return _hash_of_rows(self._targets[number], start, stop)
        except Exception:
            return None


def _hash_of_rows(target: Target, start: int, stop: int) -> str:
    digest = xxhash.xxh3_128()
    for frames in target.read_back(start, stop):
        digest.update(frames.tobytes())
    return digest.hexdigest()


def _joined(spans: list[tuple[int, int, int]]) -> Iterator[tuple[int, int, int]]:
    spans = sorted(spans, reverse=True)
    while spans:
        number, start, stop = spans.pop()
        while spans and spans[-1][0] == number and spans[-1][1] <= stop:
            stop = max(stop, spans.pop()[2])
        yield number, start, stop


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
