"""The dtypes of a result, which are the caller's own in whatever precision it was computed."""

import dataclasses
from typing import Any, TypeVar

import jax
import numpy as np

from nesterov_optax._core.programs import Program
from nesterov_optax._core.trees import DType, Tree, scalar_dtype, working_dtype
from nesterov_optax.solve.result import Path, Result
from nesterov_optax.solve.terms.term import Term

_Outcome = TypeVar("_Outcome", Result, Path)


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

    def cast(self, result: _Outcome) -> _Outcome:
        """Without x64 in force, it goes as far as 32 bits."""
        fields = result.params, result.value, result.aux, result.multipliers
        leaves, structure = jax.tree.flatten(fields)
        converted = map(_cast, leaves, self.leaves)
        params, value, aux, multipliers = jax.tree.unflatten(structure, converted)
        others = result._replace(params=None, value=None, aux=None, multipliers=())  # type: ignore[arg-type]
        others = jax.tree.map(lambda x: _cast(x, self.scalar) if x.dtype.kind == "f" else x, others)
        return others._replace(params=params, value=value, aux=aux, multipliers=multipliers)  # type: ignore[no-any-return]


def _cast(leaf: Any, dtype: Any) -> Any:
    dtype = jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)
    return leaf if jax.typeof(leaf).dtype == dtype else jax.lax.convert_element_type(leaf, dtype)
