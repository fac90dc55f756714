"""Nesterov's accelerated gradient and its family, as optax transformations."""

from nesterov_optax import schedules
from nesterov_optax.momentum import heavy_ball, nesterov, sgd
from nesterov_optax.points import eval_params, lookahead_params

__all__ = [
    "eval_params",
    "heavy_ball",
    "lookahead_params",
    "nesterov",
    "schedules",
    "sgd",
]
