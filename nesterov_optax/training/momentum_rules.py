"""The equations of heavy ball and of Nesterov's momentum, in both conventions."""

from collections.abc import Callable
from typing import NamedTuple

import jax

from nesterov_optax._core.trees import Scalar
from nesterov_optax.training import momentum_states as states


class Step(NamedTuple):
    """The hyperparameters of step k."""

    rate: Scalar
    momentum: Scalar
    next_momentum: Scalar


class Rule(NamedTuple):
    """One method in one convention: `g` is the gradient and `v` the velocity."""

    state: type[states.MomentumState]
    velocity: Callable[[Step, jax.Array, jax.Array], jax.Array]
    update: Callable[[Step, jax.Array, jax.Array], jax.Array]  # from the new velocity
    factor: Callable[[Step, Callable[[], Scalar]], Scalar]  # of the new velocity in y − θ
    holds_lookahead: bool = False  # whether `params` is y


HEAVY_BALL = {
    "gradient": Rule(
        states.HeavyBallGradientState,
        velocity=lambda step, g, v: step.momentum * v + g,
        update=lambda step, g, v: -step.rate * v,
        factor=lambda step, next_rate: -next_rate() * step.next_momentum,
    ),
    "displacement": Rule(
        states.HeavyBallDisplacementState,
        velocity=lambda step, g, v: step.momentum * v - step.rate * g,
        update=lambda step, g, v: v,
        factor=lambda step, next_rate: step.next_momentum,
    ),
}
NESTEROV = {
    "gradient": HEAVY_BALL["gradient"]._replace(
        state=states.NesterovGradientState,
        update=lambda step, g, v: -step.rate * (g + step.next_momentum * v),
        factor=lambda step, next_rate: -step.rate * step.next_momentum,
        holds_lookahead=True,
    ),
    "displacement": HEAVY_BALL["displacement"]._replace(
        state=states.NesterovDisplacementState,
        update=lambda step, g, v: -step.rate * g + step.next_momentum * v,
        holds_lookahead=True,
    ),
}
