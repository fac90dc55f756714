"""`nesterov-optax train`: its flags and its report."""

import argparse
import dataclasses
import time
from pathlib import Path
from typing import Any

import numpy as np

from nesterov_optax.demo import data, flags, output
from nesterov_optax.demo.errors import UsageError
from nesterov_optax.demo.settings import MODELS, OPTIMIZERS, SCHEDULES, Settings

NAME = "train"
SUMMARY = "Train a flax model, and print its test loss and accuracy at the iterate."
PICTURE = "the learning curves"
_MIN_STEPS = 1000
_MAX_STEPS_UNSAVED = 500
_OUTER_FLAGS = ("period", "outer_learning_rate", "outer_momentum")
_AVERAGES = {name: row for name, row in OPTIMIZERS.items() if row.window}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def per_optimizer(field: str, rows: dict[str, Any] = OPTIMIZERS) -> str:
        return ", ".join(f"{name} {getattr(row, field):g}" for name, row in rows.items())

    add = parser.add_argument
    add(
        "--data",
        type=Path,
        metavar="DIR",
        help="a folder of MNIST-format IDX files, gzipped or not (default: scikit-learn's digits)",
    )
    add("--model", choices=MODELS, default="mlp", help="default: %(default)s")
    add("--optimizer", choices=OPTIMIZERS, default="nesterov", help="default: %(default)s")
    add(
        "--learning-rate",
        type=flags.nonnegative,
        metavar="RATE",
        help="the peak rate, or that of averaged_soap at step 100"
        f" (default: {per_optimizer('learning_rate')})",
    )
    add(
        "--momentum",
        type=flags.momentum,
        help=f"Adam's b1 too (default: {Settings.momentum}; "
        f"{per_optimizer('momentum', _AVERAGES)})",
    )
    add(
        "--weight-decay",
        type=flags.nonnegative,
        metavar="DECAY",
        help="on kernels only, and decoupled for Adam and SOAP"
        f" (default: {per_optimizer('weight_decay')})",
    )
    add(
        "--schedule",
        choices=SCHEDULES,
        help="step divides the rate by 10 at half and at three quarters of the run"
        f" (default: {Settings.schedule}; constant for the averages)",
    )
    add(
        "--warmup",
        type=flags.fraction,
        metavar="FRACTION",
        help=f"the part of the run that warms up (default: {Settings.warmup}; at a constant rate,"
        " only averaged_adamw has one; averaged_soap has its own)",
    )
    add(
        "--clip-norm",
        type=flags.positive,
        metavar="NORM",
        help=f"the gradient's largest global norm (default: {Settings.clip_norm})",
    )
    epochs = ", ".join(f"{name} {model.epochs}" for name, model in MODELS.items())
    length = parser.add_mutually_exclusive_group().add_argument
    length(
        "--epochs",
        type=flags.count,
        metavar="N",
        help=f"default: {epochs}, or {_MIN_STEPS} steps if that is more",
    )
    length("--steps", type=flags.count, metavar="N", help="the run's length in batches")
    add("--batch-size", type=flags.count, metavar="N", help=f"default: {Settings.batch_size}")
    add(
        "--hidden",
        type=flags.count,
        nargs="+",
        metavar="WIDTH",
        help=f"the hidden dense layers (default: {Settings.hidden[0]})",
    )
    add("--seed", type=flags.seed, help=f"for weights and batches (default: {Settings.seed})")
    add(
        "--checkpoint",
        type=Path,
        metavar="DIR",
        help="save to this folder as the run goes, and resume from it when run again",
    )
    add(
        "--window",
        type=flags.share,
        metavar="FRACTION",
        help="the last part of the run that an average keeps"
        f" (default: {per_optimizer('window', _AVERAGES)})",
    )
    outer = parser.add_argument_group("the outer step of accelerated_adamw").add_argument
    outer("--period", type=flags.count, metavar="N", help=f"default: {Settings.period}")
    outer(
        "--outer-learning-rate",
        type=flags.nonnegative,
        metavar="RATE",
        help=f"default: {Settings.outer_learning_rate}",
    )
    outer(
        "--outer-momentum",
        type=flags.momentum,
        metavar="MOMENTUM",
        help=f"default: {Settings.outer_momentum}",
    )


