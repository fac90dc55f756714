"""Operators that fuse entries: neighbours along an axis, or neighbours in size."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from nesterov_optax._core.hyperparameters import NONNEGATIVE, is_traced, numbers
from nesterov_optax._core.trees import Scalar, Tree, scalar_dtype
from nesterov_optax.prox import blocks
from nesterov_optax.prox.base import (
    Prox,
    Sequences,
    check_axis,
    fitted,
    joined,
    refuse_complex,
    sequences,
    shared,
    static,
    whole_axis,
)


def total_variation(strength: ArrayLike, axis: int = -1) -> Prox:
    """`strength`·Σ|xᵢ₊₁ − xᵢ| along `axis`. An array of strengths has length 1 along `axis`.

    Examples:
        >>> print(nag.prox.total_variation(1.0).apply(jnp.array([1.0, 0.0, 5.0]), 1.0))
        [1. 1. 4.]
    """
    noted = sequences(strength=strength)
    return TotalVariation(whole_axis(axis), numbers("strength", strength, NONNEGATIVE), noted)


def monotone(axis: int = -1) -> Prox:
    """The constraint xᵢ ≤ xᵢ₊₁ along `axis`. Its projection is isotonic regression.

    Examples:
        >>> print(nag.prox.monotone().apply(jnp.array([1.0, 3.0, 2.0]), 1.0))
        [1.  2.5 2.5]
    """
    return Monotone(whole_axis(axis))


def sorted_l1(strengths: ArrayLike) -> Prox:
    """SLOPE's penalty Σ `strengths`ᵢ·|x|₍ᵢ₎, over the entries of all leaves from largest to least.

    Args:
        strengths: A vector with one for each entry, which does not increase.

    Examples:
        >>> print(nag.prox.sorted_l1([2.0, 1.0, 0.5]).apply(jnp.array([0.25, -4.0, 4.5]), 1.0))
        [ 0.   -2.75  2.75]
    """
    checked = numbers("strengths", strengths, NONNEGATIVE)
    if np.ndim(checked) != 1:
        raise ValueError(
            f"`strengths` must be a vector with one for each entry, got shape {np.shape(checked)}."
            " For a single strength, use `prox.l1`."
        )
    if is_traced(checked):
        return SortedL1(jnp.where(jnp.all(jnp.diff(checked) <= 0), checked, jnp.nan))
    if (rises := np.flatnonzero(np.diff(np.asarray(checked)) > 0)).size:
        raise ValueError(
            f"`strengths` must not increase, or the penalty is not convex, but entry {rises[0] + 1}"
            " exceeds the one before. The first is for the largest entry of the parameters."
        )
    return SortedL1(checked)


class _AlongAxis(Prox):
    """A cost on each difference along `axis`."""

    axis: int = static()

    def _costs(self, x: jax.Array, step: jax.Array, unit: Scalar) -> tuple[Any, Any]:
        """Of a rise and of a fall, at `step`, for x in `unit`."""
        raise NotImplementedError

    def apply_scaled(self, u: Tree, step: jax.Array, scale: Tree) -> Tree:
        def of_leaf(x: jax.Array, d: Scalar) -> jax.Array:
            (axis,) = check_axis(self.axis, x)
            unit = shared(d, axis)
            weight = d / unit
            costs = self._costs(x, step.astype(x.dtype), unit)
            given = (jnp.broadcast_to(jnp.asarray(a, x.dtype), x.shape) for a in (weight, *costs))
            rows = [jnp.moveaxis(a, axis, -1) for a in (x, *given)]
            return jnp.moveaxis(_fused_rows(*rows), -1, axis) if x.size else x

        refuse_complex(u, "An order along an axis")
        return jax.tree.map(of_leaf, u, scale)

    def is_polyhedral(self) -> bool:
        return True


class TotalVariation(_AlongAxis):
    strength: Any
    sequences: Sequences = static(default=())

    def _strength(self, x: jax.Array) -> jax.Array:
        return fitted("strength", self.strength, x, self.axis)

    def _terms(self, params: Tree) -> list[jax.Array]:
        return [
            self._strength(x) * jnp.abs(jnp.diff(x, axis=check_axis(self.axis, x)[0]))
            for x in jax.tree.leaves(params)
        ]

    def _costs(self, x: jax.Array, step: jax.Array, unit: Scalar) -> tuple[Any, Any]:
        return (step * (unit * self._strength(x)),) * 2


class Monotone(_AlongAxis):
    def _costs(self, x: jax.Array, step: jax.Array, unit: Scalar) -> tuple[Any, Any]:
        return 0.0, np.inf


@jax.jit  # so that eager calls reuse the compiled loop
def _fused_rows(u: jax.Array, weight: jax.Array, rise: jax.Array, fall: jax.Array) -> jax.Array:
    """Fits weight·u, with the rows laid end to end as one chain."""
    y = jnp.where(jnp.isnan(rise), jnp.nan, weight * u)
    chain = blocks.Chain(*map(jnp.ravel, (y, 1 / weight / weight, jnp.zeros_like(u), rise, fall)))
    # A link that costs nothing fuses nothing, not even equal entries.
    drops = jnp.diff(y, append=y[..., -1:]) < 0
    links = jnp.where(fall == 0, jnp.where(drops, blocks.FALL, blocks.RISE), blocks.FUSED)
    links, _ = blocks.fuse(chain, links.astype(jnp.int8).at[..., -1].set(blocks.END).ravel())
    return blocks.block_values(chain, links).reshape(u.shape) / weight


class SortedL1(Prox):
    strengths: Any

    def _ascending(self, x: jax.Array) -> jax.Array:
        if np.shape(self.strengths) != x.shape:
            raise ValueError(
                f"`strengths` has shape {np.shape(self.strengths)}, but the parameters have"
                f" {x.size} entries in all. Use `prox.by_leaf` to choose the leaves."
            )
        return jnp.asarray(self.strengths, scalar_dtype(x))[::-1]

    def _terms(self, params: Tree) -> list[jax.Array]:
        x, _ = joined(params)
        return [self._ascending(x) * jnp.sort(jnp.abs(x))]

    def apply_scaled(self, u: Tree, step: jax.Array, scale: Tree) -> Tree:
        x, split = joined(u)
        thresholds = self._ascending(x)
        if not x.size:
            return u
        if all(isinstance(d, float) for d in jax.tree.leaves(scale)):
            return split(_sorted_threshold(x, step.astype(thresholds.dtype) * thresholds, None))
        d, _ = joined(scale)
        unit = jnp.max(d)
        return split(_sorted_threshold(x, step.astype(d.dtype) * (unit * thresholds), d / unit))

    def is_polyhedral(self) -> bool:
        return True

    def ignores_layout(self) -> bool:
        return True


@jax.jit
def _sorted_threshold(u: jax.Array, thresholds: jax.Array, weight: jax.Array | None) -> jax.Array:
    """Isotonic regression of the sorted sizes, less `thresholds` (Bogdan et al., 2015).

    With weights the answer's order is not that of the sizes, so each round sorts each block by the
    force on its entries. That is Fujishige's decomposition for a submodular function.
    """
    if jnp.iscomplexobj(u):
        sign = jnp.where(u == 0, 1, u / jnp.where(u == 0, 1, jnp.abs(u)).astype(u.dtype))
    else:
        sign = jnp.where(u < 0, -1, jnp.ones_like(u))
    size, zeros = (u * jnp.conj(sign)).real, jnp.zeros_like(thresholds)
    thresholds = jnp.minimum(
        thresholds, np.finfo(thresholds.dtype).max / (4 * len(u))
    )  # so that sums are finite
    w = zeros + 1 if weight is None else weight
    chain = blocks.Chain(w * size, 1 / w / w, thresholds, zeros, zeros + np.inf)

    def in_order(order: jax.Array) -> blocks.Chain:
        return chain._replace(y=chain.y[order], mass=chain.mass[order])

    links = jnp.full(len(u), blocks.FUSED, jnp.int8).at[-1].set(blocks.END)
    if weight is None:
        order = jnp.argsort(size)
        links, _ = blocks.fuse(in_order(order), links, floor=0.0)
    else:
        links, order = blocks.fuse(chain, links, floor=0.0, arrange=_by_force)

    # Entries with one threshold do not hold each other, even where they happen to be equal.
    ids = blocks.block_ids(links)
    fixed = jax.lax.stop_gradient(thresholds)
    loose = jax.ops.segment_max(fixed, ids, len(ids))[ids] == fixed[ids]
    links = jnp.where(loose & (links == blocks.FUSED), blocks.RISE, links)
    values = blocks.block_values(in_order(order), links)
    size = zeros.at[order].set(values, unique_indices=True)
    return jnp.where(size < 0, 0, sign * (size / w).astype(u.dtype))


def _by_force(
    chain: blocks.Chain, order: jax.Array, links: jax.Array, level: jax.Array
) -> jax.Array:
    keys = (blocks.block_ids(links), chain.mass * (chain.y - level))
    return jax.lax.sort((*keys, order), num_keys=2, is_stable=False)[-1]
