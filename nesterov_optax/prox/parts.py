"""A different operator for each part of the parameters."""

from collections.abc import Callable
from typing import Any

import jax
from jax.typing import ArrayLike

from nesterov_optax._core.trees import Tree, inexact_arrays, leaf_name, widened
from nesterov_optax.prox.base import (
    Grouped,
    Prox,
    Separable,
    checked,
    places,
    static,
)


def by_leaf(operators: Tree | Callable[[Tree], Tree]) -> Prox:
    """An operator for each part of the parameters, or None to leave that part free.

    Args:
        operators: A prefix of the parameters' tree, or a function from the parameters to one.

    Examples:
        >>> penalty = nag.prox.by_leaf({"w": nag.prox.l1(0.5), "b": None})
        >>> print(penalty.value({"w": jnp.array([1.0, -3.0]), "b": 7.0}))
        2.0
    """
    if callable(operators) and jax.tree.all(jax.tree.map(callable, operators)):
        return ByLeaf(None, operators)
    return ByLeaf(_checked_parts(operators), None)


def _is_part(node: Any) -> bool:
    return node is None or isinstance(node, Prox)


def _checked_parts(parts: Tree) -> Tree:
    for path, part in jax.tree.leaves_with_path(parts, is_leaf=_is_part):
        checked(part, leaf_name("by_leaf", path))
    return parts


class ByLeaf(Prox):
    parts: Tree
    choose: Callable[[Tree], Tree] | None = static()

    def paired(self, params: Tree) -> tuple[Any, list[tuple[Prox | None, Tree]]]:
        parts = self.parts if self.choose is None else _checked_parts(self.choose(params))
        structure: Any  # JAX's annotations hide its methods
        chosen, structure = jax.tree.flatten(parts, is_leaf=_is_part)
        try:
            return structure, list(zip(chosen, structure.flatten_up_to(params), strict=True))
        except ValueError:
            raise ValueError(
                "The tree given to `prox.by_leaf` must be a prefix of the parameters', with None"
                f" for each free part. It is {structure}, and theirs is"
                f" {jax.tree.structure(params)}."
            ) from None

    def apply(self, params: Tree, step: ArrayLike) -> Tree:
        structure, pairs = self.paired(inexact_arrays(params, "params"))
        return structure.unflatten(x if part is None else part.apply(x, step) for part, x in pairs)

    def _terms(self, params: Tree) -> list[jax.Array]:
        return [part.value(x) for part, x in self.paired(params)[1] if part is not None]

    def apply_scaled(self, u: Tree, step: jax.Array, scale: Tree) -> Tree:
        structure, pairs = self.paired(u)
        return structure.unflatten(
            x if part is None else part.apply_scaled(x, step, d)
            for (part, x), d in zip(pairs, structure.flatten_up_to(scale), strict=True)
        )

    def tie(self, scale: Tree) -> Tree:
        structure, pairs = self.paired(scale)
        return structure.unflatten(d if part is None else part.tie(d) for part, d in pairs)

    def chosen(self, params: Tree) -> Prox:
        given = params if self.choose is None else widened(inexact_arrays(params, "params"))
        structure, pairs = self.paired(given)
        return ByLeaf(structure.unflatten(part and part.chosen(x) for part, x in pairs), None)

    def resolved(self, params: Tree) -> Prox:
        structure, pairs = self.paired(params)
        parts = (part.resolved(x) if part and jax.tree.leaves(x) else None for part, x in pairs)
        return ByLeaf(structure.unflatten(parts), None)

    def separable(self, params: Tree) -> list[Separable] | None:
        forms: list[Separable] = []
        for part, x in self.paired(params)[1]:
            found = [Separable()] * len(jax.tree.leaves(x)) if part is None else part.separable(x)
            if found is None:
                return None
            forms += found
        return forms

    def is_polyhedral(self) -> bool:
        parts = jax.tree.leaves(self.parts, is_leaf=_is_part)
        return self.choose is None and all(part is None or part.is_polyhedral() for part in parts)

    def holds_entries(self) -> bool:
        parts = jax.tree.leaves(self.parts, is_leaf=_is_part)
        return self.choose is None and all(part is None or part.holds_entries() for part in parts)

    def grouped(self, params: Tree) -> list[Grouped]:
        def of(part: Prox | None, tree: Tree) -> list[Grouped]:
            free = (Grouped(Separable(), places(x), 0 * x) for x in jax.tree.leaves(tree))
            return list(free) if part is None else part.grouped(tree)

        return [form for pair in self.paired(params)[1] for form in of(*pair)]
