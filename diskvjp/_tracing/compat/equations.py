"""How each version of JAX spells its loops, branches, calls, checkpoints and custom rules.

The rest of diskvjp asks `kind_of` and never reads such an equation's name or parameters. An
equation has a kind only if every one of its parameters is known here, so whatever JAX adds next is
`OTHER`, which nobody rewrites.

Under JAX's upgrade flags, checkpoints and custom rules are all one primitive, and an object in its
`_prim` parameter says which.
"""

import copy
import dataclasses
import enum
import inspect
import itertools
import os
import re
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn
from jax.lax import scan, while_loop


class Kind(enum.Enum):
    CALL = "jit"
    CHECKPOINT = "jax.checkpoint"
    COND = "cond"
    SHARD_MAP = "shard_map"
    SCAN = "scan"
    WHILE = "while loop"
    CUSTOM_JVP = "custom_jvp"
    CUSTOM_VJP = "custom_vjp"
    OTHER = "other"


_RULES = Kind.CUSTOM_JVP, Kind.CUSTOM_VJP

# By name: the kind, and all the parameters that some supported version gives it.
_SPELLINGS = {
    "jit": (
        Kind.CALL,
        "jaxpr name inline keep_unused donated_invars ctx_mesh compiler_options_kvs "
        "in_shardings out_shardings in_layouts out_layouts",
    ),
    "closed_call": (Kind.CALL, "call_jaxpr"),
    "eval_jaxpr": (Kind.CALL, "jaxpr call_jaxpr"),
    "checkpoint": (Kind.CHECKPOINT, "jaxpr policy prevent_cse differentiated"),
    "remat2": (Kind.CHECKPOINT, "jaxpr policy prevent_cse differentiated"),
    "RematTraced": (Kind.CHECKPOINT, "jaxpr policy prevent_cse"),
    "cond": (Kind.COND, "branches branches_platforms"),
    "shard_map": (Kind.SHARD_MAP, "jaxpr mesh in_specs out_specs check_vma newly_manual_axes"),
    "scan": (Kind.SCAN, "jaxpr length reverse unroll num_consts num_carry ft_in ft_out"),
    "while": (Kind.WHILE, "body_jaxpr body_nconsts cond_jaxpr cond_nconsts"),
    "custom_jvp_call": (Kind.CUSTOM_JVP, "call_jaxpr jvp_jaxpr_fun num_consts symbolic_zeros"),
    "CustomJVPTraced": (Kind.CUSTOM_JVP, "traced jvp_rule symbolic_zeros"),
    "custom_vjp_call": (
        Kind.CUSTOM_VJP,
        "call_jaxpr fwd_jaxpr_thunk bwd num_consts out_trees symbolic_zeros",
    ),
    "CustomVJPTraced": (
        Kind.CUSTOM_VJP,
        "traced fwd bwd symbolic_zeros static_argnums opt_remat with_logs remat_rules bwd_accums "
        "generic_batching disallow_ref_accums",
    ),
}
_KNOWN = {name: (kind, set(params.split())) for name, (kind, params) in _SPELLINGS.items()}

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_DEFJVPS_FILE = inspect.getfile(jax.custom_jvp.defjvps)
_OUR_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_INSTALLED_FOLDERS = (
    os.path.dirname(os.path.dirname(jax.__file__)) + os.sep,
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
)
_MOST_FRAMES = 128


class LoopEquation(NamedTuple):
    """A scan or a while loop. Its arguments are `consts` constants, `carry` leaves, and `xs`.

    The first `cond_consts` of the constants are a while loop's condition's; the rest its body's.
    """

    body: ClosedJaxpr
    cond: ClosedJaxpr | None
    consts: int
    carry: int
    cond_consts: int = 0
    length: Any = None
    reverse: bool = False
    unroll: int = 1

    def group(self, leaves: Iterable[Any]) -> tuple[Any, Any, Any]:
        """Sort the arguments, or things that go with them, into constants, carry and `xs`."""
        items, end = tuple(leaves), self.consts + self.carry
        return items[: self.consts], items[self.consts : end], items[end:]


def kind_of(eqn: JaxprEqn) -> Kind:
    name, params = _spelling(eqn)
    kind, known = _KNOWN.get(name, (Kind.OTHER, set()))
    return kind if known.issuperset(params) else Kind.OTHER


def looks_like_loop(eqn: JaxprEqn) -> bool:
    """Return whether it is a loop, even one that is spelled in a way not known here."""
    return _spelling(eqn)[0] in ("scan", "while", "Scan3")


