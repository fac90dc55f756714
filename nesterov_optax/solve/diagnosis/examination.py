"""Settles the status of a solve that ended where f is not a parabola, or that failed."""

import jax.numpy as jnp

from nesterov_optax._core.tracing import run_if
from nesterov_optax._core.vectors import choose, first_that_holds, largest
from nesterov_optax.solve.core import stopping
from nesterov_optax.solve.core.vector import maximum
from nesterov_optax.solve.diagnosis import effect, plateau, resolution
from nesterov_optax.solve.diagnosis.site import Site
from nesterov_optax.solve.job import Job, Outcome
from nesterov_optax.solve.result import Status

_FLOWN = 1e10  # times its start, and the move that would have made the whole gain by itself


def examined(job: Job, outcome: Outcome) -> Outcome:
    return run_if(outcome.doubt.is_raised, lambda o: _examined(job.prepared(o.x), o), outcome)[0]  # type: ignore[no-any-return]


def _examined(job: Job, outcome: Outcome) -> Outcome:
    problem, doubt, status = job.smoothed(outcome.smoothings), outcome.doubt, outcome.status
    site = Site.of(problem, outcome.x, outcome.scale, doubt, is_exact=not job.terms)
    converged, stalled = (status == int(s) for s in (Status.CONVERGED, Status.STALLED))
    # A solve may also reach `max_steps` on an exponential tail.
    looks = converged | stalled | (site.has_vanished & (status == int(Status.MAX_STEPS)))
    rays = plateau.follow_rays(site, looks)
    is_lost, tries = effect.has_lost_effect(site, converged | stalled)
    is_vague = (doubt.curvature < problem.eps**0.25) & (outcome.residual > problem.eps**0.5)
    is_loose = converged & doubt.concave & ((doubt.curvature == 0) | is_vague)
    in_crevice, more = (False, 0) if job.terms else effect.is_in_crevice(site, is_loose)

    # Rounding may stall a solve on a slope before the slope is known to be quite straight.
    diverged = (stalled | rays.falls) & stopping.has_diverged(site.point, doubt, problem.eps)
    diverged |= status == int(Status.NO_MINIMIZER)
    # No ray follows a curve along which f levels out, or resolves an edge from so far away.
    needed = site.scale.least * jnp.sqrt(jnp.abs(doubt.start_value - site.point.value))
    has_flown = abs(outcome.x) > maximum(abs(doubt.start), needed) * _FLOWN
    diverged |= (stalled | (doubt.curvature == 0)) & has_flown.any()
    unsound = rays.falls | (converged & ~rays.is_valley)
    if job.precision.single is not None:
        unsound |= converged & ~resolution.is_resolved(job, outcome, site)
    elif job.rounded and not job.terms:
        unsound |= converged & resolution.fits_rounding(site)
    status = first_that_holds(
        (diverged, Status.NO_MINIMIZER),
        (rays.has_tail, Status.NO_MINIMIZER),
        (is_lost | in_crevice | unsound, Status.STALLED),
        otherwise=status,
    )
    travel = abs(outcome.x - doubt.start)
    idle = choose(is_lost, site.suspects, site.least_curved & in_crevice)
    blamed = choose(rays.has_tail, rays.diverging, idle)
    return outcome._replace(
        status=status,
        residual=jnp.where(converged & (status != outcome.status), jnp.inf, outcome.residual),
        evaluations=outcome.evaluations + 1 + rays.evaluations + tries + more,
        blamed=choose(diverged, travel >= problem.eps**0.5 * largest(travel), blamed),
    )
