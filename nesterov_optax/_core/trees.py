"""The dtypes, buffers and shapes of parameter trees."""

import contextlib
from typing import Any, TypeAlias

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

Tree: TypeAlias = Any
Scalar: TypeAlias = float | jax.Array
DType: TypeAlias = np.dtype[Any]


def leaf_name(name: str, path: tuple[Any, ...]) -> str:
    """How a message refers to a leaf, such as `params['w']`."""
    return name + jax.tree_util.keystr(path)


def is_complex(dtype: DTypeLike) -> bool:
    return np.dtype(dtype).kind == "c"


def is_64_bit(dtype: Any) -> bool:
    """Whether JAX would narrow it without x64."""
    return dtype in (np.float64, np.complex128, np.int64, np.uint64)


def working_dtype(*dtypes: DTypeLike) -> DType:
    """The narrowest dtype that holds all of `dtypes` and float32.

    JAX's own promotion would refuse to answer under `jax_numpy_dtype_promotion="strict"`.
    """
    return np.result_type(np.float32, *(d for d in dtypes if np.dtype(d).itemsize > 2))


def scalar_dtype(tree: Tree) -> DType:
    """The real dtype for scalars that multiply the leaves of `tree`."""
    dtypes = {jnp.result_type(leaf) for leaf in jax.tree.leaves(tree)}
    return np.finfo(working_dtype(*dtypes)).dtype


def epsilon(dtype: DTypeLike) -> float:
    """The gap between 1 and the next number of `dtype`."""
    finfo: Any = jnp.finfo  # which has no annotations
    return float(finfo(dtype).eps)


def precision(tree: Tree) -> float:
    """The epsilon of the coarsest leaf."""
    return max(epsilon(leaf.dtype) for leaf in jax.tree.leaves(tree))


def cast(value: Scalar, dtype: DTypeLike) -> Scalar:
    """Converts an array. A Python number suits every dtype, and compiles to a constant."""
    return value if isinstance(value, int | float) else value.astype(dtype)


def float_arrays(tree: Tree, name: str) -> Tree:
    """Returns `tree` with arrays for leaves, or names the leaf that no gradient can move."""

    def convert(path: tuple[Any, ...], leaf: Any) -> jax.Array:
        dtype = getattr(leaf, "dtype", type(leaf))
        if not jnp.issubdtype(dtype, jnp.inexact):
            raise ValueError(
                f"{leaf_name(name, path)} has type {getattr(dtype, '__name__', dtype)}, not a"
                " floating-point one. Convert integer parameters to floats (1.0 for 1), and keep"
                " what is not trained out of `params` (with equinox, filter by `is_inexact_array`)."
            )
        return leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf)

    return jax.tree.map_with_path(convert, tree)


def inexact_arrays(tree: Tree, name: str) -> Tree:
    """Returns `tree` as arrays with no weak types, and with floats in place of integers."""

    def convert(path: tuple[Any, ...], leaf: Any) -> jax.Array:
        try:
            array = jnp.asarray(leaf)
        except (TypeError, ValueError):
            raise TypeError(f"{leaf_name(name, path)} must be numeric, got {leaf!r}.") from None
        return array.astype(array.dtype if jnp.issubdtype(array.dtype, jnp.inexact) else float)

    return jax.tree.map_with_path(convert, tree)


def widened(tree: Tree) -> Tree:
    """Returns `tree` with float32 in place of half precision."""
    return jax.tree.map(lambda leaf: leaf.astype(working_dtype(leaf.dtype)), tree)


def real_parts(tree: Tree) -> Tree:
    """Returns `tree` with a pair of real arrays in place of each complex one."""
    return jax.tree.map(lambda x: (x.real, x.imag) if is_complex(x.dtype) else x, tree)


def from_real_parts(parts: Tree, like: Tree) -> Tree:
    return jax.tree.map(lambda x, p: jax.lax.complex(*p) if is_complex(x.dtype) else p, like, parts)


def unzipped(tuples: Tree, like: Tree, length: int = 2) -> list[Tree]:
    """The trees of a tree that has a tuple in the place of each leaf of `like`."""
    return [jax.tree.map(lambda _, parts, i=i: parts[i], like, tuples) for i in range(length)]


