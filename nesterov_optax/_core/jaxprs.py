"""Walks, rewrites and evaluates jaxprs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

# From jax 0.12, a jaxpr holds its own constants. Before, a closed jaxpr wraps it with them.
_Closed: Any = getattr(core, "ClosedJaxpr", core.Jaxpr)
# With JAX's upgrade flags, one primitive stands for each of these.
_UPGRADED = {
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
    "RematTraced": "upgraded_checkpoint",
}


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.Jaxpr | _Closed)


def bare(jaxpr: Any) -> Any:
    """The variables and equations of a jaxpr, closed or not."""
    return jaxpr if isinstance(jaxpr, core.Jaxpr) else jaxpr.jaxpr


def like(original: Any, changed: Any) -> Any:
    """The bare jaxpr `changed`, with the constants of `original` if that is closed."""
    if _Closed is core.Jaxpr:
        return changed.with_consts(original.consts)
    return _Closed(changed, original.consts) if isinstance(original, _Closed) else changed


_EMPTY = bare(jax.make_jaxpr(lambda: None)())


def operation(eqn: Any) -> tuple[str, dict[str, Any]]:
    """The name and the parameters of what an equation does."""
    held = eqn.params["_prim"] if eqn.primitive.name == "call_hi_primitive" else None
    if type(held).__name__ not in _UPGRADED:
        return eqn.primitive.name, eqn.params
    params = dict(getattr(held, "params", {}))
    if "traced" in params:
        params["call_jaxpr"] = params.pop("traced").jaxpr
    return _UPGRADED[type(held).__name__], params


def inner_jaxprs(eqn: Any) -> list[Any]:
    """The jaxprs that an equation calls. JAX 0.7 has no public function for this."""
    values = [x for v in operation(eqn)[1].values() for x in (v if isinstance(v, tuple) else [v])]
    return [bare(x) for x in values if is_jaxpr(x)]


def equations(jaxpr: Any) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in inner_jaxprs(eqn):
            yield from equations(inner)


def map_jaxprs(change: Callable[[Any], Any], eqn: Any) -> Any:
    """The equation with `change` of each jaxpr that it calls, or itself if none is new."""

    def changed(value: Any) -> Any:
        if not isinstance(value, tuple):
            return change(value) if is_jaxpr(value) else value
        parts = [*map(changed, value)]
        if all(new is old for new, old in zip(parts, value, strict=True)):
            return value
        return getattr(value, "_make", tuple)(parts)

    params = {name: changed(value) for name, value in eqn.params.items()}
    is_same = all(params[name] is value for name, value in eqn.params.items())
    return eqn if is_same else eqn.replace(params=params)


def converted(value: Any, aval: Any) -> Any:
    """`value` in the dtype of `aval`. NumPy arrays are converted at once."""
    if not hasattr(value, "dtype") or value.dtype == getattr(aval, "dtype", value.dtype):
        return value
    if isinstance(value, jax.Array):
        return jax.lax.convert_element_type(value, aval.dtype)
    return np.asarray(value).astype(aval.dtype)


def interpret(
    closed: Any, inputs: Sequence[Any], equation: Callable[[Any, list[Any]], list[Any]]
) -> list[Any]:
    """Evaluates a jaxpr, with `equation` giving the outputs of each equation from its inputs."""
    jaxpr = bare(closed)
    given = [*getattr(closed, "consts", ()), *inputs]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [x.val if isinstance(x, core.Literal) else values[x] for x in atoms]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, equation(eqn, read(eqn.invars)), strict=True))
    return read(jaxpr.outvars)


def bind(eqn: Any, inputs: Sequence[Any]) -> list[Any]:
    """Through a jaxpr, since each release binds a primitive with inner functions in another way."""
    ins, outs = ([core.Var(x.aval) for x in atoms] for atoms in (eqn.invars, eqn.outvars))
    jaxpr = _EMPTY.replace(invars=ins, outvars=outs, eqns=[eqn.replace(invars=ins, outvars=outs)])
    return jax.core.eval_jaxpr(jaxpr, [], *inputs)
