"""Steps 1 and 2 of `auto_fista`: the minimum along the last move, and whether to keep the move.

The line search evaluates nothing: it uses the gradients at the two ends of the move.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nesterov_optax._core.trees import Scalar, Tree, epsilon
from nesterov_optax._core.vectors import combine, dots, ratio, root
from nesterov_optax.convex.auto_state import AutoFistaState
from nesterov_optax.convex.largest import largest_of_each

# Bounds on τ, the place of the minimum along the move: 0 is the anchor and 1 is y.
_TOO_LONG = 1e-3  # below this, the secant spans too much to be trusted
TOO_SHORT = 10.0  # above this, it would be extrapolated too far
_ASCENT = 0.5  # below this, a parabola is higher at y than at the anchor
SUFFICIENT_DECREASE = 2.0  # from this up, convexity proves that a plain step descended

_MAX_RETRIES = 3  # after these the direction is more likely at fault than its length
_SHORT_MOVE = 1e-3  # of the parameters; over less, values differ by little but rounding
_VALUE_ROUNDING = 100  # in epsilons, since a value is usually a long sum
_MAX_MISFIT = 3  # times the predicted decrease; a parabola that misses by more says nothing


class Trial(NamedTuple):
    """The point y and what is known there. If it is not usable, the anchor stands in for it."""

    point: Tree
    gradient: Tree
    value: jax.Array | None
    usable: jax.Array
    is_first: jax.Array  # whether it is the first usable one
    size: jax.Array  # the largest entry of y
    gradient_size: jax.Array


def checked_trial(y: Tree, gradient: Tree, value: Any, state: AutoFistaState) -> Trial:
    """A trial is usable if it is finite, and is not an interpolated anchor above the start."""
    size, gradient_size = largest_of_each(y, gradient)
    usable = jnp.isfinite(size) & jnp.isfinite(gradient_size)
    if value is not None:
        if jnp.ndim(value) != 0:
            raise ValueError(f"`value` must be the scalar f(params), got shape {jnp.shape(value)}.")
        usable &= jnp.isfinite(value)
        value = jnp.asarray(value).astype(size.dtype)
        at_interpolated_anchor = ~state.probing & (state.step_size > 0) & (state.failures == 0)
        usable &= ~(at_interpolated_anchor & (value > state.ceiling))
        value = jnp.where(usable, value, 0)
    y, gradient = optax.tree.where(usable, (y, gradient), (state.anchor, state.anchor_gradient))
    return Trial(y, gradient, value, usable, usable & (state.step_size == 0), size, gradient_size)


class Secant(NamedTuple):
    """What the new gradient shows about the last move."""

    move: Tree  # d
    change: Tree  # Δg
    step_size: jax.Array  # the s that made the move
    moved: jax.Array  # whether d ≠ 0
    steep: jax.Array  # whether s‖Δg‖ > ‖d‖
    slope: jax.Array  # ⟨g, d⟩
    curvature: jax.Array  # s⟨d, Δg⟩/‖d‖²
    line_minimum: jax.Array  # τ
    residual: jax.Array  # a bound on the norm of a subgradient of f + h at y


def secant_of(trial: Trial, state: AutoFistaState) -> Secant:
    """τ = −(the slope of f + h along d, at the anchor)/⟨d, Δg⟩."""
    s, unit = state.step_size, state.move_length
    move = optax.tree.sub(trial.point, state.anchor)
    change = optax.tree.sub(trial.gradient, state.anchor_gradient)
    direction, response = combine((1 / unit, move)), combine((s / unit, change))
    mismatch = optax.tree.sub(response, direction)
    squared, curvature, squared_mismatch, slope = dots(
        (direction, direction), (direction, response), (mismatch, mismatch), (trial.gradient, move)
    )
    return Secant(
        move,
        change,
        step_size=s,
        moved=squared > 0,
        steep=squared_mismatch + 2 * curvature > 2 * squared,
        slope=slope,
        curvature=curvature,
        line_minimum=ratio(state.move_descent, curvature, jnp.inf),
        residual=ratio((root(squared_mismatch) + state.move_inertia) * unit, s, jnp.inf),
    )


class Parabola(NamedTuple):
    """The model of f along the move, through its value and slope at y. Zero without values."""

    value: jax.Array
    slope: jax.Array
    curvature: jax.Array
    penalty_rise: jax.Array  # a bound on what the move added to h
    misfit: jax.Array  # whether it misses the value at the anchor
    too_high: jax.Array  # whether f + h is above its starting value even at the line minimum

    def value_at(self, moves_past_y: Scalar) -> jax.Array:
        return self.value + moves_past_y * (self.slope + moves_past_y * self.curvature / 2)


def fit_parabola(trial: Trial, secant: Secant, state: AutoFistaState) -> Parabola:
    """Values show an overshoot that a saturating gradient, such as the logistic loss's, hides."""
    zero, no, unit = jnp.zeros_like(trial.size), jnp.zeros((), bool), state.move_length
    if trial.value is None:
        return Parabola(zero, zero, zero, zero, no, no)
    to_values = unit * ratio(unit, state.step_size, 0.0)
    curvature, descent = secant.curvature * to_values, state.move_descent * to_values
    penalty_rise = jnp.where(state.probing & secant.moved, curvature - secant.slope - descent, 0)
    parabola = Parabola(trial.value, secant.slope, curvature, penalty_rise, no, no)

    tested = trial.usable & state.probing & ~state.safeguard.active
    tested &= unit > _SHORT_MOVE * trial.size
    magnitude = jnp.maximum(jnp.abs(state.ceiling), jnp.abs(trial.value))
    rounding = _VALUE_ROUNDING * epsilon(magnitude.dtype) * magnitude
    # An overshoot may be high, as long as the line search undoes it.
    best = jnp.minimum(secant.line_minimum, 1)
    lowest = parabola.value_at(best - 1) + best * penalty_rise
    miss = jnp.abs(parabola.value_at(-1) - state.anchor_value)
    return parabola._replace(
        misfit=tested & (miss > _MAX_MISFIT * (descent * best) + rounding),
        too_high=tested & (lowest > state.ceiling + rounding),
    )


class Decision(NamedTuple):
    """A move that is neither accepted nor retried is rejected, and the momentum restarts."""

    accepted: jax.Array  # the anchor goes to y, or to the line minimum
    retried: jax.Array  # the same move is made again, at a better length
    too_long: jax.Array
    too_short: jax.Array


def judge(trial: Trial, secant: Secant, parabola: Parabola, state: AutoFistaState) -> Decision:
    tau, safe = secant.line_minimum, state.safeguard.active
    too_long = ~(tau >= jnp.where(safe, SUFFICIENT_DECREASE, _TOO_LONG)) | parabola.too_high
    too_short = tau > TOO_SHORT
    # A restart would lose the conjugate direction, which is expensive if the spectrum has a gap.
    may_retry = trial.usable & ~safe & jnp.isfinite(tau) & (state.retries < _MAX_RETRIES)
    retried = state.probing & may_retry & (too_long | (too_short & ~state.anchor_is_measured))
    too_long |= parabola.misfit & (tau < _ASCENT)
    accepted = trial.usable & ~retried & ~(state.probing & too_long)
    return Decision(accepted, retried, too_long, too_short)
