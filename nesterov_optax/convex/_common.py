"""What the convex methods share: their checks, their accessors and Nesterov's sequence."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
import optax

from nesterov_optax._core.hyperparameters import POSITIVE, number
from nesterov_optax._core.trees import (
    Scalar,
    Tree,
    check_state,
    checked_gradients,
    checked_params,
    copied,
    float_arrays,
    widened,
)
from nesterov_optax.points import Request
from nesterov_optax.prox import HasProx, Prox, checked


class ConvexState(Protocol):
    @property
    def iterate(self) -> Tree:
        """The prox's own output. Rebuilt from `params`, it could miss a zero or a bound."""


_State = TypeVar("_State", bound=ConvexState)


def locate(state: ConvexState, params: Tree, request: Request) -> Tree:
    if request.scale is not None and request.check:
        raise ValueError(
            "`reduce_on_plateau` rescales the updates of a convex method, which then loses its"
            " iterate. Remove it, and lower `learning_rate` or use `auto_fista`."
        )
    return params if request.lookahead else state.iterate


def checked_rate(learning_rate: Any) -> Scalar:
    if callable(learning_rate):
        raise TypeError(
            "`learning_rate` must be a number, at most 1/L, and not a schedule. For a step that"
            " adapts, use `auto_fista`."
        )
    return number("learning_rate", learning_rate, POSITIVE)


def next_in_sequence(t: jax.Array, factor: Scalar = 4.0) -> jax.Array:
    """t⁺ = (1 + √(1 + 4t²))/2."""
    return (1 + jnp.sqrt(1 + factor * t**2)) / 2


def proximal(prox: Prox | None, params: Tree, step: Scalar) -> Tree:
    return params if prox is None else prox.apply(params, step)


def transformation(
    state_type: type[_State],
    prox: Prox | None,
    start: Callable[[Tree, HasProx | None], _State],
    step: Callable[[Tree, Tree, _State, Any], tuple[Tree, _State]],
) -> optax.GradientTransformationExtraArgs:
    """Builds a method from its mathematics, on arrays of at least single precision.

    Args:
        state_type: The class of its state.
        prox: Its operator.
        start: From the projected parameters and the state's `has_prox` field to the first state.
        step: From the gradient, the point where it was taken, the state and the value (or None)
            to the next such point and the next state.
    """
    checked(prox)

    def init(params: Tree) -> _State:
        # Converting to its own dtype gives a Python scalar a strong type.
        feasible = proximal(prox, widened(float_arrays(params, "params")), 0.0)
        return start(copied(feasible), None if prox is None else HasProx())

    def update(
        updates: Tree, state: _State, params: Tree = None, *, value: Any = None, **extra_args: Any
    ) -> tuple[Tree, _State]:
        check_state(state, state_type)
        gradients = checked_gradients(updates, state.iterate)
        params = checked_params(params, gradients, "A convex method")
        point = optax.tree.cast_like(params, state.iterate)
        next_point, state = step(optax.tree.cast_like(gradients, point), point, state, value)
        return optax.tree.cast_like(optax.tree.sub(next_point, point), gradients), state

    return optax.GradientTransformationExtraArgs(init, update)
