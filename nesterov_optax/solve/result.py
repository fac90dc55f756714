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
        MAX_STEPS: The solve reached `max_steps`.
        NONFINITE: The objective or its gradient is not finite at the start.
        STALLED: Progress stopped at a point that could not be shown to be a minimum.
        NO_MINIMIZER: The objective keeps falling as some parameters diverge.
        INFEASIBLE: No point meets all the constraints.
    """

    CONVERGED = 0
    MAX_STEPS = 1
    NONFINITE = 2
    STALLED = 3
    NO_MINIMIZER = 4
    INFEASIBLE = 5


class History(NamedTuple):
    """One entry for each check of a solve. Under `jit` or `vmap` it ends in −1 and NaN.

    Attributes:
        steps: Those taken so far.
        evaluations: Those spent so far.
        value: The objective.
        residual: The last estimate, or infinity before the first.
    """

    steps: jax.Array
    evaluations: jax.Array
    value: jax.Array
    residual: jax.Array


class Result(NamedTuple):
    """The outcome of `minimize`.

    Attributes:
        params: The solution or, after a failure, the last point.
        value: f + h there.
        aux: The objective's second output there, or None.
        residual: Newton's estimate of the relative distance to the solution, in scaled units.
            It is infinite where none could be made. With `terms`, the relative error that the
            optimality conditions allow in the objective and the constraints.
        steps: The steps of the method, and the iterations of Newton's corrections.
        evaluations: Those of the objective, and products with its Hessian, checks included.
        status: A `Status`, as an integer array.
        converged: Whether the status is `CONVERGED`.
        multipliers: For each of `terms`, the subgradient of its operator at the solution. For a
            constraint, that is the rate at which the value falls as its bound is raised.
        history: With `history=True`, the value and residual at each check.
    """

    params: Tree
    value: jax.Array
    aux: Any
    residual: jax.Array
    steps: jax.Array
    evaluations: jax.Array
    status: jax.Array
    converged: jax.Array
    multipliers: tuple[Tree, ...] = ()
    history: History | None = None


class Path(NamedTuple):
    """The outcome of `path`: `strengths`, and the fields of `Result` with an entry for each."""

    strengths: jax.Array
    params: Tree
    value: jax.Array
    aux: Any
    residual: jax.Array
    steps: jax.Array
    evaluations: jax.Array
    status: jax.Array
    converged: jax.Array
    multipliers: tuple[Tree, ...] = ()
    history: None = None


class ConvergenceError(RuntimeError):
    """A solve failed. `result` holds the last point, from which another solve can go on."""

    def __init__(self, message: str, result: Result | Path) -> None:
        super().__init__(message, result)
        self.result = result

    def __str__(self) -> str:
        return str(self.args[0])


class BadStartError(ConvergenceError, ValueError):
    """The objective or its gradient is not finite at the start."""
