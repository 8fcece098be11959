"""The ways in which a record leaves and reaches the device."""

import dataclasses
import functools
import mmap
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import PARAMS, assert_close, assert_matches, loss_through, plain_gradient, settled, uses
from faulty import hooked_store
from jax.interpreters import mlir

import diskvjp
from diskvjp._backends.files import NpyBackend
from diskvjp._bridge import callback, channel, pinned, shards, words
from diskvjp._bridge.host import HostSweep
from diskvjp._store import Leaf, copy_into, layout
from diskvjp._sweep.round_trip import pinned_works

DTYPES = "bool int4 float4_e2m1fn uint8 float8_e4m3fn bfloat16 float32 float64 complex64 complex128"


def disk_scan(store, **options):
    options = {"strategy": "carries", "segment_length": 3, **options}
    return functools.partial(diskvjp.scan_with_disk_residuals, store=store, **options)


def gradient(store, **options):
    return jax.jit(jax.grad(loss_through(disk_scan(store, **options))))


def is_pinned(function, *args):
    return "buffer_python" in function.lower(*args).as_text()


def test_words_hold_the_bytes_that_numpy_would():
    numbers = np.arange(-7, 8).reshape(3, 5) * (0.5 + 0.25j)
    dtypes = [jnp.dtype(name) for name in DTYPES.split()]
    arrays = [(numbers if dtype.kind == "c" else numbers.real).astype(dtype) for dtype in dtypes]
    arrays += [np.zeros((0, 2), np.float16), np.array(-0.0), np.array([np.inf, np.nan], "f4")]
    leaves = [Leaf(array.shape, array.dtype) for array in arrays]
    with jax.enable_x64():
        rows = jax.jit(lambda arrays: list(map(words.to_words, arrays)))(arrays)
        back = jax.jit(lambda rows: list(map(words.from_words, rows, leaves)))(rows)
    for array, leaf, row, again in zip(arrays, leaves, rows, back):
        assert row.shape == (words.word_count(leaf),)
        assert words.view_as(np.asarray(row), leaf).tobytes() == array.tobytes()
        assert (again.shape, again.dtype) == leaf and np.asarray(again).tobytes() == array.tobytes()


@pytest.mark.sampled(1)
def test_pinned_records_give_the_gradient_even_if_one_is_lost(strategy, tmp_path):
    spoiled = []
    hook = lambda method, index: method == "read" and index in spoiled and not spoiled.clear()
    with hooked_store(str(tmp_path), hook, transfer="pinned") as store:
        function = gradient(store, strategy=strategy)
        assert is_pinned(function, PARAMS)
        with uses(store) as counts:
            assert_close(function(PARAMS), plain_gradient())
        assert (counts.records_written, counts.records_read) == (3, 3) and counts.stall_seconds > 0
        for index in range(3):
            spoiled.append(index)
            with uses(store, replays=1), pytest.warns(diskvjp.StoreWarning, match="checksum"):
                assert_close(function(PARAMS), plain_gradient())


def test_pinned_records_are_read_in_order_for_a_linear_map(tmp_path):
    make = lambda scan: lambda p: jax.linearize(loss_through(scan), p)[1](p)
    with diskvjp.open_store(tmp_path, transfer="pinned") as store:
        assert_matches(make, disk_scan(store, strategy="residuals"), store, PARAMS)


