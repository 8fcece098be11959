"""A wave gradient on a grid that is cut into strips, one for each device.

Inside `jax.shard_map`, neighbours swap their edge rows with `ppermute` at every step, and each
device stores the history of its own strip. Without an accelerator, four CPU devices stand in.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
from jax import P, lax

import diskvjp

STRIPS = P("strips")


def laplacian(u):
    """Five points, on a periodic grid of which `u` is one strip."""
    count = lax.axis_size("strips")
    above = lax.ppermute(u[-1:], "strips", [(i, (i + 1) % count) for i in range(count)])
    below = lax.ppermute(u[:1], "strips", [(i, (i - 1) % count) for i in range(count)])
    rows = jnp.concatenate([above, u, below])
    return rows[:-2] + rows[2:] + jnp.roll(u, 1, axis=1) + jnp.roll(u, -1, axis=1) - 4 * u


def compile_gradient(scan, speed, pulse, steps):
    @jax.shard_map(in_specs=STRIPS, out_specs=P())
    def energy(speed, pulse):
        """What the receivers in the first column pick up."""

        def step(fields, _):
            before, now = fields
            after = 2 * now - before + speed**2 * laplacian(now)
            return (now, after), jnp.sum(after[:, 0] ** 2)

        _, received = scan(step, (pulse, pulse), length=steps)
        return lax.psum(received.sum(), "strips")

    return jax.jit(jax.grad(energy)).lower(speed, pulse).compile()


@functools.partial(jax.jit, static_argnums=0)
def make_fields(cells):
    """Return the wave speed, in cells per step, and the first pulse."""
    x = jnp.linspace(-1, 1, cells)[:, None]
    speed = 0.5 + 0.1 * jnp.sin(3 * jnp.pi * x) * jnp.cos(2 * jnp.pi * x.T)
    pulse = jnp.exp(-200 * (x**2 + x.T**2))
    return jax.reshard((speed, pulse), STRIPS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", help="a folder or a URI")
    parser.add_argument("--distributed", action="store_true", help="join a SLURM or MPI job")
    parser.add_argument("--quick", action="store_true", help="a smaller grid and fewer steps")
    args = parser.parse_args()
    if args.distributed:
        jax.distributed.initialize()
    elif jax.config.jax_num_cpu_devices < 0:
        jax.config.update("jax_num_cpu_devices", 4)
    devices = jax.device_count()
    rows, steps, memory = (16, 200, "256KiB") if args.quick else (96, 1000, "16MiB")
    disk_scan = functools.partial(diskvjp.scan_with_disk_residuals, memory=memory)

    with (
        jax.set_mesh(jax.make_mesh((devices,), ("strips",))),
        diskvjp.use_store(args.store) as store,
    ):
        fields = make_fields(rows * devices)
        on_disk = compile_gradient(disk_scan, *fields, steps)
        in_memory = compile_gradient(lax.scan, *fields, steps)
        gradient = on_disk(*fields).block_until_ready()
        expected = in_memory(*fields)
        error = float(jnp.sqrt(jnp.sum((gradient - expected) ** 2) / jnp.sum(expected**2)))
        store.flush()
        stats = store.stats()

    if jax.process_index() == 0:
        ours, theirs = (each.memory_analysis().temp_size_in_bytes for each in (on_disk, in_memory))
        print(f"devices: {devices}, each with {rows} x {rows * devices} cells, for {steps:,} steps")
        print(f"gradient's relative error against lax.scan: {error:.1e}")
        print(f"gradient's working memory per device, by XLA's analysis: {ours / 2**20:,.2f} MiB")
        print(f"the same with lax.scan: {theirs / 2**20:,.2f} MiB")
    written = f"{stats.records_written:,} ({stats.bytes_written / 2**20:,.2f} MiB)"
    print(f"records written by process {jax.process_index()}: {written}")


if __name__ == "__main__":
    main()