def _settings(arguments: argparse.Namespace, examples: int) -> Settings:
    if arguments.optimizer == "sgd" and arguments.momentum:
        raise UsageError("--momentum: sgd has none. Use --optimizer heavy_ball or nesterov.")
    outer = [name for name in _OUTER_FLAGS if getattr(arguments, name) is not None]
    if outer and arguments.optimizer != "accelerated_adamw":
        raise UsageError(f"--{outer[0].replace('_', '-')} needs --optimizer accelerated_adamw.")
    is_averaged = arguments.optimizer in _AVERAGES
    if arguments.window and not is_averaged:
        raise UsageError(f"--window needs --optimizer {' or '.join(_AVERAGES)}.")
    batch_size = arguments.batch_size or min(Settings.batch_size, examples)
    if batch_size > examples:
        raise UsageError(f"--batch-size must be at most {examples}, the size of the training set.")
    steps = (arguments.epochs or MODELS[arguments.model].epochs) * (examples // batch_size)
    chosen = {
        field.name: value
        for field in dataclasses.fields(Settings)
        if (value := getattr(arguments, field.name)) is not None
    }
    derived: dict[str, Any] = {
        "batch_size": batch_size,
        "hidden": tuple(arguments.hidden or Settings.hidden),
        "steps": arguments.steps or (steps if arguments.epochs else max(steps, _MIN_STEPS)),
    }
    if derived["steps"] >= 2**31:
        raise UsageError(f"--epochs gives {derived['steps']:,} steps, and the limit is 2³¹ − 1.")
    unused = {"momentum": arguments.optimizer == "sgd"}
    unused["warmup"] = arguments.schedule == "constant" and not (is_averaged or arguments.warmup)
    unused |= dict.fromkeys(_OUTER_FLAGS, arguments.optimizer != "accelerated_adamw")
    derived |= {name: 0 for name, is_unused in unused.items() if is_unused}
    return Settings(**OPTIMIZERS[arguments.optimizer]._asdict() | chosen | derived)


def run(arguments: argparse.Namespace) -> None:
    # Imported here so that --help works, and a missing extra is reported, without them.
    from tqdm import tqdm

    from nesterov_optax.demo.checkpoints import Checkpoints
    from nesterov_optax.demo.training import Trainer

    dataset = data.load(arguments.data)
    settings = _settings(arguments, len(dataset.train.labels))
    started = time.perf_counter()
    trainer = Trainer(settings, dataset)
    checkpoints = arguments.checkpoint and Checkpoints(arguments.checkpoint, trainer, dataset)
    reported, scores = len(trainer.losses), {}
    with tqdm(total=settings.steps, initial=reported, desc=settings.optimizer, unit="step") as bar:
        for step in trainer.run():
            is_due = step - reported >= min(settings.steps / 10, _MAX_STEPS_UNSAVED)
            if is_due or step == settings.steps:
                reported = step
                if checkpoints:
                    checkpoints.save()
            if arguments.plot and step % trainer.epoch == 0 and step < settings.steps:
                scores[step] = trainer.score(trainer.variables(), dataset.test)
            bar.set_postfix(loss=f"{np.mean(trainer.losses[-50:]):.4f}", refresh=False)
            bar.update(step - bar.n)
    variables = trainer.variables()
    test = scores[settings.steps] = trainer.score(variables, dataset.test)
    trainer.check_recovered(variables, len(dataset.test.labels))  # so the same programs serve
    if arguments.json:
        report = {"test_accuracy": test.accuracy, "test_loss": test.loss}
        seconds = round(time.perf_counter() - started, 2)
        output.print_json(report | {"seconds": seconds} | dataclasses.asdict(settings))
    else:
        print(f"test loss {test.loss:.4f}, test accuracy {test.accuracy:.2%}")
    if arguments.plot:
        _draw(arguments.plot, settings, trainer.losses, scores)


def _draw(path: Path, settings: Settings, losses: list[float], scores: dict[int, Any]) -> None:
    from nesterov_optax import plot

    with output.picture(path) as (left, right):
        test_losses = {step: score.loss for step, score in scores.items()}
        plot.learning_curves(
            {settings.optimizer: losses}, {settings.optimizer: test_losses}, ax=left
        )
        accuracies = [100 * score.accuracy for score in scores.values()]
        right.plot(list(scores), accuracies, "o-", color=left.lines[0].get_color(), markersize=4)
        right.set(xlabel="step", ylabel="test accuracy at θ, %", xlim=left.get_xlim())
