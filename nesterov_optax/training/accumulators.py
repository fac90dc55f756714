"""The dtype of a velocity."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nesterov_optax._core.hyperparameters import is_traced
from nesterov_optax._core.trees import (
    DType,
    Scalar,
    Tree,
    epsilon,
    is_complex,
    working_dtype,
    zeros,
)


def velocity_at_rest(
    accumulator_dtype: Any, momentum_at: Callable[[jax.Array], Scalar]
) -> Callable[[Tree], Tree]:
    """Returns the function from the parameters to the first velocity."""
    accumulator = _checked_accumulator(accumulator_dtype)

    def check_decays(dtype: DType) -> None:
        first = momentum_at(jnp.zeros((), jnp.int32))
        if not is_traced(first) and 1 - float(first) < epsilon(dtype) / 2:
            raise ValueError(
                f"`momentum`={first:.9g} cannot decay a {dtype} velocity: each product rounds back"
                " to where it was. Use a wider `accumulator_dtype` or a lower momentum."
            )

    def of_leaf(param: jax.Array) -> jax.Array:
        dtype = working_dtype(param.dtype) if accumulator is None else accumulator
        if is_complex(param.dtype):
            dtype = working_dtype(dtype, np.complex64)
        return zeros(param, dtype)

    def at_rest(params: Tree) -> Tree:
        velocity = jax.tree.map(of_leaf, params)
        for dtype in {leaf.dtype for leaf in jax.tree.leaves(velocity)}:
            check_decays(dtype)
        return velocity

    if accumulator is not None:
        check_decays(accumulator)
    return at_rest


def _checked_accumulator(accumulator_dtype: Any) -> DType | None:
    if accumulator_dtype is None:
        return None
    if isinstance(accumulator_dtype, jax.Array | np.ndarray | np.generic):
        raise ValueError(
            "`accumulator_dtype` must be a dtype, got an array. `optax.inject_hyperparams` takes a"
            ' dtype for a schedule unless it is given `static_args=("accumulator_dtype",)`.'
        )
    try:
        dtype: DType = jax.dtypes.canonicalize_dtype(accumulator_dtype)
    except TypeError as error:
        raise TypeError(f"`accumulator_dtype` must be a dtype such as float32: {error}.") from None
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(
            f"`accumulator_dtype` must be a real floating-point type such as float32, got {dtype}."
            " Complex leaves get its complex counterpart."
        )
    return dtype