def length_of(eqn: JaxprEqn) -> Any:
    """Return the length of what `looks_like_loop`, or `None` for a while loop."""
    return _spelling(eqn)[1].get("length")


def as_loop(eqn: JaxprEqn) -> LoopEquation | None:
    kind, params = kind_of(eqn), eqn.params
    if kind is Kind.WHILE:
        split = params["cond_nconsts"]
        consts, carry = split + params["body_nconsts"], len(eqn.outvars)
        return LoopEquation(params["body_jaxpr"], params["cond_jaxpr"], consts, carry, split)
    if kind is not Kind.SCAN:
        return None
    if "num_consts" in params:  # JAX 0.10
        consts, carry = params["num_consts"], params["num_carry"]
    else:
        consts, carry, _ = map(len, params["ft_in"].unpack())
    body = params["jaxpr"]
    if (len(body.in_avals), len(body.out_avals)) != (len(eqn.invars), len(eqn.outvars)):
        return None
    settings = params["length"], params["reverse"], params["unroll"]
    return LoopEquation(body, None, consts, carry, 0, *settings)


def body_of(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """Return the function that a call, a checkpoint or a custom rule applies to its arguments."""
    if kind_of(eqn) not in (Kind.CALL, Kind.CHECKPOINT, Kind.CUSTOM_JVP, Kind.CUSTOM_VJP):
        return None
    params = _spelling(eqn)[1]
    body = _closed(next(params[key] for key in ("jaxpr", "call_jaxpr", "traced") if key in params))
    fits = (len(body.in_avals), len(body.out_avals)) == (len(eqn.invars), len(eqn.outvars))
    return body if fits else None


def closed_jaxprs(eqn: JaxprEqn) -> list[ClosedJaxpr]:
    """Return the jaxprs that `rebuild` runs."""
    values = _spelling(eqn)[1].values()
    items = (item for value in values for item in (value if type(value) is tuple else [value]))
    return [_closed(item) for item in items if isinstance(item, Jaxpr | ClosedJaxpr)]


def without_consts(closed: ClosedJaxpr) -> ClosedJaxpr:
    """Return the jaxpr with its constants as its first arguments."""
    jaxpr = closed.jaxpr
    info, inputs = jaxpr.debug_info.with_unknown_names(), [*jaxpr.constvars, *jaxpr.invars]
    return ClosedJaxpr(jaxpr.replace(constvars=[], invars=inputs, debug_info=info), ())


def has_symbolic_zeros(eqn: JaxprEqn) -> bool:
    return bool(_spelling(eqn)[1].get("symbolic_zeros"))


def closed_over(eqn: JaxprEqn) -> int:
    """Return how many of its first operands a custom rule closes over, and cannot move."""
    return _spelling(eqn)[1].get("num_consts", 0) if kind_of(eqn) in _RULES else 0


def is_switch(eqn: JaxprEqn) -> bool:
    """Return whether it is a `cond` that `lax.switch` can make again: not a choice of platform."""
    return kind_of(eqn) is Kind.COND and eqn.params.get("branches_platforms") is None


def is_inlinable(eqn: JaxprEqn) -> bool:
    """Return whether it is a call that says nothing of shardings, layouts or the compiler."""
    if kind_of(eqn) is not Kind.CALL or body_of(eqn) is None:
        return False
    get = lambda *names: [value for name in names for value in eqn.params.get(name, ())]
    shardings = get("in_shardings", "out_shardings")
    return not any(isinstance(value, jax.sharding.Sharding) for value in shardings) and all(
        value is None for value in get("in_layouts", "out_layouts", "compiler_options_kvs")
    )


def is_jax_rule(eqn: JaxprEqn) -> bool:
    """Return whether it is a `custom_jvp` whose function and rule are JAX's code, as for `relu`.

    Such a rule gives its function's value. Its tangent may still be a user's: `defjvps` wraps
    whatever it is given in a rule of JAX's.
    """
    if not is_rule_from(_JAX_FOLDER, eqn):
        return False
    function, rule = (re.sub(r"^.*? at |:\d+$", "", each) for each in rule_sources(eqn))
    return rule in (function, _DEFJVPS_FILE)


def rule_sources(eqn: JaxprEqn) -> tuple[str, str]:
    """Return `"name at file:line"` for a `custom_jvp`'s function and for its rule, where known."""
    body, params = body_of(eqn), _spelling(eqn)[1]
    function = body and body.jaxpr.debug_info.func_src_info
    if "jvp_jaxpr_fun" in params:
        rule = params["jvp_jaxpr_fun"].debug_info.func_src_info
    else:
        code = getattr(params.get("jvp_rule"), "__code__", None)
        rule = code and f"{code.co_name} at {code.co_filename}:{code.co_firstlineno}"
    return function or "", rule or ""


def is_rule_from(path: str, eqn: JaxprEqn) -> bool:
    """Return whether it is a `custom_jvp` of a function in that file or folder."""
    body = body_of(eqn) if kind_of(eqn) is Kind.CUSTOM_JVP else None
    return body is not None and path in (body.jaxpr.debug_info.func_src_info or "")


def inner_jaxprs(eqn: JaxprEqn) -> Iterator[Jaxpr]:
    """Yield every jaxpr that an equation holds, whatever its kind, in containers or in objects."""
    seen: set[int] = set()

    def search(value: Any, depth: int) -> Iterator[Jaxpr]:
        if isinstance(value, ClosedJaxpr | jax.stages.Traced):
            yield _closed(value).jaxpr
        elif isinstance(value, Jaxpr):  # In JAX 0.10, it cannot be closed without its constants.
            yield value
        elif isinstance(value, dict | tuple | list):
            for item in value.values() if isinstance(value, dict) else value:
                if not isinstance(item, int):
                    yield from search(item, depth)
        elif depth and id(value) not in seen:
            seen.add(id(value))
            if isinstance(getattr(value, "params", None), dict):
                yield from search(value.params, depth - 1)
            elif dataclasses.is_dataclass(value) or not callable(value):
                yield from search(getattr(value, "__dict__", None), depth - 1)

    return search(eqn.params, 3)


def map_inner_jaxprs(eqn: JaxprEqn, change: Callable[[Jaxpr], Jaxpr]) -> JaxprEqn:
    """Return `eqn` with its jaxprs changed, or itself if none was. Their types must stay.

    Only jaxprs that are plain parameters can be changed; `inner_jaxprs` may find more.
    """

    def visit(value: Any) -> Any:
        if type(value) is tuple:
            items = tuple(map(visit, value))
            return value if all(a is b for a, b in zip(items, value)) else items
        if not isinstance(value, Jaxpr | ClosedJaxpr):
            return value
        jaxpr = value if isinstance(value, Jaxpr) else value.jaxpr
        if (changed := change(jaxpr)) is jaxpr:
            return value
        return changed if isinstance(value, Jaxpr) else ClosedJaxpr(changed, value.consts)

    params = _spelling(eqn)[1]
    changed = {name: visit(value) for name, value in params.items()}
    if all(changed[name] is value for name, value in params.items()):
        return eqn
    if "_prim" not in eqn.params:
        return eqn.replace(params=changed)
    if kind_of(eqn) is not Kind.CHECKPOINT:
        return eqn
    return eqn.replace(params={"_prim": _with_params(eqn.params["_prim"], changed)})


def narrow_while(
    eqn: JaxprEqn,
    cond: Jaxpr,
    body: Jaxpr,
    cond_consts: Sequence[bool],
    body_consts: Sequence[bool],
    carry: Sequence[bool],
) -> JaxprEqn:
    """Return a while loop with only the flagged arguments, given jaxprs that ignore the others."""
    pick = lambda leaves, *flags: list(itertools.compress(leaves, itertools.chain(*flags)))
    params: dict[str, Any] = {"cond_nconsts": sum(cond_consts), "body_nconsts": sum(body_consts)}
    for name, jaxpr, consts in [
        ("cond_jaxpr", cond, cond_consts),
        ("body_jaxpr", body, body_consts),
    ]:
        info = jaxpr.debug_info.with_unknown_names()
        jaxpr = jaxpr.replace(invars=pick(jaxpr.invars, consts, carry), debug_info=info)
        params[name] = ClosedJaxpr(jaxpr, eqn.params[name].consts)
    invars = pick(eqn.invars, cond_consts, body_consts, carry)
    return eqn.replace(invars=invars, outvars=pick(eqn.outvars, carry), params=params)


def bind(eqn: JaxprEqn, args: Sequence[Any], **changes: Any) -> list[Any]:
    """Apply an equation to other arguments, perhaps with other parameters, as from its own line."""
    primitive = eqn.primitive
    params = primitive.get_bind_params({**eqn.params, **changes} if changes else eqn.params)
    with at_line_of(eqn), eqn.ctx.manager:
        results = primitive.bind(*args, **params)
    return list(results) if primitive.multiple_results else [results]


def _while_by_lane(
    eqn: JaxprEqn, goes_on: Callable[..., Any], step: Callable[..., Any], init: Sequence[Any]
) -> list[Any]:
    """Only `vmap` makes a loop with a condition for each lane; `lax.while_loop` refuses one."""
    cond, body = (jax.make_jaxpr(function)(tuple(init)) for function in (goes_on, step))
    return bind(
        eqn,
        [*cond.consts, *body.consts, *init],
        cond_jaxpr=without_consts(cond),
        body_jaxpr=without_consts(body),
        cond_nconsts=len(cond.consts),
        body_nconsts=len(body.consts),
    )


def rebuild(eqn: JaxprEqn, args: Sequence[Any], run: Callable[..., Sequence[Any]]) -> Sequence[Any]:
    """Apply a loop, branch, call, checkpoint or `shard_map`, with `run(jaxpr, *args)` inside.

    It goes through JAX's public functions, so `run` may close over new constants, and sees the
    axis names and the mesh that the jaxpr was traced with. Any other equation is applied as it is.
    A `shard_map` may be given all its arguments several times over.
    """
    kind, params, loop = kind_of(eqn), _spelling(eqn)[1], as_loop(eqn)
    inside = lambda value: lambda *args: tuple(run(_closed(value), *args))
    with at_line_of(eqn):
        if loop is not None:
            consts, init, xs = loop.group(args)
            body = lambda *args: inside(loop.body)(*consts[loop.cond_consts :], *args)
            if loop.cond is not None:
                goes_on = lambda carry: inside(loop.cond)(*consts[: loop.cond_consts], *carry)[0]
                if loop.cond.out_avals[0].shape:
                    return _while_by_lane(eqn, goes_on, lambda carry: body(*carry), init)
                return while_loop(goes_on, lambda carry: body(*carry), init)

            def step(carry: Any, slices: Any) -> Any:
                results = body(*carry, *slices)
                return results[: loop.carry], results[loop.carry :]

            carry, ys = scan(step, init, xs, loop.length, loop.reverse, loop.unroll)
            return *carry, *ys
        if is_switch(eqn):
            return lax.switch(args[0], list(map(inside, params["branches"])), *args[1:])
        if kind is Kind.CHECKPOINT and not params.get("differentiated"):
            settings = {key: params[key] for key in ("policy", "prevent_cse") if key in params}
            return jax.checkpoint(inside(params["jaxpr"]), **settings)(*args)
        if kind is Kind.SHARD_MAP:
            return jax.shard_map(
                inside(params["jaxpr"]),
                mesh=params["mesh"],
                in_specs=tuple(params["in_specs"]) * (len(args) // max(1, len(eqn.invars))),
                out_specs=tuple(params["out_specs"]),
                axis_names=params["newly_manual_axes"],
                check_vma=params["check_vma"],
            )(*args)
    if kind is Kind.CALL and "jaxpr" in params:
        jaxpr = jax.make_jaxpr(inside(params["jaxpr"]))(*params["jaxpr"].in_avals)
        return bind(eqn, args, jaxpr=jaxpr)
    return bind(eqn, args)


def with_weak_type(value: jax.Array, weak_type: bool) -> jax.Array:
    if jax.typeof(value).weak_type == weak_type:
        return value
    settings = {"new_dtype": value.dtype, "weak_type": weak_type, "sharding": None}
    return lax.convert_element_type_p.bind(value, **settings)


def as_called(jaxpr: Jaxpr, call: JaxprEqn, always: bool = False) -> Jaxpr:
    """Return a called jaxpr with the line of the call for all its equations, if it is JAX's own."""
    if not always and _JAX_FOLDER not in (jaxpr.debug_info.func_src_info or ""):
        return jaxpr
    line = lambda eqn: eqn.source_info.replace(traceback=call.source_info.traceback)
    return jaxpr.replace(eqns=[eqn.replace(source_info=line(eqn)) for eqn in jaxpr.eqns])


def at_line_of(eqn: JaxprEqn) -> Any:
    """Return a context in which new equations seem to come from this one's line."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    return source_info_util.user_context(eqn.source_info.traceback, name_stack=names)


def source_of(eqn: JaxprEqn) -> str:
    """Return `"file.py:12"`, the last line that led to it, or here, outside JAX and its tools."""
    return _last_line(eqn, lambda path: f"{os.sep}equinox{os.sep}" in path) or "an unknown line"


def user_line_of(eqn: JaxprEqn) -> str:
    """As `source_of`, but outside all installed packages, unless only they led to it."""
    return _last_line(eqn, lambda path: path.startswith(_INSTALLED_FOLDERS)) or source_of(eqn)


def _last_line(eqn: JaxprEqn, is_skipped: Callable[[str], bool]) -> str | None:
    for info in (eqn.source_info, source_info_util.current()):
        for frame in reversed(source_info_util.summarize(info, _MOST_FRAMES).splitlines()):
            found = re.fullmatch(r"(.*?):(\d+)(:\d+)? \(.*\)", frame)
            if found and not (frame.startswith((_OUR_FOLDER, "<frozen")) or is_skipped(frame)):
                return f"{os.path.basename(found[1])}:{found[2]}"
    return None


def is_call_from(path: str, eqn: JaxprEqn) -> bool:
    """Return whether it is a call of a jitted function in that file."""
    body = body_of(eqn) if kind_of(eqn) is Kind.CALL else None
    return body is not None and path in (body.jaxpr.debug_info.func_src_info or "")


def numpy_function_in_use() -> str | None:
    """Return the name of the outermost function of `jax.numpy` that is running, for a message."""
    codes = [frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe())]
    folder = os.path.join(_JAX_FOLDER, "_src", "numpy")
    names = [code.co_name for code in codes if code.co_filename.startswith(folder)]
    return names[-1].strip("_").removeprefix("operator_") if names else None


def called_back(eqn: JaxprEqn) -> Any:
    """Return the user's function if it is a `pure_callback`."""
    is_callback = eqn.primitive.name == "pure_callback"
    return getattr(eqn.params.get("callback"), "callback_func", None) if is_callback else None


def callback_arguments(eqn: JaxprEqn) -> Any:
    """Return the structure in which a `pure_callback`'s function gets the operands."""
    return eqn.params["callback"].in_tree


def body_of_custom_vmap(eqn: JaxprEqn) -> ClosedJaxpr | None:
    return _closed(eqn.params["call"]) if eqn.primitive.name == "custom_vmap_call" else None


def takes_whole_batches(eqn: JaxprEqn) -> bool:
    """Return whether it calls foreign code that promises to treat a `vmap`'s lanes one by one.

    The lanes are then the same axis of every operand and result, of length 1 where they are shared.
    """
    is_foreign = eqn.primitive.name in ("pure_callback", "ffi_call")
    return is_foreign and eqn.params.get("vmap_method") in ("expand_dims", "broadcast_all")


def parts_of_solve(eqn: JaxprEqn) -> list[Jaxpr]:
    """Return a `custom_linear_solve`'s functions, in the order of their constants, or nothing."""
    if eqn.primitive.name != "custom_linear_solve":
        return []
    return [_closed(part).jaxpr for part in eqn.params["jaxprs"] if part is not None]


def random_bits_setting(eqn: JaxprEqn) -> list[str]:
    """Return the flag by which equal keys give other bits, if the equation has to do with keys."""
    if not eqn.primitive.name.startswith(("random", "threefry")):
        return []
    return re.findall(r"threefry_partitionable=(\w+)", repr(eqn.ctx))


def checkpoint_name_of(eqn: JaxprEqn) -> str | None:
    """Return the name that it gives its operand, if it is a `checkpoint_name`."""
    spelling, params = _spelling(eqn)
    return params.get("name") if spelling in ("name", "CheckpointName") else None


def makes_a_blank(eqn: JaxprEqn) -> bool:
    """Return whether it is JAX's own filler for a place that nothing reads. `lax.empty` is not."""
    return eqn.primitive.name == "empty2"


def is_named_axis(effect: Any) -> bool:
    return type(effect).__name__ == "NamedAxisEffect"


def is_internal_ref(effect: Any) -> bool:
    return type(effect).__name__ == "InternalMutableArrayEffect"


def is_from_pallas(value: Any) -> bool:
    return type(value).__module__.startswith("jax._src.pallas.")


def is_ref_access(effect: Any) -> bool:
    return any(base.__name__ == "JaxprInputEffect" for base in type(effect).__mro__)


def is_ref(aval: Any) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


def _spelling(eqn: JaxprEqn) -> tuple[str, dict[str, Any]]:
    if (described := eqn.params.get("_prim")) is None:
        return eqn.primitive.name, eqn.params
    return type(described).__name__, getattr(described, "params", {})


def _with_params(described: Any, params: dict[str, Any]) -> Any:
    changed = copy.copy(described)
    vars(changed).update(params, params=params)
    return changed


def _closed(value: Any) -> ClosedJaxpr:
    if isinstance(value, jax.stages.Traced):
        return value.jaxpr
    return value if isinstance(value, ClosedJaxpr) else ClosedJaxpr(value, ())
