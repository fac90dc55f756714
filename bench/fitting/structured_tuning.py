"""Finds the loosest setting at which a solver reaches a given error."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import nesterov_optax as nag
from bench.fitting.structured_images import Restoration, Steps
from bench.timing import timed

OURS, PRIMAL_DUAL = "ours", "pyproximal"
STRIDE = 0.5  # between tolerances, in digits
MOST_DIGITS = 14
SEARCH_SECONDS = 15  # for one solver and one goal, after which no further run starts
MAX_ITERATIONS = 6000  # of the primal-dual solver

# For each of the two goals: −log₁₀ of the tolerance, or the steps. A run tightens a tolerance that
# misses. It also loosens a peer's, which a change in our accuracy could leave too tight.
RECORDED: dict[str, dict[str, tuple[Any, Any]]] = {
    "lasso-path": {OURS: (None, 2), "`lasso_path`": (7, 4.5), "skglm": (6.5, 4.5)},
    "cross-validation": {OURS: (None, 2.5), "`LassoCV`": (7, 5), "skglm": (7, 4.5)},
    "logistic-path": {OURS: (None, 0.5), "liblinear": (7.5, 5.5), "skglm": (7.5, 5)},
    "sparse-lasso": {OURS: (None, 0.5), "`Lasso`": (5, 3), "skglm": (6, 5)},
    "quantile": {OURS: (None, 6)},
    "denoising": {OURS: (None, 5.5), PRIMAL_DUAL: (Steps(3, 0.6), Steps(3, 0.6))},
    "deblurring": {OURS: (None, 6), PRIMAL_DUAL: (Steps(10, 0.005), Steps(10, 0.007))},
}


class Trial(NamedTuple):
    """One solver at one setting."""

    setting: str
    job: Callable[[], Any]
    values: Any
    seconds: float | None  # unknown for a part of a longer run
    result: Any = None


def results_in(answer: Any) -> list[nag.Result | nag.Path]:
    """Those of ours, and none for a peer."""
    ours = nag.Result | nag.Path
    leaves = jax.tree.leaves(answer, is_leaf=lambda node: isinstance(node, ours))
    return [leaf for leaf in leaves if isinstance(leaf, ours)]


class Judge:
    """Runs each setting once, and keeps the best value that any solver found for each fit."""

    def __init__(self, objective: Callable[[Any], Any], search: bool) -> None:
        self.objective, self.search = objective, search
        self.best: Any = np.inf
        self.trials: dict[tuple[str, str], Trial] = {}
        self.traces: dict[Steps, np.ndarray] = {}

    def error(self, values: Any) -> float:
        return float(np.max(values / self.best - 1))

    def run(self, solver: str, setting: str, job: Callable[[], Any]) -> Trial:
        if (solver, setting) not in self.trials:
            answer, seconds = timed(job)
            fits = [np.asarray(result.params) for result in results_in(answer)] or answer
            values = self.objective(fits[0] if isinstance(answer, tuple) else fits)
            self.best = np.fmin(self.best, values)
            self.trials[solver, setting] = Trial(setting, job, values, seconds, answer)
        return self.trials[solver, setting]

    def loosest(
        self, solver: str, solve: Callable[[float], Any], digits: float, goal: float
    ) -> Trial:
        """The loosest tolerance that meets the goal or, if none is found, the last one tried."""
        spent, allowed = 0.0, SEARCH_SECONDS * (10 if self.search else 1)

        def at(digits: float) -> Trial:
            nonlocal spent
            job = functools.partial(solve, 10.0**-digits)
            trial = self.run(solver, f"tol 10^−{digits:g}", job)
            spent += trial.seconds
            return trial

        def meets(trial: Trial) -> bool:
            return self.error(trial.values) <= goal

        digits = STRIDE if self.search else digits
        trial = at(digits)
        may_loosen = self.search or solver != OURS
        while may_loosen and meets(trial) and digits > STRIDE and spent < allowed:
            if not meets(looser := at(digits - STRIDE)):
                break
            trial, digits = looser, digits - STRIDE
        while not meets(trial) and digits < MOST_DIGITS and spent < allowed:
            digits += STRIDE
            trial = at(digits)
        return trial

    def trace(self, problem: Restoration, steps: Steps) -> np.ndarray:
        """The primal-dual solver's objective after each iteration."""
        if steps not in self.traces:
            values: list[float] = []
            problem.primal_dual(steps, MAX_ITERATIONS, lambda x: values.append(self.objective(x)))
            self.traces[steps], self.best = np.array(values), np.fmin(self.best, min(values))
        return self.traces[steps]

    def fewest_iterations(self, problem: Restoration, recorded: Steps, goal: float) -> Trial:
        """The steps that meet the goal soonest or, if none does, come nearest."""

        def finish(steps: Steps) -> tuple[float, int]:
            errors = np.maximum(self.trace(problem, steps) / self.best - 1, goal)
            return errors.min(), int(errors.argmin()) + 1

        steps = min(problem.grid() if self.search else [recorded], key=finish)
        _, iterations = finish(steps)
        setting = f"step {steps.first:g}, decay {steps.decay:g}, {iterations:,} iterations"
        job = functools.partial(problem.primal_dual, steps, iterations)
        return Trial(setting, job, self.traces[steps][iterations - 1], None)
