"""Every read and write waits for its server as long as the store in use says, and no longer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import diskvjp

pytestmark = pytest.mark.filterwarnings("ignore::diskvjp.StoreWarning")


class Flaky:
    """It fails ten times, which outlasts a patience of 0.05 s."""

    shape, dtype, tries = (5, 4), np.dtype(np.float32), 0

    def __getitem__(self, rows):
        self.tries += 1
        if self.tries <= 10:
            raise ConnectionError("the mock server is down")
        return np.ones(self.shape, self.dtype)[rows]

    def __setitem__(self, rows, values):
        self[rows]


def picked_by_the_state(array, store):
    frames = diskvjp.stream(array)
    step = lambda u, _: (
        lax.cond(u[0] > -9, lambda: jnp.sin(u + frames[u.argmax()]), lambda: u),
        None,
    )
    return lambda u: diskvjp.scan_with_disk_residuals(step, u, None, 5, store=store)[0].sum()


def written_whole(array, store):
    def loss(u):
        frames = jnp.sort(lax.scan(lambda u, _: (jnp.sin(u),) * 2, u, None, 5)[1], 0)
        diskvjp.write_stream(array, frames)
        return frames.sum()

    return diskvjp.offload(loss, store=store)


@pytest.mark.parametrize("use", [picked_by_the_state, written_whole])
@pytest.mark.sampled(1)
def test_it_gives_up(use, tmp_path):
    with diskvjp.open_store(tmp_path, patience_seconds=0.05) as store:
        gradient = jax.jit(jax.grad(use(Flaky(), store)))
        with pytest.raises(Exception, match="mock server is down"):
            jax.block_until_ready(gradient(jnp.ones(4)))
