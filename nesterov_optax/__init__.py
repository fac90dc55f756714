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
from nesterov_optax.points.accessors import eval_params, lookahead_params
from nesterov_optax.solve.call.inverse_hessian import inverse_hessian
from nesterov_optax.solve.call.minimize import minimize
from nesterov_optax.solve.call.path import path
from nesterov_optax.solve.result import (
    BadStartError,
    ConvergenceError,
    History,
    Path,
    Result,
    Status,
)
from nesterov_optax.training.averaged_adamw import averaged_adamw
from nesterov_optax.training.averaged_soap import averaged_soap
from nesterov_optax.training.averaging import average
from nesterov_optax.training.migration import from_optax
from nesterov_optax.training.momentum import heavy_ball, nesterov, sgd
from nesterov_optax.training.outer import accelerate
from nesterov_optax.training.replicas import per_replica
from nesterov_optax.training.soap import scale_by_soap
from nesterov_optax.training.upgrade import upgrade

__version__ = "0.3.0"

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
    "average",
    "averaged_adamw",
    "averaged_soap",
    "effective_learning_rate",
    "eval_params",
    "fista",
    "from_optax",
    "heavy_ball",
    "inverse_hessian",
    "lookahead_params",
    "max_stable_learning_rate",
    "minimize",
    "nesterov",
    "optimal_hyperparameters",
    "path",
    "per_replica",
    "pogm",
    "prox",
    "scale_by_soap",
    "schedules",
    "sgd",
    "sharpness",
    "trajectory",
    "upgrade",
]
