"""What a solve returns, and how a failed one is reported."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nesterov_optax._core.hyperparameters import is_traced
from nesterov_optax._core.trees import Tree


class Status(enum.IntEnum):
    """Why a solve ended.

    Attributes:
        CONVERGED: The residual is within the tolerance.
        MAX_STEPS: The budget is spent.
        NONFINITE: The objective or its gradient is not finite, or the parameters overflowed.
        STALLED: Progress stopped with the residual above the tolerance.
    """

    CONVERGED = 0
    MAX_STEPS = 1
    NONFINITE = 2
    STALLED = 3


class Result(NamedTuple):
    """The outcome of `minimize`.

    Attributes:
        params: The solution or, after a failure, the best point seen.
        value: f + h there.
        aux: The objective's second output there, or None.
        residual: An estimate of the distance to the solution along the gradient, over ‖params‖.
        steps: The number of steps taken.
        evaluations: The number of calls to the objective, those of the stopping rule included.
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
    """A solve failed. `result` holds the best point seen, from which another solve can go on."""

    def __init__(self, message: str, result: Result) -> None:
        super().__init__(message, result)
        self.result = result

    def __str__(self) -> str:
        return str(self.args[0])


class BadStartError(ConvergenceError, ValueError):
    """The objective or its gradient is not finite at the start."""


_ADVICE = {
    Status.MAX_STEPS: "it spent `max_steps`. Raise that or `tol`, or standardize the features, and"
    " check that the objective is bounded below",
    Status.NONFINITE: "the parameters or the objective stopped being finite. The objective may be"
    " unbounded below, or a fixed learning rate may be above 1/L",
    Status.STALLED: "it stopped making progress. The problem may be too ill-conditioned for this"
    " precision: standardize the features, or enable float64. Otherwise `tol` may be too small, a"
    " fixed learning rate too small or too large, or the objective unbounded below or not smooth"
    " (a term such as |x| belongs in `prox`)",
}


def _raise_failure(result: Result, hint: str) -> None:
    """Raises for the first lane that failed. Leading axes are those of `vmap`."""
    failed = np.argwhere(np.asarray(result.status) != Status.CONVERGED)
    if not len(failed):
        return
    lane = tuple(failed[0].tolist())
    status, steps = Status(int(result.status[lane])), int(result.steps[lane])
    which = (
        f" in {len(failed)} of {result.status.size} lanes, first in {list(lane)}" if lane else ""
    )
    if status == Status.NONFINITE and steps == 0:
        raise BadStartError(
            f"minimize failed{which}: the objective's value or gradient is not finite at the start."
            " Check the data for NaN and the prox's numbers, and start inside the objective's"
            " domain.",
            result,
        )
    raise ConvergenceError(
        f"minimize did not converge{which} ({status.name} after {steps} steps, residual"
        f" {result.residual[lane]:.2g}): {_ADVICE[status]}. {hint}",
        result,
    )


def raising(result: Result) -> Result:
    """Returns `result` if it converged. Otherwise raises, now or when the traced program runs."""
    if not is_traced(result.status):
        if not result.converged:
            settled = jax.tree.map(
                lambda x: jax.lax.stop_gradient(x) if is_traced(x) else x, result
            )
            _raise_failure(settled, "The best point so far is in this error's `result`.")
        return result

    def on_host(summary: Result) -> Any:
        _raise_failure(summary, "Pass `throw=False` to get the status and the best point instead.")
        return np.ones(summary.status.shape, bool)

    # Unconditional, because under `vmap` a callback in `lax.cond` also fires for good lanes.
    summary = jax.lax.stop_gradient(result._replace(params=None, aux=None))
    passed = jax.pure_callback(
        on_host, jax.ShapeDtypeStruct((), bool), summary, vmap_method="broadcast_all"
    )
    # Every output depends on the callback, so that it cannot be removed as dead code.
    return Result(*jax.tree.map(lambda x: jnp.where(passed, x, jnp.zeros_like(x)), result))
