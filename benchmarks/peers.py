"""Other ways to differentiate a long loop. Each is a `rollout(step, params, init, xs)`."""

import functools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import io_callback

Rollout = Callable[..., Any]


def plain(step: Any, params: Any, init: Any, xs: Any) -> Any:
    return lax.scan(functools.partial(step, params), init, xs)


def nested(lengths: list[int]) -> Rollout:
    """Scans within scans, with `jax.checkpoint` between them. `lengths` go from the outside in."""

    def rollout(step: Any, params: Any, init: Any, xs: Any) -> Any:
        def level(carry: Any, xs: Any) -> Any:
            if xs.ndim == 0:
                return step(params, carry, xs)
            inner = level if xs.ndim == 1 else jax.checkpoint(level, prevent_cse=False)
            return lax.scan(inner, carry, xs)

        carry, ys = level(init, xs.reshape(lengths))
        return carry, jax.tree.map(lambda y: y.reshape(len(xs), *y.shape[len(lengths) :]), ys)

    return rollout


def factorizations(length: int, levels: int) -> Iterator[list[int]]:
    """Yield ways to write `length` as a product. Only the last factor may be 1."""
    if levels == 1:
        yield [length]
        return
    for first in range(2, length + 1):
        if length % first == 0:
            yield from ([first, *rest] for rest in factorizations(length // first, levels - 1))


def leanest_nesting(length: int, levels: int, carry_bytes: int, residual_bytes: int) -> list[int]:
    size = lambda lengths: sum(lengths[:-1]) * carry_bytes + lengths[-1] * residual_bytes
    return min(factorizations(length, levels), key=size, default=[])


def equinox(checkpoints: int) -> Rollout:
    import equinox.internal as eqxi

    def rollout(step: Any, params: Any, init: Any, xs: Any) -> Any:
        body = functools.partial(step, params)
        return eqxi.scan(body, init, xs, kind="checkpointed", checkpoints=checkpoints)

    return rollout


def equinox_while(checkpoints: int) -> Rollout:
    import equinox.internal as eqxi

    return as_while(
        functools.partial(eqxi.while_loop, kind="checkpointed", checkpoints=checkpoints)
    )


def as_while(while_loop: Any) -> Rollout:
    """Run as many steps as there are `xs`, by a condition whose bound the compiler cannot see."""

    def rollout(step: Any, params: Any, init: Any, xs: Any) -> Any:
        stop = lax.optimization_barrier(jnp.int32(len(xs)))
        body = lambda state: (state[0] + 1, step(params, state[1], 0.0)[0])
        return while_loop(lambda state: state[0] < stop, body, (jnp.int32(0), init))[1], None

    return rollout


def save_each_step(folder: str) -> Rollout:
    """`np.save` in a callback at every step, and recompute the step from what is loaded."""

    def write(at: Any, *leaves: Any) -> Any:
        for position, leaf in enumerate(leaves):
            np.save(f"{folder}/{int(np.asarray(at))}-{position}.npy", np.asarray(leaf))
        return np.asarray(at)

    def read(count: int, at: Any) -> Any:
        paths = [f"{folder}/{int(np.asarray(at))}-{position}.npy" for position in range(count)]
        leaves = list(map(np.load, paths))
        for path in paths:
            os.remove(path)
        return leaves

    def rollout(step: Any, params: Any, init: Any, xs: Any) -> Any:
        leaves, structure = jax.tree.flatten(init)
        types = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]

        def forward(params: Any, carry: Any, x: Any, at: Any) -> Any:
            at = io_callback(write, jax.ShapeDtypeStruct((), at.dtype), at, *jax.tree.leaves(carry))
            return step(params, carry, x), (params, x, at)

        def backward(saved: Any, cotangents: Any) -> Any:
            params, x, at = saved
            carry = structure.unflatten(io_callback(functools.partial(read, len(types)), types, at))
            return *jax.vjp(step, params, carry, x)[1](cotangents), None

        saving = jax.custom_vjp(lambda params, carry, x, at: step(params, carry, x))
        saving.defvjp(forward, backward)
        return lax.scan(lambda c, x: saving(params, c, *x), init, (xs, jnp.arange(len(xs))))

    return rollout


def pinned_host(length: int) -> Rollout:
    """JAX's own offloading of each segment's carry to host memory. It needs an accelerator."""
    segment = next(n for n in range(math.isqrt(length) // 4 + 1, length + 1) if length % n == 0)
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["carry"],
        offload_src="device",
        offload_dst="pinned_host",
    )

    def rollout(step: Any, params: Any, init: Any, xs: Any) -> Any:
        @functools.partial(jax.checkpoint, policy=policy, prevent_cse=False)
        def run(carry: Any, xs: Any) -> Any:
            carry = jax.tree.map(lambda leaf: checkpoint_name(leaf, "carry"), carry)
            return plain(step, params, carry, xs)

        carry, ys = lax.scan(run, init, xs.reshape(-1, segment))
        return carry, jax.tree.map(lambda y: y.reshape(length, *y.shape[2:]), ys)

    return rollout
