"""What defines a training run, and the optimizer that it describes."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

import nesterov_optax as nag
from nesterov_optax._core.trees import Tree
from nesterov_optax.training.weight_decay import kernels


class Defaults(NamedTuple):
    learning_rate: float
    weight_decay: float
    momentum: float = 0.9
    schedule: str = "cosine"
    warmup: float = 0.05
    window: float | None = None


# Adam's decay is decoupled from the gradient, which puts it on another scale.
OPTIMIZERS = {
    "sgd": Defaults(0.3, 5e-4),
    "heavy_ball": Defaults(0.05, 5e-4),
    "nesterov": Defaults(0.05, 5e-4),
    "adam": Defaults(3e-3, 0.05),
    "nadamw": Defaults(3e-3, 0.05),
    "accelerated_adamw": Defaults(3e-3, 0.05),
    "averaged_adamw": Defaults(3e-3, 0.2, momentum=0.8, schedule="constant", window=0.1),
    # It warms up and anneals by itself. Many epochs need a stronger decay than its default.
    "averaged_soap": Defaults(0.01, 2.0, 0.65, schedule="constant", warmup=0.0, window=0.25),
}


class Model(NamedTuple):
    channels: tuple[int, ...]
    epochs: int
    steps_per_call: int


# XLA's CPU back end runs a convolution inside a loop up to ten times slower than outside one.
MODELS = {"mlp": Model((), 20, steps_per_call=50), "cnn": Model((16, 32), 8, steps_per_call=1)}
SCHEDULES = ("cosine", "step", "constant")


_OUTER = nag.accelerate.__kwdefaults__ or {}


@functools.partial(
    jax.tree_util.register_dataclass,
    meta_fields=(
        *("model", "optimizer", "steps", "schedule", "warmup"),
        *("batch_size", "hidden", "seed"),
    ),
    data_fields=(
        *("learning_rate", "weight_decay", "momentum", "clip_norm"),
        *("period", "outer_learning_rate", "outer_momentum", "window"),
    ),
)
@dataclass(frozen=True)
class Settings:
    """Everything but the data that decides a run's result.

    It is a pytree, so that runs that differ only in their numbers share one compiled loop.
    """

    optimizer: str
    learning_rate: float
    weight_decay: float
    steps: int
    model: str = "mlp"
    momentum: float = 0.9
    schedule: str = "cosine"
    warmup: float = 0.05
    clip_norm: float = 5.0
    period: int = _OUTER["period"]
    outer_learning_rate: float = _OUTER["learning_rate"]
    outer_momentum: float = _OUTER["momentum"]
    window: float | None = None  # the share of the run that an average keeps
    batch_size: int = 128
    hidden: tuple[int, ...] = (128,)
    seed: int = 0


def make_schedule(settings: Settings) -> optax.Schedule:
    """The learning rate at each step."""
    peak = settings.learning_rate
    warmup_steps = int(settings.warmup * settings.steps)
    rest = settings.steps - warmup_steps
    if settings.schedule == "constant":
        decay = optax.constant_schedule(peak)
    elif settings.schedule == "cosine":
        decay = optax.cosine_decay_schedule(peak, rest)
    else:
        decay = optax.piecewise_constant_schedule(peak, {rest / 2: 0.1, rest * 3 / 4: 0.1})
    return optax.join_schedules(
        [optax.linear_schedule(0, peak, warmup_steps), decay], [warmup_steps]
    )


def make_optimizer(settings: Settings) -> optax.GradientTransformation:
    """The optimizer, with clipping before it so that `eval_params` can answer."""
    rate, momentum = make_schedule(settings), settings.momentum
    decay: dict[str, Tree] = {"weight_decay": settings.weight_decay, "mask": kernels}
    match settings.optimizer:
        case "sgd":
            method = nag.sgd(rate, **decay)
        case "heavy_ball":
            method = nag.heavy_ball(rate, momentum, **decay)
        case "nesterov":
            method = nag.nesterov(rate, momentum, **decay)
        case "adam":
            method = optax.adamw(rate, momentum, **decay)
        case "nadamw":
            method = optax.nadamw(rate, momentum, **decay)
        case "accelerated_adamw":
            method = nag.accelerate(
                optax.adamw(rate, momentum, **decay),
                period=settings.period,
                learning_rate=settings.outer_learning_rate,
                momentum=settings.outer_momentum,
            )
        case "averaged_adamw" | "averaged_soap":
            window = None if settings.window is None else nag.schedules.window(settings.window)
            # An array even at 0, since the compiled loop traces it and needs the same state.
            averaged = getattr(nag, settings.optimizer)
            method = averaged(rate, momentum=jnp.array(momentum), decay=window, **decay)
        case unknown:
            raise ValueError(f"`optimizer` must be one of {list(OPTIMIZERS)}, got {unknown!r}.")
    return optax.chain(optax.clip_by_global_norm(settings.clip_norm), method)
