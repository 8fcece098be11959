"""A hash of a program that is the same in every process, and differs if its results can.

`content.py` tells two traces of one process apart, so it may go by identity. Here nothing may: no
address, path or line number enters, and every constant enters by its bytes. The program must be one
that is not transformed any further, since a custom rule counts only by the function it wraps.

It fails closed. An equation counts by its primitive's name and parameters only if the primitive is
JAX's own and every parameter is of a known kind. Any other counts by the code that it lowers to,
and if that calls anything outside jaxlib, the program has no fingerprint. A Pallas kernel is a
jaxpr like any other, and a host callback counts as `callbacks.py` says.
"""

import contextlib
import dataclasses
import enum
import functools
import re
import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import xxhash
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, Var

from . import compat
from .callbacks import NoFingerprintError, Vouched, is_callback, only_raises, vouched_for
from .jaxprs import all_equations, op_of, outside_effects, variables
from .staged import Staged, memoized, stage
from .trees import to_physical

_JAXLIB_KERNEL = re.compile(
    r"(lapack|cusolver|cusparse|hipsolver|hipsparse)_|(cu|hip)_(lu|threefry)"
)


class Fingerprint(str):
    """32 hexadecimal digits, which hold for as long as the `vouched` functions keep their keys."""

    vouched: tuple[Vouched, ...]


def fingerprint(*parts: Any) -> Fingerprint:
    """Return the fingerprint of functions, operations, types and plain values."""
    hasher = _Hasher()
    result = Fingerprint(hasher.digest(parts))
    result.vouched = tuple(hasher.vouched)
    return result


@functools.singledispatch
def essence(value: Any) -> Any:
    """Return what stands for an object in a fingerprint. A higher layer may register its own."""
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("jax."):
        fields = dataclasses.fields(value)
        return type(value).__name__, [getattr(value, field.name) for field in fields]
    module, name = getattr(value, "__module__", ""), getattr(value, "__qualname__", "")
    if str(module).startswith("jax.") and getattr(sys.modules.get(module), name, None) is value:
        return module, name  # One of JAX's own functions, as in a generator of random bits.
    if compat.is_from_pallas(value) and getattr(value, "__dict__", None) == {}:
        return type(value).__name__  # A mere marker, as for a semaphore or a dynamic grid.
    raise NoFingerprintError(f"a parameter of type {type(value).__name__}")


@essence.register
@memoized
def _(function: Staged) -> Any:
    types = function.in_types, function.out_types
    return fingerprint(function.jaxpr, function.consts, types)


@essence.register
def _(aval: jax.core.ShapedArray) -> Any:
    return aval.shape, aval.dtype, aval.sharding.spec


@essence.register
def _(aval: jax.ref.AbstractRef) -> Any:
    return aval.inner_aval, str(aval)


@essence.register
def _(structure: jax.tree_util.PyTreeDef) -> Any:
    if (node := structure.node_data()) is None:
        return "leaf"
    kind, static_data = node
    return kind.__name__, static_data, structure.children()


essence.register(slice, lambda span: ("slice", span.start, span.stop, span.step))
essence.register(jax.sharding.PartitionSpec, str)
essence.register(jax.sharding.NamedSharding, lambda each: (each.mesh, each.spec))
for _mesh in (jax.sharding.Mesh, jax.sharding.AbstractMesh):
    essence.register(_mesh, lambda mesh: (dict(mesh.shape), mesh.axis_types))


