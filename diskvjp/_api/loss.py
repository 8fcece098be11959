"""What a user would hand to `jax.grad`, as a function of flat lists of arrays."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.tree_util import keystr

from .._tracing.interpreter import staged_of
from .._tracing.jaxprs import part_of
from .._tracing.staged import Staged
from .._tracing.trees import is_float


@dataclasses.dataclass(frozen=True)
class Loss:
    """A function with its arguments. Leaves that are neither `primals` nor `data` are static.

    Attributes:
        arguments: From `(primals, data)` to the user's arguments.
        results: From those to the loss and the arrays among the auxiliary results.
        primals: The leaves that are differentiated.
        names: Where each of those lies, as `"args[0]['rate']"`.
        data: The other arrays.
    """

    arguments: Callable[[Sequence[Any], Sequence[Any]], tuple[Any, ...]]
    results: Callable[..., tuple[Any, list[Any]]]
    primals: list[Any]
    names: list[str]
    data: list[Any]

    def function(self, primals: Sequence[Any], data: Sequence[Any]) -> tuple[Any, list[Any]]:
        return self.results(*self.arguments(primals, data))

    def trace(self) -> ClosedJaxpr:
        """Return a jaxpr from the primals and the data to the loss and the auxiliary arrays."""
        return jax.make_jaxpr(self.function)(self.primals, self.data)

    def quiet(self) -> Staged:
        """Return the loss alone, without its prints and its writes to `write_stream`'s targets."""
        whole = staged_of(self.trace()).muted()
        jaxpr = part_of(whole.jaxpr, whole.jaxpr.invars, whole.jaxpr.outvars[:1], whole.jaxpr.eqns)
        alone = dataclasses.replace(whole, jaxpr=jaxpr, out_types=whole.out_types[0])
        return alone.without_dead_code()


def loss_of(caller: str, fun: Any, args: tuple[Any, ...], argnums: Any = 0) -> Loss:
    """Take the arguments apart, or say why the public function `caller` cannot use them."""
    if not callable(fun):
        raise TypeError(
            f"{caller} takes the function to differentiate, not a {type(fun).__name__}."
        )
    positions = positions_of(caller, argnums, args)
    pairs, structure = jax.tree.flatten_with_path(args)
    paths, leaves = [path for path, _ in pairs], [leaf for _, leaf in pairs]
    primals = [
        at for at, leaf in enumerate(leaves) if paths[at][0].idx in positions and _is_float(leaf)
    ]
    for position in positions - {paths[at][0].idx for at in primals}:
        raise TypeError(
            f"{caller} is about the gradient for args[{position}], which must hold floating-point "
            f"arrays, but is {args[position]!r:.80}."
        )
    data = [at for at, leaf in enumerate(leaves) if _is_array(leaf) and at not in primals]

    def arguments(primal_arrays: Sequence[Any], data_arrays: Sequence[Any]) -> tuple[Any, ...]:
        given = dict(zip([*primals, *data], [*primal_arrays, *data_arrays], strict=True))
        all_leaves = [given.get(at, leaf) for at, leaf in enumerate(leaves)]
        return jax.tree.unflatten(structure, all_leaves)

    def results(*args: Any) -> tuple[Any, list[Any]]:
        result = fun(*args)
        value, aux = (
            result if isinstance(result, tuple | list) and len(result) == 2 else (result, ())
        )
        if not _is_float(value) or jnp.shape(value) or jnp.iscomplexobj(value):
            found = jax.tree.map(_described, result)
            raise TypeError(
                f"{caller} takes a function that returns a real scalar, or one and auxiliary "
                f"results, as jax.grad does. This one returns {found!s:.200}."
            )
        return value, [leaf for leaf in jax.tree.leaves(aux) if isinstance(leaf, jax.Array)]

    names = [f"args{keystr(paths[at])}" for at in primals]
    pick = lambda places: [leaves[at] for at in places]
    return Loss(arguments, results, pick(primals), names, pick(data))


def positions_of(caller: str, argnums: Any, args: tuple[Any, ...]) -> set[int]:
    numbers = argnums if isinstance(argnums, Sequence) else [argnums]
    is_whole = lambda number: isinstance(number, int | np.integer) and not isinstance(number, bool)
    if not numbers or not all(map(is_whole, numbers)):
        raise TypeError(f"argnums must be a whole number or a tuple of them, not {argnums!r}.")
    for number in numbers:
        if not -len(args) <= number < len(args):
            raise TypeError(
                f"{caller}(fun, *args) is about the gradient for args[{number}], but there is "
                f"none: it was given {len(args)}. Pass the function's arguments after it."
            )
    return {int(number) % len(args) for number in numbers}


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.inexact)


def _is_float(leaf: Any) -> bool:
    if _is_array(leaf):
        return is_float(leaf)
    return isinstance(leaf, float | complex)


def _described(leaf: Any) -> str:
    return str(jax.typeof(leaf)) if isinstance(leaf, jax.Array) else type(leaf).__name__
