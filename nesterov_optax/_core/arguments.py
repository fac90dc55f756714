"""Splits a call into the arrays that are traced, and the rest."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from nesterov_optax._core.trees import Tree

# The bound frees the programs, and the data, of functions that are made afresh for each call.
CACHED_PROGRAMS = 64


class Constant:
    """Compares by value where that is possible, and otherwise by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            hash(value)
        except TypeError:
            self._key: Any = id(value)
        else:
            self._key = (type(value), value)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key


@dataclass(frozen=True)
class Template:
    """A tree without its arrays."""

    structure: Any
    constants: tuple[Constant | None, ...]

    def filled(self, arrays: Iterable[Any]) -> Tree:
        remaining = iter(arrays)
        leaves = [next(remaining) if slot is None else slot.value for slot in self.constants]
        return self.structure.unflatten(leaves)


def separate(tree: Tree) -> tuple[Template, list[Any]]:
    """Floats count as arrays. Python integers and strings stay constants, to size or select."""
    leaves, structure = jax.tree.flatten(tree)
    constants = tuple(None if _is_array(leaf) else Constant(leaf) for leaf in leaves)
    return Template(structure, constants), list(filter(_is_array, leaves))


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSUTmM"
    return isinstance(leaf, jax.Array | float | complex)


def transparent(function: Any) -> Any:
    """Opens a `functools.partial` into a pytree, so that its arrays are traced like any others."""
    if type(function) is not functools.partial:
        return function
    return jax.tree_util.Partial(_call, function.func, *function.args, **function.keywords)


def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
