"""How a failed solve is reported, at once or when a traced program runs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import batching, mlir

from nesterov_optax._core.hyperparameters import is_traced
from nesterov_optax.solve.layout import Layout
from nesterov_optax.solve.result import BadStartError, ConvergenceError, Result, Status
from nesterov_optax.solve.vector import Vector, each

_NAMED = 8  # entries in a message

_ADVICE = {
    Status.MAX_STEPS: "it spent `max_steps`. Raise that or `tol`",
    Status.STALLED: "no further step made progress, and the point could not be shown to be a"
    " minimum. This precision may be unable to resolve the answer, as with nearly collinear"
    " columns: center them, or enable float64. Otherwise `tol` may be too small, the point may be a"
    " saddle without curvature, or the objective may overflow or not be smooth (a term such as"
    " |x| belongs in `prox`)",
    Status.NO_MINIMIZER: "the objective keeps falling, or levels out only by rounding, as {names}"
    " without end. A logistic loss does so on separated data. Add a penalty, such as"
    " `prox.elastic_net(0.0, 1e-3)`, or a bound",
}


def _raise_failure(result: Result, layout: Layout, marks: Vector | None, hint: str) -> None:
    """Raises for the first lane that failed. Leading axes are those of `vmap`."""
    failed = np.argwhere(np.asarray(result.status) != Status.CONVERGED)
    if not len(failed):
        return
    lane = tuple(failed[0].tolist())
    status, steps = Status(int(result.status[lane])), int(result.steps[lane])
    which = (
        f" in {len(failed)} of {result.status.size} lanes, first in {list(lane)}" if lane else ""
    )
    if status == Status.NONFINITE:
        raise BadStartError(
            f"minimize failed{which}: the objective's value or gradient is not finite at the start."
            " Check the data for NaN and the prox's numbers, and start inside the objective's"
            " domain.",
            result,
        )
    advice = _ADVICE[status]
    if marks is not None and status == Status.NO_MINIMIZER:
        names = layout.marked_names(each(lambda block: np.asarray(block)[lane], marks))
        more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
        verb = " runs away" if len(names) == 1 else " run away"
        advice = advice.format(names=", ".join(names[:_NAMED]) + more + verb)
    raise ConvergenceError(
        f"minimize did not converge{which} ({status.name} after {steps} steps, residual"
        f" {result.residual[lane]:.2g}): {advice}. {hint}",
        result,
    )


def raising(result: Result, layout: Layout, marks: Vector | None) -> Result:
    """Returns `result` if it converged. Otherwise raises, now or when the traced program runs."""
    if not is_traced(result.status):
        if not result.converged:
            settled = jax.tree.map(
                lambda x: jax.lax.stop_gradient(x) if is_traced(x) else x, result
            )
            _raise_failure(settled, layout, marks, "The last point is in this error's `result`.")
        return result

    summary = jax.lax.stop_gradient((result._replace(params=None, aux=None), marks))
    leaves, structure = jax.tree.flatten(summary)
    passed = _check_p.bind(*leaves, structure=structure, layout=layout)
    # Every output depends on the check, so that it cannot be removed as dead code.
    return Result(*jax.tree.map(lambda x: jnp.where(passed, x, jnp.zeros_like(x)), result))


# `jax.pure_callback` runs on one device, and when it raises there the others wait for it for ever.
# This runs on every device. It also sees all lanes of a `vmap` at once.
_check_p = core.Primitive("minimize_check")


def _check(*leaves: Any, structure: Any, layout: Layout) -> Any:
    summary, marks = structure.unflatten(map(np.asarray, leaves))
    hint = "Pass `throw=False` to get the status and the last point instead."
    _raise_failure(summary, layout, marks, hint)
    return np.ones((), bool)


def _check_lanes(leaves: Any, axes: Any, **settings: Any) -> tuple[Any, None]:
    size = next(x.shape[axis] for x, axis in zip(leaves, axes, strict=True) if axis is not None)
    in_front = (
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(leaves, axes, strict=True)
    )
    return _check_p.bind(*in_front, **settings), None


def _lower_check(context: Any, *operands: Any, **settings: Any) -> Any:
    if context.module_context.lowering_parameters.for_export:
        raise NotImplementedError(
            "`minimize` reports a failure through a host callback, which cannot be exported. Pass"
            " `throw=False`, and check `converged`."
        )
    check = functools.partial(_check, **settings)
    results, _, _ = mlir.emit_python_callback(
        context,
        lambda *leaves: (check(*leaves),),
        None,
        list(operands),
        context.avals_in,
        context.avals_out,
        has_side_effect=False,
        returns_token=False,
    )
    return results


_check_p.def_impl(lambda *leaves, **settings: jnp.asarray(_check(*leaves, **settings)))
_check_p.def_abstract_eval(lambda *leaves, **settings: jax.core.ShapedArray((), np.dtype(bool)))
batching.primitive_batchers[_check_p] = _check_lanes
mlir.register_lowering(_check_p, _lower_check, cacheable=False)
