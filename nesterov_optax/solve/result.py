"""What a solve returns, and the errors of a failed one."""

import enum
from typing import Any, NamedTuple

import jax

from nesterov_optax._core.trees import Tree

RUNNING = -1  # in the place of a status


class Status(enum.IntEnum):
    """Why a solve ended.

    Attributes:
        CONVERGED: The residual is within the tolerance.
        MAX_STEPS: The budget is spent.
        NONFINITE: The objective or its gradient is not finite at the start.
        STALLED: Progress stopped at a point that could not be shown to be a minimum.
        NO_MINIMIZER: The objective keeps falling as some parameters run away.
    """

    CONVERGED = 0
    MAX_STEPS = 1
    NONFINITE = 2
    STALLED = 3
    NO_MINIMIZER = 4


class Result(NamedTuple):
    """The outcome of `minimize`.

    Attributes:
        params: The solution or, after a failure, the last point.
        value: f + h there.
        aux: The objective's second output there, or None.
        residual: Newton's estimate of the relative distance to the solution, in scaled units.
            It is infinite where none could be made.
        steps: The steps of the method, and the iterations of Newton's corrections.
        evaluations: Those of the objective, and products with its Hessian, checks included.
        status: A `Status`, as an integer array.
        converged: Whether the status is `CONVERGED`.
    """

    params: Tree
    value: jax.Array
    aux: Any
    residual: jax.Array
    steps: jax.Array
    evaluations: jax.Array
    status: jax.Array
    converged: jax.Array


class ConvergenceError(RuntimeError):
    """A solve failed. `result` holds the last point, from which another solve can go on."""

    def __init__(self, message: str, result: Result) -> None:
        super().__init__(message, result)
        self.result = result

    def __str__(self) -> str:
        return str(self.args[0])


class BadStartError(ConvergenceError, ValueError):
    """The objective or its gradient is not finite at the start."""
