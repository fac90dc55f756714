"""The solver's vectors: a few real arrays of one dtype, and as a rule just one."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from nesterov_optax._core import vectors


def _binary(function: Callable[..., Any]) -> Callable[["Vector", Any], "Vector"]:
    return lambda self, other: each(function, self, other)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Vector:
    """Arithmetic is entry by entry, with any scalar on the right. `@` is the inner product."""

    blocks: tuple[Any, ...]

    __add__, __sub__ = _binary(operator.add), _binary(operator.sub)
    __mul__, __truediv__ = _binary(operator.mul), _binary(operator.truediv)
    __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)
    __and__, __or__ = _binary(operator.and_), _binary(operator.or_)

    def __neg__(self) -> "Vector":
        return each(operator.neg, self)

    def __invert__(self) -> "Vector":
        return each(operator.invert, self)

    def __abs__(self) -> "Vector":
        return each(jnp.abs, self)

    def __matmul__(self, other: "Vector") -> jax.Array:
        return vectors.dots((self, other))[0]

    @property
    def size(self) -> int:
        return sum(block.size for block in self.blocks)

    @property
    def dtype(self) -> Any:
        return self.blocks[0].dtype

    @property
    def flat(self) -> jax.Array:
        """All entries in one array, which no sharded vector can give."""
        return self.blocks[0].ravel() if len(self.blocks) == 1 else ravel_pytree(self)[0]

    def from_flat(self, flat: jax.Array) -> "Vector":
        """With blocks like this one's."""
        if len(self.blocks) == 1:
            return Vector((flat.reshape(self.blocks[0].shape),))
        return ravel_pytree(self.astype(flat.dtype))[1](flat)  # type: ignore[no-any-return]

    def astype(self, dtype: Any) -> "Vector":
        return each(lambda x: x.astype(dtype), self)

    def sum(self) -> jax.Array:
        return self @ self.filled(1)

    def any(self) -> jax.Array:
        return self.astype(np.float32).sum() > 0  # one kernel, where a reduction takes three

    def norm(self) -> jax.Array:
        """For scaled vectors, whose squares are in range."""
        return vectors.root(self @ self)

    def filled(self, value: Any, dtype: Any = None) -> "Vector":
        """A constant vector, sharded like this one."""
        return each(lambda x: jnp.full_like(x, value, dtype), self)

    def random(self, seed: Any) -> "Vector":
        """Of either sign, and from ½ to 1½ in size. A hash compiles faster than a generator."""

        def block(index: int, like: jax.Array) -> jax.Array:
            counter = jax.lax.iota(np.uint32, like.size).reshape(like.shape) + np.uint32(index + 1)
            bits = _mixed(_mixed(counter) + jnp.asarray(seed).astype(np.uint32) + np.uint32(index))
            uniform = (bits >> 8).astype(like.dtype) * 2.0**-23 - 1
            return jnp.zeros_like(like) + jnp.where(uniform < 0, uniform - 0.5, uniform + 0.5)

        return Vector(tuple(block(*pair) for pair in enumerate(self.blocks)))


def _mixed(bits: jax.Array) -> jax.Array:
    """The finalizer of MurmurHash3."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def each(function: Callable[..., Any], *operands: Any) -> Vector:
    """Maps `function` over the blocks. Operands that are not vectors are the same for all."""
    count = next(len(x.blocks) for x in operands if isinstance(x, Vector))
    columns = (x.blocks if isinstance(x, Vector) else (x,) * count for x in operands)
    return Vector(tuple(map(function, *columns)))


where = functools.partial(each, jnp.where)
minimum = functools.partial(each, jnp.minimum)
maximum = functools.partial(each, jnp.maximum)
