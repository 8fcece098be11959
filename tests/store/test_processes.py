"""Several processes, forks, kills and exits. Each runs apart, so that a hang is a timeout."""

import os
import signal

import pytest
from checks import files_under, finish, run_python, start_python

import diskvjp

PRELUDE = """
        import functools, os, sys, time
        import jax, jax.numpy as jnp
        import diskvjp
        from checks import *

        store = diskvjp.open_store(sys.argv[1])
        scan = functools.partial(diskvjp.scan_with_disk_residuals, store=store, segment_length=3)
"""

PAUSE_BETWEEN_PASSES = """
        p = PARAMS * float(sys.argv[2])
        _, pullback = jax.block_until_ready(jax.vjp(loss_through(scan), p))
        store.flush()
        print("recorded", flush=True)
        sys.stdin.readline()
        with uses(store, writes=False):
            assert_close(pullback(1.0)[0], plain_gradient(p))
"""


@pytest.mark.slow
def test_a_gradient_from_the_compilation_cache_uses_this_process_and_its_store(tmp_path):
    code = """
        with uses(store):
            gradient = jax.jit(jax.grad(loss_through(scan)))(PARAMS)
            assert_close(gradient, plain_gradient())
    """
    env = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    for folder in ("first", "second"):
        run_python(PRELUDE + code, tmp_path / folder, env=env)
    assert files_under(tmp_path / "compiled")


def test_processes_share_a_folder_and_a_killed_one_is_cleaned_up(tmp_path):
    mine = tmp_path / "notes.txt"
    mine.write_text("mine")
    code = PRELUDE + PAUSE_BETWEEN_PASSES
    processes = [start_python(code, tmp_path, scale, stdin=-1) for scale in (1.0, 2.0)]
    try:
        assert [process.stdout.readline() for process in processes] == ["recorded\n"] * 2
        before = files_under(tmp_path)
        processes[0].kill()
        finish(processes[0], status=-signal.SIGKILL)
        diskvjp.open_store(tmp_path).close()
        assert len(files_under(tmp_path)) - 1 == (len(before) - 1) // 2
        finish(processes[1])
    finally:
        for process in processes:
            process.kill()
    assert files_under(tmp_path) == [mine]


@pytest.mark.slow
def test_a_forked_child_and_a_spawned_worker_leave_the_parents_records(tmp_path):
    code = """
        import multiprocessing, warnings
        _, pullback = jax.block_until_ready(jax.vjp(loss_through(scan), PARAMS))
        warnings.filterwarnings("ignore", ".*fork.*")
        if (child := os.fork()) == 0:
            assert store.stats().records_written == 0
            store.clear()
            import atexit
            # JAX's own exit handlers need threads that a child does not have.
            atexit.register(os._exit, 0)
            diskvjp.open_store(sys.argv[1])
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0

        with multiprocessing.get_context("spawn").Pool(1) as pool:
            assert pool.apply(records_for_a_gradient, (store,)) == 3
            pool.close()
            pool.join()
        with uses(store, writes=False):
            assert_close(pullback(1.0)[0], plain_gradient())
        assert store.stats().records_read == 3
    """
    run_python(PRELUDE + code, tmp_path)
    assert files_under(tmp_path) == []


@pytest.mark.parametrize("cores", [1, 2])
@pytest.mark.slow
def test_100_gradients_dispatched_without_blocking(cores, tmp_path):
    if not hasattr(os, "sched_setaffinity"):
        pytest.skip("this system cannot limit a process's cores")
    limit = f"""
        import os
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-{cores}:])
    """
    code = """
        def loss(scan, size, p):
            step = lambda c, _: (c * p[0] * c, None)
            return scan(step, jnp.full(size, p[1]), length=2)[0][::size // 4].sum()

        ours = functools.partial(scan, strategy="carries", segment_length=1)
        sizes = [2**8] * 50 + [2**14] * 30 + [2**20] * 17 + [2**24] * 3
        gradient = jax.jit(jax.grad(loss, 2), static_argnums=(0, 1))
        late = jax.jit(lambda p: p * jnp.linalg.matrix_power(jnp.eye(200) * p[0] / p[0], 4)[0, 0])
        results = [gradient(ours, size, late(PARAMS)) for size in sizes]
        assert_close(results, [gradient(jax.lax.scan, 2**8, PARAMS)] * 100)
        assert settled(store).records_read == 200
    """
    run_python(limit.rstrip(" ") + PRELUDE + code, tmp_path, env={"XLA_FLAGS": ""})


@pytest.mark.parametrize(
    "scheme, statement, status, message",
    [("zarr+", "pass", 0, ""), ("", "raise KeyError('mine')", 1, "KeyError: 'mine'")],
    ids=["open", "exception"],
)
@pytest.mark.slow
def test_exit_with_a_remote_store_open(scheme, statement, status, message, s3):
    code = f"""
        jax.block_until_ready(jax.vjp(loss_through(scan, 90), PARAMS))
        {statement}
    """
    _, err = run_python(PRELUDE + code, scheme + s3.uri, env=s3.env, status=status)
    assert (err.strip().splitlines() or [""])[-1] == message
    assert err.count("Traceback") == status
    assert s3.keys() == []


@pytest.mark.parametrize("remote, dispatch", [(False, "in the background"), (True, "inline")])
@pytest.mark.sampled(1)
def test_ctrl_c_in_a_sweep(remote, dispatch, request, tmp_path):
    s3 = request.getfixturevalue("s3") if remote else None
    code = """
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def report():
            while store.stats().records_written < 5:
                time.sleep(0.01)
            print("sweeping", flush=True)

        def loss(p):
            step = lambda c, _: (jnp.sin(c * p[0]), None)
            options = {"strategy": "carries", "segment_length": 5000}
            return scan(step, jnp.ones(1000), length=10**8, **options)[0].sum()

        threading.Thread(target=report, daemon=True).start()
        gradient = jax.jit(jax.grad(loss)).lower(PARAMS).compile()
        late = jax.jit(lambda p: p * jnp.linalg.matrix_power(jnp.eye(1500) * p[0] / p[0], 4)[0, 0])
        try:
            gradient(PARAMS if sys.argv[2] == "inline" else late(PARAMS)).block_until_ready()
        except KeyboardInterrupt:
            if sys.argv[2] == "inline":
                assert settled(store).bytes_stored == 0 and sys.gettrace() is None
                with uses(store):
                    assert_close(jax.grad(loss_through(scan))(PARAMS), plain_gradient())
            raise
    """
    process = start_python(PRELUDE + code, s3.uri if s3 else tmp_path, dispatch, env=s3 and s3.env)
    try:
        assert process.stdout.readline() == "sweeping\n"
        process.send_signal(signal.SIGINT)
    finally:
        _, err = finish(process, timeout=60, status=None)
    assert process.returncode == -signal.SIGINT, err
    assert err.count("Traceback") == 1 and err.endswith("KeyboardInterrupt\n"), err
    assert (s3.keys() if s3 else files_under(tmp_path)) == []
