"""How far a point and its multipliers are from the optimality conditions of the terms.

A minimizer x of the augmented Lagrangian has met the condition on the gradients. What is left is
that each v = A(x) is the z at which its multiplier y is a subgradient. With p the point of h's domain
nearest to v,

    gap = Σ |h(p) − h(z) − ⟨y, p − z⟩| + ⟨|y|, |v − p|⟩

bounds the error of the objective, and |v − p| is what a constraint is missed by.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from nesterov_optax._core.trees import Tree
from nesterov_optax._core.vectors import largest
from nesterov_optax.solve.envelope import Smoothed, Smoothing
from nesterov_optax.solve.problem import Problem
from nesterov_optax.solve.smoothing import PRODUCTS, Map
from nesterov_optax.solve.stopping import relative
from nesterov_optax.solve.terms import Term
from nesterov_optax.solve.vector import Vector, each, maximum, where

EVALUATIONS = 2 + PRODUCTS  # a product with a term counts as half of one
_ROUNDING = 2  # eps, of the sizes that an entry is summed from
_NEGLIGIBLE = 1e-3  # of a typical entry: a smaller one is not its own yardstick


class Found(NamedTuple):
    value: jax.Array  # of the whole objective
    yardstick: jax.Array  # of its errors
    residuals: jax.Array  # each term's gap and what it is missed by, both relative
    violations: jax.Array  # each term's ‖v − z‖
    multipliers: tuple[Tree, ...]
    infeasible: jax.Array


class Conditions(NamedTuple):
    """Those of one term, in its scaled units."""

    multiplier: Tree
    penalty: jax.Array  # h(v)
    violation: jax.Array  # ‖v − z‖
    gap: jax.Array
    work: jax.Array  # ⟨|y|, the sizes of v⟩: how much of the objective the term accounts for
    missed: jax.Array  # the most that an entry is outside the domain by, relative to its size
    outside: jax.Array  # ‖v − p‖²
    pull: Vector  # the gradient of half of that
    noise: Vector  # its rounding


def _of_term(
    problem: Problem, term: Term, smoothing: Smoothing, x: Vector, units: Vector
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
    sizes = abs(v) + of.rows(maximum(abs(x), units * (typical * _NEGLIGIBLE))) / scale
    shift = largest(y) * smoothing.width
    rounding = (sizes + shift) * (_ROUNDING * eps)

    # What rounding explains is no violation.
    seen = where(abs(v - z) > rounding, v, z)
    p = packed(smoothed.prox(of.layout.unpack(seen), jnp.zeros((), dtype)))
    beyond = where(abs(seen - p) > rounding, seen - p, 0)
    sizes += shift * _NEGLIGIBLE
    rise = penalty(p) - penalty(z)
    return Conditions(
        multiplier=multiplier,
        penalty=penalty(v),
        violation=(v - z).norm(),
        gap=jnp.abs(rise - y @ (p - z)) + abs(y) @ abs(beyond),
        work=abs(y) @ sizes,
        missed=largest(each(relative, abs(beyond), sizes)),
        outside=beyond @ beyond / smoothing.width,
        pull=of.backward(beyond / scale) / smoothing.width,
        noise=of.columns(where(abs(beyond) > 0, rounding / scale, 0)) / smoothing.width,
    )


def of(
    problem: Problem,
    terms: tuple[Term, ...],
    smoothings: tuple[Smoothing, ...],
    x: Vector,
    units: Vector,
) -> Found:
    parts = [_of_term(problem, *pair, x, units) for pair in zip(terms, smoothings, strict=True)]
    value = problem.smooth(x) + problem.penalty(x) + sum(c.penalty for c in parts)
    # A constant in the objective makes the value large, but not the terms' work.
    yardstick = jnp.minimum(jnp.abs(value), sum(c.work for c in parts))
    residuals = [jnp.maximum(relative(len(parts) * c.gap, yardstick), c.missed) for c in parts]
    return Found(
        value=value,
        yardstick=yardstick,
        residuals=jnp.stack(residuals),
        violations=jnp.stack([c.violation for c in parts]),
        multipliers=tuple(c.multiplier for c in parts),
        infeasible=_is_infeasible(problem, parts, x, units),
    )


def _is_infeasible(
    problem: Problem, conditions: list[Conditions], x: Vector, units: Vector
) -> jax.Array:
    """Farkas's lemma: a feasible point is at least ‖v − p‖²/‖its gradient‖ away."""
    d = problem.tie(units)
    outside = sum(c.outside for c in conditions)
    pull = sum((c.pull for c in conditions), x.filled(0)) * d
    noise = (sum((c.noise for c in conditions), x.filled(0)) * d).norm()
    u, size = x / d, (x / d).norm()
    # A step as long as the point shows which entries the domain of `prox` holds.
    step = relative(jnp.where(size > 0, size, 1), pull.norm())
    free = jnp.where(step < jnp.inf, (u - problem.prox(u - pull * step, 0.0, d)).norm() / step, 0)
    needed = free * (size + relative(outside, pull.norm()) * (pull.norm() > 0).astype(size.dtype))
    stationary = (needed < outside * problem.eps**0.5) | ((free <= 4 * noise) & (needed < outside))
    return (outside > 0) & (stationary | (free == 0))
