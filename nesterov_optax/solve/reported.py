"""The dtypes of a result, which are the caller's own in whatever precision it was computed."""

import dataclasses
from typing import Any

import jax
import numpy as np

from nesterov_optax._core.programs import Program
from nesterov_optax._core.trees import DType, Tree, scalar_dtype, working_dtype
from nesterov_optax.solve.result import Result
from nesterov_optax.solve.terms import Term


@dataclasses.dataclass(frozen=True)
class Reported:
    leaves: tuple[Any, ...]  # of the parameters, the value, the auxiliary output, the multipliers
    scalar: DType  # of every other real number
    largest: float  # the most that every parameter can hold

    @staticmethod
    def of(params: Tree, objective: Program, terms: tuple[Term, ...]) -> "Reported":
        own = [x.dtype for x in jax.tree.leaves(params)]
        images = jax.tree.leaves([term.function.dtypes() for term in terms])
        images = [working_dtype(x if np.dtype(x).kind not in "biu" else float) for x in images]
        leaves = (*own, *jax.tree.leaves(objective.dtypes()), *images)
        canonical = (jax.dtypes.canonicalize_dtype(x, allow_extended_dtype=True) for x in leaves)
        largest = min(float(np.finfo(x).max) for x in own)
        return Reported(tuple(canonical), scalar_dtype(params), largest)

    def cast(self, result: Result) -> Result:
        fields = result.params, result.value, result.aux, result.multipliers
        leaves, structure = jax.tree.flatten(fields)
        pairs = zip(leaves, self.leaves, strict=True)
        params, value, aux, multipliers = structure.unflatten(_cast(*pair) for pair in pairs)
        residual = result.residual.astype(self.scalar)
        return result._replace(
            params=params, value=value, aux=aux, multipliers=multipliers, residual=residual
        )


def _cast(leaf: Any, dtype: Any) -> Any:
    return leaf if jax.typeof(leaf).dtype == dtype else jax.lax.convert_element_type(leaf, dtype)
