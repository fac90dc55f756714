"""Traces a user's functions for a precision, and says what they would give the user."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import JAXSparse

from nesterov_optax._core.arguments import CACHED_PROGRAMS
from nesterov_optax._core.jaxprs import equations, operation
from nesterov_optax._core.precision.choice import Precision, Single, x64_is_on
from nesterov_optax._core.precision.folding import folded
from nesterov_optax._core.precision.widening import FOREIGN, widened
from nesterov_optax._core.programs import Program, programs_in
from nesterov_optax._core.trees import Tree

Adapt: TypeAlias = Callable[[Tree], Tree]  # converts the data that a function is about to get

Trace: TypeAlias = Callable[[Tree, Adapt | None], Tree]

# x64 draws other numbers, and a callback runs outside the context, where it would get float32.
_READS_FLAG = {"random_bits", "random_gamma", "pure_callback", "io_callback", "ffi_call"}


class Reading(NamedTuple):
    precision: Precision
    traced: Tree  # its programs compute in that precision
    original: Tree  # its programs have the user's own dtypes, at least once they are canonical


def read(precision: Precision, trace: Trace, params: Tree) -> Reading:
    """`trace` gets the types of the parameters, and returns a tree with programs in it.

    It is traced in `precision` if it can be, so that data and constants keep their digits.
    Otherwise it is traced as its caller would, and its programs are converted.
    """
    x64, own_params = x64_is_on(), typed(precision, params)
    is_callers = x64 == precision.x64 and all(map(precision.holds, jax.tree.leaves(params)))
    callers = functools.cache(lambda: trace(params, None))
    traced = None if is_callers else _own(precision, trace, own_params, callers)
    original = callers() if traced is None or x64 else traced
    if traced is None:
        traced, traced_with_x64 = original, x64
    else:
        traced_with_x64 = precision.x64
    if precision.single is None and any(_rounds(x.code) for x in programs_in(traced)):
        precision = Precision(Single.CALLBACK, x64)
    if precision.single is None:
        return Reading(precision, _map(lambda x: widened(x, traced_with_x64), traced), original)
    precision = Precision(precision.single, traced_with_x64)
    with precision.context():
        return Reading(precision, traced if traced_with_x64 else _map(folded, traced), original)


def typed(precision: Precision, shapes: Tree) -> Tree:
    return jax.tree.map(lambda x: x.update(dtype=precision.dtype_for(x.dtype)), shapes)


def _own(
    precision: Precision,
    trace: Trace,
    params: Tree,
    callers: Callable[[], Tree],
) -> Tree:
    """The trace in `precision`, or None if that is not the function which the user wrote."""
    try:
        with precision.context():
            traced = trace(params, functools.partial(_adapted, precision))
    except Exception:  # if it was not for a dtype, the caller's trace raises it again
        return None
    if any(_names(x.code) & _READS_FLAG for x in programs_in(traced)):
        return None
    is_broken = _has_broken_rule(traced) and not _has_broken_rule(callers())
    return None if is_broken else traced


def _adapted(precision: Precision, data: Tree) -> Tree:
    """Floats are not widened yet, so that float32's 0.1 still equals the function's own 0.1."""

    def adapt(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array):
            return leaf
        if precision.single is not None:
            return precision.cast(leaf)
        return leaf.astype(np.int64) if leaf.dtype == np.int32 else leaf

    # Sparse indices stay small.
    return jax.tree.map(adapt, data, is_leaf=lambda x: isinstance(x, JAXSparse))


def _is_program(node: Any) -> bool:
    return isinstance(node, Program)


def _map(change: Callable[[Program], Program], tree: Tree) -> Tree:
    return jax.tree.map(lambda x: change(x) if _is_program(x) else x, tree, is_leaf=_is_program)


def _has_broken_rule(tree: Tree) -> bool:
    return any(x.code.has_broken_rule for x in programs_in(tree))


@functools.lru_cache(maxsize=CACHED_PROGRAMS)
def _names(code: Any) -> set[str]:
    return {eqn.primitive.name for jaxpr in code.jaxprs for eqn in equations(jaxpr)}


@functools.lru_cache(maxsize=CACHED_PROGRAMS)
def _rounds(code: Any) -> bool:
    """Whether code that cannot be widened makes float32 of floats."""

    def floats(atoms: Any) -> list[Any]:
        return [x.aval for x in atoms if jnp.issubdtype(x.aval.dtype, jnp.inexact)]

    foreign = (e for jaxpr in code.jaxprs for e in equations(jaxpr) if operation(e)[0] in FOREIGN)
    return any(
        floats(e.invars) and not all(map(Precision().holds, floats(e.outvars))) for e in foreign
    )
