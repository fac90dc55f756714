"""A prox for the momentum methods, whose velocity gathers only gradients.

    θ⁺ = prox_s(θ + the plain method's step of θ)        y⁺ = prox_r(θ⁺ + its momentum term)

s and r are the lengths that those two moves would have if every gradient were 1. So the penalty
weighs as much as the gradients do, and a minimizer is a fixed point. At a constant rate and
momentum, s = η/(1 − β) and r = βs.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nesterov_optax._core.trees import (
    DType,
    Scalar,
    Tree,
    check_state,
    checked_gradients,
    checked_params,
    copied,
    epsilon,
    float_arrays,
    is_complex,
    scalar_dtype,
    widened,
)
from nesterov_optax._core.vectors import chosen, combine
from nesterov_optax.points.states import Request, Tolerance, known_by
from nesterov_optax.prox.base import HasProx, Prox, announce


class UnitState(NamedTuple):
    """What the method would hold if every gradient had been 1."""

    unit_velocity: jax.Array
    unit_term: jax.Array  # y − θ


@known_by("prox_iterate")
class ProximalState(NamedTuple):
    """Both points are the prox's own outputs. Rebuilt from `params`, they could miss a bound."""

    prox_iterate: Tree
    prox_lookahead: Tree | None  # None for `sgd`
    prox_unit: UnitState | None
    plain_state: Any
    has_prox: HasProx

    def tolerance(self) -> Tolerance:
        return Tolerance.NOTHING

    def layout(self) -> Tree:
        return self.prox_iterate

    def locate(self, params: Tree, request: Request) -> Tree:
        is_apart = request.lookahead and self.prox_unit is not None
        # Before the first step, weights may have been loaded since `init`.
        is_fresh = self.plain_state[0] == 0
        return chosen(is_fresh, params, self.prox_lookahead if is_apart else self.prox_iterate)


class StepSizes(NamedTuple):
    """The method on a gradient of 1: its start, and from a count and a state to s and the next."""

    start: Callable[[DType], UnitState | None]
    step: Callable[[Any, Any], tuple[Scalar, UnitState | None]]


def _toward(target: jax.Array, here: jax.Array, like: jax.Array) -> jax.Array:
    """The update to `target`, rounded so that `params` never passes it: it may be a bound."""
    update = (target - here).astype(like.dtype)
    if is_complex(like.dtype):
        return update
    landed = here + update.astype(here.dtype)
    passes = jnp.where(update > 0, landed > target, landed < target)
    return jnp.where(passes, update * (1 - epsilon(like.dtype)), update)


def with_prox(
    plain: optax.GradientTransformation, prox: Prox, sizes: StepSizes, holds_lookahead: bool
) -> optax.GradientTransformationExtraArgs:
    def init(params: Tree) -> ProximalState:
        start = prox.apply(widened(float_arrays(params, "params")), 0.0)
        unit = sizes.start(scalar_dtype(start))
        lookahead = None if unit is None else copied(start)
        return ProximalState(copied(start), lookahead, unit, plain.init(params), HasProx())

    def update(
        updates: Tree, state: ProximalState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, ProximalState]:
        check_state(state, ProximalState)
        announce(state.has_prox, prox, state.prox_iterate)
        gradients = checked_gradients(updates, state.prox_iterate)
        params = checked_params(params, gradients, "A method with a `prox`")
        here, wide = (optax.tree.cast_like(x, state.prox_iterate) for x in (params, gradients))
        old = state.plain_state
        change, new = plain.update(wide, old, here)
        size, unit = sizes.step(old[0], state.prox_unit)

        def term(plain_state: Any) -> tuple[Scalar, Tree]:
            _, velocity, factor = plain_state
            return factor, optax.tree.cast_like(velocity, here)

        if holds_lookahead:
            # θ is found from `params`, so that weights loaded or edited between steps are kept.
            ahead = optax.tree.sub(state.prox_lookahead, state.prox_iterate)
            change = combine((1, change), term(old), (-1, combine(term(new))), (-1, ahead))
        iterate = prox.apply(optax.tree.add(here, change), size)
        lookahead = None
        if unit is not None:
            lookahead = prox.apply(combine((1, iterate), term(new)), -unit.unit_term)
        updates = jax.tree.map(_toward, lookahead if holds_lookahead else iterate, here, gradients)
        state = ProximalState(iterate, lookahead, unit, new, state.has_prox)
        return updates, state

    return optax.GradientTransformationExtraArgs(init, update)
