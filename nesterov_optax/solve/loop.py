"""The compiled loop: stretches of the method's steps, each followed by a check."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nesterov_optax._core.trees import Tree, precision, scalar_dtype
from nesterov_optax._core.vectors import first_that_holds, norm, safe_range
from nesterov_optax.prox import Prox
from nesterov_optax.solve.objective import ValueAndGradient
from nesterov_optax.solve.residual import Origin, Reading, measure
from nesterov_optax.solve.result import Status

RUNNING = -1
# A check costs about three evaluations, so the stretches grow with the run.
_FIRST_STRETCH, _STRETCH_SHARE, _LONGEST_STRETCH = 8, 5, 250
# A stall is a grace without progress, plus as many steps as came before it. The long grace gives
# the safeguard of `auto_fista` time to act.
_GRACE_NEAR_A_SOLUTION, _LONG_GRACE = 60, 600


class Run(NamedTuple):
    params: Tree
    state: Any
    steps: jax.Array
    evaluations: jax.Array
    status: jax.Array
    origin: Origin
    best: Tree
    best_reading: Reading
    least_slope: jax.Array
    progressed_at: jax.Array


def run(
    evaluate: ValueAndGradient,
    method: optax.GradientTransformationExtraArgs,
    prox: Prox | None,
    start: Tree,
    tol: Any,
    max_steps: Any,
    report: Callable[[Run], None] | None,
) -> Run:
    """Steps from the projection of `start` until the status is no longer `RUNNING`."""
    state = method.init(start)
    start, eps = state.iterate, precision(start)
    # By default, aim for full precision, and settle for less only once rounding stops progress.
    target, acceptable = (4 * eps, 4 * eps ** (2 / 3)) if tol is None else (tol, tol)
    # Further out, squares overflow and the gradient of an endless slope may underflow to zero.
    horizon = safe_range(start)[1] ** 0.5

    def step(_: Any, carry: tuple[Tree, Any]) -> tuple[Tree, Any]:
        params, state = carry
        value, gradient = evaluate(params)
        updates, state = method.update(gradient, state, params, value=value)
        return optax.apply_updates(params, updates), state

    def advance(run: Run) -> Run:
        stretch = jnp.minimum(_FIRST_STRETCH + run.steps // _STRETCH_SHARE, _LONGEST_STRETCH)
        at_start = run.evaluations == 0
        stretch = jnp.where(at_start, 0, jnp.minimum(stretch, max_steps - run.steps))
        params, state = jax.lax.fori_loop(0, stretch, step, (run.params, run.state))
        steps, iterate = run.steps + stretch, state.iterate

        reading, evaluations = measure(evaluate, prox, iterate, run.origin, acceptable)
        origin = run.origin._replace(value=reading.value, slope=reading.slope)
        flatter = reading.slope < 0.9 * run.least_slope
        progressed = flatter | (reading.value < run.best_reading.value)
        progressed_at = jnp.where(progressed, steps, run.progressed_at)
        grace = jnp.where(reading.residual <= acceptable, _GRACE_NEAR_A_SOLUTION, _LONG_GRACE)
        stalled = steps - progressed_at >= progressed_at + grace
        finite = jnp.isfinite(reading.value)
        tolerance = jnp.where(stalled, acceptable, target)
        status = first_that_holds(
            (~(norm(iterate) < horizon) | (~finite & (at_start | stalled)), int(Status.NONFINITE)),
            (finite & (reading.residual <= tolerance), int(Status.CONVERGED)),
            (stalled, int(Status.STALLED)),
            (steps >= max_steps, int(Status.MAX_STEPS)),
            otherwise=run.status,
        )

        better = (status == Status.CONVERGED) | (finite & (reading.value <= run.best_reading.value))
        best, best_reading = optax.tree.where(
            better, (iterate, reading), (run.best, run.best_reading)
        )
        run = Run(
            params=params,
            state=state,
            steps=steps,
            evaluations=run.evaluations + stretch + evaluations,
            status=status,
            origin=optax.tree.where(at_start, origin, run.origin),
            best=best,
            best_reading=best_reading,
            least_slope=jnp.where(flatter, reading.slope, run.least_slope),
            progressed_at=progressed_at,
        )
        if report is not None:
            report(run)
        return run

    zero = jnp.zeros((), jnp.int32)
    unknown, endless = (jnp.full((), x, scalar_dtype(start)) for x in (jnp.nan, jnp.inf))
    first = Run(
        params=start,
        state=state,
        steps=zero,
        evaluations=zero,
        status=zero + RUNNING,
        origin=Origin(norm(start), unknown, unknown),
        best=start,
        best_reading=Reading(endless, endless, endless),
        least_slope=endless,
        progressed_at=zero,
    )
    last = jax.lax.while_loop(lambda run: run.status == RUNNING, advance, first)
    # The last point of a stall may be unlucky where the best one is good enough.
    settled = (last.status == Status.STALLED) & (last.best_reading.residual <= acceptable)
    return last._replace(status=jnp.where(settled, int(Status.CONVERGED), last.status))
