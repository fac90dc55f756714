"""f and h as the solver sees them: on packed vectors, and in the units of a given scale."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from nesterov_optax._core.arguments import CACHED_PROGRAMS
from nesterov_optax._core.programs import Program, has_forward_derivative, programs_in
from nesterov_optax._core.trees import Scalar, Tree, epsilon
from nesterov_optax._core.vectors import ratio
from nesterov_optax.prox.base import Prox, Separable
from nesterov_optax.prox.entrywise import apply_separable, separable_terms
from nesterov_optax.prox.groups import of_entries
from nesterov_optax.solve.core.layout import Layout
from nesterov_optax.solve.core.vector import Vector, each

_BATCH_NUMBERS = 2**22  # in one array of a batch of products, unless the data are larger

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
    bound: Any = None  # an objective that is at least as curved, if that is to set the scale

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
            return differences(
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

    def stiffest(self) -> "Problem":
        """The problem whose curvature sets the scale."""
        return self if self.bound is None else Problem(self.layout, self.bound, self.operator)

    @property
    def batch_limit(self) -> int:
        """The products with the Hessian that may be made at once."""
        footprints = [program.footprint() for program in programs_in(self.objective)]
        room = max(_BATCH_NUMBERS, *(f.data for f in footprints))
        return max(room // max(f.derived for f in footprints), 1) if self._has_hessian else 1

    def restricted(self, like: Vector, slots: jax.Array) -> "Problem":
        """With h on the entries in `slots` alone, where one that is out of range stays at 0."""
        assert self.operator is not None

        def gathered(blocks: Any) -> Any:
            if blocks[0] is None:
                return None
            whole = (like.filled(0) + Vector(tuple(blocks))).flat
            return whole.at[slots].get(mode="fill", fill_value=0)

        groups, forms = None, self._separable
        if forms is None:
            params = self.layout.unpack(like)
            forms, labels, strengths = zip(*self.operator.grouped(params), strict=True)
            forms = self._packed_forms(list(forms), like)
            # Labels that are unique within a leaf become unique among all.
            starts = np.cumsum([0, *(leaf.size for leaf in jax.tree.leaves(params))]).tolist()
            labels = tuple(label + start + 1 for label, start in zip(labels, starts, strict=False))
            labels, strengths = (gathered(self.layout.pack(x).blocks) for x in (labels, strengths))
            groups = of_entries(labels, strengths)
        h = Separable(*map(gathered, zip(*forms, strict=True)))
        layout = Layout.of(jnp.zeros(slots.shape, like.dtype))
        return Problem(
            layout, self.objective, _Packed((h,)) if groups is None else _Both(h, groups)
        )

    @property
    def is_entrywise(self) -> bool:
        return self.operator is None or self._separable is not None

    @property
    def has_users_prox(self) -> bool:
        return bool(programs_in(self.operator))

    @property
    def is_curved(self) -> bool:
        """Whether h may bend among several entries, which then may also have to share a scale."""
        if self.operator is None or self._separable is not None:
            return False
        return not (self.layout.is_real and self.operator.is_polyhedral())

    @property
    def is_polyhedral(self) -> bool:
        return not self.is_curved and self.ridge is None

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
        return dataclasses.replace(self, operator=_Packed(self._packed_forms(forms, example)))

    def _packed_forms(self, forms: list[Separable], example: Vector) -> tuple[Separable, ...]:
        layout, params = self.layout, self.layout.unpack(example)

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
        return tuple(map(Separable, *fields))

    @property
    def _has_hessian(self) -> bool:
        return _has_hessian(_ByStructure(jax.tree.structure(self.objective), [self.objective]))

    @functools.cached_property
    def has_prox_jacobian(self) -> bool:
        operator = self.operator
        if operator is None or not self.has_users_prox:
            return True
        return has_forward_derivative(
            lambda x: operator.apply(x, 1.0),
            self.layout.structure.unflatten(self.objective.examples()),
        )


class _Packed(Prox):
    blocks: tuple[Separable, ...]


class _Both(Prox):
    """Shrinking a group keeps its entries' signs and zeros, so the two operators compose."""

    entrywise: Separable
    groups: Prox

    def apply_scaled(self, u: Tree, step: jax.Array, scale: Tree) -> Tree:
        return self.groups.apply_scaled(
            apply_separable(self.entrywise, u, step, scale), step, scale
        )


@dataclasses.dataclass(frozen=True)
class _ByStructure:
    structure: Any
    objective: list[Any] = dataclasses.field(compare=False)  # emptied, so that no cache keeps it


@functools.lru_cache(maxsize=CACHED_PROGRAMS)
def _has_hessian(key: _ByStructure) -> bool:
    objective = key.objective.pop()
    return has_forward_derivative(jax.grad(lambda x: objective(x)[0]), objective.examples())


def guarded(hessian: Linear) -> Linear:
    """An entry that stays put may have no second derivative, as x^1.5 has none at 0."""
    return lambda v: each(lambda v, y: jnp.where((v == 0) & jnp.isnan(y), 0, y), v, hessian(v))


def differences(function: Linear, at: Vector, share: float) -> Linear:
    """The derivative by central differences, for a function that JAX cannot differentiate."""

    size = at.norm()

    def product(v: Vector) -> Vector:
        length = ratio(share * jnp.where(size > 0, size, 1), v.norm(), 1.0)
        return (function(at + v * length) - function(at - v * length)) / (2 * length)

    return product
