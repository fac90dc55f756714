"""The first smoothing of each term, in whatever units the problem has.

Each parameter gets a unit from the curvature of f or, lacking that, from the slopes acting on it.
A term's entry is then measured by how far such units move it. At a width of 1 its envelope is about
as curved as the rest of the objective.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from nesterov_optax._core.programs import has_forward_derivative
from nesterov_optax._core.trees import Scalar
from nesterov_optax._core.vectors import ratio, safe_range
from nesterov_optax.prox.base import Prox
from nesterov_optax.solve.core import scaling
from nesterov_optax.solve.core.layout import Layout
from nesterov_optax.solve.core.problem import Linear, Problem
from nesterov_optax.solve.core.vector import Vector, each, minimum, where
from nesterov_optax.solve.terms.envelope import Smoothing, true_value
from nesterov_optax.solve.terms.term import Term

PRODUCTS = 8  # they give a row's length to within a factor of about 1.5
_ALIKE = 3  # the factor within which two such lengths may be equal


class Map(NamedTuple):
    """A term's function at a point, on packed vectors."""

    operator: Prox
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
        return Map(
            term.operator, output, image, jax.linearize(function, x)[1], lambda y: transpose(y)[0]
        )

    def penalty(self, image: Vector) -> jax.Array:
        return self.operator.value(self.layout.unpack(image)).astype(image.dtype)

    def projected(self, image: Vector) -> Vector:
        """The nearest point of the operator's domain."""
        nearest = self.operator.apply(self.layout.unpack(image), 0.0)
        return self.layout.pack(nearest).astype(image.dtype)

    def beyond(self, image: Vector) -> Vector:
        return abs(image - self.projected(image))

    def rows(self, weights: Vector) -> Vector:
        """The length of each row, once the columns are multiplied by `weights`."""
        return scaling.row_lengths(self.forward, weights, self.image, PRODUCTS)

    def columns(self, weights: Vector) -> Vector:
        like = jax.eval_shape(self.backward, weights)
        return scaling.row_lengths(self.backward, weights, like, PRODUCTS)


def _inverse(v: Vector) -> Vector:
    return each(lambda x: ratio(1.0, x, 0.0), v)


def _slopes(penalty: Callable[[Vector], Scalar], like: Vector) -> Vector:
    """How steeply a penalty rises, on average over both sides. A constraint gives 0."""

    def value(v: Vector) -> jax.Array:
        return jnp.asarray(penalty(v), like.dtype)

    point = like.random(0)
    if not has_forward_derivative(value, point):
        return like.filled(1) * (value(point) / like.size)
    slopes: Vector = (abs(jax.grad(value)(point)) + abs(jax.grad(value)(-point))) / 2
    return where(slopes < jnp.inf, slopes, 0)


def _reach(of: Map) -> Vector:
    """How far each entry is from the nearest edge of a constraint, or 0 if there is none."""
    far = of.image.random(0) * safe_range(of.image)[1] ** 0.4

    def to_edge(v: Vector) -> Vector:
        held = of.projected(v)
        return where(abs(held) < abs(v) / 1024, abs(held - of.image), jnp.inf)

    nearest = minimum(to_edge(far), to_edge(-far))
    return where(nearest < jnp.inf, nearest, 0)


class First(NamedTuple):
    smoothings: tuple[Smoothing, ...]
    start: Vector
    value: jax.Array  # of the objective there
    units: Vector  # of the parameters
    curved: Vector  # those in which f has curvature there
    expected_decrease: jax.Array  # of the objective, roughly
    evaluations: jax.Array


def first(problem: Problem, terms: tuple[Term, ...], x: Vector) -> First:
    smooth = dataclasses.replace(problem, operator=None) if problem.is_curved else problem
    point = problem.evaluate(x)
    scale, spent = scaling.equilibrate(smooth, point, scaling.guessed(smooth, x.filled(1)), True)
    maps = [Map.of(term, problem.layout, x) for term in terms]

    total_slope = abs(point.gradient) + _slopes(problem.penalty, x)
    for of in maps:
        total_slope += of.columns(_slopes(of.penalty, of.image))
    newton = where(scale.uncurved, 0, point.gradient * scale.own)
    expected_decrease = newton @ newton + abs(x) @ abs(point.gradient) + jnp.abs(problem.penalty(x))
    for of in maps:
        slopes = _inverse(of.rows(_inverse(total_slope)))
        expected_decrease += jnp.abs(of.penalty(of.image)) + _reach(of) @ slopes
    expected_decrease = jnp.where(
        (expected_decrease > 0) & (expected_decrease < jnp.inf), expected_decrease, 1
    )

    inverse_units = where(
        scale.uncurved, total_slope * jnp.sqrt(x.size / expected_decrease), _inverse(scale.own)
    )
    # What only constraints hold takes its unit from the rows that it shares with the others.
    shared = alone = x.filled(0)
    for of in maps:
        shared += of.columns(_inverse(of.rows(_inverse(inverse_units))))
        alone += of.columns(of.image.filled(1))
    inverse_units = where(inverse_units > 0, inverse_units, where(shared > 0, shared, alone))
    units = where(inverse_units > 0, _inverse(inverse_units), 1)
    smoothings = tuple(_smoothing(of, of.rows(units)) for of in maps)
    value = true_value(problem, terms, x)
    return First(
        smoothings, x, value, units, ~scale.uncurved, expected_decrease, spent + 2 + 3 * PRODUCTS
    )


def geometric_mean(v: Vector) -> jax.Array:
    """Of the positive entries, or 1 if there are none."""
    octaves, counted = where(v > 0, each(jnp.log2, v), 0), where(v > 0, v.filled(1), 0)
    return jnp.exp2(ratio(octaves.sum(), counted.sum(), 0.0))


def _smoothing(of: Map, rows: Vector) -> Smoothing:
    image, common = of.layout.unpack(of.image), geometric_mean(rows)
    multiplier = optax.tree.zeros_like(image)
    if of.operator.separable(image) is None:
        return Smoothing(None, common * common, multiplier)
    # Rows near the common length take it, since their differences may be noise.
    apart = (rows > common * _ALIKE) | ((rows < common / _ALIKE) & (rows > 0))
    scale = each(scaling.power_of_two, where(apart, rows, common))
    return Smoothing(of.layout.unpack(scale, jnp.minimum), jnp.ones_like(common), multiplier)
