"""Takes what a traced program does in 32 bits as done in 64."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from nesterov_optax._core import programs
from nesterov_optax._core.arguments import CACHED_PROGRAMS
from nesterov_optax._core.jaxprs import (
    bare,
    bind,
    converted,
    equations,
    inner_jaxprs,
    interpret,
    map_jaxprs,
    operation,
)
from nesterov_optax._core.precision.choice import Precision
from nesterov_optax._core.programs import Program
from nesterov_optax._core.tracing import enable_x64
from nesterov_optax._core.trees import Tree

# These run code whose types are fixed.
FOREIGN = {"pure_callback", "io_callback", "ffi_call", "pallas_call", "shard_map"}
FOREIGN |= {"custom_vmap_call", "in_precision", "call_exported", "call_hi_primitive"}
# These mean something else for wider numbers, or refuse them.
_BITWISE = {"bitcast_convert_type", "nextafter", "clz", "population_count", "shift_left"}
_BITWISE |= {"shift_right_logical", "random_seed", "random_gamma", "lu_pivots_to_permutation"}
_DOUBLE = Precision()


def widened(program: Program, x64: bool) -> Program:
    """`program` in float64. If it was traced without `x64`, its int32 may stand for int64 too."""
    template = _template(program.code, x64)
    if template is None:
        return program
    return Program(template.code, [*template.captured, *program.captured])


@functools.lru_cache(maxsize=CACHED_PROGRAMS)
def _template(code: Any, x64: bool) -> Program | None:
    wide = _Wide(x64)
    if not any(map(wide.is_in, code.jaxprs)):
        return None

    def run(*inputs: Any) -> Tree:
        return code.output.unflatten(wide.run(code.jaxpr, *inputs))

    with _DOUBLE.context():
        return programs.trace(run, *(wide.aval(x.aval) for x in code.jaxpr.invars))


@dataclasses.dataclass(frozen=True)
class _Wide:
    """An interpreter for jaxprs that were traced with the flag `x64`."""

    x64: bool

    def dtype(self, dtype: Any) -> Any:
        is_int32 = not self.x64 and dtype == np.int32
        return np.dtype(np.int64) if is_int32 else _DOUBLE.dtype_for(dtype)

    def aval(self, aval: Any) -> Any:
        return aval.update(dtype=self.dtype(aval.dtype)) if self._changes(aval) else aval

    def _changes(self, aval: Any) -> bool:
        return hasattr(aval, "dtype") and self.dtype(aval.dtype) != aval.dtype

    def is_in(self, jaxpr: Any) -> bool:
        """Whether there is anything to widen."""
        ends = any(self._changes(x.aval) for x in (*jaxpr.invars, *jaxpr.outvars))
        return ends or any(map(self._touches, equations(jaxpr)))

    def _touches(self, eqn: Any) -> bool:
        return any(self._changes(x.aval) for x in (*eqn.invars, *eqn.outvars))

    def _read(self, value: Any, aval: Any) -> Any:
        return converted(value, self.aval(aval))

    def run(self, jaxpr: Any, *inputs: Any) -> list[Any]:
        outputs = interpret(jaxpr, inputs, self.equation)
        return [self._read(*pair) for pair in zip(outputs, _out_avals(jaxpr), strict=True)]

    def equation(self, eqn: Any, inputs: list[Any]) -> list[Any]:
        name, params = operation(eqn)
        if name in FOREIGN | _BITWISE:
            return _as_traced(eqn, inputs)
        inputs = [self._read(x, atom.aval) for x, atom in zip(inputs, eqn.invars, strict=True)]
        if name in programs.HAS_RULES:
            return self._with_rule(eqn)(*inputs)  # type: ignore[no-any-return]
        if not self._touches(eqn) and not any(map(self.is_in, inner_jaxprs(eqn))):
            return bind(eqn, inputs)
        if name == "jit":
            return jax.jit(functools.partial(self.run, params["jaxpr"]))(*inputs)  # type: ignore[no-any-return]
        if name == "upgraded_checkpoint":
            body = functools.partial(self.run, params["jaxpr"])
            return jax.checkpoint(body, policy=params["policy"])(*inputs)  # type: ignore[no-any-return]
        if name == "cond":
            inputs[0] = converted(inputs[0], eqn.invars[0].aval)
        eqn = map_jaxprs(self._jaxpr, eqn)
        params = {k: self.dtype(x) if isinstance(x, np.dtype) else x for k, x in eqn.params.items()}
        return bind(eqn.replace(params=params), inputs)

    def _jaxpr(self, jaxpr: Any) -> Any:
        avals = (self.aval(x.aval) for x in bare(jaxpr).invars)
        closed = jax.make_jaxpr(functools.partial(self.run, jaxpr))(*avals)
        return bare(closed) if isinstance(jaxpr, core.Jaxpr) else closed

    def _called(self, function: Callable[..., Tree], avals: Tree, *arguments: Tree) -> Tree:
        """Traces `function` as its author would have, and runs it wide."""
        with enable_x64(self.x64):
            program = programs.trace(function, *avals)
        outputs = self.run(program.code.jaxpr, *program.captured, *jax.tree.leaves(arguments))
        return program.code.output.unflatten(outputs)

    def _with_rule(self, eqn: Any) -> Any:
        """JAX traces a custom derivative only when it needs it, so it is widened then."""
        name, params = operation(eqn)
        ins, outs = ([x.aval for x in atoms] for atoms in (eqn.invars, eqn.outvars))

        def narrow(inputs: list[Any], moving: list[Any]) -> tuple[Callable[..., Any], list[Any]]:
            """As a function of those inputs that move. The others may have no derivative."""

            def of_moving(chosen: list[Any]) -> Any:
                pairs = zip(inputs, chosen, strict=True)
                outputs = bind(eqn, [x if moved is None else moved for x, moved in pairs])
                return _floats(outputs, outs), outputs

            return of_moving, _floats(inputs, moving)

        def jvp(primals: Any, tangents: Any) -> Any:
            moving = [
                None if isinstance(t, SymbolicZero) else aval
                for t, aval in zip(tangents, ins, strict=True)
            ]

            def push(inputs: list[Any], tangents: list[Any]) -> Any:
                function, chosen = narrow(inputs, moving)
                return jax.jvp(function, (chosen,), (tangents,), has_aux=True)[1:]

            avals = ins, _floats(ins, moving)
            pushed, outputs = self._called(push, avals, primals, _floats(tangents, moving))
            zeros = map(jax.custom_derivatives.zero_from_primal, outputs)
            return outputs, [z if t is None else t for t, z in zip(pushed, zeros, strict=True)]

        def linearize(inputs: list[Any], marks: list[Any]) -> Any:
            moving = [None if mark is None else aval for mark, aval in zip(marks, ins, strict=True)]
            return jax.vjp(*narrow(inputs, moving), has_aux=True)

        def forward(*given: Any) -> Any:
            # The marks are empty trees, so that they reach `backward` as they are.
            inputs = [getattr(x, "value", x) for x in given]
            marks = [() if getattr(x, "perturbed", True) else None for x in given]
            return self._called(lambda x: linearize(x, marks)[2], (ins,), inputs), (inputs, marks)

        def backward(saved: Any, cotangents: Any) -> Any:
            def pull(inputs: list[Any], cotangents: list[Any]) -> Any:
                return linearize(inputs, saved[1])[1](cotangents)[0]

            cotangents = [
                jnp.zeros(c.shape, c.dtype) if isinstance(c, SymbolicZero) else c
                for c in _floats(cotangents, outs)
            ]
            return tuple(self._called(pull, (ins, _floats(outs, outs)), saved[0], cotangents))

        def primal(*inputs: Any) -> list[Any]:
            return self.run(params["call_jaxpr"], *inputs)

        if name == "custom_jvp_call":
            with_jvp = jax.custom_jvp(primal)
            with_jvp.defjvp(jvp, symbolic_zeros=True)
            return with_jvp
        with_vjp = jax.custom_vjp(primal)
        # Before jax 0.12, an upgraded rule that is told what moves cannot be nested in `jvp`.
        with_vjp.defvjp(forward, backward, symbolic_zeros=eqn.primitive.name == name)
        return with_vjp


def _floats(values: Sequence[Any], avals: Sequence[Any]) -> list[Any]:
    """With None for those that have no derivative."""
    pairs = zip(values, avals, strict=True)
    return [x if aval and jnp.issubdtype(aval.dtype, jnp.inexact) else None for x, aval in pairs]


def _out_avals(jaxpr: Any) -> list[Any]:
    return [x.aval for x in bare(jaxpr).outvars]


def _as_traced(eqn: Any, inputs: Sequence[Any]) -> list[Any]:
    pairs = zip(inputs, eqn.invars, strict=True)
    return bind(eqn, [converted(x, atom.aval) for x, atom in pairs])
