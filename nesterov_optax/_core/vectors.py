"""Trees as real vectors.

Unlike `optax.tree`, these keep each leaf's dtype under strict promotion, and never flatten a leaf,
which an Explicit mesh would refuse.
"""

import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from nesterov_optax._core.trees import Scalar, Tree, cast, scalar_dtype, working_dtype

_SHORT = 2048
_Tree = TypeVar("_Tree")


def combine(*terms: tuple[Scalar, Tree]) -> Tree:
    """The sum of `weight * tree` over the terms."""
    weights, trees = zip(*terms, strict=True)

    def add(*leaves: jax.Array) -> jax.Array:
        products = (cast(w, leaf.dtype) * leaf for w, leaf in zip(weights, leaves, strict=True))
        return functools.reduce(jnp.add, products)

    return jax.tree.map(add, *trees)


def shifted(params: Tree, factor: jax.Array, direction: Tree) -> Tree:
    """`params + factor * direction`."""

    def shift(param: jax.Array, along: jax.Array) -> jax.Array:
        dtype = working_dtype(param.dtype, along.dtype)
        return param.astype(dtype) + _leading(factor, along).astype(dtype) * along.astype(dtype)

    return jax.tree.map(shift, params, direction)


def between(start: Tree, end: Tree, share: jax.Array) -> Tree:
    """`share` of the way to `end`. It goes from the nearer end, so that rounding passes neither."""
    is_past_half = share > 0.5
    signed = jnp.where(is_past_half, share - 1, share)

    def mix(a: jax.Array, b: jax.Array) -> jax.Array:
        nearer: jax.Array = chosen(is_past_half, b, a)
        return nearer + _leading(signed, a).astype(a.dtype) * (b.astype(a.dtype) - a)

    return jax.tree.map(mix, start, end)


def chosen(condition: jax.Array, if_true: Tree, if_false: Tree) -> Tree:
    """One of two trees, in the dtypes of the second."""
    return jax.tree.map(
        lambda a, b: jnp.where(_leading(condition, b), a.astype(b.dtype), b), if_true, if_false
    )


def choose(condition: Any, if_true: _Tree, if_false: _Tree) -> _Tree:
    """One of two like trees, by one condition. A leaf that they share costs nothing."""
    if isinstance(condition, bool):
        return if_true if condition else if_false

    def pick(a: Any, b: Any) -> Any:
        return a if a is b else jnp.where(condition, a, b)

    return jax.tree.map(pick, if_true, if_false)  # type: ignore[no-any-return]


def _leading(numbers: jax.Array, leaf: jax.Array) -> jax.Array:
    """Lines up one number for each of several stacked states, as replicas are, with their leaf."""
    return numbers.reshape(numbers.shape + (1,) * (leaf.ndim - numbers.ndim))


def dot(a: Tree, b: Tree) -> jax.Array:
    """The real inner product."""
    dtype = scalar_dtype(a)
    products = jax.tree.map(lambda x, y: jnp.sum((x * jnp.conj(y)).real).astype(dtype), a, b)
    return jax.tree.reduce(jnp.add, products, jnp.zeros((), dtype))


def dots(*pairs: tuple[Tree, Tree]) -> list[jax.Array]:
    """Several inner products of like trees."""
    dtype = scalar_dtype(pairs[0][0])

    def of_leaf(*leaves: jax.Array) -> list[jax.Array]:
        products = [(x * jnp.conj(y)).real for x, y in zip(leaves[::2], leaves[1::2], strict=True)]
        return [total.astype(dtype) for total in _sums(products)]

    leaves = (jax.tree.leaves(tree) for pair in pairs for tree in pair)
    totals = [*map(of_leaf, *leaves)] or [[jnp.zeros((), dtype)] * len(pairs)]
    return functools.reduce(optax.tree.add, totals)


@jax.custom_jvp
def _sums(arrays: list[jax.Array]) -> list[jax.Array]:
    """Short arrays share one kernel. It adds in sequence, which would lose digits on long ones."""
    first = arrays[0]
    if first.ndim == 0 or first.size > _SHORT or any(jax.typeof(first).sharding.spec):
        return [jnp.sum(array) for array in arrays]
    # XLA would split a lone sum into three kernels.
    operands = arrays if len(arrays) > 1 else arrays * 2
    starts = [np.zeros((), first.dtype)] * len(operands)
    return list(jax.lax.reduce(operands, starts, optax.tree.add, range(first.ndim)))[: len(arrays)]


@_sums.defjvp
def _sums_jvp(primals: Any, tangents: Any) -> tuple[list[jax.Array], list[jax.Array]]:
    # JAX's own rule for a reduction with several outputs fails when some of them are constant.
    return _sums(*primals), [jnp.sum(tangent) for tangent in tangents[0]]


def largest(tree: Tree) -> jax.Array:
    """The largest modulus of an entry, or infinity if one is NaN."""
    dtype = scalar_dtype(tree)

    def of_leaf(x: jax.Array) -> jax.Array:
        # A vectorized maximum may drop a NaN.
        return jnp.max(jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(x)), initial=0).astype(dtype)

    return jax.tree.reduce(jnp.maximum, jax.tree.map(of_leaf, tree), jnp.zeros((), dtype))


def squared(x: jax.Array) -> jax.Array:
    """|x|² of each entry, real or complex."""
    return (x * jnp.conj(x)).real


def root(squares: jax.Array) -> jax.Array:
    """The square root, with derivative 0 at 0."""
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def ratio(above: Scalar, below: jax.Array, otherwise: Scalar) -> jax.Array:
    """`above / below` where `below` is positive."""
    return jnp.where(below > 0, above / jnp.where(below > 0, below, 1), otherwise)


def first_that_holds(*cases: tuple[jax.Array, Scalar], otherwise: jax.Array) -> jax.Array:
    """`jnp.select` with each condition beside its value, and without its reduction."""
    for condition, value in reversed(cases):
        # An enumeration's member would not be weakly typed.
        otherwise = jnp.where(condition, int(value) if isinstance(value, int) else value, otherwise)
    return otherwise


def normalized(tree: Tree) -> tuple[Tree, jax.Array]:
    """`tree` in a unit near its largest entry, so that squares stay in range, and that unit."""
    top = jax.lax.stop_gradient(largest(tree))
    unit = jnp.where(top > 0, jnp.clip(top, *safe_range(tree)), 1)
    return combine((1 / unit, tree)), unit


def norm(tree: Tree) -> jax.Array:
    """The Euclidean norm."""
    scaled, unit = normalized(tree)
    return unit * root(dot(scaled, scaled))


def safe_range(tree: Tree) -> tuple[float, float]:
    """Bounds on a scalar whose reciprocal must be finite and normal too."""
    return (1e-36, 1e36) if scalar_dtype(tree).itemsize == 4 else (1e-300, 1e300)
