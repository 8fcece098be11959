"""A seeded slice of the fuzzer, and proof that it can see and shrink a fault."""

import ast
import warnings

import jax
import pytest
from jax import lax

import diskvjp
from diskvjp._errors import PassFailedWarning
from fuzz import search
from fuzz.__main__ import main
from fuzz.drawing import words
from fuzz.judge import FAMILIES, Outcome, judge

# Seeds 34, 64 and 180 were wrong in 0.1.0: by an index, a stale rule and a decision.
SLICES = [("loops", (8, 34, 64, 180)), ("trajectories", (25, 55, 111)), ("rounding", (0, 2))]

SMALL = {
    "family": "loops",
    "loop": "scan",
    "length": 5,
    "carry": [("vector", "mix", "x", "result")],
    "ys": [],
    "reverse": False,
    "unroll": 1,
    "tree": "list",
    "size": 3,
    "stack": [("value_and_grad", ("rate", "start"))],
    "caller": ("jit",),
    "options": {},
    "x64": False,
}


@pytest.mark.parametrize(("family", "seeds"), SLICES)
def test_generated_programs_give_plain_jax_results(family, seeds):
    outcomes = []
    for seed in seeds:
        program = search.draw(family, seed)
        outcomes.append(judge(program))
        assert not outcomes[-1].failed, f'python -m fuzz --run "{program}"'
    assert any(each.verdict == "right" and each.used_store for each in outcomes)


def scan_whose_cotangent_is(spoil):
    """`lax.scan` with the right values, but a fault in the cotangent of its first carry."""
    tap = jax.custom_vjp(lambda x: x)
    tap.defvjp(lambda x: (x, None), lambda _, g: (spoil(g),))
    return lambda f, init, *rest, **_: lax.scan(f, jax.tree.map(tap, init), *rest)


@pytest.mark.parametrize(
    ("spoil", "verdict"),
    [
        pytest.param(lambda g: g, "right", id="no fault"),
        pytest.param(lambda g: g.at[1].multiply(1.001), "wrong", id="one entry a little off"),
        pytest.param(lambda g: g[::-1], "wrong", id="the same norm"),
        pytest.param(lambda g: g.at[0].set(float("nan")), "wrong", id="NaN"),
        pytest.param(lambda g: g[:1], "error", id="an exception"),
    ],
)
def test_a_planted_fault_is_seen(monkeypatch, spoil, verdict):
    monkeypatch.setattr(diskvjp, "scan_with_disk_residuals", scan_whose_cotangent_is(spoil))
    outcome = judge(SMALL)
    assert (outcome.verdict, outcome.used_store) == (verdict, False)


@pytest.mark.parametrize(
    ("warning", "verdict"),
    [
        (PassFailedWarning("A pass raised."), "error"),
        (RuntimeWarning("Steps that diskvjp recomputed have drifted."), "error"),
        (UserWarning("diskvjp.offload cannot keep memory flat."), "right"),
    ],
)
def test_a_fault_that_diskvjp_only_warns_of_is_an_error(monkeypatch, warning, verdict):
    scan = lambda *args, **_: warnings.warn(warning, stacklevel=1) or lax.scan(*args)
    monkeypatch.setattr(diskvjp, "scan_with_disk_residuals", scan)
    assert judge(SMALL).verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1.002, "right"), (1.3, "wrong")])
def test_half_floats_are_judged_by_their_own_rounding(monkeypatch, factor, verdict):
    scan = scan_whose_cotangent_is(lambda g: g * factor)
    monkeypatch.setattr(diskvjp, "scan_with_disk_residuals", scan)
    carry = [*SMALL["carry"], ("half", "damp", 0, "result")]
    assert judge(SMALL | {"half": "bfloat16", "carry": carry}).verdict == verdict


@pytest.mark.parametrize("family", FAMILIES)
def test_a_seed_gives_one_program_which_can_be_printed_and_read(family):
    programs = [search.draw(family, seed) for seed in range(10)]
    assert programs == [search.draw(family, seed) for seed in range(10)]
    assert programs == ast.literal_eval(repr(programs))
    assert len(set(map(repr, programs))) == len(programs)


def test_a_failure_shrinks_to_its_cause(monkeypatch):
    has_cause = lambda program: "vmap" in words(program["stack"])
    verdict = lambda program: Outcome("wrong" if has_cause(program) else "right")
    monkeypatch.setattr(search, "judge", verdict)
    seed = next(seed for seed in range(100) if has_cause(search.draw("loops", seed)))
    smallest, outcome = search.shrink("loops", seed, Outcome("wrong"), seconds=200)
    assert has_cause(smallest) and outcome.failed
    assert (len(smallest["carry"]), len(smallest["stack"]), smallest["ys"]) == (1, 2, [])


def test_the_command_prints_a_failure_and_exits_with_one(monkeypatch, capsys):
    monkeypatch.setattr(diskvjp, "scan_with_disk_residuals", scan_whose_cotangent_is(lambda g: -g))
    assert main(["--run", repr(SMALL)]) == 1
    assert "wrong: entries differ" in capsys.readouterr().out


@pytest.mark.parametrize("flags", [["--programs", "0"], ["--minutes", "nan"], ["--run", "[1]"]])
def test_the_command_refuses_flags_that_would_check_nothing(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(flags)
    assert flags[0] in capsys.readouterr().err.splitlines()[-1]
