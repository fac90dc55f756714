"""What the convex methods share: their interface, checks and accessors, and Nesterov's sequence."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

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
from nesterov_optax._core.vectors import chosen
from nesterov_optax.points.states import Request
from nesterov_optax.prox.base import HasProx, Prox, announce, checked


class ConvexState(Protocol):
    @property
    def iterate(self) -> Tree:
        """The prox's own output. Rebuilt from `params`, it could miss a zero or a bound."""

    @property
    def is_fresh(self) -> jax.Array:
        """Whether it has taken no step. Weights may have been loaded since `init`."""


def locate(state: ConvexState, params: Tree, request: Request) -> Tree:
    return params if request.lookahead else chosen(state.is_fresh, params, state.iterate)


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


Proximal: TypeAlias = Callable[[Tree, Scalar], Tree]  # from a point and a step size to its prox


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rule:
    """A method's mathematics, on arrays of at least single precision. Its numbers are leaves.

    Attributes:
        start: From a feasible point and the state's `has_prox` field to the first state.
        step: From the numbers, a `Proximal`, the gradient, the point where it was taken, the state
            and the value (or None) to the next such point and the next state.
        fixed_rate: Whether its step size is in the user's units, which then must not change.
        numbers: Its hyperparameters.
    """

    start: Callable[[Tree, HasProx | None], Any] = dataclasses.field(metadata={"static": True})
    step: Callable[..., tuple[Tree, Any]] = dataclasses.field(metadata={"static": True})
    fixed_rate: bool = dataclasses.field(metadata={"static": True})
    numbers: Any = None


class ConvexMethod(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """A transformation that also shows its rule, which `minimize` runs in units of its own."""

    rule: Rule


def transformation(state_type: type, prox: Prox | None, rule: Rule) -> ConvexMethod:
    """Wraps `rule`, whose state is a `state_type`, in optax's interface and the input checks."""
    checked(prox)

    def proximal(params: Tree, step: Scalar) -> Tree:
        return params if prox is None else prox.apply(params, step)

    def init(params: Tree) -> Any:
        # Converting to its own dtype gives a Python scalar a strong type.
        feasible = proximal(widened(float_arrays(params, "params")), 0.0)
        return rule.start(copied(feasible), None if prox is None else HasProx())

    def update(
        updates: Tree, state: Any, params: Tree = None, *, value: Any = None, **extra_args: Any
    ) -> tuple[Tree, Any]:
        check_state(state, state_type)
        announce(state.has_prox, prox, state.iterate)
        gradients = checked_gradients(updates, state.iterate)
        params = checked_params(params, gradients, "A convex method")
        point = optax.tree.cast_like(params, state.iterate)
        gradient = optax.tree.cast_like(gradients, point)
        next_point, state = rule.step(rule.numbers, proximal, gradient, point, state, value)
        return optax.tree.cast_like(optax.tree.sub(next_point, point), gradients), state

    method = ConvexMethod(init, update)
    method.rule = rule
    return method
