"""What `steps` and `ravine` share: their flags, and a run in double precision."""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import optax

import nesterov_optax as nag
from nesterov_optax._core.tracing import enable_x64
from nesterov_optax.demo import flags
from nesterov_optax.demo.errors import UsageError
from nesterov_optax.diagnostics import Method

LABELS: dict[Method, str] = {"sgd": "SGD", "heavy_ball": "heavy ball", "nesterov": "Nesterov"}
_MAX_STEPS = 10**6  # beyond this, the printed table or the picture would not fit in memory


def add_arguments(parser: argparse.ArgumentParser, learning_rate: float, steps: int) -> None:
    add, shown = parser.add_argument, "default: %(default)s"
    add(
        "--learning-rate", type=flags.nonnegative, default=learning_rate, metavar="RATE", help=shown
    )
    add("--momentum", type=flags.momentum, default=0.9, help=shown)
    add("--steps", type=flags.count, default=steps, metavar="N", help=shown)


def trace(
    optimizer: optax.GradientTransformation,
    fun: Callable[..., Any],
    start: Any,
    steps: int,
    velocity: Any = None,
) -> nag.Trajectory:
    if steps > _MAX_STEPS:
        raise UsageError(f"--steps must be at most {_MAX_STEPS:,}, to keep every step in memory.")
    with enable_x64():
        run = nag.trajectory(optimizer, fun, start, steps=steps, velocity=velocity)
        return nag.Trajectory(*jax.device_get(run))
