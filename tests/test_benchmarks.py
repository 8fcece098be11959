"""The benchmarks' own checks can fail, and their peers compute what `lax.scan` does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close
from jax import lax

from benchmarks import device, measure, peers, tuning, workloads
from benchmarks.h100 import innermost_loops, pinned_copies, unpinned_loans

GRADIENT = np.array([1.0, -2.0, 0.1])


@pytest.mark.parametrize("other", [-GRADIENT, GRADIENT[::-1], [1, -2, 0.11], [1, -2, np.nan], [1]])
def test_gradients_are_compared_entry_by_entry(other):
    measure.check_gradients({"first": GRADIENT, "second": GRADIENT * 1.0001})
    with pytest.raises(SystemExit, match="second"):
        measure.check_gradients({"first": GRADIENT, "second": other})


def test_gradients_of_zero_do_not_count_as_agreeing():
    with pytest.raises(SystemExit, match="largest entry"):
        measure.check_gradients({"first": np.zeros(3), "second": np.zeros(3)})


def test_a_worker_that_crashes_fails_the_race(tmp_path):
    task = {"workload": "tiny", "method": "nested", "store": "{missing}"}  # A KeyError.
    with pytest.raises(SystemExit, match="worker failed"):
        measure.race({"peer": task}, str(tmp_path), rounds=1, alike=())


@pytest.mark.parametrize("rollout", [peers.nested([2, 3, 2]), peers.each_step(prevent_cse=False)])
def test_checkpointing_peers_give_the_gradient_of_scan(rollout):
    workload = workloads.make("lstm", steps=12)
    gradient = lambda rollout: jax.jit(jax.grad(functools.partial(workload.loss, rollout)))
    assert_close(gradient(rollout)(workload.params), gradient(peers.plain)(workload.params))


def test_nestings_are_tried_from_short_to_long():
    assert tuning.varied(list(tuning.factorizations(64, 2))) == [[32, 2], [8, 8], [2, 32]]


def test_only_innermost_loops_are_reported_with_their_counts_and_conditionals():
    def program(u, count):
        def outer(_, u):
            u = lax.fori_loop(0, 7, lambda _, u: jnp.sin(u), u)
            either = lambda _, u: lax.cond(u[0] > 0, jnp.sort, jnp.cos, u)
            return lax.fori_loop(0, count, either, u)

        return lax.fori_loop(0, 3, outer, u)

    loops = innermost_loops(jax.jit(program).lower(jnp.ones(4096), 5).compile().as_text())
    assert len(loops) == 2
    assert {(loop.trip_count, loop.has_conditional) for loop in loops} == {(7, False), (None, True)}


@pytest.mark.parametrize(("order", "overlaps"), [("swd", True), ("sdw", False), ("wsd", False)])
def test_a_copy_overlaps_only_if_the_steps_lie_between_its_start_and_its_end(order, overlaps):
    lines = {
        "s": "%start = (u32[8]{0:S(5)}, u32[8]{0}, u32[]) copy-start(%parcel)",
        "w": "%steps = (s32[], f32[4]{0}) while(%state), condition=%c, body=%b",
        "d": "%done = u32[8]{0:S(5)} copy-done(%start)",
    }
    lend = '%lend = u32[8]{0:S(5)} custom-call(%p), custom_call_target="xla_buffer_python_gpu"'
    hlo = "\n  ".join(["%body (p: u32[8]) -> u32[8] {", lend, *map(lines.get, order)]) + "\n}"
    assert [(copy.to_host, copy.spans_steps) for copy in pinned_copies(hlo)] == [(True, overlaps)]
    assert (unpinned_loans(hlo), unpinned_loans(hlo.replace(":S(5)", ""))) == (0, 1)


def test_a_stage_that_fails_or_hangs_is_a_fault_in_the_report():
    failed = device.run_stage(["json.tool", "missing.json"], 60)
    hung = device.run_stage(["timeit", "import time; time.sleep(60)"], 0.5)
    faults = device.faults_in({"a": failed.report(), "b": {"c": hung.report()}, "d": {}})
    assert len(faults) == 2 and "status" in faults[0] and "b c: it was stopped" in faults[1]
    assert "missing.json" in failed.log
