"""Keeps XLA's CPU back end from a fusion that it gets wrong in float64.

Before jax 0.12, its YNNPACK kernel for a product of matrices, a broadcast and a sum can be far off,
as for `vmap` of a mean squared error on 30,000 × 3. Its flag cannot be set from inside a caller's
`jit`, so each such product is followed by a rounding that changes nothing, which it cannot fuse.
"""

import operator
from typing import Any

import jax
import numpy as np
from jax.extend import core

from nesterov_optax._core.jaxprs import bare, like, map_jaxprs

_PRODUCTS = {"dot_general", "conv_general_dilated"}
_FLOAT64 = {"exponent_bits": 11, "mantissa_bits": 52}


def fenced(program: Any) -> Any:
    return program if jax.__version_info__ >= (0, 12) else _fenced(program, {})


def _fenced(jaxpr: Any, done: dict[int, Any]) -> Any:
    """One that needs no fence stays the same object, so that its lowering is shared."""
    if id(jaxpr) not in done:
        inner = bare(jaxpr)
        equations = [new for eqn in inner.eqns for new in _with_fence(eqn, done)]
        if len(equations) == len(inner.eqns) and all(map(operator.is_, equations, inner.eqns)):
            done[id(jaxpr)] = jaxpr
        else:
            done[id(jaxpr)] = like(jaxpr, inner.replace(eqns=equations))
    return done[id(jaxpr)]


def _with_fence(eqn: Any, done: dict[int, Any]) -> list[Any]:
    aval = eqn.outvars[0].aval if eqn.primitive.name in _PRODUCTS else None
    if aval is None or aval.dtype != np.float64 or aval.ndim < 2:
        return [map_jaxprs(lambda inner: _fenced(inner, done), eqn)]
    product = core.Var(aval)
    fence = eqn.replace(primitive=jax.lax.reduce_precision_p, invars=[product], params=_FLOAT64)
    return [eqn.replace(outvars=[product]), fence]
