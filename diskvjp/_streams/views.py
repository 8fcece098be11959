"""A stream within a trace, and a scan over such."""

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import scan

from .._tracing.trees import Tree
from .division import made_varying, varying_like
from .gradients import tied
from .handles import AxisCut, cut
from .limits import limits_in_force
from .ops import Whole, rows_op

# One body for each function, so that `lax.scan` traces it only once.
_bodies: weakref.WeakKeyDictionary[Any, dict[bool, Any]] = weakref.WeakKeyDictionary()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class View:
    """Rows `first`, `first + stride` and so on of the source that `key` names.

    It has a `tie` if it is being differentiated (see `gradients`).
    """

    key: Any
    first: Any
    stride: Any
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    dtype: Any = dataclasses.field(metadata={"static": True})
    may_load: bool = dataclasses.field(default=False, metadata={"static": True})
    tie: Any = None

    def whole(self) -> jax.Array:
        varying = varying_like(self.key, self.first, self.stride)
        op = Whole(self.shape, self.dtype, self.may_load, varying)
        return op(self.key, self.first, self.stride, self.tie)

    def read(self, rows: Any) -> jax.Array:
        """Return the frames of an array of rows, which must all exist."""
        rows = self.first + self.stride * jnp.asarray(rows, np.int32)
        x64, varying = bool(jax.enable_x64.value), varying_like(self.key, rows)
        op = rows_op(rows.shape, self.shape[1:], self.dtype, limits_in_force(), x64, varying)
        frames = op(self.key, rows)
        return frames if self.tie is None else tied(frames, self.key, rows, self.tie)

    def part(self, start: Any, step: int, length: int) -> "View":
        first, stride = self.first + self.stride * start, self.stride * np.int32(step)
        return dataclasses.replace(
            self, first=first, stride=stride, shape=(length, *self.shape[1:])
        )

    def region(self, spans: Sequence[AxisCut]) -> "View":
        """Return a part of each frame, with a span for each of its axes."""
        shape = self.shape[0], *(span.length for span in spans)
        return dataclasses.replace(self, key=cut(self.key, self.shape[1:], spans), shape=shape)

    def varying(self, names: Iterable[Any]) -> "View":
        """Return it as a `pcast` to varying along these axes of a `shard_map` would."""
        tie = None if self.tie is None else made_varying(self.tie, names)
        return dataclasses.replace(self, key=made_varying(self.key, names), tie=tie)


def saturated(index: Any) -> jax.Array:
    """Return indices of any integer type as int32. One that is too large stays out of range."""
    index = jnp.asarray(index)
    own, wanted = jnp.iinfo(index.dtype), jnp.iinfo(np.int32)
    bounds = np.array([max(own.min, wanted.min), min(own.max, wanted.max)], index.dtype)
    return jnp.clip(index, *bounds).astype(np.int32)


def is_view(node: Any) -> bool:
    return isinstance(node, View)


class _Reading(NamedTuple):
    """Messages call a leaf of the user's by its path in this, such as `loop.carry['u']`."""

    row: Any
    views: Tree
    carry: Tree


def scan_over_views(
    f: Callable[..., Tree], init: Tree, xs: Tree, length: Any, reverse: bool, unroll: int | bool
) -> tuple[Tree, Tree]:
    """`lax.scan`, where leaves of `xs` may be views. Each step reads its own frames."""
    leaves = jax.tree.leaves(xs, is_leaf=is_view)
    if not any(map(is_view, leaves)):
        return scan(f, init, xs, length, reverse, unroll)
    steps = _common_length(leaves, length)
    only = lambda views: jax.tree.map(
        lambda x: x if is_view(x) == views else None, xs, is_leaf=is_view
    )
    start = _Reading(np.int32(steps - 1 if reverse else 0), only(True), init)
    (*_, carry), ys = scan(_body_for(f, bool(reverse)), start, only(False), steps, reverse, unroll)
    return carry, ys


def _body_for(f: Callable[..., Tree], reverse: bool) -> Callable[..., Tree]:
    try:
        bodies, function = _bodies.setdefault(f, {}), weakref.ref(f)
    except TypeError:
        bodies, function = {}, lambda: f  # type: ignore[assignment]

    def body(loop: _Reading, slices: Tree) -> Tree:
        row, views, carry = loop
        frame = lambda view, other: view.read(row) if is_view(view) else other
        x = jax.tree.map(frame, views, slices, is_leaf=lambda node: node is None or is_view(node))
        carry, y = function()(carry, x)  # type: ignore[misc]
        return _Reading(row + np.int32(-1 if reverse else 1), views, carry), y

    return bodies.setdefault(reverse, body)


def _common_length(leaves: list[Any], length: Any) -> int:
    named = [
        ("a stream" if is_view(x) else "an array", x.shape if is_view(x) else jnp.shape(x))
        for x in leaves
    ]
    found = [f"{name} has {shape[0]} frames" for name, shape in named if shape]
    lengths = {shape[0] for _, shape in named if shape} | (
        {int(length)} if length is not None else set()
    )
    if len(lengths) > 1:
        found += [f"length is {length}"] * (length is not None)
        raise ValueError(
            f"The lengths of a scan's xs disagree: {', '.join(found)}. Slice the longer ones; "
            "stream[:n] is a stream too."
        )
    return lengths.pop()
