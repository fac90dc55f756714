"""f and h as the solver sees them: on packed vectors, and in the units of a given scale."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from nesterov_optax._core.programs import Program, has_forward_derivative
from nesterov_optax._core.trees import Scalar, Tree, epsilon
from nesterov_optax._core.vectors import ratio
from nesterov_optax.prox.base import Prox, Separable
from nesterov_optax.prox.entrywise import (
    apply_separable,
    bends_at_zero,
    separable_slacks,
    separable_terms,
)
from nesterov_optax.solve.layout import Layout
from nesterov_optax.solve.vector import Vector, each, where

Linear: TypeAlias = Callable[[Vector], Vector]


class Point(NamedTuple):
    """In the user's units."""

    x: Vector
    value: jax.Array  # f + h, or infinity where it or the gradient is NaN or infinite
    smooth: jax.Array  # f
    gradient: Vector  # of f


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """A pytree whose leaves are all the numbers of f and h."""

    layout: Layout
    objective: Program  # from the parameters to the value and the auxiliary output
    operator: Prox | None

    @property
    def eps(self) -> float:
        return epsilon(self.layout.dtype)

    @property
    def hessian_eps(self) -> float:
        return self.eps if self._has_hessian else float(self.eps ** (2 / 3))

    def smooth(self, x: Vector) -> jax.Array:
        """f."""
        return jnp.asarray(self.objective(self.layout.unpack(x))[0], self.layout.dtype)

    def penalty(self, x: Vector) -> Scalar:
        """h."""
        if self.operator is None:
            return 0.0
        if self._separable is None:
            return self.operator.value(self._unpacked(x))
        terms = map(separable_terms, self._separable, x.blocks)
        return sum((jnp.sum(term) for of_block in terms for term in of_block), 0.0)

    def evaluate(self, x: Vector) -> Point:
        smooth, gradient = jax.value_and_grad(self.smooth)(x)
        value = smooth + self.penalty(x)
        usable = ~jnp.isnan(value) & ~(~each(jnp.isfinite, gradient)).any()
        return Point(x, jnp.where(usable, value, jnp.inf), smooth, gradient)

    def hessian(self, x: Vector, scale: Vector) -> Linear:
        """Of f, in u = x/scale."""
        gradient = jax.grad(self.smooth)
        if not self._has_hessian:
            return _differences(
                lambda u: gradient(u * scale) * scale, x / scale, self.eps ** (1 / 3)
            )
        in_x = jax.linearize(gradient, x)[1]
        return lambda v: in_x(v * scale) * scale

    def prox(self, u: Vector, step: Scalar, scale: Vector) -> Vector:
        """Of u ↦ h(scale·u), for a `scale` from `tie`."""
        if self.operator is None:
            return u
        step = jnp.asarray(step, self.layout.dtype)
        if self._separable is not None:
            return each(apply_separable, Vector(self._separable), u, step, scale)
        moved = self.operator.apply_scaled(self._unpacked(u), step, self._unpacked_scale(scale))
        return self._packed(moved)

    def prox_jacobian(self, z: Vector, scale: Vector, step: Scalar = 1.0) -> Linear:
        """D. It is symmetric, and is 0 where h holds the prox's output still."""
        apply = functools.partial(self.prox, step=step, scale=scale)
        if self._has_prox_jacobian:
            return jax.linearize(apply, z)[1]
        return _differences(apply, z, self.eps**0.5)

    def subgradient(
        self, z: Vector, step: Scalar, p: Vector, gradient: Vector, scale: Vector, of_pinned: Vector
    ) -> Vector:
        """g + s where the prox is free, with s the subgradient of h at p = prox(z), all in u."""
        if self.operator is None:
            return gradient
        free, rough = self.prox_jacobian(z, scale, step), gradient + (z - p) / step
        pinned = of_pinned - free(of_pinned)
        if not self._has_prox_jacobian:
            return free(rough) + pinned
        # z − p carries the rounding of p, which would swamp the slope where curvature is low. The
        # prox's derivative in its step is −Ds, and carries none.
        one = jnp.ones((), self.layout.dtype)
        apply = functools.partial(self.prox, scale=scale)
        along: Vector = jax.jvp(apply, (z, one * step), (gradient, -one))[1]
        if self.is_curved:
            # JAX's derivative of a user's operator may be wrong, as that of a bisection is.
            rough, rounding = free(rough), 16 * self.eps * (abs(z) / step + abs(gradient)).norm()
            along = where(abs(along - rough) <= rounding, along, rough)
        return along + pinned

    def first_kink(self, u: Vector, step: Vector, scale: Vector) -> jax.Array:
        """The least positive share of `step` that goes just past a zero, a bound or a tie."""
        if self.operator is None or self.is_curved:
            return jnp.full((), jnp.inf, self.layout.dtype)

        operator, forms = self.operator, self._separable

        def slacks(u: Vector) -> list[jax.Array]:
            if forms is None:
                return operator.slacks(self._unpacked(u * scale))
            return jax.tree.leaves(each(separable_slacks, Vector(forms), u, scale))

        first = jnp.full((), jnp.inf, self.layout.dtype)
        for slack, rate in zip(*jax.jvp(slacks, (u,), (step,)), strict=True):
            share = (-slack / rate).astype(first.dtype)
            first = jnp.minimum(first, jnp.min(share, where=share > 0, initial=jnp.inf))
        return first * (1 + 16 * self.eps)

    def within_orthant(self, z: Vector, step: Scalar, side: Vector, scale: Vector) -> Vector:
        """Puts 0 for an entry that the lasso's prox would leave on the other side from `side`."""
        if self._separable is None or self._separable[0].l1 is None:
            return z

        def of_block(h: Separable, z: jax.Array, side: jax.Array, d: jax.Array) -> jax.Array:
            sign, slope = jnp.sign(side), h.l1
            if h.l1_below is not None:
                above = jnp.where(side == 0, h.l1 == 0, side > 0)  # a flat side has no slope
                sign = jnp.where(above, 1, -jnp.ones_like(z))
                slope = jnp.where(above, h.l1, h.l1_below)
            return jnp.where(bends_at_zero(h) & (z * sign < step * (d * slope)), 0, z)

        return each(of_block, Vector(self._separable), z, side, scale)

    @property
    def is_curved(self) -> bool:
        """Whether h may bend among several entries, which then may also have to share a scale."""
        if self.operator is None or self._separable is not None:
            return False
        return not (self.layout.is_real and self.operator.is_polyhedral())

    def tie(self, scale: Vector) -> Vector:
        if self.operator is None or not self.is_curved:
            return scale
        return self._packed(self.operator.tie(self._unpacked_scale(scale)))

    @property
    def ridge(self) -> Vector | None:
        """The curvature of h, where that is the same everywhere and not 0."""
        if self._separable is None or self._separable[0].l2 is None:
            return None
        return Vector(tuple(h.l2 for h in self._separable))

    @property
    def _acts_on_blocks(self) -> bool:
        return self.operator is not None and self.layout.is_real and self.operator.ignores_layout()

    def _unpacked(self, vector: Vector) -> Tree:
        return vector if self._acts_on_blocks else self.layout.unpack(vector)

    def _unpacked_scale(self, scale: Vector) -> Tree:
        return scale if self._acts_on_blocks else self.layout.unpack(scale, jnp.minimum)

    def _packed(self, tree: Tree) -> Vector:
        return tree if self._acts_on_blocks else self.layout.pack(tree)

    @property
    def _separable(self) -> tuple[Separable, ...] | None:
        return self.operator.blocks if isinstance(self.operator, _Packed) else None

    def prepared(self, example: Vector) -> "Problem":
        """Packs the numbers of a separable h, so that one pass applies it to all leaves."""
        layout, params = self.layout, self.layout.unpack(example)
        forms = None if self.operator is None else self.operator.separable(params)
        if forms is None or not layout.is_real:
            return self

        def packed(numbers: tuple[Any, ...], default: float) -> tuple[Any, ...]:
            if all(x is numbers[0] for x in numbers) and np.ndim(numbers[0]) == 0:
                common = None if numbers[0] is None else jnp.asarray(numbers[0], layout.dtype)
                return (common,) * len(example.blocks)
            leaves = [
                jnp.zeros_like(leaf) + jnp.asarray(default if x is None else x, leaf.dtype)
                for x, leaf in zip(numbers, jax.tree.leaves(params), strict=True)
            ]
            return layout.pack(leaves).blocks

        if any(h.l1_below is not None for h in forms):
            forms = [h._replace(l1_below=h.l1) if h.l1_below is None else h for h in forms]
        fields = map(packed, zip(*forms, strict=True), Separable(0.0, 0.0, -np.inf, np.inf, 0.0))
        return dataclasses.replace(self, operator=_Packed(tuple(map(Separable, *fields))))

    @functools.cached_property
    def _has_hessian(self) -> bool:
        return has_forward_derivative(
            jax.grad(lambda x: self.objective(x)[0]), self.objective.examples()
        )

    @functools.cached_property
    def _has_prox_jacobian(self) -> bool:
        operator = self.operator
        if operator is None or not self.is_curved:
            return True
        return has_forward_derivative(
            lambda x: operator.apply(x, 1.0),
            self.layout.structure.unflatten(self.objective.examples()),
        )


class _Packed(Prox):
    blocks: tuple[Separable, ...]


def guarded(hessian: Linear) -> Linear:
    """An entry that stays put may have no second derivative, as x^1.5 has none at 0."""
    return lambda v: each(lambda v, y: jnp.where((v == 0) & jnp.isnan(y), 0, y), v, hessian(v))


def _differences(function: Linear, at: Vector, share: float) -> Linear:
    """The derivative by central differences, for a function that JAX cannot differentiate."""

    size = at.norm()

    def product(v: Vector) -> Vector:
        length = ratio(share * jnp.where(size > 0, size, 1), v.norm(), 1.0)
        return (function(at + v * length) - function(at - v * length)) / (2 * length)

    return product