def holds(tree: Tree, kind: type) -> bool:
    """Whether a node of `tree` is a `kind`."""

    def matches(node: Any) -> bool:
        return isinstance(node, kind)

    return any(map(matches, jax.tree.leaves(tree, is_leaf=matches)))


def copied(tree: Tree) -> Tree:
    """A tree that shares no buffer with `tree`, so that both can be donated."""
    return jax.tree.map(jnp.copy, tree)


def zeros(leaf: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Zeros with the sharding of `leaf`, which `zeros_like` loses under `jit`."""
    return jnp.where(False, leaf, 0).astype(dtype)


def check_alike(
    tree: Tree,
    name: str,
    reference: Tree,
    reference_name: str,
    advice: str = "Use the same parameters for `init`, for the gradient and for `update`.",
) -> None:
    """Raises a `ValueError` unless both trees have one structure and the same shapes."""
    structure: Any  # JAX's annotations give a tree definition no `!=`
    leaves, structure = jax.tree.flatten_with_path(tree)
    expected, expected_structure = jax.tree.flatten_with_path(reference)
    if structure != expected_structure:
        paths, expected_paths = dict(leaves), dict(expected)
        faults = [f"{leaf_name(name, p)} is missing" for p in expected_paths if p not in paths]
        faults += [f"{leaf_name(name, p)} is unexpected" for p in paths if p not in expected_paths]
        detail = "; ".join(faults[:4]) or f"got {structure}, expected {expected_structure}"
        raise ValueError(f"`{name}` and {reference_name} differ in structure: {detail}. {advice}")
    for (path, leaf), (_, expected_leaf) in zip(leaves, expected, strict=True):
        try:
            chex.assert_equal_shape((leaf, expected_leaf))
        except AssertionError:
            raise ValueError(
                f"{leaf_name(name, path)} has shape {leaf.shape}, but in {reference_name} it has"
                f" shape {expected_leaf.shape}. {advice}"
            ) from None


def check_state(state: Any, expected: type) -> None:
    if not isinstance(state, expected):
        raise ValueError(
            f"`state` is a {type(state).__name__}, not a {expected.__name__}. Use the state from"
            " this optimizer's `init`, and restore a checkpoint with that as its target, or pass"
            " it through `upgrade`."
        )


def checked_gradients(gradients: Tree, reference: Tree) -> Tree:
    """Returns `gradients` as arrays that fit `reference`, a state's copy of the parameters."""

    def match_field(path: tuple[Any, ...], gradient: jax.Array, leaf: jax.Array) -> jax.Array:
        if is_complex(gradient.dtype) == is_complex(leaf.dtype):
            return gradient
        if is_complex(leaf.dtype):
            return gradient.astype(working_dtype(gradient.dtype, np.complex64))
        raise ValueError(
            f"{leaf_name('gradients', path)} is complex, but its parameter is real. Take the"
            " gradient's real part, or give `init` complex parameters."
        )

    gradients = float_arrays(gradients, "gradients")
    check_alike(gradients, "gradients", reference, "the parameters given to `init`")
    return jax.tree.map_with_path(match_field, gradients, reference)


def checked_params(params: Tree, gradients: Tree, needed_by: str) -> Tree:
    """Returns the `params` of an `update` call as arrays that fit `gradients`."""
    if params is None and jax.tree.leaves(gradients):
        raise ValueError(f"{needed_by} needs `params`: call `update(gradients, state, params)`.")
    params = trained(params, gradients)
    check_alike(params, "params", gradients, "the gradients")
    return params


def trained(params: Tree, gradients: Tree) -> Tree:
    """The arrays of `params`, without what has None for a gradient, as a model's functions do."""

    def keep(gradient: Any, param: Any) -> Any:
        return None if gradient is None else param

    with contextlib.suppress(ValueError):  # the caller's `check_alike` says how they differ
        params = jax.tree.map(keep, gradients, params, is_leaf=lambda node: node is None)
    return float_arrays(params, "params")
