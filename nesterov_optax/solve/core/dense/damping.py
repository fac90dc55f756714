"""After a step: the damping, as Levenberg and Marquardt set it, and whether the Hessian serves."""

import jax
import jax.numpy as jnp

from nesterov_optax._core.vectors import dots, first_that_holds
from nesterov_optax.solve.core import stopping
from nesterov_optax.solve.core.dense import quadratic, working_set
from nesterov_optax.solve.core.state import Correction, Model, Run, Task, Trial
from nesterov_optax.solve.core.trial import LITTLE_LOST, MOST_LOST
from nesterov_optax.solve.result import RUNNING

FIRST = 3  # a quarter of Newton's step, which keeps a curve fit near its start
_RELIEF = (1e-3, 0.25)  # the factor on the damping after a good step is the model's error, clipped
_MISPREDICTED = 0.03  # of the gradient's change: a Hessian that misses it by more is measured again
_SEARCHED = 0.1  # the share of a step that a search finds in a few tries
_STUCK = 8  # idle rounds, after which conjugate gradients take over


def adapt(
    task: Task, before: Run, run: Run, correction: Correction, trial: Trial, closing: jax.Array
) -> Run:
    model, floor = run.model, stopping.least_damping(task)
    assert model is not None
    rejected = ~closing & ~(trial.accepted & ((correction.length < jnp.inf) | run.needs_krylov))
    refuted = closing & (run.status == RUNNING)  # by the check
    is_near, is_stuck = stopping.is_near(run, correction), run.idle == _STUCK

    lost = jnp.where(is_near | run.needs_krylov, 0, trial.lost)
    # Among the kinks of terms a step may be 10⁹ times too long, and a search for its end is dear.
    overshoot = 2.0 if task.goal is None else jnp.maximum(2, _SEARCHED / trial.share)
    factor = first_that_holds(
        (refuted | is_stuck, 0.0),
        (closing, 1.0),
        (rejected, jnp.exp2(model.rejections.astype(lost.dtype) + 1)),
        ((trial.share < 0.5) | (lost > MOST_LOST), overshoot),
        (lost > LITTLE_LOST, 1.0),
        (run.concave & (task.goal is None), _RELIEF[1]),  # as Nielsen eases it in a curve fit
        otherwise=jnp.clip(jnp.nan_to_num(jnp.abs(lost)), *_RELIEF),
    )
    damping = jnp.maximum(model.damping * factor, floor)

    # A second failure of the check is not put down to an old Hessian or to damping.
    is_singular = stopping.is_undamped(task, before) & ~stopping.is_resolved(task, before)
    refutations = model.refutations + jnp.where(refuted, 1 + is_singular.astype(jnp.int32), 0)
    refutations = jnp.where(is_near | closing, refutations, 0)
    # Without damping, steps that do not shrink have met less curvature than the Hessian resolves.
    is_slow = trial.accepted & (model.damping <= floor) & (correction.length > before.length / 2)
    is_slow &= before.was_exact & (correction.distance < jnp.inf) & (task.goal is None)
    needs_krylov = (run.needs_krylov | is_slow | (refutations > 1) | is_stuck) & (damping <= floor)

    is_suspect = (refuted & ~is_singular) | (rejected & (model.rejections == 0))
    mispredicted = _has_mispredicted(task, model, before, trial, correction.size)
    model = model._replace(
        stale=jnp.where(trial.accepted, mispredicted, is_suspect),
        damping=damping,
        rejections=jnp.where(rejected, model.rejections + 1, 0),
        refutations=refutations,
    )
    overflowed = run.overflowed | working_set.is_full(task.problem, run.point, model)
    return run._replace(model=model, needs_krylov=needs_krylov, overflowed=overflowed)


def _has_mispredicted(
    task: Task, model: Model, run: Run, trial: Trial, size: jax.Array
) -> jax.Array:
    """Whether the gradient has changed otherwise than the Hessian said."""
    d, start, end = run.scale.d, run.point, trial.point
    part = working_set.Part(d, model.slots)
    predicted = quadratic.product(model, part.of((end.x - start.x) / d))
    miss = part.of((end.gradient - start.gradient) * d) - predicted
    missed, change = map(jnp.sqrt, dots((miss, miss), (predicted, predicted)))
    return ~(missed <= _MISPREDICTED * change + 16 * stopping.ROUNDING * task.problem.eps * size)
