"""`nesterov-optax steps`: the textbook's table."""

import argparse
from pathlib import Path

import numpy as np

import nesterov_optax as nag
from nesterov_optax.demo import flags, lessons, output

NAME = "steps"
SUMMARY = "Print Nesterov's method on J = θ²/2, step by step."
PICTURE = "both points at each step, and the gap"
_HEADINGS = {
    "old_theta": "old θ",
    "lookahead": "look-ahead",
    "gradient": "gradient",
    "new_velocity": "new v",
    "new_theta": "new θ",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--start", type=flags.finite, default=1.0, help="as in --start=-1e-3 (default: 1)"
    )
    lessons.add_arguments(parser, learning_rate=0.1, steps=3)


def run(arguments: argparse.Namespace) -> None:
    rate, momentum = arguments.learning_rate, arguments.momentum
    optimizer = nag.nesterov(rate, momentum, convention="displacement")
    path = lessons.trace(optimizer, lambda theta: theta**2 / 2, arguments.start, arguments.steps)
    with np.errstate(invalid="ignore", over="ignore"):
        velocities = np.diff(path.params)
    columns = [
        path.params[:-1],
        path.lookahead[:-1],
        path.gradient[:-1],
        velocities,
        path.params[1:],
    ]
    rows = list(enumerate(np.transpose(columns).tolist(), start=1))
    limit = nag.max_stable_learning_rate(1, momentum)
    if arguments.json:
        table = [{"step": step} | dict(zip(_HEADINGS, row, strict=True)) for step, row in rows]
        settings = {"start": arguments.start, "learning_rate": rate, "momentum": momentum}
        output.print_json(settings | {"max_stable_learning_rate": limit, "steps": table})
    else:
        cells = [[str(step), *(f"{value:.6g}" for value in row)] for step, row in rows]
        output.print_table(["step", *_HEADINGS.values()], cells)
        if rate > limit:
            print(f"\nThis rate is above the limit {limit:.3g}, so the steps grow without end.")
    if arguments.plot:
        _draw(arguments.plot, path)


def _draw(file: Path, path: nag.Trajectory) -> None:
    from nesterov_optax import plot

    with output.picture(file) as (left, right):
        plot.points(path, ax=left)
        plot.convergence({"Nesterov": path}, ax=right)
