"""A student's exercise: a formula, a start and a velocity, and each method's steps from there."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

import nesterov_optax as nag
from nesterov_optax._core.tracing import enable_x64
from nesterov_optax.demo import lessons
from nesterov_optax.demo.errors import UsageError
from nesterov_optax.demo.formula.expression import Expression
from nesterov_optax.demo.formula.parser import parse, parse_function
from nesterov_optax.diagnostics import Method


class Step(NamedTuple):
    """Each field has a number for each variable."""

    old_theta: list[float]
    lookahead: list[float]
    gradient: list[float]
    new_velocity: list[float]
    new_theta: list[float]


@dataclasses.dataclass(frozen=True)
class Exercise:
    objective: Expression
    variables: list[str]
    start: list[float]
    velocity: list[float]
    learning_rate: float
    momentum: float

    @staticmethod
    def read(
        objective: str, start: str | None, velocity: str | None, rate: float, momentum: float
    ) -> "Exercise":
        with _reading("--objective"):
            formula, names = parse_function(objective)
        if not names:
            raise UsageError(f"--objective: {formula} has no variable, such as x or θ.")
        theta = [1.0] * len(names) if start is None else _numbers("--start", start, names)
        v = [0.0] * len(names) if velocity is None else _numbers("--velocity", velocity, names)
        return Exercise(formula, names, theta, v, rate, momentum)

    def value(self, theta: Any) -> Any:
        return self.objective.value(dict(zip(self.variables, theta, strict=True)))

    def run(self, method: Method, steps: int) -> nag.Trajectory:
        start, rate = np.array(self.start), self.learning_rate
        if method == "sgd":
            return lessons.trace(nag.sgd(rate), self.value, start, steps)
        optimizer = getattr(nag, method)(rate, self.momentum, convention="displacement")
        return lessons.trace(optimizer, self.value, start, steps, np.array(self.velocity))

    def curvature(self) -> float | None:
        """The largest, if J is a convex quadratic. Only then is a rate's limit known."""
        if self.objective.degree != 2:
            return None
        with enable_x64():
            hessian = np.asarray(jax.jit(jax.hessian(self.value))(np.zeros(len(self.start))))
        if not np.isfinite(hessian).all():
            return None
        least, largest = np.linalg.eigvalsh(hessian)[[0, -1]]
        return float(largest) if largest > 0 and least >= -1e-12 * largest else None


def steps_of(run: nag.Trajectory) -> list[Step]:
    with np.errstate(invalid="ignore", over="ignore"):
        velocities = np.diff(run.params, axis=0)
    columns = run.params[:-1], run.lookahead[:-1], run.gradient[:-1], velocities, run.params[1:]
    return [*map(Step, *(column.tolist() for column in columns))]


@contextlib.contextmanager
def _reading(flag: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{flag} cannot be read: {error}.{advice}") from None


def _numbers(flag: str, text: str, names: list[str]) -> list[float]:
    """Such as 1, -0.5 or (π/2, ½) or w=3, b=0."""
    inside = re.fullmatch(r"\s*(?:[^=,;]*=\s*)?[(\[](.*[,;].*)[)\]]\s*", text)
    pairs = [part.rpartition("=")[::2] for part in re.split("[,;]", inside[1] if inside else text)]
    advice = " Put commas between the numbers, and write a decimal as 0.5."
    with _reading(flag, advice):
        parts = [parse(number) for _, number in pairs]
        labels = [str(parse(label)) for label, _ in pairs if label.strip()]
    if len(parts) != len(names):
        raise UsageError(
            f"{flag} has {len(parts)} number{'s' * (len(parts) > 1)}, but the objective has"
            f" {len(names)} variable{'s' * (len(names) > 1)}: {', '.join(names)}.{advice}"
        )
    if labels and len(names) > 1:  # a lone number may have any name, such as θ₀
        if sorted(labels) != sorted(names):
            raise UsageError(f"{flag} must name each of {', '.join(names)} once, or none of them.")
        parts = [parts[labels.index(name)] for name in names]
    with enable_x64():
        numbers = [np.nan if part.variables else float(part.value({})) for part in parts]
    if not np.isfinite(numbers).all():
        raise UsageError(f"{flag} must be finite numbers, got {text}.")
    return numbers
