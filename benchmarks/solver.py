"""`offload` of a Diffrax solve whose steps take microseconds, against Diffrax's own adjoint."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

import diskvjp

from .measure import check_gradients, target
from .speed import Entrant
from .suites import Bench

TITLE = "Diffrax with cheap steps"
_STEPS, _DT, _SHAPE = 1600, 0.05, (16, 16)
_MOST_RATIO = 1.3


def _loss(steps: int, has_misfit: bool, rate: jax.Array) -> jax.Array:
    """With a misfit, every second step is compared with an observation, in `SaveAt(fn=...)`."""
    import diffrax

    start = jax.random.normal(jax.random.key(0), _SHAPE)
    field = lambda t, u, _: rate * jnp.sin(jnp.roll(u, 1, 0)) - 0.5 * u + 0.1 * jnp.roll(u, 1, 1)
    misfit = lambda t, u, _: jnp.mean((u - jnp.cos(t) * start) ** 2)
    times = jnp.linspace(0, _DT * steps, max(2, steps // 2))
    saveat = diffrax.SaveAt(ts=times, fn=misfit) if has_misfit else diffrax.SaveAt(t1=True)
    term, end = diffrax.ODETerm(field), _DT * steps
    solution = diffrax.diffeqsolve(
        term, diffrax.Heun(), 0.0, end, _DT, start, saveat=saveat, max_steps=steps + 8
    )
    return jnp.mean(solution.ys**2)


def _entrant(method: str, loss: Callable, store: diskvjp.Store | None = None) -> Entrant:
    compiled = jax.jit(jax.grad(loss)).lower(0.9).compile()
    return Entrant(method, "", lambda: compiled(0.9).block_until_ready(), store=store)


def solver(bench: Bench) -> None:
    print(f"\n## {TITLE}\n", flush=True)
    rows = bench.results[TITLE] = {}
    for steps, has_misfit in (_STEPS, False), (_STEPS, True), (10 * _STEPS, True):
        steps = max(2, int(bench.scale * steps))
        loss = functools.partial(_loss, steps, has_misfit)
        with diskvjp.open_store(bench.folder) as store:
            offloaded = diskvjp.offload(loss, store=store, memory="8MiB")
            ours, alone = entrants = _entrant("diskvjp", offloaded, store), _entrant("alone", loss)
            for _ in range(bench.rounds):
                check_gradients({each.method: each.take_turn() for each in entrants})
        name = f"{steps:,} steps, {'with' if has_misfit else 'without'} a misfit"
        rows[name] = {each.method: each.times for each in entrants}
        target(f"{name}: time over Diffrax alone", ours.seconds / alone.seconds, _MOST_RATIO)
