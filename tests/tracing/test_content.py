"""Two traces have one key only if they are the same program, custom rules and all."""

import functools

import jax
import jax.numpy as jnp
import pytest

from diskvjp._tracing.content import content_of

RULES = {
    "defjvp": lambda f, slope: f.defjvp(lambda x, t: (f(*x), slope * t[0])),
    "defjvps": lambda f, slope: f.defjvps(lambda t, _, x: slope * t),
    "jax.jvp": lambda f, slope: f.defjvp(functools.partial(jax.jvp, lambda x: slope * x)),
}


def key_of(function):
    return content_of(jax.make_jaxpr(lambda x: function(x))(jnp.ones(3)).jaxpr)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("function", [jnp.sign, jax.nn.relu, jax.nn.relu.fun])
def test_a_users_rule_for_a_function_of_jax_is_part_of_the_key(function, rule):
    def surrogate(slope):
        RULES[rule](ruled := jax.custom_jvp(function), slope)
        return ruled

    assert key_of(surrogate(1.0)) != key_of(surrogate(3.0))


@pytest.mark.parametrize("function", [jax.nn.relu, jax.nn.softplus, jax.scipy.special.logit])
def test_jaxs_own_rules_keep_their_key(function):
    assert key_of(function) == key_of(function)
    assert key_of(jax.vmap(function)) == key_of(jax.vmap(function))
