"""An exercise's steps as text: tables side by side, or a worked solution."""

from collections.abc import Mapping

import numpy as np

from nesterov_optax.demo import lessons, output
from nesterov_optax.demo.exercise import Exercise, Step
from nesterov_optax.diagnostics import Method

_HEADINGS = ("old θ", "look-ahead", "gradient", "new v", "new θ")
_NOISE = 1e-14


def point(numbers: list[float]) -> str:
    text = ", ".join(f"{number + 0.0:.6g}" for number in numbers)  # the sum turns −0 into 0
    return text if len(numbers) == 1 else f"({text})"


def without_noise(steps: list[Step]) -> list[Step]:
    """By hand, a number that drops all at once to the size of rounding is 0."""
    rows = np.array(steps)
    last = np.abs(rows[0])
    last[-1] = last[0]  # the first new θ follows the start
    for row in rows:
        is_noise = np.abs(row) < _NOISE * np.minimum(last, 1)
        row[is_noise], last = 0, np.where(is_noise, last, np.abs(row))
    return [Step(*row) for row in rows.tolist()]


def print_tables(tables: Mapping[Method, list[Step]]) -> None:
    """Only Nesterov's has a look-ahead, since the others take their gradients at θ."""
    count = len(next(iter(tables.values())))
    columns = [["", "step", *map(str, range(1, count + 1))]]
    for method, steps in tables.items():
        if len(columns) > 1:
            columns.append(["|"] * (count + 2))
        for heading, cells in zip(_HEADINGS, zip(*steps, strict=True), strict=True):
            title = lessons.LABELS[method] if heading == _HEADINGS[0] else ""
            if heading != "look-ahead" or method == "nesterov":
                columns.append([title, heading, *map(point, cells)])
    header, *rows = list(zip(*columns, strict=True))[len(tables) == 1 :]
    output.print_table(header, rows)


def print_solution(exercise: Exercise, method: Method, steps: list[Step]) -> None:
    rate, momentum, velocity = exercise.learning_rate, exercise.momentum, exercise.velocity
    print(
        f"{lessons.LABELS[method]}, with η = {rate:g}"
        + f" and β = {momentum:g}" * (method != "sgd")
    )
    for number, step in enumerate(steps, start=1):
        theta, g, new_v = point(step.old_theta), _factor(step.gradient), step.new_velocity
        jump, at = f"{momentum:g}·{_factor(velocity)}", step.old_theta
        lines = []
        if method == "nesterov":
            lines.append(("look-ahead", "θ + βv", f"{theta} + {jump}", at := step.lookahead))
        where = "look-ahead" if method == "nesterov" else "θ"
        lines.append(("g", f"∇J({where})", f"∇J({point(at).strip('()')})", step.gradient))
        if method == "sgd":
            lines.append(("new θ", "θ - ηg", f"{theta} - {rate:g}·{g}", step.new_theta))
        else:
            lines.append(("new v", "βv - ηg", f"{jump} - {rate:g}·{g}", new_v))
            lines.append(("new θ", "θ + new v", f"{theta} + {_factor(new_v)}", step.new_theta))
        print(f"\nstep {number}")
        for name, formula, filled, result in lines:
            print(f"  {name} = {formula} = {filled} = {point(result)}")
        velocity = new_v


def _factor(numbers: list[float]) -> str:
    text = point(numbers)
    return f"({text})" if text.startswith("-") else text
