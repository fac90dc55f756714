"""Whether a traced function is affine, read off its code, so that it is known under `jit` too."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import partial_eval

from nesterov_optax._core.arguments import CACHED_PROGRAMS
from nesterov_optax._core.jaxprs import bare, inner_jaxprs, like, map_jaxprs
from nesterov_optax._core.programs import Program

# JAX gives these a derivative of 0, as it does anything with whole or boolean results.
_STEPS = {"sign", "floor", "ceil", "round", "rem", "stop_gradient"}


def is_affine(program: Program) -> bool:
    """Whether its derivative is the same everywhere, and no step hides behind that derivative."""
    return _is_affine(program.code, len(program.captured))


@functools.lru_cache(maxsize=CACHED_PROGRAMS)
def _is_affine(code: Any, captured_count: int) -> bool:
    jaxpr = _with_plain_interpolation(code.jaxpr)
    if _has_step(jaxpr, jaxpr.invars[captured_count:]):
        return False

    def derivative(point: list[Any], captured: list[Any], change: list[Any]) -> Any:
        run = functools.partial(jax.core.eval_jaxpr, jaxpr, [], *captured)
        return jax.jvp(run, point, change)[1]

    shapes = [variable.aval for variable in jaxpr.invars]
    captured, point = shapes[:captured_count], shapes[captured_count:]
    traced = bare(jax.make_jaxpr(derivative)(point, captured, point))
    used = partial_eval.dce_jaxpr(traced, [True] * len(traced.outvars))[1]
    return not any(used[: len(point)])


def _with_plain_interpolation(jaxpr: Any) -> Any:
    """`jnp.interp` is linear in its values, but from jax 0.12 its code branches on them."""

    def plain(eqn: Any) -> Any:
        if eqn.params.get("name") != "_interp":
            return map_jaxprs(_with_plain_interpolation, eqn)
        result = eqn.outvars[0].aval

        def stand_in(*inputs: jax.Array) -> list[jax.Array]:
            x, knots, values, *others = map(jnp.sum, inputs)
            return [jnp.full(result.shape, jnp.sin(x + knots + sum(others)) * values, result.dtype)]

        traced = jax.make_jaxpr(stand_in)(*(x.aval for x in eqn.invars))
        return eqn.replace(params=eqn.params | {"jaxpr": traced})

    return like(jaxpr, bare(jaxpr).replace(eqns=[*map(plain, bare(jaxpr).eqns)]))


def _has_step(jaxpr: Any, inputs: list[Any]) -> bool:
    moving = set(inputs)
    for eqn in jaxpr.eqns:
        reads = [not isinstance(x, core.Literal) and x in moving for x in eqn.invars]
        if not any(reads):
            continue
        inexact = [x for x in eqn.outvars if jnp.issubdtype(x.aval.dtype, jnp.inexact)]
        if eqn.primitive.name in _STEPS or not inexact:
            return True
        for inner in inner_jaxprs(eqn):
            # The last operands of a call, a loop or a branch are its body's last inputs.
            pairs = zip(inner.invars[::-1], reads[::-1], strict=False)
            if _has_step(inner, [x for x, is_read in pairs if is_read]):
                return True
        moving.update(inexact)
    return False
