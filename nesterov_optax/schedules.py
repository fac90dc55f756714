"""Schedules of momentum and averaging, from step k = 0. For learning rates, use optax's."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from nesterov_optax._core.hyperparameters import MOMENTUM, SHARE, Schedule, number, whole_number
from nesterov_optax._core.trees import Scalar, cast

__all__ = ["nesterov_1983", "sutskever", "window"]


def sutskever(max_momentum: Scalar = 0.99, period: int = 250) -> Schedule:
    """Momentum that rises in stages: 1/2, 3/4, 5/6, …

        β_k = min(max_momentum, 1 − 1/(2(⌊k/period⌋ + 1)))

    Args:
        max_momentum: The level at which it stops rising.
        period: The number of steps in a stage.

    Returns:
        A function from the step count to the momentum.

    References:
        Sutskever, Martens, Dahl and Hinton, On the importance of initialization and momentum in
        deep learning, 2013.
    """
    ceiling = number("max_momentum", max_momentum, MOMENTUM)
    period = whole_number("period", period, 1)

    def momentum(count: ArrayLike) -> jax.Array:
        stage = (jnp.asarray(count) // period).astype(float)
        return jnp.minimum(cast(ceiling, stage.dtype), 1 - 0.5 / (stage + 1))

    return momentum


def nesterov_1983() -> Schedule:
    """The momentum that gives the O(1/k²) rate on smooth convex functions: 0, 0, 1/4, 2/5, …

        β_k = max(k − 1, 0)/(k + 2)

    Returns:
        A function from the step count to the momentum.
    """

    def momentum(count: ArrayLike) -> jax.Array:
        step = jnp.asarray(count).astype(float)
        return jnp.maximum(step - 1, 0) / (step + 2)

    return momentum


def window(share: Scalar = 0.1) -> Schedule:
    """The `decay` with which `average` keeps about the last `share` of a run of any length.

        β_k = k/(k + 1/share − 1)

    The mean age of the averaged points is `share` times the steps taken. So at 1/2, the largest
    share, all points weigh alike.

    Returns:
        A function from the step count to the decay.
    """
    offset = 1 / number("share", share, SHARE) - 1

    def decay(count: ArrayLike) -> jax.Array:
        step = jnp.asarray(count).astype(float)
        return step / (step + cast(offset, step.dtype))

    return decay
