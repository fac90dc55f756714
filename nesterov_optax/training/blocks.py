"""A tree's leaves as stacks of equal blocks, so that one product serves all blocks of a shape.

These rules fix the shapes in SOAP's state, so they are part of its stored format.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nesterov_optax._core.trees import is_complex

# A block's factors take long/short + short/long times its memory, so a thin leaf gets short ones.
_LONGEST_ASPECT = 4


class Grid(NamedTuple):
    """How a leaf is cut: into `layers * down * across` blocks, padded with zeros."""

    layers: int
    rows: int
    columns: int
    down: int
    across: int

    @property
    def block(self) -> tuple[int, int]:
        return math.ceil(self.rows / self.down), math.ceil(self.columns / self.across)


def _grid(shape: tuple[int, ...], block_size: int) -> Grid | None:
    """Splits the axes where the matrix is squarest. None for a vector."""
    axes = [length for length in shape if length != 1]
    if len(axes) < 2 or 0 in axes:
        return None
    matrices = [(math.prod(axes[:k]), math.prod(axes[k:])) for k in range(1, len(axes))]
    rows, columns = max(matrices, key=min)
    # The first of several axes of rows may count layers, which no block should straddle.
    is_square_kernel = len(axes) > 3 and axes[0] == axes[1]
    layers = 1 if rows == axes[0] or is_square_kernel else axes[0]
    sides = rows // layers, columns
    longest = min(block_size, _LONGEST_ASPECT * min(sides))
    return Grid(layers, *sides, *(math.ceil(n / longest) if n > block_size else 1 for n in sides))


# Under `jit`, these two are traced once for each shape, however many leaves have it.
@functools.partial(jax.jit, static_argnums=(1, 2))
def _cut(leaf: jax.Array, grid: Grid | None, dtype: np.dtype) -> jax.Array:
    if grid is None:
        return leaf.astype(dtype).reshape(1, -1)
    (layers, rows, columns, down, across), (height, width) = grid, grid.block
    padding = (0, 0), (0, down * height - rows), (0, across * width - columns)
    padded = jnp.pad(leaf.astype(dtype).reshape(layers, rows, columns), padding)
    blocks = padded.reshape(-1, height, across, width).swapaxes(1, 2).reshape(-1, height, width)
    return blocks.mT if height > width else blocks  # so that a shape shares its transpose's stack


@functools.partial(jax.jit, static_argnums=1)
def _joined(blocks: jax.Array, grid: Grid | None, like: jax.Array) -> jax.Array:
    if grid is not None:
        (layers, rows, columns, down, across), (height, width) = grid, grid.block
        blocks = blocks.mT if height > width else blocks
        strips = blocks.reshape(-1, across, height, width).swapaxes(1, 2)
        blocks = strips.reshape(layers, down * height, across * width)[:, :rows, :columns]
    return blocks.reshape(like.shape).astype(like.dtype)


class Blocks:
    """The stacks of some leaves, named by their blocks' shape: "64x256", or "64" for vectors."""

    def __init__(self, leaves: Sequence[jax.Array], block_size: int) -> None:
        self._grids = [_grid(leaf.shape, block_size) for leaf in leaves]
        self._counts = [g.layers * g.down * g.across if g else 1 for g in self._grids]
        members, blocks = defaultdict(list), {}
        for index, (leaf, grid) in enumerate(zip(leaves, self._grids, strict=True)):
            block = sorted(grid.block) if grid else [leaf.size]
            name = "x".join(map(str, block)) + "_complex" * is_complex(leaf.dtype)
            if leaf.size:
                members[name].append(index)
                blocks[name] = block
        self.members = dict(members)
        self.shapes = {
            name: (sum(self._counts[i] for i in members[name]), *blocks[name]) for name in members
        }

    def stacked(self, leaves: Sequence[jax.Array], real: np.dtype) -> dict[str, jax.Array]:
        def cut(index: int) -> jax.Array:
            leaf = leaves[index]
            dtype = np.result_type(real, np.complex64) if is_complex(leaf.dtype) else real
            return _cut(leaf, self._grids[index], dtype)  # type: ignore[no-any-return]

        return {name: jnp.concatenate(list(map(cut, each))) for name, each in self.members.items()}

    def unstacked(self, stacks: dict[str, jax.Array], like: Sequence[jax.Array]) -> list[jax.Array]:
        leaves = list(like)
        for name, each in self.members.items():
            parts = jax.lax.split(stacks[name], [self._counts[index] for index in each])
            for index, part in zip(each, parts, strict=True):
                leaves[index] = _joined(part, self._grids[index], like[index])
        return leaves
