"""Takes the buffers of `_step/traffic.py` through a sweep, to each read and `Add` within it.

A sweep is traced as if each of those called the host, and then once more by an interpreter. That
adds the buffers' state to every loop and branch on the way, and to the operations of short inner
loops, which do the same when they are lowered. So no other code needs to know of them.
"""

import contextvars
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.lax import scan, while_loop

from .._bridge.marks import retype
from .._loop.loop import Loop
from .._step.spots import in_lanes
from .._step.traffic import Buffers, kind_of, loop_of, operations_from
from .._streams.caches import Cache, JumpWarning
from .._streams.queues import Queue
from .._tracing import compat
from .._tracing.interpreter import interpret, staged_of
from .._tracing.jaxprs import op_of, uses_refs
from .._tracing.op import Op
from .._tracing.staged import memoized
from .._tracing.trees import Tree, is_float, types_of, zeros

T = TypeVar("T")
States = tuple[Any, ...]
"""One for each buffer, in their order."""

_sharing: contextvars.ContextVar[Loop | None] = contextvars.ContextVar("loop", default=None)


def shares_buffers(loop: Loop) -> bool:
    """Return whether its sweep is being traced for an outer one, whose buffers will serve it."""
    return _sharing.get() is loop


def with_buffers(loop: Loop, buffers: Buffers, run: Callable[[], T]) -> T:
    """Return `run()`, which is a sweep of the loop."""
    if not buffers or shares_buffers(loop):
        return run()
    closed, shapes = jax.make_jaxpr(run, return_shape=True)()

    def buffered() -> list[jax.Array]:
        first = tuple(buffer.empty() for buffer in buffers.values())
        states, results = _Interpreter(buffers, _warning_for(loop)).call(closed, first, ())
        for buffer, state in zip(buffers.values(), states, strict=True):
            if isinstance(buffer, Queue):  # The counts are among the results, and must wait.
                is_taken = buffer.emptied(state).is_taken
                results = [nan_unless(is_taken, result) for result in results]
        return list(results)

    # Outside a branch, XLA would make the buffers of all sweeps at the outset.
    never = lambda: zeros(list(closed.out_avals))
    results = lax.cond(lax.optimization_barrier(jnp.bool_(True)), buffered, never)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


@memoized
def _warning_for(loop: Loop) -> JumpWarning:
    return JumpWarning(loop.source)


def nan_unless(is_fine: jax.Array, value: jax.Array) -> jax.Array:
    if not is_float(jax.typeof(value)):
        return value
    return retype(jnp.where(is_fine, value, np.nan), jax.typeof(value))


@dataclasses.dataclass(frozen=True)
class _Interpreter:
    """Each method takes the buffers' states, and returns new ones with the results."""

    buffers: Buffers
    warning: JumpWarning

    def call(self, body: ClosedJaxpr, states: States, args: Sequence[Any]) -> tuple[States, Any]:
        def rule(eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
            nonlocal states
            if not any(kind_of(each) in self.buffers for each in operations_from(eqn)):
                return compat.bind(eqn, args)
            with compat.at_line_of(eqn):
                states, results = self._apply(eqn, states, args)
            return results

        results = interpret(staged_of(body), tuple(args), rule)
        return states, results

    def _apply(self, eqn: JaxprEqn, states: States, args: list[Any]) -> tuple[States, Any]:
        if kind_of(eqn):
            return self._serve(eqn, states, args)
        if op := op_of(eqn):
            shared = _Sharing(op, self, types_of(states))
            states, results = shared(states, *eqn.params["structure"].unflatten(args))
            return states, jax.tree.leaves(results)
        kind, loop, body = compat.kind_of(eqn), compat.as_loop(eqn), compat.body_of(eqn)
        if loop is not None and not uses_refs(eqn):
            return (self._scan if loop.cond is None else self._while)(loop, states, args)
        if compat.is_switch(eqn):
            branch = lambda body: lambda states, args: self.call(body, states, args)
            branches = list(map(branch, compat.closed_jaxprs(eqn)))
            return lax.switch(args[0], branches, states, args[1:])
        # Nothing will differentiate a sweep, so its checkpoints and custom rules are mere calls.
        if body is not None and (kind is not compat.Kind.CALL or compat.is_inlinable(eqn)):
            return self.call(body, states, args)
        return states, compat.bind(eqn, args)

    def _serve(self, eqn: JaxprEqn, states: States, args: list[Any]) -> tuple[States, Any]:
        at, buffer = list(self.buffers).index(kind_of(eqn)), self.buffers[kind_of(eqn)]
        state: Any
        if isinstance(buffer, Cache):
            key, rows = args
            state, result = buffer.serve(states[at], op_of(eqn), key, rows, self.warning)
        else:
            state, result = buffer.serve(states[at], *args)
        return (*states[:at], state, *states[at + 1 :]), [retype(result, eqn.outvars[0].aval)]

    def _scan(self, loop: compat.LoopEquation, states: States, args: Any) -> tuple[States, Any]:
        consts, init, xs = loop.group(args)

        def step(both: tuple[States, Any], slices: Any) -> Tree:
            states, results = self.call(loop.body, both[0], [*consts, *both[1], *slices])
            return (states, results[: loop.carry]), results[loop.carry :]

        (states, carry), ys = scan(step, (states, init), xs, loop.length, loop.reverse, loop.unroll)
        return states, [*carry, *ys]

    def _while(self, loop: compat.LoopEquation, states: States, args: Any) -> tuple[States, Any]:
        """Its condition may read too, and so goes at the end of the body."""
        consts, init, _ = loop.group(args)

        def with_condition(states: States, carry: Any) -> tuple[Any, States, Any]:
            assert loop.cond is not None
            states, (alive,) = self.call(loop.cond, states, [*consts[: loop.cond_consts], *carry])
            return alive, states, carry

        def step(state: tuple[Any, States, Any]) -> tuple[Any, States, Any]:
            alive, states, old = state
            states, carry = self.call(loop.body, states, [*consts[loop.cond_consts :], *old])
            if alive.ndim:  # `vmap` has given each lane a condition of its own.
                carry = tuple(in_lanes(alive, *both) for both in zip(carry, old, strict=True))
            return with_condition(states, carry)

        first = with_condition(states, init)
        return while_loop(lambda state: jnp.any(state[0]), step, first)[1:]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Sharing(Op):
    """`op`, with the buffers' states as one more argument and result. It is never transformed."""

    op: Op
    interpreter: _Interpreter
    state_types: Tree

    def __post_init__(self) -> None:
        vars(self).update(out_types=(self.state_types, self.op.out_types), traits=self.op.traits)

    @property
    def innermost(self) -> Op:
        return self.op.innermost

    def run(self, states: States, *args: Tree) -> Tree:
        token = _sharing.set(loop_of(self.op))
        try:
            closed = jax.make_jaxpr(lambda: self.op.run(*args))()
        finally:
            _sharing.reset(token)
        return self.interpreter.call(closed, states, ())
