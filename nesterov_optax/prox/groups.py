"""Penalties on groups of entries."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from nesterov_optax._core.hyperparameters import NONNEGATIVE, is_traced, numbers
from nesterov_optax._core.trees import Scalar, Tree, scalar_dtype
from nesterov_optax._core.vectors import ratio, root, squared
from nesterov_optax.prox.base import (
    Axis,
    Grouped,
    Prox,
    Separable,
    Sequences,
    check_axis,
    fitted,
    places,
    sequences,
    shrink,
    static,
    whole_axis,
)
from nesterov_optax.prox.entrywise import apply_separable, separable_terms
from nesterov_optax.prox.secular import Grouping, secular_root

_SHORT = 3  # entries, as in an image's gradient: XLA adds so few faster than it reduces them


def group_l2(strength: ArrayLike, axis: Axis = -1, *, groups: Any = None) -> Prox:
    """The group lasso: `strength` times the sum of the Euclidean norms taken along `axis`.

    Args:
        strength: An array of them has length 1 along `axis`. With `groups` it is instead a vector,
            with one for each distinct label, in sorted order.
        axis: With None, each leaf is one group.
        groups: An integer or string for each entry along `axis`. Entries with the same label form
            a group. They need not be neighbours, and labels may have gaps.

    Examples:
        >>> penalty = nag.prox.group_l2(2.5, groups=[7, 2, 7])
        >>> print(penalty.apply(jnp.array([3.0, 1.0, 4.0]), 1.0))
        [1.5 0.  2. ]
    """
    noted, strength = sequences(strength=strength), numbers("strength", strength, NONNEGATIVE)
    if groups is None:
        return GroupL2(strength, _Slices(axis), noted)
    return GroupL2(strength, _labelled(groups, whole_axis(axis), "strength", strength), noted)


def sparse_group(l1: ArrayLike, l2: ArrayLike, *, groups: Any) -> Prox:
    """The sparse group lasso `l1`·‖x‖₁ + `l2`·Σ‖x_group‖₂, with groups along the last axis.

    `l1` broadcasts against each leaf. `l2` and `groups` are as in `group_l2`.
    """
    noted = sequences(l1=l1, l2=l2)
    l1, l2 = numbers("l1", l1, NONNEGATIVE), numbers("l2", l2, NONNEGATIVE)
    return SparseGroup(l1, GroupL2(l2, _labelled(groups, -1, "l2", l2)), noted)


@dataclasses.dataclass(frozen=True)
class _Slices:
    """Each slice along `axis` is a group."""

    axis: Axis

    def strengths(self, strength: Any, x: jax.Array) -> jax.Array:
        return fitted("strength", strength, x, self.axis)

    def sums(self, x: jax.Array) -> jax.Array:
        axes = check_axis(self.axis, x)
        if (
            len(axes) == 1
            and 0 < x.shape[axes[0]] <= _SHORT
            and not any(jax.typeof(x).sharding.spec)
        ):
            return functools.reduce(jnp.add, jnp.split(x, x.shape[axes[0]], axes[0]))
        return jnp.sum(x, self.axis, keepdims=True)

    def maxima(self, x: jax.Array) -> jax.Array:
        return jnp.max(x, self.axis, keepdims=True, initial=-jnp.inf)

    def spread(self, by_group: jax.Array) -> jax.Array:
        """Makes a number for each group broadcast against the entries."""
        return by_group


@dataclasses.dataclass(frozen=True)
class _Labels:
    """As `_Slices`, for labelled groups. They are compiled in, so every leaf stays a float."""

    axis: int
    count: int
    ranks: bytes = dataclasses.field(repr=False)  # of each entry's label, as int32

    def strengths(self, strength: Any, x: jax.Array) -> jax.Array:
        check_axis(self.axis, x)
        if x.shape[self.axis] != len(self._ids):
            raise ValueError(
                f"`groups` has {len(self._ids)} labels, but a leaf of shape {x.shape} has"
                f" {x.shape[self.axis]} entries along axis {self.axis}. Use `prox.by_leaf` to"
                " choose the leaves."
            )
        each = jnp.broadcast_to(jnp.asarray(strength, scalar_dtype(x)), self.count)
        return jnp.moveaxis(jax.lax.expand_dims(each, range(1, x.ndim)), 0, self.axis)

    def sums(self, x: jax.Array) -> jax.Array:
        return self._reduced(jax.ops.segment_sum, x)

    def maxima(self, x: jax.Array) -> jax.Array:
        return self._reduced(jax.ops.segment_max, x)

    def spread(self, by_group: jax.Array) -> jax.Array:
        return jnp.take(by_group, self._ids, self.axis, mode="clip")

    def _reduced(self, reduce: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
        by_group = reduce(jnp.moveaxis(x, self.axis, 0), self._ids, self.count)
        return jnp.moveaxis(by_group, 0, self.axis)

    @property
    def _ids(self) -> Any:
        return np.frombuffer(self.ranks, np.int32)


@dataclasses.dataclass(frozen=True, eq=False)
class _Members:
    """As `_Slices`, for a vector whose groups are traced, and has a strength for each entry."""

    ids: jax.Array

    def strengths(self, strength: Any, x: jax.Array) -> jax.Array:
        return self.maxima(strength)

    def sums(self, x: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(x, self.ids, len(x))

    def maxima(self, x: jax.Array) -> jax.Array:
        return jax.ops.segment_max(x, self.ids, len(x))

    def spread(self, by_group: jax.Array) -> jax.Array:
        return by_group.at[self.ids].get(mode="promise_in_bounds")


def of_entries(labels: jax.Array, strengths: jax.Array) -> Prox:
    """The group lasso on a short vector, from the label and strength of each entry's group."""
    return GroupL2(strengths, _Members(jnp.argmax(labels[:, None] == labels[None], axis=1)))


