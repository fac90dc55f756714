"""How far a point and its multipliers are from the optimality conditions of the terms.

A minimizer x of the augmented Lagrangian has met the condition on the gradients. What is left is
that each v = A(x) is the z at which its multiplier y is a subgradient. With p the point of h's
domain that is nearest to v,

    gap = Σ ⟨∇h(p) − y, p − z⟩ + ⟨|y|, |v − p|⟩

bounds the error of the objective, and |v − p| is the constraint violation.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from nesterov_optax._core.programs import has_forward_derivative
from nesterov_optax._core.trees import Tree
from nesterov_optax._core.vectors import largest
from nesterov_optax.solve.core.problem import Problem
from nesterov_optax.solve.core.stopping import relative
from nesterov_optax.solve.core.vector import Vector, each, maximum, minimum, where
from nesterov_optax.solve.terms import certificates
from nesterov_optax.solve.terms.envelope import Smoothed, Smoothing, true_value
from nesterov_optax.solve.terms.smoothing import PRODUCTS, First, Map, geometric_mean
from nesterov_optax.solve.terms.term import Term

EVALUATIONS = 3 + 2 * PRODUCTS  # a product with a term counts as half of one
_ROUNDING = 2  # eps, of the sizes that an entry is summed from
_ROUNDING_CAP = 16  # √eps of the value: the most of a gap that rounding may explain
_FEW = 8  # roundings: what the solve of a perfect fit may leave
_NEGLIGIBLE = 1e-3  # of a typical entry: a smaller one is measured against this instead


class Found(NamedTuple):
    value: jax.Array  # of the whole objective
    error_scale: jax.Array  # what its errors are relative to
    residuals: jax.Array  # each term's gap and constraint violation, both relative
    violations: jax.Array  # each term's ‖v − z‖
    multipliers: tuple[Tree, ...]
    perfect: jax.Array  # whether the value is 0 but for the rounding of the terms
    infeasible: jax.Array
    unbounded: jax.Array


class Conditions(NamedTuple):
    """Those of one term, in its scaled units."""

    multiplier: Tree
    penalty: jax.Array  # h(z)
    fits: jax.Array  # whether v is z, give or take a few roundings
    violation: jax.Array  # ‖v − z‖
    gap: jax.Array  # beyond what rounding explains
    whole_gap: jax.Array
    work: jax.Array  # ⟨|y|, the sizes of v⟩, without outliers: its part in the objective
    missed: jax.Array  # the most that an entry is outside the domain by, relative to its size
    outside: certificates.Outside


def _of_term(
    problem: Problem, term: Term, smoothing: Smoothing, first: Smoothing, x: Vector, units: Vector
) -> Conditions:
    smoothed, of = Smoothed(term.operator, smoothing), Map.of(term, problem.layout, x)
    dtype, eps = problem.layout.dtype, problem.eps

    def packed(tree: Tree) -> Vector:
        return of.layout.pack(tree).astype(dtype)

    def penalty(v: Vector) -> jax.Array:
        return smoothed.penalty(of.layout.unpack(v)).astype(dtype)

    scale = of.image.filled(1) if smoothing.scale is None else packed(smoothing.scale)
    v = of.image / scale
    multiplier = smoothed.gradient(of.layout.unpack(v))
    y, z = packed(multiplier), packed(smoothed.nearest(of.layout.unpack(v)))
    typical = (x / units).norm() / x.size**0.5
    moving = of.rows(maximum(abs(x), units * (typical * _NEGLIGIBLE))) / scale
    sizes = abs(v) + moving
    # An answer at 0 has only μy for a size. An outlier may inflate the first μ.
    shift = largest(y) * jnp.minimum(smoothing.width, eps**0.5 * first.width)
    rounding = (sizes + shift) * (_ROUNDING * eps)

    has_slopes = has_forward_derivative(penalty, v)

    def gap_of(v: Vector, rounding: Vector) -> tuple[jax.Array, Vector]:
        p = packed(smoothed.prox(of.layout.unpack(v), jnp.zeros((), dtype)))
        beyond = where(abs(v - p) > rounding, v - p, 0)
        # Values would do too, but one outlier's rounding would swamp their difference.
        rise = (
            (jax.grad(penalty)(p) - y) @ (p - z)
            if has_slopes
            else penalty(p) - penalty(z) - y @ (p - z)
        )
        return jnp.abs(rise) + abs(y) @ abs(beyond), beyond

    gap, beyond = gap_of(where(abs(v - z) > rounding, v, z), rounding)
    sizes += shift * _NEGLIGIBLE
    return Conditions(
        multiplier=multiplier,
        penalty=penalty(z),
        fits=~(abs(v - z) > rounding * _FEW).any(),
        violation=(v - z).norm(),
        gap=gap,
        whole_gap=gap_of(v, v.filled(0))[0],
        work=abs(y) @ (moving + minimum(abs(v), geometric_mean(abs(v)))),
        missed=largest(each(relative, abs(beyond), sizes)),
        outside=certificates.Outside(
            squared=beyond @ beyond / smoothing.width,
            gradient=of.backward(beyond / scale) / smoothing.width,
            parts=of.columns(abs(beyond) / scale) / smoothing.width,
            noise=of.columns(where(abs(beyond) > 0, rounding / scale, 0)) / smoothing.width,
        ),
    )


def of(
    problem: Problem,
    terms: tuple[Term, ...],
    smoothings: tuple[Smoothing, ...],
    x: Vector,
    first: First,
) -> Found:
    units, eps = first.units, problem.eps
    parts = [
        _of_term(problem, *of_term, x, units)
        for of_term in zip(terms, smoothings, first.smoothings, strict=True)
    ]
    value = true_value(problem, terms, x)
    # A constant in the objective makes the value large, but not the terms' part in it.
    error_scale = jnp.minimum(jnp.abs(value), sum(c.work for c in parts))
    # Rounding may explain a small share of the value, or all of one that is itself only rounding.
    rounding_cap = _ROUNDING_CAP * (eps**0.5 * jnp.abs(value) + eps * first.expected_decrease)
    gaps = [jnp.maximum(c.gap, c.whole_gap - rounding_cap) for c in parts]
    residuals = [
        jnp.maximum(relative(len(parts) * gap, error_scale), c.missed)
        for c, gap in zip(parts, gaps, strict=True)
    ]
    # A perfect fit has no relative error, so its entries must be near enough one by one.
    perfect = sum((c.penalty for c in parts), problem.smooth(x) + problem.penalty(x)) == 0
    perfect &= jnp.all(jnp.stack([c.fits for c in parts]))
    return Found(
        value=value,
        error_scale=error_scale,
        residuals=jnp.where(perfect, 0, jnp.stack(residuals)),
        violations=jnp.stack([c.violation for c in parts]),
        multipliers=tuple(c.multiplier for c in parts),
        perfect=perfect,
        infeasible=certificates.is_infeasible(problem, [c.outside for c in parts], x, units),
        unbounded=certificates.is_unbounded(problem, terms, first, x, value),
    )
