"""Packs parameters into one real vector, so that compilation does not grow with their leaves."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nesterov_optax._core.hyperparameters import is_traced
from nesterov_optax._core.trees import DType, Tree, is_complex, working_dtype
from nesterov_optax.solve.core.vector import Vector


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """A complex leaf is two real parts. Those of a sharded leaf stay blocks of their own."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[DType, ...]
    apart: tuple[bool, ...]
    dtype: DType  # of the vector

    @staticmethod
    def of(params: Tree, placed: Tree = None) -> "Layout":
        """If `params` holds only types, `placed` has arrays that show which leaves are sharded."""
        leaves, structure = jax.tree.flatten(params)
        shapes, dtypes = (tuple(getattr(x, name) for x in leaves) for name in ("shape", "dtype"))
        arrays = leaves if placed is None else jax.tree.leaves(placed)
        apart = tuple(len(leaves) == 1 or is_sharded(leaf) for leaf in arrays)
        return Layout(structure, shapes, dtypes, apart, np.finfo(working_dtype(*dtypes)).dtype)

    @property
    def size(self) -> int:
        pairs = zip(self.shapes, self.dtypes, strict=True)
        return sum(math.prod(shape) * (1 + is_complex(dtype)) for shape, dtype in pairs)

    @property
    def is_real(self) -> bool:
        return not any(map(is_complex, self.dtypes))

    def pack(self, tree: Tree) -> Vector:
        """A real array in the place of a complex leaf stands for both of its parts."""
        blocks: list[jax.Array] = []
        joined: list[jax.Array] = []
        for leaf, dtype, apart in zip(jax.tree.leaves(tree), self.dtypes, self.apart, strict=True):
            parts = (leaf.real, leaf.imag) if is_complex(leaf.dtype) else (leaf, leaf)
            for part in parts[: 2 if is_complex(dtype) else 1]:
                (blocks if apart else joined).append(part.astype(self.dtype))
        if joined:
            blocks.append(jax.lax.concatenate([part.ravel() for part in joined], 0))
        return Vector(tuple(blocks))

    def unpack(self, vector: Vector, join: Any = jax.lax.complex) -> Tree:
        """`join` makes a complex leaf from its two parts."""
        sizes = [
            math.prod(shape)
            for shape, dtype, apart in zip(self.shapes, self.dtypes, self.apart, strict=True)
            for _ in range(0 if apart else 2 if is_complex(dtype) else 1)
        ]
        blocks = iter(vector.blocks)
        pieces = iter(jax.lax.split(vector.blocks[-1], sizes) if sizes else ())

        def leaf(shape: tuple[int, ...], dtype: DType, apart: bool) -> jax.Array:
            def part() -> jax.Array:
                block = next(blocks) if apart else next(pieces).reshape(shape)
                return jnp.asarray(block, np.finfo(dtype).dtype)

            return join(part(), part()) if is_complex(dtype) else part()

        return self.structure.unflatten(map(leaf, self.shapes, self.dtypes, self.apart))

    def marked_names(self, blamed: Vector) -> list[str]:
        """How a message names the entries that are true in `blamed`, which is on the host."""
        examples = self.structure.unflatten(range(len(self.shapes)))
        paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(examples)]
        blocks, joined, names = iter(blamed.blocks), np.ravel(blamed.blocks[-1]), []
        for path, shape, dtype, apart in zip(
            paths, self.shapes, self.dtypes, self.apart, strict=True
        ):
            marked = np.zeros(shape, bool)
            for _ in range(2 if is_complex(dtype) else 1):
                part, joined = (next(blocks), joined) if apart else np.split(joined, [marked.size])
                marked |= np.reshape(part, shape).astype(bool)
            names += [f"params{path}{index or ''}" for index in np.argwhere(marked).tolist()]
        return names


def is_sharded(leaf: jax.Array) -> bool:
    if is_traced(leaf):
        return any(jax.typeof(leaf).sharding.spec)
    return isinstance(leaf, jax.Array) and not leaf.sharding.is_fully_replicated
