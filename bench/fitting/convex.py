"""The convex methods and their peers: the work to close all but 10⁻⁸ of the starting gap.

A gradient with its value counts 1, and a bare value ½. Each solver is then timed for exactly the
steps that it needed, in one compiled loop with no stopping rule. `fista` and `pogm` step by 1/L,
so they run only where there is a global L.
"""

import argparse
import collections
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench.fitting.problems import Problem, chosen_problems
from bench.fitting.solvers import (
    SOLVERS,
    Solver,
    auto_fista,
    compiled_run,
    restarted_fista,
    solvers_for,
)
from bench.timing import environment, geometric_mean, interleave, print_table, spread

GAP = 1e-8
MAX_STEPS = 50_000
ROUNDS = 9


def counting(fun: Callable[[Any], Any], tally: list[float]) -> Callable[[Any], Any]:
    """`fun`, which adds the cost of each call to `tally` as the compiled program runs."""

    def charge(cost: float) -> None:
        jax.debug.callback(lambda: tally.append(cost))

    @jax.custom_vjp
    def counted(x: Any) -> Any:
        charge(0.5)
        return fun(x)

    def forward(x: Any) -> Any:
        charge(1.0)
        return jax.value_and_grad(fun)(x)

    counted.defvjp(forward, lambda gradient, weight: (weight * gradient,))
    return counted


def work_needed(make: Callable[..., Solver], problem: Problem, target: float) -> tuple[int, float]:
    """The steps and the evaluations after which the objective is first at most `target`."""
    tally: list[float] = []
    solver = make(counting(lambda x: problem.fun(x, *problem.data), tally), problem)

    def unfinished(carry: Any) -> Any:
        return ~(problem.objective(solver.answer(carry[1])) <= target) & (carry[0] < MAX_STEPS)

    start = (0, solver.start(jnp.asarray(problem.start)))
    steps, _ = jax.lax.while_loop(unfinished, lambda c: (c[0] + 1, solver.step(c[1])), start)
    jax.effects_barrier()
    if steps == MAX_STEPS:
        raise RuntimeError(f"{make.__name__} did not reach the target in {MAX_STEPS} steps")
    return int(steps), sum(tally)


def target_of(problem: Problem) -> float:
    """The peers must reach it too, so an optimum that was too low could not go unnoticed."""
    answers = [compiled_run(make, problem, 5000)() for make in (auto_fista, restarted_fista)]
    optimum = min(map(problem.objective, answers))
    return float(optimum + GAP * (problem.objective(problem.start) - optimum))


def compare(title: str, problems: dict[str, Problem]) -> None:
    ours, *peers = SOLVERS
    work_rows, time_rows = [], []
    work_ratios, time_ratios = collections.defaultdict(list), collections.defaultdict(list)
    for name, problem in problems.items():
        target, solvers = target_of(problem), solvers_for(problem)
        work = {key: work_needed(make, problem, target) for key, make in solvers.items()}
        jobs = {key: compiled_run(make, problem, work[key][0]) for key, make in solvers.items()}
        seconds = interleave(jobs, ROUNDS)
        for key in solvers:
            work_ratios[key].append(work[key][1] / work[ours][1])
            time_ratios[key].append(seconds[key] / seconds[ours])
        work_rows.append([name, *(f"{work[k][1]:,.0f}" if k in work else "" for k in SOLVERS)])
        ratios = [spread(time_ratios[key][-1], 1) if key in work else "" for key in peers]
        time_rows.append([name, f"{1e3 * np.median(seconds[ours]):.1f} ms", *ratios])

    def means(ratios: dict[str, list[Any]], show: Callable[[Any], str]) -> list[str]:
        cells = [show(geometric_mean(ratios[key])) if key in ratios else "" for key in peers]
        return ["geometric mean of the ratios", "", *cells]

    header = ["problem", *SOLVERS]
    print_table(f"{title}: evaluations", header, [*work_rows, means(work_ratios, "{:.2f}×".format)])
    print_table(
        f"{title}: time relative to {ours}", header, [*time_rows, means(time_ratios, spread)]
    )


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    groups = chosen_problems(argparse.ArgumentParser(description=__doc__))
    print(environment())
    for title, problems in groups.items():
        compare(title, problems)


if __name__ == "__main__":
    main()