def test_an_error_in_a_lent_buffers_call_ends_the_gradient(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("injected fault")

    with diskvjp.open_store(tmp_path, transfer="pinned") as store:
        function = gradient(store).lower(PARAMS).compile()
        with monkeypatch.context() as patch, pytest.raises(Exception, match="injected fault"):
            patch.setattr(HostSweep, "put", fail)
            function(PARAMS).block_until_ready()
        with uses(store):
            assert_close(function(PARAMS), plain_gradient())
        assert settled(store).bytes_stored == 0


def test_pinned_memory_that_fails_its_check_gives_way_to_callbacks(tmp_path, monkeypatch, request):
    monkeypatch.setattr(pinned, "copy_into", lambda target, source: np.copyto(target, source[::-1]))
    request.addfinalizer(pinned_works.cache_clear)
    pinned_works.cache_clear()
    with diskvjp.open_store(tmp_path, transfer="pinned") as store:
        function = gradient(store)
        with pytest.warns(diskvjp.StoreWarning, match="callbacks are used: A known pattern"):
            assert not is_pinned(function, PARAMS)
        with uses(store):
            assert_close(function(PARAMS), plain_gradient())


@pytest.mark.skipif(sys.platform == "win32", reason="It needs memory that cannot be read.")
def test_an_address_that_the_host_cannot_read_is_an_error_and_no_crash():
    memory = np.arange(5, dtype=np.uint32)
    callback.words_at(memory.ctypes.data, 5)[2] = 9
    assert memory.tolist() == [0, 1, 9, 3, 4]
    with mmap.mmap(-1, 4096, prot=0) as closed:
        address = np.frombuffer(closed, np.uint8).ctypes.data
        with pytest.raises(diskvjp.StoreError, match="transfer='callback'"):
            callback.words_at(address, 5)


def test_the_transfer_comes_from_the_argument_or_the_environment(tmp_path, monkeypatch):
    def planned(store, **options):
        step = lambda u, _: (jnp.sin(u), None)
        return diskvjp.plan(step, jnp.ones(1000), length=99, store=store, **options).transfer

    monkeypatch.setenv("DISKVJP_TRANSFER", " Pinned")
    assert planned(str(tmp_path)) == "pinned"
    # This budget holds the loop, but not two more records.
    assert (
        planned(str(tmp_path), memory=280_000, strategy="residuals", segment_length=50)
        == "callback"
    )
    with diskvjp.open_store(tmp_path, transfer="callback") as store:
        assert planned(store) == "callback"
    with pytest.raises(ValueError, match="transfer is True, but it must be 'callback' or 'pinned'"):
        diskvjp.open_store(tmp_path, transfer=True)
    monkeypatch.setenv("DISKVJP_TRANSFER", "dma")
    with pytest.raises(ValueError, match="DISKVJP_TRANSFER is 'dma'"):
        diskvjp.open_store(tmp_path)


def test_a_job_keeps_a_plan_that_leaves_no_room_for_pinned_records(tmp_path, caplog):
    loss = lambda scan, u: scan(lambda u, _: (jnp.sin(u), None), u, length=4000)[0].sum()
    plans = []
    for transfer in ("callback", "pinned"):
        with diskvjp.open_store(tmp_path, resume="job", transfer=transfer) as store:
            scan = disk_scan(store, strategy="residuals", segment_length=None, memory="100kB")
            with caplog.at_level("INFO", "diskvjp"):
                jax.grad(loss, 1)(scan, jnp.ones(1000)).block_until_ready()
        logged = [arg for record in caplog.records for arg in record.args or ()]
        plans.append([arg for arg in logged if isinstance(arg, diskvjp.Plan)][-1])
        written = store.stats().records_written
    assert dataclasses.asdict(plans[0]) == dataclasses.asdict(plans[1]) and written == 0


def test_io_callback_serves_if_jax_exports_nothing_faster(store, monkeypatch):
    monkeypatch.delattr(mlir, "emit_python_callback", raising=False)
    make = lambda scan: jax.jit(jax.grad(loss_through(scan)))
    with jax.enable_x64():
        assert_matches(make, disk_scan(store), store, PARAMS.astype("f8") / 3, tolerance=1e-12)


def test_a_callbacks_operands_reach_a_file_without_another_copy(tmp_path, monkeypatch):
    operands, written, put, write = [], [], HostSweep.put, NpyBackend.write_pieces
    monkeypatch.setattr(HostSweep, "put", lambda *args: operands.extend(args[3:]) or put(*args))
    spy = lambda *args: written.extend(args[-1]) or write(*args)
    monkeypatch.setattr(NpyBackend, "write_pieces", spy)
    step = lambda pair, _: ((jnp.sin(pair[1]), pair[0] * pair[1]), None)
    make = lambda scan: jax.grad(lambda p: scan(step, (p, p + 1), length=6)[0][0].sum())
    with diskvjp.open_store(tmp_path, transfer="callback") as store:
        assert_matches(make, disk_scan(store), store, PARAMS)
    addresses = lambda arrays: sorted(array.ctypes.data for array in arrays)
    assert len(operands) == 4 and addresses(operands) == addresses(written)


def test_a_large_array_is_copied_in_parts(monkeypatch):
    monkeypatch.setattr(layout, "_LEAST_BYTES_TO_SHARE", 1)
    source = np.arange(77, dtype=np.float32).reshape(7, 11).T
    copy_into(target := np.zeros((11, 7), np.float32), source)
    np.testing.assert_array_equal(target, source)


def test_the_copies_of_an_accelerator_count_as_waiting(tmp_path, monkeypatch):
    """Here the time between a call and its copy stands for the copy."""
    begin = HostSweep.begin_copy
    monkeypatch.setattr(channel, "times_copies", lambda *_: True)
    monkeypatch.setattr(HostSweep, "begin_copy", lambda sweep: begin(sweep) or time.sleep(0.01))
    with diskvjp.open_store(tmp_path, transfer="callback") as store, uses(store) as counts:
        assert_close(gradient(store)(PARAMS), plain_gradient())
    assert counts.stall_seconds >= 0.01 * (counts.records_written + counts.records_read)


def test_a_gpu_that_keeps_others_waiting_warns_of_the_abort(monkeypatch):
    flag = "--xla_gpu_first_collective_call_terminate_timeout_seconds"
    monkeypatch.setattr(shards, "target_platform", lambda: "cuda")
    monkeypatch.setattr(shards, "_LONG_WAIT_SECONDS", 0)
    monkeypatch.setattr(shards, "warn", (said := []).append)
    coupled = shards.Shards(jax.sharding.AbstractMesh((2,), ("x",)), ("x",))
    with coupled.watch()():
        while not said:
            time.sleep(0.001)
    assert f"XLA_FLAGS={flag}=3600" in said[0]
    monkeypatch.setenv("XLA_FLAGS", f"{flag}=600")
    with coupled.watch()():
        time.sleep(0.02)
    assert len(said) == 1


@pytest.mark.parametrize("transfer", ["callback", "pinned"])
def test_a_program_holds_nothing_of_its_store_so_the_compilation_cache_serves(transfer, tmp_path):
    def text(folder):
        with diskvjp.open_store(tmp_path / folder, transfer=transfer) as store:
            return gradient(store).lower(PARAMS).as_text()

    assert text("one") == text("another")
