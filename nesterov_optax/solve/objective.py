"""A user's objective, with its arguments bound and its output checked."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nesterov_optax._core import programs
from nesterov_optax._core.precision.reading import Adapt
from nesterov_optax._core.trees import Tree, inexact_arrays
from nesterov_optax.solve.data import tracing
from nesterov_optax.solve.data.explanations import missing_values

__all__ = ["checked_objective", "missing_values", "traced", "traced_objective"]


def checked_objective(
    fun: Callable[..., Any], args: tuple[Any, ...], has_aux: bool = False
) -> Callable[[Tree], tuple[jax.Array, Any]]:
    """Returns a function from the parameters to the value and the auxiliary output, or None."""
    return lambda params: _value_and_aux(fun(params, *args), has_aux)


def _value_and_aux(output: Any, has_aux: bool) -> tuple[jax.Array, Any]:
    is_pair = isinstance(output, tuple | list) and len(output) == 2
    if has_aux != is_pair:
        raise TypeError(
            f"`fun` returned {'a' if is_pair else 'no'} pair, but `has_aux` is {has_aux}. It"
            " must return a scalar, or with `has_aux=True` a pair of a scalar and anything."
        )
    value, aux = output if has_aux else (output, None)
    if not isinstance(value, jax.Array | float | int | np.generic):
        raise TypeError(f"`fun` must return a real scalar, got a {type(value).__name__}.")
    if jnp.ndim(value) != 0 or jnp.iscomplexobj(value):
        raise ValueError(
            f"`fun` must return a real scalar, got {jnp.result_type(value)} of shape"
            f" {jnp.shape(value)}. Take its sum or mean, and of a complex number the real part."
        )
    return inexact_arrays(value, "fun"), aux


def traced(
    function: Callable[..., Tree], params: Tree, args: tuple[Any, ...], adapt: Adapt | None = None
) -> programs.Program:
    """`function(params, *args)` as a program of `params`, with the numbers that it reads now."""
    return tracing.trace(function, params, args, lambda output: output, adapt)


def traced_objective(
    fun: Callable[..., Any],
    params: Tree,
    args: tuple[Any, ...],
    has_aux: bool = False,
    adapt: Adapt | None = None,
) -> programs.Program:
    """`checked_objective` as a program, with the numbers that `fun` reads now."""
    return tracing.trace(fun, params, args, lambda output: _value_and_aux(output, has_aux), adapt)
