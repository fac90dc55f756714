"""The states of the averages. Their field names are the checkpoint format."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from nesterov_optax._core.hyperparameters import is_traced
from nesterov_optax._core.trees import Tree
from nesterov_optax._core.vectors import between, shifted
from nesterov_optax.points.states import Request, Tolerance, known_by


class Lag(NamedTuple):
    """z − θ is `average_decay` times `average_velocity`. The scalars are the last step's.

    An update can be written without the old velocity, but not without the old z − θ. So XLA can
    overwrite the first in place, and would have to copy the second.
    """

    average_velocity: Tree
    average_decay: jax.Array
    average_momentum: jax.Array


@known_by("average_weight")
class PointAverageState(NamedTuple):
    """θ lies between `average_point` and `params`, which no update has seen yet.

    A float comes first, so that a reader that goes by position cannot take format 2 for this one.
    """

    average_weight: jax.Array  # 1 − γ, that of `params`; `init` writes its 1 as −1
    average_count: jax.Array
    average_point: Tree  # θ before the last step
    average_lag: Lag | None  # only with a momentum
    inner_state: Any

    def tolerance(self) -> Tolerance:
        return Tolerance.ANYTHING

    def layout(self) -> Tree:
        return self.average_point

    def locate(self, params: Tree, request: Request) -> Tree:
        return params if request.lookahead else between(self.average_point, params, self.weight())

    def weight(self) -> jax.Array:
        """A restore that skips missing fields leaves those of `init` beside an old count."""
        is_mixed = (self.average_weight < 0) & (self.average_count > 0)
        if not is_traced(is_mixed) and is_mixed.any():
            raise ValueError(
                "`state` has counted steps but holds no average, as when a checkpoint of 0.2.0 is"
                " restored in part. Restore it without a target, and pass it through `upgrade`."
            )
        return abs(self.average_weight)

    def with_lag(self, params: Tree) -> "PointAverageState":
        """Without a momentum, z is `params`."""
        if self.average_lag:
            return self
        weight = self.weight()
        point = between(self.average_point, params, weight)
        velocity = optax.tree.sub(optax.tree.cast_like(params, point), point)
        return self._replace(average_lag=Lag(velocity, jnp.ones_like(weight), 0 * weight))


@known_by("average_count")
class AverageState(NamedTuple):
    """Format 2, which holds no θ. It is read, and never written."""

    average_count: jax.Array
    average_velocity: Tree
    average_decay: jax.Array
    average_momentum: jax.Array
    inner_state: Any

    def tolerance(self) -> Tolerance:
        return Tolerance.NOTHING

    def layout(self) -> Tree:
        return self.average_velocity

    def locate(self, params: Tree, request: Request) -> Tree:
        if request.lookahead:
            return params
        factor = -(1 - self.average_momentum) * self.average_decay
        return shifted(params, factor, self.average_velocity)

    def upgraded(self, iterate: Tree | None) -> PointAverageState:
        """Without an `iterate`, or before the first step, θ is whatever `params` will be."""
        count, velocity, decay, momentum, inner_state = self
        weight = ((count == 0) | (iterate is None)).astype(decay.dtype)
        point = optax.tree.zeros_like(velocity) if iterate is None else iterate
        return PointAverageState(weight, count, point, Lag(velocity, decay, momentum), inner_state)
