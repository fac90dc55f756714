"""SOAP's step on stacks of blocks. The first axis of every array counts the blocks."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nesterov_optax._core.linear_algebra import eigh
from nesterov_optax._core.vectors import squared

_DAMPING = 0.1  # of a factor's eigenvalues, as a share of their mean
_FLOOR = 1e-3  # of second moments, likewise: rounding noise must not be scaled up
# The trust ratio is 1 for weights of the nominal size. The least size lets zeros move.
_TRUST, _NOMINAL_SIZE, _LEAST_SIZE = 0.6, 0.1, 0.005


class Side(NamedTuple):
    """What is known of the rows, or of the columns, of each block."""

    basis: jax.Array
    factor: jax.Array  # in that basis, so its diagonal estimates its eigenvalues


class Stack(NamedTuple):
    second_moment: jax.Array  # in the bases
    sides: tuple[Side, ...]  # the left, which is the shorter, and the right; vectors have none


class Newest(NamedTuple):
    """The weight of this step's sample in each moving average."""

    factor: jax.Array
    vector_moment: jax.Array
    matrix_moment: jax.Array


def observed(gradient: jax.Array, stack: Stack, newest: Newest) -> tuple[jax.Array, Stack]:
    """The gradient in the bases, and the factors with it. Each sees it whitened by the other."""
    if not stack.sides:
        return gradient, stack
    left, right = stack.sides
    rotated = _adjoint(left.basis) @ gradient @ right.basis

    def including(side: Side, block: jax.Array, other: Side) -> Side:
        sample = _times(1 / _spectrum(other)[:, None], block) @ _adjoint(block)
        return side._replace(factor=side.factor + _times(newest.factor, sample - side.factor))

    sides = including(left, rotated, right), including(right, _adjoint(rotated), left)
    return rotated, stack._replace(sides=sides)


def turned(rotated: jax.Array, stack: Stack) -> tuple[jax.Array, Stack]:
    """The same gradient and stack, in the factors' eigenbases."""
    if not stack.sides:
        return rotated, stack

    def diagonalized(side: Side) -> tuple[jax.Array, Side]:
        values, turn = _eigh(side.factor)
        eye = jnp.eye(turn.shape[-1], dtype=turn.dtype)[None]
        factor = _times(jnp.maximum(values, 0)[:, None], eye)
        # An accelerator's default rounding would add up over the turns.
        return turn, Side(jnp.matmul(side.basis, turn, precision="highest"), factor)

    (left, right), sides = zip(*map(diagonalized, stack.sides), strict=True)
    moment = squared(left).mT @ stack.second_moment @ squared(right)
    return _adjoint(left) @ rotated @ right, Stack(moment, sides)


def scaled(
    rotated: jax.Array, stack: Stack, newest: Newest, tilt: jax.Array
) -> tuple[jax.Array, Stack]:
    """The direction, out of the bases again, and the second moment with this gradient."""
    weight = newest.matrix_moment if stack.sides else newest.vector_moment
    moment = stack.second_moment + weight * (squared(rotated) - stack.second_moment)
    stack = stack._replace(second_moment=moment)
    if not stack.sides:
        return _times(jax.lax.rsqrt(moment + _tiny(moment)), rotated), stack
    left, right = stack.sides
    floor = _FLOOR * moment.mean((1, 2), keepdims=True) + _tiny(moment)
    # The shorter side has more samples for each of its eigenvalues, and bears twice the tilt.
    shares = (1.5, 1.5) if moment.shape[1] == moment.shape[2] else (2, 1)
    rows, columns = (
        _tilted(_spectrum(x), s * tilt) for x, s in zip(stack.sides, shares, strict=True)
    )
    scale = rows[:, :, None] * jax.lax.rsqrt(moment + floor) * columns[:, None]
    return left.basis @ _times(scale, rotated) @ _adjoint(right.basis), stack


def trusted(direction: jax.Array, params: jax.Array) -> jax.Array:
    """Each block times a power of its trust ratio."""
    axes = tuple(range(1, params.ndim))
    size, length = (squared(x).mean(axes, keepdims=True) for x in (params, direction))
    size = (size + _LEAST_SIZE**2) / _NOMINAL_SIZE**2
    return _times(size ** (_TRUST / 2) * (length + _tiny(length)) ** (-_TRUST / 2), direction)


def tilted_across_blocks(
    directions: dict[str, jax.Array], stacks: dict[str, Stack], tilt: jax.Array
) -> dict[str, jax.Array]:
    """Lengthens the steps of blocks with small gradients, as an embedding's are."""
    moments = {k: x.second_moment.mean((1, 2)) for k, x in stacks.items() if x.sides}
    if not moments:
        return directions
    weights = _tilted(_relative(jnp.concatenate(list(moments.values()))) + _FLOOR, tilt)
    parts = zip(moments, jax.lax.split(weights, list(map(len, moments.values()))), strict=True)
    return directions | {name: _times(x[:, None, None], directions[name]) for name, x in parts}


def _tilted(values: jax.Array, tilt: jax.Array) -> jax.Array:
    """Weights that favour the small values, with a mean square of 1."""
    weights = values**-tilt
    return weights * jax.lax.rsqrt(jnp.mean(weights**2, -1, keepdims=True))


def _spectrum(side: Side) -> jax.Array:
    return _relative(jnp.linalg.diagonal(side.factor).real) + _DAMPING


def _relative(values: jax.Array) -> jax.Array:
    """To their mean. Zeros give ones."""
    values += _tiny(values)
    return values / values.mean(-1, keepdims=True)


def _eigh(matrices: jax.Array) -> Any:
    # Equal eigenvalues are the rule here, and their vectors have no derivative.
    return jax.vmap(eigh)(jax.lax.stop_gradient(matrices))


def _adjoint(matrices: jax.Array) -> jax.Array:
    return matrices.mT.conj()


def _times(weight: jax.Array, array: jax.Array) -> jax.Array:
    """A real weight times an array that may be complex, under strict promotion too."""
    return weight.astype(array.dtype) * array


def _tiny(array: jax.Array) -> float:
    return float(np.finfo(array.dtype).tiny)
