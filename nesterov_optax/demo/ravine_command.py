"""`nesterov-optax ravine`: three methods in a narrow valley."""

import argparse
import math
from pathlib import Path
from typing import Any

import numpy as np

import nesterov_optax as nag
from nesterov_optax.demo import lessons, output
from nesterov_optax.demo.lessons import LABELS
from nesterov_optax.diagnostics import Method

NAME = "ravine"
SUMMARY = "Race SGD, heavy ball and Nesterov on (θ₁² + 50·θ₂²)/2 from (10, 1)."
PICTURE = "the paths and the gaps"
_CURVATURE = 50
_LIMITS = {"sgd": "2/L", "heavy_ball": "2(1 + β)/L", "nesterov": "2(1 + β)/((1 + 2β)L)"}
_WHY_NESTEROV = (
    "Its gradient is taken after the momentum jump, where the wall is steeper, so each\ncorrection"
    " across the ravine is larger than heavy ball's. Lower the rate."
)


def _ravine(theta: Any) -> Any:
    return (theta[0] ** 2 + _CURVATURE * theta[1] ** 2) / 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    lessons.add_arguments(parser, learning_rate=0.025, steps=100)


def run(arguments: argparse.Namespace) -> None:
    rate, momentum = arguments.learning_rate, arguments.momentum
    optimizers = [nag.sgd(rate), nag.heavy_ball(rate, momentum), nag.nesterov(rate, momentum)]
    paths, results = {}, {}
    for (method, label), optimizer in zip(LABELS.items(), optimizers, strict=True):
        paths[label] = lessons.trace(optimizer, _ravine, np.array([10.0, 1.0]), arguments.steps)
        limit = nag.max_stable_learning_rate(_CURVATURE, momentum, method)
        distance = math.hypot(*paths[label].params[-1])
        results[method] = {
            "distance": distance,
            "max_stable_learning_rate": limit,
            "diverged": rate > limit,
        }
    if arguments.json:
        settings = {"learning_rate": rate, "momentum": momentum, "steps": arguments.steps}
        output.print_json(settings | {"methods": results})
    else:
        _report(arguments, results)
    if arguments.plot:
        _draw(arguments.plot, paths)


def _report(arguments: argparse.Namespace, results: dict[Method, dict[str, Any]]) -> None:
    rows, notes = [], []
    for method, result in results.items():
        distance, limit, diverged = result.values()
        shown = f"{distance:.6e}" if math.isfinite(distance) else "overflow"
        rows.append([LABELS[method], shown, f"{limit:.3g}", "diverges" if diverged else ""])
        if diverged:
            notes.append(
                f"{LABELS[method]} diverges: the rate {arguments.learning_rate:g} is above its"
                f" limit, {limit:.3g}.\nThat is {_LIMITS[method]}, where L = {_CURVATURE} is the"
                " curvature across the ravine."
            )
    output.print_table(["method", f"‖θ‖ after {arguments.steps} steps", "stable below", ""], rows)
    if results["nesterov"]["diverged"] and not results["heavy_ball"]["diverged"]:
        notes.append(_WHY_NESTEROV)
    if notes:
        print("", *notes, sep="\n")


def _draw(file: Path, paths: dict[str, nag.Trajectory]) -> None:
    from nesterov_optax import plot

    with output.picture(file) as (left, right):
        plot.paths(_ravine, paths, ax=left)
        plot.convergence(paths, ax=right)
