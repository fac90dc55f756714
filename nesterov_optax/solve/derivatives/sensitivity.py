"""Derivatives of the terms' multipliers, from their fixed point y = y⁺(x(y), y).

Measured in y·√μ, the Jacobian of that map is symmetric, with eigenvalues from 0 to 1. Those at 1
belong to multipliers that are not unique.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from nesterov_optax._core.trees import Tree
from nesterov_optax._core.vectors import combine, largest
from nesterov_optax.solve.core import krylov
from nesterov_optax.solve.core.layout import Layout
from nesterov_optax.solve.core.problem import Linear, Problem
from nesterov_optax.solve.core.scaling import Scale
from nesterov_optax.solve.core.vector import Vector, each
from nesterov_optax.solve.derivatives import implicit
from nesterov_optax.solve.diagnosis.failure import refusing_derivative
from nesterov_optax.solve.terms.envelope import Smoothed, Smoothing, augmented
from nesterov_optax.solve.terms.term import Term

_MAX_ITERATIONS = 500  # each is a Newton system; a narrow width leaves few distinct eigenvalues
_DOUBT = 4  # times an entry's violation and rounding: how far it may be from where it belongs
_JUMP = 0.05  # in the prox's Jacobian over that distance: more is a kink


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Saddle:
    """A solution with its multipliers. Only `problem` and `terms` are differentiated."""

    problem: Problem
    terms: tuple[Term, ...]
    x: Vector
    scale: Scale
    smoothings: tuple[Smoothing, ...]
    throw: bool = dataclasses.field(metadata={"static": True})


@jax.custom_jvp
def settled(at: Saddle) -> tuple[Smoothing, ...]:
    """Returns the smoothings, with the derivatives of their multipliers."""
    return at.smoothings


@jax.custom_jvp
def held(at: Saddle) -> tuple[Smoothing, ...]:
    """Returns the smoothings. By the envelope theorem, the value does not see them move."""
    return at.smoothings


@held.defjvp
def _held_jvp(primals: Any, tangents: Any) -> Any:
    smoothings = settled(*primals)  # so that higher derivatives see them move
    return smoothings, optax.tree.zeros_like(smoothings)


@settled.defjvp
def _settled_jvp(primals: Any, tangents: Any) -> Any:
    (at,), (change,) = primals, tangents
    smoothings = settled(at)
    layout = Layout.of([s.multiplier for s in smoothings])
    roots = [jnp.sqrt(s.width) for s in at.smoothings]

    def packed(multipliers: list[Tree]) -> Vector:
        return layout.pack([combine(pair) for pair in zip(roots, multipliers, strict=True)])

    def unpacked(q: Vector, like: tuple[Smoothing, ...]) -> tuple[Smoothing, ...]:
        parts = zip(like, roots, layout.unpack(q), strict=True)
        return tuple(s._replace(multiplier=combine((1 / root, y))) for s, root, y in parts)

    def stepped(problem: Problem, terms: tuple[Term, ...], q: Vector) -> Vector:
        now = unpacked(q, at.smoothings)
        x = implicit.solution(augmented(problem, terms, now), at.x, at.scale)
        images = [term.image(problem.layout.unpack(x)) for term in terms]
        smoothed = [Smoothed(term.operator, s) for term, s in zip(terms, now, strict=True)]
        return packed([h.gradient(h.scaled(v)) for h, v in zip(smoothed, images, strict=True)])

    q = packed([s.multiplier for s in smoothings])
    push = jax.jvp(
        functools.partial(stepped, q=q),
        (at.problem, at.terms),
        (change.problem, change.terms),
    )[1]
    jacobian = jax.linearize(lambda q: stepped(at.problem, at.terms, q), q)[1]
    clear = _is_clear_of_kinks(jax.lax.stop_gradient(at))
    move = jax.lax.custom_linear_solve(
        lambda v: v - jacobian(v),
        push,
        solve=lambda matrix, r: _solved(matrix, r, clear, at.problem.eps, at.throw),
        symmetric=True,
    )
    return smoothings, unpacked(move, optax.tree.zeros_like(smoothings))


def _solved(matrix: Linear, r: Vector, clear: jax.Array, eps: float, throw: bool) -> Vector:
    """Solves for a random target too, which has no solution unless the multipliers are unique."""

    def solve(target: Vector) -> tuple[Vector, jax.Array]:
        accuracy = krylov.Accuracy(eps ** (2 / 3) * target.norm())
        found = krylov.solve(matrix, target, accuracy, _MAX_ITERATIONS, (eps, eps))
        return found.solution, found.ended(krylov.Outcome.SOLVED) & (
            found.least_curvature > eps ** (1 / 3)
        )

    targets = jax.tree.map(lambda *both: jnp.stack(both), r, r.random(0))
    solutions, solved = jax.lax.map(solve, targets)
    # A derivative that nobody asked for arrives as zeros.
    sound = (clear & jnp.all(solved)) | ~(abs(r) > 0).any()
    sound = refusing_derivative(sound) if throw else sound
    return each(lambda both: jnp.where(sound, both[0], jnp.nan), solutions)


def _is_clear_of_kinks(at: Saddle) -> jax.Array:
    """Whether the solve has left no doubt about which entries of the terms sit on a kink."""
    params, clear = at.problem.layout.unpack(at.x), jnp.ones((), bool)
    for term, smoothing in zip(at.terms, at.smoothings, strict=True):
        h = Smoothed(term.operator, smoothing)
        v = h.scaled(term.image(params))
        layout, w = Layout.of(v), h.shifted(v)
        doubt = largest(optax.tree.sub(v, h.nearest(v))) + at.problem.eps * largest(w)
        noise = layout.unpack(layout.pack(v).random(0))
        one, other = (
            jax.jvp(
                lambda w, h=h: h.prox(w, h.smoothing.width),
                (combine((1, w), (side * doubt, noise)),),
                (noise,),
            )[1]
            for side in (_DOUBT, -_DOUBT)
        )
        clear &= largest(optax.tree.sub(one, other)) < _JUMP
    return clear
