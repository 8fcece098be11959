"""The table of time axes says what JAX's primitives do: a frame equals those rows of the whole."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close
from jax import lax
from jax.extend.core import Var

from diskvjp._rewrite import axes, spans
from diskvjp._rewrite.frames import rows_of
from diskvjp._rewrite.spans import MixesError, Span, StraddlesError, Tiling
from diskvjp._tracing.interpreter import Values, flattened
from diskvjp._tracing.primitives import ELEMENTWISE, IDENTITIES
from diskvjp._tracing.staged import stage

# Axes of equal length, so that a rule which takes one for another gives wrong values.
X = np.random.default_rng(0).normal(size=(4, 4, 4)).astype(np.float32)
INDICES = np.array([[3, 0, 0, 1], [2, 2, 1, 3], [0, 1, 2, 3], [1, 1, 3, 0]])
keys = lambda x: jax.vmap(jax.random.key)(x[:, 0, 0].astype(np.uint32))
window = lambda reduce, neutral: (
    lambda x: lax.reduce_window(x, neutral, reduce, (1, 2, 1), (1, 1, 2), "SAME")
)
scatter = lambda how: lambda x: getattr(x.at[:, INDICES[0, :3]], how)(x[:, 1:])
REDUCTIONS = jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.argmax, jnp.argmin

FUNCTIONS = {
    "elementwise": [lambda x: x * x[:1] + 2, lambda x: lax.bitcast_convert_type(x, np.uint8)],
    "along one axis": [
        lambda x: [each(x, axis=1) for each in (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin)],
        lambda x: (lax.sort((x, -x), 0), lax.top_k(x, 2), jnp.fft.rfft(x)),
    ],
    "moves": [
        lambda x: (jnp.concatenate([x[:1], x], 0), lax.split(x, (1, 3), 1), lax.rev(x, (0, 2))),
        lambda x: (lax.pad(x, 7.0, [(2, 1, 0), (0, 0, 0), (0, 0, 1)]), x.transpose(2, 0, 1)),
        lambda x: (lax.slice(x, (1, 0, 0), (4, 4, 3), (2, 1, 1)), jnp.tile(x, (1, 2, 1))),
        lambda x: (x.reshape(2, 8, 4), x.reshape(16, 4), jnp.stack([x, -x], 1), jnp.unstack(x)),
        lambda x: lax.broadcast_in_dim(x[:, :1], (4, 4, 4, 4), (0, 1, 3)).squeeze(()),
        lambda x: (lax.squeeze(x[:, :1], [1]), lax.broadcasted_iota(np.int32, (4, 4), 1)),
    ],
    "indexing": [
        lambda x: lax.dynamic_update_slice(
            x, lax.dynamic_slice(x, (1, 1, 1), (4, 2, 4)), (1, 2, 0)
        ),
        lambda x: (x[:, INDICES], jnp.take_along_axis(x, INDICES[..., None], 2)),
        lambda x: jax.vmap(lambda x, at: x.at[at].add(x))(x, INDICES),
        *map(scatter, ["add", "subtract", "multiply", "min", "max"]),
        lambda x: x.at[:, INDICES[3, 1:]].set(x[:, 1:]),
    ],
    "reductions": [
        lambda x: [each(x, axis=1) for each in REDUCTIONS] + [(x > 0).any(0), (x > -1).all(2)],
        *(window(lax.add, 0.0), window(lax.max, -np.inf), window(lax.min, np.inf)),
    ],
    "products": [
        lambda x: lax.dot_general(x, 2 + x, (((0,), (2,)), ((1,), (0,)))),
        lambda x: lax.conv(x[..., None, :], x[:, :, None, :3], (1, 1), "SAME"),
    ],
    "matrices": [
        lambda x: (lax.linalg.lu(x), lax.linalg.qr(x), lax.linalg.svd(x), lax.linalg.eigh(x)),
        lambda x: lax.linalg.triangular_solve(
            lax.linalg.cholesky(x / 9 + np.eye(4)), x, lower=True
        ),
        lambda x: lax.linalg.lu_pivots_to_permutation(INDICES.astype(np.int32), 4),
    ],
    "random": [
        lambda x: (jax.random.bits(keys(x)[0], (4, 4)), jax.random.split(keys(x)[1], 4)),
        lambda x: jax.vmap(lambda key: jax.random.bits(jax.random.fold_in(key, 3), [4]))(keys(x)),
        lambda x: jax.random.wrap_key_data(
            jax.random.key_data(jax.vmap(jax.random.split)(keys(x)))
        ),
    ],
}


def traced(name):
    return flattened(stage(lambda x: [each(x) for each in FUNCTIONS[name]], jax.typeof(X)))


def pairs(eqn, args, which, whole, span):
    """Yield a span's last frame and those rows. Time must go to where the frame is taken from."""
    try:
        recipe = spans.recipe_for(eqn, which, span)
    except StraddlesError as error:
        for part in span.split(error.at):
            yield from pairs(eqn, args, which, whole, part)
        return
    except MixesError:
        return
    given, last = dict(zip(map(id, eqn.invars), args)), span.count - 1
    frames = [rows_of(given[id(var)], part, last) for var, part in recipe.operands]
    yield recipe.make(last, *frames), rows_of(whole, span, last)
    for var, part in recipe.operands:
        if part and isinstance(var, Var) and eqn.invars.count(var) == 1:
            tiling = spans.tiling_after(eqn, eqn.invars.index(var), which, Tiling(part.axis))
            assert tiling.axis == span.axis or eqn.primitive.name == "reshape"


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.sampled(2)
def test_frames_equal_the_rows_of_the_whole(name):
    function, names = traced(name), []

    @jax.jit
    def all_pairs(x):
        values, found = Values.at_start(function, (x,)), []
        for eqn in function.jaxpr.eqns:
            values.run([eqn])
            args = list(map(values.read, eqn.invars))
            for which, var in enumerate(eqn.outvars):
                for axis, size in enumerate(var.aval.shape):
                    width = 1 + axis % 2
                    span = Span(axis, 0, width, size // width, width)
                    new = list(pairs(eqn, args, which, values[var], span)) if span.count else []
                    names.extend([f"{eqn.primitive.name}, along axis {axis}"] * len(new))
                    found += new
        return found

    for (frame, rows), where in zip(all_pairs(X), names, strict=True):
        print(where)  # The last line names what fails.
        assert_close(frame, rows)
    assert len(names) > 2


def test_every_rule_is_tried():
    tried = {eqn.primitive.name for name in FUNCTIONS for eqn in traced(name).jaxpr.eqns}
    untried = {*axes._RULES, *spans._RULES} - ELEMENTWISE - IDENTITIES - tried
    # Older JAX writes these with other primitives.
    assert untried <= {"stack", "unstack", "tile"}