def _labelled(groups: Any, axis: int, name: str, strength: Any) -> _Labels:
    if is_traced(groups):
        raise TypeError("`groups` is compiled in, so it cannot be traced. Close over it.")
    wanted = "`groups` must hold one integer or string for each entry, such as [0, 0, 1]"
    try:
        labels = np.asarray(groups)
        distinct, ranks = np.unique(labels, return_inverse=True)
    except (TypeError, ValueError):
        raise ValueError(f"{wanted}, but some are missing, nested or of unlike types.") from None
    if labels.ndim != 1:
        raise ValueError(f"{wanted}, got shape {labels.shape}.")
    for label in distinct.tolist() if labels.dtype.kind not in "biuU" else ():
        if not (isinstance(label, str | int) or (isinstance(label, float) and label.is_integer())):
            raise ValueError(f"{wanted}, got the label {label!r}.")
    if np.shape(strength) not in ((), distinct.shape):
        raise ValueError(
            f"`{name}` must be a scalar, or have one number for each of the {len(distinct)}"
            f" distinct labels in `groups`, in sorted order. Got shape {np.shape(strength)}."
        )
    return _Labels(axis, len(distinct), ranks.astype(np.int32).tobytes())


class GroupL2(Prox):
    strength: Any
    groups: _Slices | _Labels | _Members = static()
    sequences: Sequences = static(default=())

    def _norms(self, x: jax.Array) -> jax.Array:
        return root(self.groups.sums(squared(x)))

    def _terms(self, params: Tree) -> list[jax.Array]:
        leaves = jax.tree.leaves(params)
        return [self.groups.strengths(self.strength, x) * self._norms(x) for x in leaves]

    def apply_scaled(self, u: Tree, step: jax.Array, scale: Tree) -> Tree:
        groups, spread = self.groups, self.groups.spread
        grouping = Grouping(lambda x: spread(groups.sums(x)), lambda x: spread(groups.maxima(x)))

        def of_leaf(x: jax.Array, d: Scalar) -> jax.Array:
            threshold = spread(step.astype(x.real.dtype) * groups.strengths(self.strength, x))
            if isinstance(d, float):
                return shrink(x, spread(self._norms(x)), threshold)
            # The answer is x·ρ/(ρ + threshold·d²), where ρ is its norm in the user's units.
            unit = grouping.largest(d)
            poles = threshold * unit * (d / unit) ** 2
            length = secular_root(d / unit * jnp.abs(x), poles, grouping)
            return x * ratio(length, length + poles, jnp.where(poles > 0, 0, 1)).astype(x.dtype)

        return jax.tree.map(of_leaf, u, scale)

    def holds_entries(self) -> bool:
        return True

    def grouped(self, params: Tree) -> list[Grouped]:
        def of_leaf(x: jax.Array) -> Grouped:
            numbers = self.groups.maxima(places(x)), self.groups.strengths(self.strength, x)
            spread = (jnp.broadcast_to(self.groups.spread(each), x.shape) for each in numbers)
            return Grouped(Separable(), *spread)

        return [*map(of_leaf, jax.tree.leaves(params))]


class SparseGroup(Prox):
    l1: Any
    group_l2: GroupL2
    sequences: Sequences = static(default=())

    def _lasso(self, x: jax.Array) -> Separable:
        return Separable(l1=fitted("l1", self.l1, x))

    def _terms(self, params: Tree) -> list[jax.Array]:
        lasso = [t for x in jax.tree.leaves(params) for t in separable_terms(self._lasso(x), x)]
        return [*lasso, self.group_l2.value(params)]

    def apply_scaled(self, u: Tree, step: jax.Array, scale: Tree) -> Tree:
        # Shrinking a group keeps its signs, whatever the scales, so the two operators compose.
        sparse = jax.tree.map(lambda x, d: apply_separable(self._lasso(x), x, step, d), u, scale)
        return self.group_l2.apply_scaled(sparse, step, scale)

    def holds_entries(self) -> bool:
        return True

    def grouped(self, params: Tree) -> list[Grouped]:
        pairs = zip(self.group_l2.grouped(params), jax.tree.leaves(params), strict=True)
        return [form._replace(entrywise=self._lasso(x)) for form, x in pairs]
