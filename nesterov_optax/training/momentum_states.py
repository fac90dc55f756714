"""The states of the training methods. Their field names are the checkpoint format.

Each method and convention names its scalar differently, so that a checkpoint of one cannot be
restored into another. That scalar times `velocity` is the momentum term, y − θ.
"""

from typing import NamedTuple, TypeAlias

import jax

from nesterov_optax._core.trees import Tree
from nesterov_optax._core.vectors import shifted
from nesterov_optax.points.states import Request, Tolerance, known_by


def _shift(params: Tree, factor: jax.Array, velocity: Tree, request: Request) -> Tree:
    if request.scale is not None:
        factor = factor * request.scale.astype(factor.dtype)
    return shifted(params, factor, velocity)


def _locate_from_iterate(state: "MomentumState", params: Tree, request: Request) -> Tree:
    _, velocity, factor = state
    return _shift(params, factor, velocity, request) if request.lookahead else params


def _locate_from_lookahead(state: "MomentumState", params: Tree, request: Request) -> Tree:
    _, velocity, factor = state
    return params if request.lookahead else _shift(params, -factor, velocity, request)


@known_by("sgd_count")
class SGDState(NamedTuple):
    """The state of `sgd`, whose two points are both `params`."""

    sgd_count: jax.Array

    def tolerance(self) -> Tolerance:
        return Tolerance.SCALING

    def layout(self) -> None:
        return None

    def locate(self, params: Tree, request: Request) -> Tree:
        return params


@known_by("heavy_ball_gradient_factor")
class HeavyBallGradientState(NamedTuple):
    """The factor is −ηβ of the coming step."""

    count: jax.Array  # type: ignore[assignment]
    velocity: Tree
    heavy_ball_gradient_factor: jax.Array

    def tolerance(self) -> Tolerance:
        return Tolerance.SCALING

    def layout(self) -> Tree:
        return self.velocity

    def locate(self, params: Tree, request: Request) -> Tree:
        return _locate_from_iterate(self, params, request)


@known_by("heavy_ball_displacement_factor")
class HeavyBallDisplacementState(NamedTuple):
    """The factor is β of the coming step."""

    count: jax.Array  # type: ignore[assignment]
    velocity: Tree
    heavy_ball_displacement_factor: jax.Array

    def tolerance(self) -> Tolerance:
        return Tolerance.SCALING

    def layout(self) -> Tree:
        return self.velocity

    def locate(self, params: Tree, request: Request) -> Tree:
        return _locate_from_iterate(self, params, request)


@known_by("nesterov_gradient_factor")
class NesterovGradientState(NamedTuple):
    """The factor is −η of the last step times β of the coming one."""

    count: jax.Array  # type: ignore[assignment]
    velocity: Tree
    nesterov_gradient_factor: jax.Array

    def tolerance(self) -> Tolerance:
        return Tolerance.SCALING

    def layout(self) -> Tree:
        return self.velocity

    def locate(self, params: Tree, request: Request) -> Tree:
        return _locate_from_lookahead(self, params, request)


@known_by("nesterov_displacement_factor")
class NesterovDisplacementState(NamedTuple):
    """The factor is β of the coming step."""

    count: jax.Array  # type: ignore[assignment]
    velocity: Tree
    nesterov_displacement_factor: jax.Array

    def tolerance(self) -> Tolerance:
        return Tolerance.SCALING

    def layout(self) -> Tree:
        return self.velocity

    def locate(self, params: Tree, request: Request) -> Tree:
        return _locate_from_lookahead(self, params, request)


MomentumState: TypeAlias = (
    HeavyBallGradientState
    | HeavyBallDisplacementState
    | NesterovGradientState
    | NesterovDisplacementState
)
