"""Nesterov's smoothing of a term, shifted by its multiplier: the augmented Lagrangian.

Each term is measured in v = A(x)/scale. With multiplier y and smoothing parameter (width) μ,

    z = prox_μh(v + μy),    y⁺ = y + (v − z)/μ,    envelope = h(z) + ⟨y, v − z⟩ + ‖v − z‖²/(2μ).

The envelope is smooth, and its gradient in v is y⁺, which is a subgradient of h at z.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from nesterov_optax._core.programs import Program, has_forward_derivative
from nesterov_optax._core.trees import Tree, precision, scalar_dtype
from nesterov_optax._core.vectors import combine, dot
from nesterov_optax.prox.base import Prox
from nesterov_optax.solve.core.problem import Problem
from nesterov_optax.solve.core.vector import Vector
from nesterov_optax.solve.terms.term import Term


class Smoothing(NamedTuple):
    scale: Tree  # powers of two, one for each entry, or None if the entries share a scale of 1
    width: jax.Array  # μ
    multiplier: Tree  # y


class Smoothed(NamedTuple):
    """An operator with its smoothing."""

    operator: Prox
    smoothing: Smoothing

    def scaled(self, image: Tree) -> Tree:
        """Divides by the scale. That also takes a multiplier back to the user's units."""
        scale = self.smoothing.scale
        return image if scale is None else jax.tree.map(_quotient, image, scale)

    def penalty(self, v: Tree) -> jax.Array:
        scale = self.smoothing.scale
        return self.operator.value(v if scale is None else jax.tree.map(_product, v, scale))

    def prox(self, v: Tree, step: jax.Array) -> Tree:
        scale = self.smoothing.scale
        scale = jax.tree.map(lambda _: 1.0, v) if scale is None else scale
        return self.operator.apply_scaled(v, step.astype(scalar_dtype(v)), scale)

    def shifted(self, v: Tree) -> Tree:
        return combine((1, v), (self.smoothing.width, self.smoothing.multiplier))

    def nearest(self, v: Tree) -> Tree:
        """z."""
        return self.prox(self.shifted(v), self.smoothing.width)

    def gradient(self, v: Tree) -> Tree:
        """y⁺."""
        width, w = self.smoothing.width, self.shifted(v)
        rough = combine((1 / width, optax.tree.sub(w, self.prox(w, width))))
        fixed = jax.lax.stop_gradient((self, w, rough))
        return optax.tree.add(rough, _lost_to_rounding(*fixed))


def _product(x: jax.Array, scale: jax.Array) -> jax.Array:
    return x * scale.astype(x.dtype)


def _quotient(x: jax.Array, scale: jax.Array) -> jax.Array:
    return x * (1 / scale).astype(x.dtype)


def _lost_to_rounding(term: Smoothed, w: Tree, rough: Tree) -> Tree:
    """Far from a kink, (w − z)/μ is mostly the rounding of z. The prox's derivative has none."""
    width = term.smoothing.width
    if not has_forward_derivative(lambda w: term.prox(w, width), w):
        return optax.tree.zeros_like(w)
    lost = jax.jvp(term.prox, (w, width), (combine((-1, rough)), -jnp.ones_like(width)))[1]
    # JAX's derivative of a user's operator may be wrong, as that of a bisection is.
    plausible = 16 * precision(w) / width
    return jax.tree.map(lambda e, w: jnp.where(abs(e) <= plausible * abs(w), e, 0), lost, w)


def _envelope(v: Tree, term: Smoothed) -> jax.Array:
    z, (_, width, multiplier) = term.nearest(v), term.smoothing
    gap = optax.tree.sub(v, z)
    return term.penalty(z) + dot(gap, combine((1, multiplier), (0.5 / width, gap)))


envelope = jax.custom_jvp(_envelope)


def _envelope_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """In v it is y⁺, which spares the Hessian a second derivative of the prox."""
    v, term = primals
    dv, changes = jax.tree.map(_dense, primals, tangents)
    slope = dot(term.gradient(v), dv)
    if not all(isinstance(t, SymbolicZero) for t in jax.tree.leaves(tangents[1])):
        slope += jax.jvp(lambda term: _envelope(v, term), (term,), (changes,))[1]
    return envelope(v, term), slope


def _dense(primal: Any, tangent: Any) -> Any:
    return zero_from_primal(primal) if isinstance(tangent, SymbolicZero) else tangent


envelope.defjvp(_envelope_jvp, symbolic_zeros=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Augmented:
    """f plus the terms' envelopes. It stands in for f's program."""

    objective: Program
    terms: tuple[Term, ...]
    smoothings: tuple[Smoothing, ...]
    most_curved: bool = dataclasses.field(default=False, metadata={"static": True})

    def __call__(self, params: Tree) -> tuple[jax.Array, Any]:
        value, aux = self.objective(params)
        for term, smoothing in zip(self.terms, self.smoothings, strict=True):
            smoothed = Smoothed(term.operator, smoothing)
            v = smoothed.scaled(term.image(params))
            part = dot(v, v) / (2 * smoothing.width) if self.most_curved else envelope(v, smoothed)
            value += part.astype(value.dtype)
        return value, aux

    def examples(self) -> list[Any]:
        return self.objective.examples()


def augmented(
    problem: Problem, terms: tuple[Term, ...], smoothings: tuple[Smoothing, ...]
) -> Problem:
    objective: Any = Augmented(problem.objective, terms, smoothings)
    return dataclasses.replace(problem, objective=objective)


def true_value(problem: Problem, terms: tuple[Term, ...], x: Vector) -> jax.Array:
    """The objective without smoothing. A constraint counts as 0."""
    params = problem.layout.unpack(x)
    penalties = (term.operator.value(term.image(params)).astype(x.dtype) for term in terms)
    return sum(penalties, problem.smooth(x) + problem.penalty(x))


def subproblem(
    problem: Problem, terms: tuple[Term, ...], smoothings: tuple[Smoothing, ...]
) -> Problem:
    """Scaled as if each envelope were as curved as it can be, since that changes at every step."""
    bound = Augmented(problem.objective, terms, smoothings, most_curved=True)
    return dataclasses.replace(augmented(problem, terms, smoothings), bound=bound)
