"""One view of the containers that hold the same arrays: optax's, flax's, and a checkpoint's."""

import sys
from typing import Any, TypeAlias

import jax

from nesterov_optax._core.trees import Tree, holds

Address: TypeAlias = tuple[str, ...]

_BOX = "value"  # the key under which a checkpoint keeps what a box of flax held


def children(node: Any) -> dict[str, Any]:
    """By their names, which are the same whether they are attributes, keys or indices."""
    found = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return {jax.tree_util.keystr(path, simple=True): child for path, child in found}


def is_leaf(node: Any) -> bool:
    return bool(jax.tree_util.all_leaves([node]))


def address(path: tuple[Any, ...]) -> Address:
    """A leaf's names, the same with or without a box. No two leaves of a tree share one."""
    names = tuple(jax.tree_util.keystr((key,), simple=True) for key in path)
    while names[-1:] == (_BOX,):
        names = names[:-1]
    return names


def by_address(tree: Tree) -> dict[Address, Any]:
    return {address(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def as_dicts(tree: Tree) -> Any:
    """`tree` with a dict of `children` for each container, and without boxes."""

    def convert(node: Any) -> Any:
        if node is None or is_leaf(node):
            return node
        parts = {name: convert(child) for name, child in children(node).items()}
        return parts[_BOX] if parts.keys() == {_BOX} and is_leaf(parts[_BOX]) else parts

    return convert(unboxed(tree))


def unboxed(tree: Tree) -> Tree:
    """`tree` without the variables of nnx and the metadata boxes of linen."""

    def is_box(node: Any) -> bool:
        return is_nnx_variable(node) or hasattr(type(node), "replace_boxed")

    def opened(node: Any) -> Any:
        return unboxed(*children(node).values()) if is_box(node) else node

    return jax.tree.map(opened, tree, is_leaf=is_box)


def is_nnx_variable(node: Any) -> bool:
    return hasattr(type(node), "get_metadata") and hasattr(type(node), "set_metadata")


def nnx_if_model(tree: Tree) -> Any:
    """flax's `nnx` if `tree` holds one of its modules, and otherwise None. It imports nothing."""
    nnx = sys.modules.get("flax.nnx")
    return nnx if nnx is not None and holds(tree, nnx.Module) else None
