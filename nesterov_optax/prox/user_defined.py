"""An operator from the user's own functions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nesterov_optax._core import arguments, programs
from nesterov_optax._core.trees import (
    Tree,
    cast,
    check_alike,
    inexact_arrays,
    scalar_dtype,
)
from nesterov_optax._core.vectors import combine
from nesterov_optax.prox.base import (
    Prox,
    least,
    shared,
    static,
)


def custom(
    apply: Callable[..., Tree], value: Callable[..., Any] | None = None, args: tuple[Any, ...] = ()
) -> Prox:
    """An operator of your own, for a convex h.

    Args:
        apply: `apply(params, step, *args)`, the operator itself. It must accept a step of 0.
        value: `value(params, *args)`, which is h. A projection, whose `apply` ignores the step,
            needs none. For anything else, `minimize` asks for it.
        args: Numbers for both, which become the operator's leaves.
    """
    if not callable(apply) or not (value is None or callable(value)):
        raise TypeError("`apply` and `value` must be functions. Their numbers go into `args`.")
    if not isinstance(args, tuple):
        raise TypeError(f"`args` must be a tuple, such as (strength,), got {type(args).__name__}.")
    return Custom(args, apply, value)


class Custom(Prox):
    args: tuple[Any, ...]
    operator: Callable[..., Tree] = static()
    penalty: Callable[..., Any] | None = static()

    def _terms(self, params: Tree) -> list[jax.Array]:
        return [] if self.penalty is None else [jnp.asarray(self.penalty(params, *self.args))]

    def apply_scaled(self, u: Tree, step: jax.Array, scale: Tree) -> Tree:
        return _rescaled(self._checked, u, step, scale)

    def _checked(self, params: Tree, step: jax.Array) -> Tree:
        moved = inexact_arrays(self.operator(params, step, *self.args), "apply(params)")
        check_alike(
            moved, "apply(params)", params, "`params`", "`apply` must keep them as they are."
        )
        return jax.tree.map(lambda new, old: new.astype(old.dtype), moved, params)

    def resolved(self, params: Tree) -> Prox:
        template, arrays = arguments.separate(self)
        step = np.ones((), scalar_dtype(params))
        operator = programs.trace(
            lambda x, t, *arrays: template.filled(arrays)._checked(x, t), params, step, bound=arrays
        )
        if self.penalty is None and operator.reads_last_argument():
            raise ValueError(
                "`prox.custom` was given no `value`, but its `apply` uses the step, so it is the"
                " prox of a penalty. `minimize` needs that penalty to compare points: pass"
                " `prox.custom(apply, value)`, where `value(params, *args)` returns it."
            )
        penalty = programs.trace(
            lambda x, *arrays: template.filled(arrays).value(x), params, bound=arrays
        )
        return Traced(operator, penalty)


class Traced(Prox):
    """A `Custom` whose functions have become programs."""

    operator: programs.Program
    penalty: programs.Program

    def _terms(self, params: Tree) -> list[jax.Array]:
        return [self.penalty(params)]

    def apply_scaled(self, u: Tree, step: jax.Array, scale: Tree) -> Tree:
        return _rescaled(self.operator, u, step, scale)

    def tie(self, scale: Tree) -> Tree:
        return least(scale)


def _rescaled(apply: Callable[..., Tree], u: Tree, step: jax.Array, scale: Tree) -> Tree:
    dtype = scalar_dtype(u)
    unit = cast(shared(next(d for d in jax.tree.leaves(scale) if np.size(d)), None), dtype)
    moved = apply(combine((unit, u)), step.astype(dtype) * unit * unit)
    return combine((1 / unit, moved))
