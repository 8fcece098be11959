"""`checkpoint`: one function as a scan of one step."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.lax import scan

from .._ad.convert import run_on_disk
from .._bridge.choice import StoreLike
from .._loop.options import check_options
from .._tracing.arguments import Static
from .._tracing.staged import memoized
from .._tracing.trees import Tree, types_of, zeros

F = TypeVar("F", bound=Callable[..., Any])


def checkpoint(
    fun: F | None = None,
    *,
    store: StoreLike | None = None,
    strategy: str = "auto",
    compression: str | None = None,
    static_argnums: int | Sequence[int] = (),
    check_finite: bool = False,
) -> F:
    """Like `jax.checkpoint`, but what the backward pass needs goes to a store. Also a decorator.

    As with `jax.checkpoint`, only the arguments stay in memory between the two passes; here they
    serve to replay a lost record. It composes with the same transformations as the loops.

    Args:
        fun: A function of pytrees of arrays.
        store: As for `scan_with_disk_residuals`.
        strategy: `"residuals"`, which `"auto"` means here, writes the function's residuals,
            but for those that cheap operations give again from the rest or from the arguments. So
            it may write nothing. `"carries"` writes its arguments and recomputes it.
        compression: As for `scan_with_disk_residuals`.
        static_argnums: The positional arguments that are not traced.
        check_finite: Fail if a result or a cotangent is not finite, as a loop does at its step 0.
    """
    strategy = "residuals" if strategy == "auto" else strategy
    settings: Any = {
        "store": store,
        "strategy": strategy,
        "compression": compression,
        "check_finite": check_finite,
    }
    if fun is None:
        return cast(F, functools.partial(checkpoint, static_argnums=static_argnums, **settings))
    check_options(**settings)
    numbers = (static_argnums,) if isinstance(static_argnums, int) else tuple(static_argnums)

    # The same body for the same static arguments, if they are of kinds that cannot change.
    # `lax.scan` then traces it only once.
    @functools.lru_cache(maxsize=32)
    def body_for(static: Static, structure: Static) -> Callable[[Tree, Tree], Tree]:
        def body(carry: Tree, x: Tree) -> Tree:
            # The arguments are the carry if they are to be written, and else `xs`, which never are.
            args, kwargs = jax.tree.unflatten(structure.value, x if carry is None else carry)
            fixed = dict(static.value)
            args = [fixed.get(at, arg) for at, arg in enumerate(args)]
            # Passed through, they would be taken out of the carry.
            return zeros(types_of(carry)), fun(*args, **kwargs)

        return body

    @functools.wraps(fun)
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        if not all(-len(args) <= number < len(args) for number in numbers):
            raise ValueError(
                f"static_argnums is {numbers}, but there are {len(args)} positional arguments."
            )
        fixed = {number % len(args): args[number] for number in numbers}
        given = [None if at in fixed else arg for at, arg in enumerate(args)], kwargs
        traced, structure = jax.tree.flatten(given)
        body = body_for(Static(tuple(fixed.items())), Static(structure))

        def one_step() -> Tree:
            carry, x = (traced, None) if strategy == "carries" else (None, traced)
            xs = jax.tree.map(lambda x: jnp.asarray(x)[None], x)
            if not check_finite:
                return jax.tree.map(lambda result: result[0], scan(body, carry, xs, 1)[1])
            closed, shapes = jax.make_jaxpr(body, return_shape=True)(carry, x)
            _, types = jax.tree.unflatten(jax.tree.structure(shapes), closed.out_avals)
            return scan(_with_result_in_carry(body), _Call(carry, zeros(types)), xs, 1)[0].result

        return run_on_disk(one_step, check_options(**settings))

    return cast(F, checkpointed)


class _Call(NamedTuple):
    arguments: Tree
    result: Tree


@memoized
def _with_result_in_carry(body: Callable[[Tree, Tree], Tree]) -> Callable[[_Call, Tree], Tree]:
    """That is where `check_finite` looks."""
    return lambda call, x: (_Call(*body(call.arguments, x)), None)
