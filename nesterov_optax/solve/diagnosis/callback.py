"""A check on the host that may raise when a traced program runs."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import batching, mlir


def passes(check: Callable[..., None], *leaves: Any) -> jax.Array:
    """True, once `check(*leaves)` has returned. It gets the axes of `vmap` in front."""
    return _check_p.bind(*leaves, check=check)  # type: ignore[no-any-return]


# `jax.pure_callback` runs on one device, and when it raises there the others wait for it for ever.
# This runs on every device. It also sees the whole batch of a `vmap` at once.
_check_p = core.Primitive("minimize_check")


def _check(*leaves: Any, check: Callable[..., None]) -> Any:
    check(*map(np.asarray, leaves))
    return np.ones((), bool)


def _check_batch(batch: Any, leaves: Any, axes: Any, **settings: Any) -> tuple[Any, None]:
    if all(axis is None for axis in axes):
        return _check_p.bind(*leaves, **settings), None
    in_front = (
        jnp.broadcast_to(x, (batch.size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(leaves, axes, strict=True)
    )
    return _check_p.bind(*in_front, **settings), None


def _lower_check(context: Any, *operands: Any, **settings: Any) -> Any:
    if context.module_context.lowering_parameters.for_export:
        raise NotImplementedError(
            "`minimize` reports a failure through a host callback, which cannot be exported. Pass"
            " `throw=False`, and check `converged`."
        )
    check = functools.partial(_check, **settings)
    if "tpu" in context.module_context.platforms:  # a transfer to the host must name its device
        callback = functools.partial(jax.pure_callback, check, jax.ShapeDtypeStruct((), bool))
        return mlir.lower_fun(callback, multiple_results=False)(context, *operands)
    results, _, _ = mlir.emit_python_callback(
        context,
        lambda *leaves: (check(*leaves),),
        None,
        list(operands),
        context.avals_in,
        context.avals_out,
        has_side_effect=False,
    )
    return results


_check_p.def_impl(lambda *leaves, **settings: jnp.asarray(_check(*leaves, **settings)))
_check_p.def_abstract_eval(lambda *leaves, **settings: jax.core.ShapedArray((), np.dtype(bool)))
batching.fancy_primitive_batchers[_check_p] = _check_batch
mlir.register_lowering(_check_p, _lower_check, cacheable=False)
