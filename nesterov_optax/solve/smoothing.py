"""The first smoothing of each term, in whatever units the problem has.

Each parameter gets a unit from the curvature of f or, lacking that, from the slopes that pull on it.
A term's entry is then measured by how far such units move it. At a width of 1 its envelope is about
as stiff as the rest of the objective.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from nesterov_optax._core.programs import has_forward_derivative
from nesterov_optax._core.vectors import ratio, safe_range
from nesterov_optax.prox.base import Prox
from nesterov_optax.solve import scaling
from nesterov_optax.solve.envelope import Smoothing
from nesterov_optax.solve.layout import Layout
from nesterov_optax.solve.problem import Linear, Problem
from nesterov_optax.solve.terms import Term
from nesterov_optax.solve.vector import Vector, each, minimum, where

PRODUCTS = 8  # they give a row's length to within a factor of about 1.5


class Map(NamedTuple):
    """A term's function at a point, on packed vectors."""

    layout: Layout  # of its output
    image: Vector
    forward: Linear
    backward: Linear

    @staticmethod
    def of(term: Term, layout: Layout, x: Vector) -> "Map":
        output = Layout.of(term.image(layout.unpack(x)))

        def function(x: Vector) -> Vector:
            return output.pack(term.image(layout.unpack(x))).astype(layout.dtype)

        image, transpose = jax.vjp(function, x)
        return Map(output, image, jax.linearize(function, x)[1], lambda y: transpose(y)[0])

    def rows(self, weights: Vector) -> Vector:
        """The length of each row, once the columns are multiplied by `weights`."""
        return _lengths(self.forward, weights, self.image)

    def columns(self, weights: Vector) -> Vector:
        return _lengths(self.backward, weights, jax.eval_shape(self.backward, weights))


def _lengths(product: Linear, weights: Vector, like: Vector) -> Vector:
    def add(index: jax.Array, total: Vector) -> Vector:
        return total + abs(product(weights * weights.random(index)))

    total: Vector = jax.lax.fori_loop(0, PRODUCTS, add, like.filled(0))
    return total / PRODUCTS


def _inverse(v: Vector) -> Vector:
    return each(lambda x: ratio(1.0, x, 0.0), v)


def _slopes(operator: Prox | None, layout: Layout, at: Vector) -> Vector:
    """How steeply a penalty rises, on average over both sides. A constraint gives 0."""
    if operator is None:
        return at.filled(0)
    penalty: Callable[[Vector], jax.Array] = lambda v: operator.value(layout.unpack(v))  # noqa: E731
    point = at.random(0)
    if not has_forward_derivative(penalty, point):
        return at.filled(1) * (penalty(point) / at.size)
    slopes: Vector = (abs(jax.grad(penalty)(point)) + abs(jax.grad(penalty)(-point))) / 2
    return where(slopes < jnp.inf, slopes, 0)


def _reach(operator: Prox, of: Map) -> Vector:
    """How far each entry is from the nearest edge of a constraint, or 0 if there is none."""
    far = of.image.random(0) * safe_range(of.image)[1] ** 0.4

    def to_edge(v: Vector) -> Vector:
        held = of.layout.pack(operator.apply(of.layout.unpack(v), 0.0)).astype(far.dtype)
        return where(abs(held) < abs(v) / 1024, abs(held - of.image), jnp.inf)

    nearest = minimum(to_edge(far), to_edge(-far))
    return where(nearest < jnp.inf, nearest, 0)


class First(NamedTuple):
    smoothings: tuple[Smoothing, ...]
    units: Vector  # of the parameters
    energy: jax.Array  # about how much the objective has to lose
    evaluations: jax.Array


def first(problem: Problem, terms: tuple[Term, ...], x: Vector) -> First:
    point = problem.evaluate(x)
    scale, _, spent = scaling.equilibrate(
        problem, point, scaling.unscaled(problem, x), jnp.ones((), bool)
    )
    maps = [Map.of(term, problem.layout, x) for term in terms]
    pairs = list(zip((term.operator for term in terms), maps, strict=True))

    own_slope = jax.grad(lambda v: problem.penalty(v) + 0 * v.sum())(x.random(0))
    pull = abs(point.gradient) + where(abs(own_slope) < jnp.inf, abs(own_slope), 0)
    pull = sum((of.columns(_slopes(h, of.layout, of.image)) for h, of in pairs), pull)
    newton = where(scale.blank, 0, point.gradient * scale.own)
    energy = newton @ newton + abs(x) @ abs(point.gradient) + jnp.abs(problem.penalty(x))
    for h, of in pairs:
        energy += jnp.abs(h.value(of.layout.unpack(of.image))).astype(energy.dtype)
        energy += _reach(h, of) @ _inverse(of.rows(_inverse(pull)))
    energy = jnp.where((energy > 0) & (energy < jnp.inf), energy, 1)

    stiffness = where(scale.blank, pull * jnp.sqrt(x.size / energy), _inverse(scale.own))
    # What only the constraints hold takes its unit from the rows that it shares with the others.
    for weights in (
        lambda of: _inverse(of.rows(_inverse(stiffness))),
        lambda of: of.image.filled(1),
    ):
        shared = functools.reduce(Vector.__add__, (of.columns(weights(of)) for of in maps))
        stiffness = where(stiffness > 0, stiffness, shared)
    units = where(stiffness > 0, _inverse(stiffness), 1)
    smoothings = tuple(_smoothing(h, of, of.rows(units)) for h, of in pairs)
    return First(smoothings, units, energy, spent + 1 + 6 * PRODUCTS)


def _smoothing(operator: Prox, of: Map, rows: Vector) -> Smoothing:
    image = of.layout.unpack(of.image)
    octaves = where(rows > 0, each(jnp.log2, rows), 0)
    common = ratio(octaves.sum(), where(rows > 0, rows.filled(1), 0).sum(), 0.0)
    multiplier = optax.tree.zeros_like(image)
    if operator.separable(image) is None:
        return Smoothing(None, jnp.exp2(2 * common), multiplier)
    # Rows near the common length take it, since their differences may be noise.
    octaves = where((rows > 0) & (abs(octaves - common) > 1.5), octaves, common)
    scale = each(scaling.times_power_of_two, rows.filled(1), octaves)
    return Smoothing(of.layout.unpack(scale, jnp.minimum), jnp.ones_like(common), multiplier)
