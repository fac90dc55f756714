"""`nesterov-optax steps`: the textbook's table, for its exercise or the student's own."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

import nesterov_optax as nag
from nesterov_optax._core.tracing import enable_x64
from nesterov_optax.demo import lessons, output, worked
from nesterov_optax.demo.errors import UsageError
from nesterov_optax.demo.exercise import Exercise, Step, steps_of
from nesterov_optax.diagnostics import Method

NAME = "steps"
SUMMARY = "Print Nesterov's method step by step, on J = θ²/2 or on a formula of your own."
PICTURE = "each method's points, and J at each step"
SIGNED = ("--objective", "--start", "--velocity")  # flags whose values may begin with a minus
_TEXTBOOK = "θ²/2"
_ALIASES = {"momentum": "heavy_ball", "gd": "sgd", "nag": "nesterov"}


def _methods(text: str) -> list[str]:
    names = [name.strip().lower().replace("-", "_").replace(" ", "_") for name in text.split(",")]
    names = [_ALIASES.get(name, name) for name in names]
    if not set(names) <= set(lessons.LABELS):
        raise argparse.ArgumentTypeError(f"must be among {', '.join(lessons.LABELS)}, got {text}")
    return names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--objective", metavar="J", help=f'a formula, such as "x^2 + 2y^2" (default: {_TEXTBOOK})')
    add("--start", metavar="θ", help="a number for each variable: 1,2 or x=1,y=2 (default: ones)")
    add("--velocity", metavar="V", help="the last displacement, with its sign (default: zeros)")
    add(
        "--method",
        type=_methods,
        nargs="+",
        action="extend",
        help=f"one or several of {', '.join(lessons.LABELS)} (default: nesterov)",
    )
    lessons.add_arguments(parser, learning_rate=0.1, steps=3)
    add("--explain", action="store_true", help="print each step with its numbers put in")


def run(arguments: argparse.Namespace) -> None:
    objective = _TEXTBOOK if arguments.objective is None else arguments.objective
    exercise = Exercise.read(
        objective, arguments.start, arguments.velocity, arguments.learning_rate, arguments.momentum
    )
    methods = dict.fromkeys(name for names in arguments.method or [["nesterov"]] for name in names)
    if any(exercise.velocity) and set(methods) == {"sgd"}:
        raise UsageError("--velocity has no effect on sgd, which keeps none.")
    if arguments.explain and arguments.json:
        raise UsageError("--explain prints text, so it cannot go with --json.")
    runs = {method: exercise.run(method, arguments.steps) for method in methods}
    for path in runs.values():
        if np.isnan(path.value[0]) or not np.isfinite(path.gradient[0]).all():
            raise UsageError(
                f"J = {exercise.objective} or its gradient is not defined, or overflows, at the"
                " first point. Change --start or --velocity."
            )
    tables, curvature = {m: steps_of(path) for m, path in runs.items()}, exercise.curvature()
    limits = {
        method: curvature and nag.max_stable_learning_rate(curvature, exercise.momentum, method)
        for method in methods
    }
    if arguments.json:
        output.print_json(_report(exercise, tables, limits))
    else:
        if arguments.objective is not None:  # as it was understood
            print(f"J({', '.join(exercise.variables)}) = {exercise.objective}\n")
        tables = {method: worked.without_noise(steps) for method, steps in tables.items()}
        if arguments.explain:
            for method, steps in tables.items():
                worked.print_solution(exercise, method, steps)
                print()
        worked.print_tables(tables)
        for method, path in runs.items():
            _remark(method, path, exercise.learning_rate, limits[method], len(runs) > 1)
    if arguments.plot:
        _draw(arguments.plot, exercise, {lessons.LABELS[m]: path for m, path in runs.items()})


def _report(
    exercise: Exercise, tables: dict[Method, list[Step]], limits: dict[Method, Any]
) -> dict[str, Any]:
    """The first method's results stand at the top too."""

    def point(numbers: list[float]) -> Any:
        return numbers[0] if len(numbers) == 1 else numbers

    def row(number: int, step: Step) -> dict[str, Any]:
        return {"step": number} | dict(zip(step._fields, map(point, step), strict=True))

    results = {
        method: {
            "max_stable_learning_rate": limits[method],
            "steps": [row(*numbered) for numbered in enumerate(steps, start=1)],
        }
        for method, steps in tables.items()
    }
    return {
        "objective": str(exercise.objective),
        "variables": exercise.variables,
        "start": point(exercise.start),
        "velocity": point(exercise.velocity),
        "learning_rate": exercise.learning_rate,
        "momentum": exercise.momentum,
        "method": next(iter(results)),
        **next(iter(results.values())),
        **({"methods": results} if len(results) > 1 else {}),
    }


def _remark(method: Method, path: nag.Trajectory, rate: float, limit: Any, named: bool) -> None:
    whose = f"{lessons.LABELS[method]}: " * named
    is_sound = np.isfinite(path.params).all(axis=1) & ~np.isnan(path.value)
    if limit and rate > limit:
        print(
            f"\n{whose}This rate is above the limit {limit:.3g}, so from almost any start the"
            " steps grow without end."
        )
    elif not is_sound.all():
        step = np.argmin(is_sound)
        print(f"\n{whose}Step {step} overflows, or leaves the domain of J. Try a lower rate.")


def _draw(file: Path, exercise: Exercise, runs: dict[str, nag.Trajectory]) -> None:
    from nesterov_optax import plot

    names = exercise.variables
    with output.picture(file) as (left, right), enable_x64():
        if len(names) == 1:
            plot.points(runs if len(runs) > 1 else next(iter(runs.values())), ax=left)
            left.set(ylabel=names[0])
        elif len(names) == 2:
            plot.paths(exercise.value, runs, ax=left).set(xlabel=names[0], ylabel=names[1])
        else:
            left.remove()
            right.set_subplotspec(right.get_gridspec()[:])
        plot.values(runs, ax=right)
