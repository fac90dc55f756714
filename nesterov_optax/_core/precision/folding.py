"""Computes in 64 bits all that a float32 program makes of its 64-bit data alone.

Float32 can hold `t - t.mean()` of time stamps, but not `t`. And `a ** 2` may not fit an int32.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from nesterov_optax._core import numpy_views, programs
from nesterov_optax._core.arguments import CACHED_PROGRAMS
from nesterov_optax._core.hyperparameters import is_traced
from nesterov_optax._core.jaxprs import bind, converted, interpret
from nesterov_optax._core.precision.choice import Precision
from nesterov_optax._core.precision.widening import widened
from nesterov_optax._core.programs import Program
from nesterov_optax._core.trees import Tree, is_64_bit


def folded(program: Program) -> Program:
    """`program`, which was traced without x64, with those results among its numbers."""
    if not any(map(_is_data, program.captured)):
        return program
    numpy_views.meet(program.captured)  # for the traces below
    flat = _flat(program.code)
    numbers = [*flat.captured, *program.captured]
    known = tuple(not is_traced(x) for x in numbers)
    parts = _parts(flat.code, known, tuple(map(_is_data, numbers)))
    if parts is None:
        return program
    compute, rest, read = parts
    # On the host, since the device may have no float64.
    host = jax.default_device(jax.local_devices(backend="cpu")[0])
    with Precision().context(), host, jax.ensure_compile_time_eval():
        results = compute([*itertools.compress(numbers, known)])
    results = [x if x.committed else np.asarray(x) for x in results]
    return Program(rest.code, [*rest.captured, *results, *itertools.compress(numbers, read)])


def _is_data(number: Any) -> bool:
    return not is_traced(number) and np.ndim(number) > 0 and is_64_bit(number.dtype)


@functools.lru_cache(maxsize=CACHED_PROGRAMS)
def _flat(code: Any) -> Program:
    """Without inner calls, which may take data and parameters together."""

    def inlined(eqn: Any, inputs: list[Any]) -> list[Any]:
        is_call = eqn.primitive.name == "jit"
        return interpret(eqn.params["jaxpr"], inputs, inlined) if is_call else bind(eqn, inputs)

    def run(*inputs: Any) -> Tree:
        return code.output.unflatten(interpret(code.jaxpr, inputs, inlined))

    return programs.trace(run, *(x.aval for x in code.jaxpr.invars))


@functools.lru_cache(maxsize=CACHED_PROGRAMS)
def _parts(
    code: Any, known: tuple[bool, ...], is_data: tuple[bool, ...]
) -> tuple[Callable[..., Any], Program, list[bool]] | None:
    """What computes the results, the rest of the program, and which numbers that still reads."""
    jaxpr, early, late = code.jaxpr, [], []
    numbers, params = jaxpr.invars[: len(known)], jaxpr.invars[len(known) :]
    given = [*itertools.compress(numbers, known)]
    fixed, of_data = set(given), set(itertools.compress(numbers, is_data))
    for eqn in jaxpr.eqns:
        operands = set(_variables(eqn.invars))
        if operands <= fixed and not eqn.effects:
            early.append(eqn)
            fixed.update(eqn.outvars)
            if operands & of_data:
                of_data.update(eqn.outvars)
                continue
        late.append(eqn)
    used = dict.fromkeys(_variables([*(x for eqn in late for x in eqn.invars), *jaxpr.outvars]))
    results = [x for x in used if x in of_data and x not in numbers]
    if not results:
        return None

    def part(inputs: list[Any], eqns: list[Any], outputs: list[Any], structure: Any) -> Program:
        whole = jaxpr.replace(invars=inputs, eqns=eqns, outvars=outputs)
        needed = partial_eval.dce_jaxpr(whole, [True] * len(outputs), instantiate=True)[0]

        def run(*inputs: Any) -> Tree:
            return structure.unflatten(jax.core.eval_jaxpr(needed, [], *inputs))

        return programs.trace(run, *(x.aval for x in inputs))

    first = widened(part(given, early, results, jax.tree.structure(results)), x64=False)

    def compute(numbers: list[Any]) -> list[Any]:
        return [converted(x, v.aval) for x, v in zip(first(numbers), results, strict=True)]

    read = [x in used for x in numbers]
    inputs = [*results, *itertools.compress(numbers, read), *params]
    return jax.jit(compute), part(inputs, late, jaxpr.outvars, code.output), read


def _variables(atoms: list[Any]) -> list[Any]:
    return [x for x in atoms if not isinstance(x, core.Literal)]
