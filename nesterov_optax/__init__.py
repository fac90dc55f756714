"""Nesterov's accelerated gradient and its family, as optax transformations."""

from nesterov_optax import prox, schedules
from nesterov_optax.convex.auto_fista import auto_fista
from nesterov_optax.convex.fista import fista
from nesterov_optax.convex.pogm import pogm
from nesterov_optax.diagnostics import (
    Trajectory,
    effective_learning_rate,
    max_stable_learning_rate,
    optimal_hyperparameters,
    sharpness,
    trajectory,
)
from nesterov_optax.momentum import heavy_ball, nesterov, sgd
from nesterov_optax.outer import accelerate
from nesterov_optax.points import eval_params, lookahead_params
from nesterov_optax.solve.minimize import minimize
from nesterov_optax.solve.path import path
from nesterov_optax.solve.result import (
    BadStartError,
    ConvergenceError,
    History,
    Path,
    Result,
    Status,
)

__all__ = [
    "BadStartError",
    "ConvergenceError",
    "History",
    "Path",
    "Result",
    "Status",
    "Trajectory",
    "accelerate",
    "auto_fista",
    "effective_learning_rate",
    "eval_params",
    "fista",
    "heavy_ball",
    "lookahead_params",
    "max_stable_learning_rate",
    "minimize",
    "nesterov",
    "optimal_hyperparameters",
    "path",
    "pogm",
    "prox",
    "schedules",
    "sgd",
    "sharpness",
    "trajectory",
]
