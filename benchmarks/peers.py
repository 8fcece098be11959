"""Other ways to differentiate a long loop. Each is a `rollout(step, params, init, xs)`."""

import functools
import os
from collections.abc import Callable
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


def each_step(prevent_cse: bool) -> Rollout:
    return lambda step, *rest: plain(jax.checkpoint(step, prevent_cse=prevent_cse), *rest)


def nested(lengths: list[int]) -> Rollout:
    """Scans within scans, with `jax.checkpoint` between them. `lengths` go from the outside in."""

    def rollout(step: Any, params: Any, init: Any, xs: Any) -> Any:
        run = functools.partial(plain, step, params)
        for _ in lengths[1:]:
            run = functools.partial(lax.scan, jax.checkpoint(run, prevent_cse=False))
        carry, ys = run(init, xs.reshape(*lengths, *xs.shape[1:]))
        return carry, jax.tree.map(lambda y: y.reshape(len(xs), *y.shape[len(lengths) :]), ys)

    return rollout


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


def pinned_host(segment: int) -> Rollout:
    """JAX's own offloading of the carry to host memory, once in so many steps."""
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

        carry, ys = lax.scan(run, init, xs.reshape(-1, segment, *xs.shape[1:]))
        return carry, jax.tree.map(lambda y: y.reshape(len(xs), *y.shape[2:]), ys)

    return rollout
