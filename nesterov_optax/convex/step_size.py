"""Step 3 of `auto_fista`: the step size s follows the line minimum τ."""

import jax
import jax.numpy as jnp

from nesterov_optax._core.trees import epsilon
from nesterov_optax._core.vectors import first_that_holds, ratio, safe_range
from nesterov_optax.convex.auto_state import AutoFistaState
from nesterov_optax.convex.line_search import (
    SUFFICIENT_DECREASE,
    TOO_SHORT,
    Decision,
    Parabola,
    Secant,
    Trial,
)

_FIRST_MOVE = 2**-13  # of the parameters: short, yet a thousand roundings of float32
_TARGET = (
    0.7  # τ, a slight overshoot: interpolating damps the anchor's error, extrapolating may not
)
_SAFE_TARGET = 2 * SUFFICIENT_DECREASE  # τ in a safe phase, with room for the curvature to double

# Factors on s.
_DRIFT = (0.5, 2)  # τ varies much between steps, so s follows only the fourth root of this
_RETRY = (0.01, 100)  # wide, so that a few retries cross a gap in the spectrum
_BACKTRACK = 0.5  # at most, so that backtracking ends
_HARD_BACKTRACK = 0.1  # at least, since the proof needs s to stay above a multiple of 1/L
_SOFT_BACKTRACK = 0.3  # at least, where the fault may lie with an interpolated gradient instead
_TOO_HIGH = 0.2  # at most, where the values show an overshoot that τ understates


def growth(
    trial: Trial, secant: Secant, parabola: Parabola, decision: Decision, state: AutoFistaState
) -> jax.Array:
    """The factor on s."""
    safe, measured, too_short = state.safeguard.active, state.anchor_is_measured, decision.too_short
    ideal = jnp.nan_to_num(secant.line_minimum) / jnp.where(safe, _SAFE_TARGET, _TARGET)
    ideal = jnp.where(parabola.too_high, jnp.minimum(ideal, _TOO_HIGH), ideal)
    least = jnp.where(measured, _HARD_BACKTRACK, _SOFT_BACKTRACK)
    # A step so large that y is lost in its rounding, and still no move: this is a solution.
    huge = state.step_size * trial.gradient_size * epsilon(trial.size.dtype) >= trial.size
    stationary = ~secant.moved & (huge | (trial.gradient_size == 0))
    return first_that_holds(
        (~state.probing, 1.0),
        (~trial.usable, _HARD_BACKTRACK),
        (decision.retried, jnp.clip(ideal, *_RETRY)),
        (decision.too_long, jnp.clip(ideal, least, _BACKTRACK)),
        (too_short & secant.steep & ~measured, _BACKTRACK),  # the move before this was too long
        (too_short & stationary, 1.0),
        (too_short, jnp.where(safe, TOO_SHORT / _SAFE_TARGET, TOO_SHORT)),
        otherwise=jnp.sqrt(jnp.sqrt(jnp.clip(ideal, *_DRIFT))),
    )


def adapt(state: AutoFistaState, trial: Trial, factor: jax.Array) -> AutoFistaState:
    """Multiplies s by `factor`, or chooses the first s and the length of the first move."""
    bounds = safe_range(trial.point)
    first_move = _FIRST_MOVE * jnp.where(trial.size > 0, trial.size, 1)
    first = ratio(first_move, trial.gradient_size, 1.0)
    s = jnp.where(trial.is_first, first, state.step_size * factor)
    return state._replace(
        step_size=jnp.where(s > 0, jnp.clip(s, *bounds), 0),
        move_length=jnp.clip(jnp.where(trial.is_first, first_move, state.move_length), *bounds),
    )