class _Hasher:
    def __init__(self) -> None:
        self.vouched: list[Vouched] = []
        self._jaxprs: dict[Jaxpr, str] = {}

    def digest(self, value: Any) -> str:
        return xxhash.xxh3_128_hexdigest(ascii(self._plain(value)).encode())

    def _plain(self, value: Any) -> Any:
        """Return lists of text and numbers, whose `repr` is all that they are."""
        if value is None or type(value) in (bool, int, str, bytes):
            return value
        if isinstance(value, Fingerprint):
            self.vouched += value.vouched
            return str(value)
        if isinstance(value, enum.Enum):
            return type(value).__name__, value.name
        if isinstance(value, ClosedJaxpr):
            return self._jaxpr(value.jaxpr), self._plain(value.consts)
        if isinstance(value, Jaxpr):
            return self._jaxpr(value)
        if isinstance(value, jax.core.Tracer) and compat.is_ref(jax.typeof(value)):
            return self._plain(jax.typeof(value))  # A kernel's leftover. It gets an operand there.
        if isinstance(value, np.dtype):
            return "dtype", str(value)
        if generator := compat.generator_of(value):
            return self._plain(generator)
        if isinstance(value, tuple | list):
            return list(map(self._plain, value))
        if isinstance(value, Mapping | set | frozenset):
            items = value.items() if isinstance(value, Mapping) else value
            return "set", sorted(map(self.digest, items))
        if isinstance(value, int | float | complex) or hasattr(type(value), "__array__"):
            return _array(value)
        return self._plain(essence(value))

    def _jaxpr(self, jaxpr: Jaxpr) -> str:
        if jaxpr not in self._jaxprs:
            inputs = [*jaxpr.constvars, *jaxpr.invars]
            made = [var for eqn in jaxpr.eqns for var in eqn.outvars]
            numbers = {var: at for at, var in enumerate([*inputs, *made])}
            name = lambda var: (var.aval, var.val) if isinstance(var, Literal) else numbers[var]
            operands = [var for eqn in jaxpr.eqns for var in eqn.invars]
            read = set(variables([*operands, *jaxpr.outvars]))
            eqns = [(self._equation(eqn, read), list(map(name, eqn.invars))) for eqn in jaxpr.eqns]
            types = [_type(var.aval) for var in numbers]
            self._jaxprs[jaxpr] = self.digest((types, eqns, list(map(name, jaxpr.outvars))))
        return self._jaxprs[jaxpr]

    def _equation(self, eqn: JaxprEqn, read: set[Var]) -> Any:
        name = eqn.primitive.name
        if op := op_of(eqn):
            args = eqn.params["structure"].unflatten(var.aval for var in eqn.invars)
            return self.digest((type(op).__name__, op.essence(*args)))
        if (body := compat.body_of(eqn) or compat.body_of_custom_vmap(eqn)) is not None:
            return self.digest(body)
        if loop := compat.as_loop(eqn):
            return self.digest(loop)
        if is_callback(eqn):
            return name if read.isdisjoint(eqn.outvars) or only_raises(eqn) else self._callback(eqn)
        if _touches_the_world(eqn):
            raise NoFingerprintError(f"an effect ({name}) at {compat.source_of(eqn)}")
        if not (_is_jax_primitive(eqn.primitive) or name.startswith("diskvjp")):
            return self.digest(_code_of(eqn))
        try:
            return self.digest((name, eqn.params, compat.random_bits_setting(eqn)))
        except NoFingerprintError:
            if any(compat.inner_jaxprs(eqn)):  # Say what is wrong in there, if anything is.
                self.digest(list(compat.inner_jaxprs(eqn)))
            return self.digest(_code_of(eqn))

    def _callback(self, eqn: JaxprEqn) -> str:
        self.vouched.append(vouched := vouched_for(eqn))
        settings = {name: value for name, value in eqn.params.items() if name != "callback"}
        settings.pop("sharding", None)  # It only says which device makes the call.
        return self.digest((vouched.key, compat.callback_arguments(eqn), settings))


def _array(value: Any) -> Any:
    if isinstance(value, jax.Array):
        if isinstance(value, jax.core.Tracer) or not value.is_fully_addressable:
            raise NoFingerprintError("a constant that this process cannot read")
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended):
            with jax.ensure_compile_time_eval():
                return str(value.dtype), _array(to_physical(value))
    if (array := np.asarray(value)).dtype.hasobject:
        raise NoFingerprintError(f"a parameter of type {type(value).__name__}")
    return array.shape, str(array.dtype), xxhash.xxh3_128_hexdigest(array.tobytes())


def _type(aval: Any) -> Any:
    return aval if isinstance(aval, jax.core.ShapedArray) else str(aval)


def _touches_the_world(eqn: JaxprEqn) -> bool:
    """An effect is judged where it arises. Those of Pallas only order the code in a kernel."""
    effects = [effect for effect in outside_effects(eqn) if not compat.is_from_pallas(effect)]
    return bool(effects) and not any(compat.inner_jaxprs(eqn))


def _code_of(eqn: JaxprEqn) -> Any:
    """Return the code that one equation lowers to, with what stands for the functions it calls."""
    impl = None
    with contextlib.suppress(Exception):
        code = compat.lowered_text(eqn)
        targets = re.findall(r"custom_call\W+([^\s(]*)", code)
        others = [target for target in targets if not _JAXLIB_KERNEL.match(target)]
        if not others:
            return code
        if all("python" in each for each in others):
            impl = _impl_with_callbacks(eqn)
    if impl is None:
        raise NoFingerprintError(f"the primitive {eqn.primitive.name}")
    return code, impl


def _impl_with_callbacks(eqn: JaxprEqn) -> Staged | None:
    """Return a primitive that is written in JAX, as Lineax's are, if its callbacks show there."""
    run = lambda *args: eqn.primitive.impl(*args, **eqn.params)
    impl = stage(run, *(var.aval for var in eqn.invars))
    eqns = list(all_equations(impl.jaxpr))
    is_itself = any(inner.primitive is eqn.primitive for inner in eqns)
    return impl if any(map(is_callback, eqns)) and not is_itself else None


def _is_jax_primitive(primitive: Primitive) -> bool:
    """An `ffi_call` is JAX's, but the code that it calls is not."""
    return primitive.name != "ffi_call" and primitive in _jax_primitives(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _jax_primitives(_modules_loaded: int) -> frozenset[Primitive]:
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("jax.")]
    found = (value for module in modules for value in vars(module).copy().values())
    return frozenset(value for value in found if isinstance(value, Primitive))
