"""How a failed solve is reported, at once or when a traced program runs."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from nesterov_optax._core.hyperparameters import is_traced
from nesterov_optax._core.precision.choice import Single
from nesterov_optax.solve.core.layout import Layout
from nesterov_optax.solve.core.vector import Vector, each
from nesterov_optax.solve.diagnosis.callback import passes
from nesterov_optax.solve.job import Job
from nesterov_optax.solve.result import BadStartError, ConvergenceError, Path, Result, Status

_NAMED = 8  # entries or strengths in a message

_ADVICE = {
    Status.MAX_STEPS: "it reached `max_steps`. Raise that, or center any columns whose means are"
    " far from 0, which slow a large problem down",
    Status.NONFINITE: "the objective's value or gradient is not finite at the start.{missing} Check"
    " the data for NaN and the prox's numbers, and start inside the objective's domain",
    Status.STALLED: "no further step made progress, and the point could not be shown to be a"
    " minimum. {precision} Otherwise `tol` may be too small, the point may be a"
    " saddle without curvature, or the objective may overflow or not be smooth (a term such as"
    " |x| belongs in `prox` or `terms`)",
    Status.NO_MINIMIZER: "the objective keeps falling, or levels out only by rounding, as {names}"
    " to infinity. A logistic loss does so on separated data. Add a penalty, such as"
    " `prox.elastic_net(0.0, 1e-3)`, or a bound",
    Status.INFEASIBLE: "the problem is infeasible: no point meets all the constraints in `terms`"
    " and `prox`. The last point is about as near to them as any, and the largest `multipliers`"
    " show which ones conflict",
}
_NO_EFFECT = (
    "{idle} no effect on the objective here, but would have elsewhere, so the point is on a"
    " plateau and need not be a minimum. Start nearer to the data, or add bounds"
)
_CENTER = (
    "unable to resolve the answer, as with large offsets or nearly collinear columns: center the"
    " data, and drop"
)
_PRECISION = {
    None: f"Rounding may leave it {_CENTER} any column that is redundant in float32 data.",
    Single.ASKED: f"Float32 may be {_CENTER} redundant columns, or leave `dtype` out to solve in"
    " float64.",
    Single.DEVICE: f"This device's float32 may be {_CENTER} redundant columns, or add a small ridge"
    " penalty.",
    Single.CALLBACK: f"A callback returns float32, which may be {_CENTER} redundant columns, or set"
    " `jax_enable_x64` and return float64.",
}
_NO_LARGEST = (
    "path found no largest strength: either no strength brings the penalty to 0, as under a ridge,"
    " or it is 0 at every strength, as under a constraint. Pass an array of"
    " `strengths`."
)
_NO_DERIVATIVE = (
    "minimize cannot differentiate this solution. It or the multipliers of its `terms` are not"
    " unique, or an entry of a term is too near a kink to tell its side, so the derivative may not"
    " exist. If the problem is not degenerate, lower `tol`. The derivative of"
    " `value` alone is always available from `jax.grad`."
)

_Outcome = TypeVar("_Outcome", Result, Path)


def listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more


def _raise_failure(
    result: Any, blamed: Vector, layout: Layout, single: Single | None, missing: str, hint: str
) -> None:
    """Raises for the first solve that failed. Leading axes are those of `vmap`."""
    failing = np.asarray(result.status) != Status.CONVERGED
    if not failing.any():
        return
    first = tuple(np.argwhere(failing)[0].tolist())
    status, is_path = Status(int(result.status[first])), isinstance(result, Path)
    element, batch = (first[:-1], failing.any(-1)) if is_path else (first, failing)
    which = (
        f" in {batch.sum()} of {batch.size} batch elements, first in {list(element)}"
        if element
        else ""
    )
    names = layout.marked_names(each(lambda block: np.asarray(block)[first], blamed))
    advice = (_NO_EFFECT if status == Status.STALLED and names else _ADVICE[status]).format(
        idle=listed(names) + (" has" if len(names) == 1 else " have"),
        names=listed(names) + (" runs away" if len(names) == 1 else " run away"),
        precision=_PRECISION[single],
        missing=missing and f" {missing}",
    )
    caller = "path" if is_path else "minimize"
    if status == Status.NONFINITE:
        raise BadStartError(f"{caller} failed{which}: {advice}.", result)
    if is_path:
        strengths = np.asarray(result.strengths)[element]
        if np.isnan(strengths[first[-1]]):
            raise ValueError(_NO_LARGEST)
        failed = [f"strengths[{i}] = {strengths[i]:.4g}" for i in np.flatnonzero(failing[element])]
        which += f" at {listed(failed)}"
    raise ConvergenceError(
        f"{caller} did not converge{which} ({status.name} after {result.steps[first]} steps,"
        f" residual {result.residual[first]:.2g}): {advice}. {hint}",
        result,
    )


def raising(result: _Outcome, blamed: Vector, job: Job, missing: Callable[[], str]) -> _Outcome:
    """Returns `result` if it converged. Otherwise raises, now or when the traced program runs."""
    layout, single = job.task.problem.layout, job.precision.single
    kept = "The other answers are" if isinstance(result, Path) else "The last point is"
    if not is_traced(result.status):
        if not np.all(result.converged):
            settled = jax.tree.map(
                lambda x: jax.lax.stop_gradient(x) if is_traced(x) else x, result
            )
            _raise_failure(
                settled, blamed, layout, single, missing(), f"{kept} in this error's `result`."
            )
        return result

    summary = result._replace(params=None, aux=None, multipliers=(), history=None)
    leaves, structure = jax.tree.flatten(jax.lax.stop_gradient((summary, blamed)))
    passed = passes(_Converged(structure, layout, single), *leaves)
    # Every output depends on the check, so that it cannot be removed as dead code.
    return jax.tree.map(lambda x: jnp.where(passed, x, jnp.zeros_like(x)), result)  # type: ignore[no-any-return]


@dataclasses.dataclass(frozen=True)  # jax 0.7 needs a weak reference, which a tuple cannot give
class _Converged:
    structure: Any
    layout: Layout
    single: Single | None

    def __call__(self, *leaves: Any) -> None:
        summary, blamed = self.structure.unflatten(leaves)
        hint = "Pass `throw=False` to get the status and the last point instead."
        _raise_failure(summary, blamed, self.layout, self.single, "", hint)


def refusing_derivative(sound: jax.Array) -> jax.Array:
    """Returns `sound` if it is true. Otherwise raises, now or when the traced program runs."""
    return sound & passes(_differentiable, sound)


def _differentiable(sound: Any) -> None:
    if not np.all(sound):
        raise ValueError(_NO_DERIVATIVE)
