"""An answer counts only if float32's rounding, in the solve or in its data, cannot be its cause.

A gradient that is off by δ moves the answer by up to δ/λ, where λ is the least curvature. A long
sum can be off by thousands of eps, and by the same amount at every point, which no line search or
verification sees. So δ is measured, from gradients of multiples of f, which round differently.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nesterov_optax._core.trees import epsilon
from nesterov_optax.solve.diagnosis.site import Site
from nesterov_optax.solve.job import Job, Outcome
from nesterov_optax.solve.terms.envelope import true_value
from nesterov_optax.solve.terms.smoothing import Map

_EPS = epsilon(jnp.float32)
_HIDDEN = 1e-3  # the largest relative error that rounding may be seen to cause
_LEAST_CURVATURE = 100  # eps: the rounding of u itself then moves the answer by under 1%
_BLUR = 0.01  # of a column's range: the most that its rounding may be
_NOISE = 1e-12  # a column with no more relative range is a constant, computed in float64
_MULTIPLES = (0.7, 1.3)  # any whose digits differ


def is_blurred(data: Any) -> bool:
    """Whether float32 would round away the differences within a column of float64 data."""
    if not isinstance(data, np.ndarray) or data.dtype != np.float64 or data.size < 2:
        return False
    low, high = data.min(0), data.max(0)
    spread, size = high - low, np.maximum(-low, high)
    return bool(np.any((spread > _NOISE * size) & (spread * _BLUR < _EPS * size)))


def fits_rounding(site: Site) -> jax.Array:
    """Whether a solve in float64 has gone far along a direction that float32 data do not have.

    Shares that add up to 1 do so only to within rounding. Beside an intercept, the exact answer
    fits that rounding, with coefficients so large that float32 cannot hold their sum.
    """
    travelled = ((site.point.x - site.doubt.start) / site.scale.own).norm()
    decrease = jnp.abs(site.doubt.start_value - site.point.value)
    return (site.doubt.curvature <= _EPS**2) & (_EPS * travelled > _HIDDEN * jnp.sqrt(decrease))


def is_resolved(job: Job, outcome: Outcome, site: Site) -> jax.Array:
    if job.blurred:
        return jnp.zeros((), bool)
    plain, x, scale, doubt, d = job.task.problem, outcome.x, site.scale, site.doubt, site.scale.d
    value, pull_back = jax.vjp(site.problem.smooth, x)
    gradient = pull_back(jnp.ones_like(value))[0]
    # An entry that has moved, and now has no curvature, may be on a plateau of rounding.
    lost = (scale.uncurved & site.suspects & (abs(x - doubt.start) > 0)).any()
    curvature = jnp.where(lost, 0, jnp.minimum(doubt.curvature, 1))
    size = jnp.maximum(doubt.size, _EPS**0.25 * jnp.sqrt(jnp.abs(value)))

    def error(multiple: jax.Array) -> jax.Array:
        return scale.unweighted(
            site.free((pull_back(multiple)[0] / multiple - gradient) * d)
        ).norm()

    measured = jnp.max(jax.lax.map(error, jnp.asarray(_MULTIPLES, value.dtype)))
    if not job.terms:
        is_curved = curvature >= _LEAST_CURVATURE * _EPS
        return is_curved & (measured <= _HIDDEN * size * curvature)

    # With terms, it is the objective and the constraints that must be right.
    exact = true_value(plain, job.terms, x)
    hidden = measured**2 / curvature + jnp.abs(exact - value - plain.penalty(x))
    resolved = (curvature > 0) & (doubt.perfect | (hidden <= _HIDDEN * jnp.abs(exact)))
    for term in job.terms:
        of = Map.of(term, plain.layout, x)
        resolved &= ~(of.beyond(of.image) > (of.rows(abs(x)) + abs(of.image)) * _HIDDEN).any()
    return resolved
