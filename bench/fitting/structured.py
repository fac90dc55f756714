"""Paths, sparse data and terms, in float64, beside the solvers that specialize in each.

An error is the objective's relative excess over the best value that any solver found, and for a
path the worst over its strengths. Each solver gets its loosest setting that meets a goal: first the
error of our defaults, or 10⁻¹⁰ if that is larger, and then 10⁻⁶. Ours is a plain call, not under
`jit`, so its time includes tracing and the conversion of sparse matrices.
"""

import argparse
import functools
import warnings
from typing import Any

import jax
import numpy as np
from sklearn.exceptions import ConvergenceWarning

import nesterov_optax as nag
from bench.fitting.structured_problems import (
    CONTESTS,
    Contest,
    sparse_lasso,
    sparse_quantile_regression,
)
from bench.fitting.structured_tuning import OURS, PRIMAL_DUAL, RECORDED, Judge, Trial, results_in
from bench.timing import (
    Samples,
    environment,
    in_fresh_process,
    interleave,
    peak_bytes,
    print_table,
    spread,
    timed,
)

LEAST_GOAL, LOOSE_GOAL = 1e-10, 1e-6
ROUNDS = 3
SLOW_SECONDS = 2  # a job that takes longer is timed once
SCALES = (1, 10)
GROWING = {
    "sparse lasso": (sparse_lasso, 200_000),
    "sparse quantile regression": (sparse_quantile_regression, 25_000),
}


def work_of(answer: Any) -> tuple[int, str]:
    """Our evaluations, and a table's cell, which does not let a failure pass for a solve."""
    results = results_in(answer)
    evaluations = sum(int(np.sum(result.evaluations)) for result in results)
    failures = sum(int(np.sum(~result.converged)) for result in results)
    return evaluations, f"{evaluations:,}" + (f" ({failures} failed)" if failures else "")


def tune(name: str, contest: Contest, judge: Judge) -> list[tuple[float, dict[str, Trial]]]:
    """Each goal, with each solver's loosest trial that meets it."""
    default = judge.run(OURS, "defaults", functools.partial(contest.ours, None))
    columns = []
    for column, goal in enumerate([max(judge.error(default.values), LEAST_GOAL), LOOSE_GOAL]):
        recorded = {solver: settings[column] for solver, settings in RECORDED[name].items()}
        ours = judge.loosest(OURS, contest.ours, recorded[OURS], goal) if column else default
        trials = {OURS: ours}
        for peer, solve in contest.by_tolerance.items():
            trials[peer] = judge.loosest(peer, solve, recorded[peer], goal)
        trials |= {peer: judge.run(peer, "exact", job) for peer, job in contest.exact.items()}
        if problem := contest.restoration:
            trials[PRIMAL_DUAL] = judge.fewest_iterations(problem, recorded[PRIMAL_DUAL], goal)
        columns.append((goal, trials))
    return columns


def seconds_of(trials: dict[str, Trial]) -> dict[str, Samples]:
    """Interleaved rounds of the quick jobs. A slow one keeps the time of its trial."""
    once = {key: trial.seconds or timed(trial.job)[1] for key, trial in trials.items()}
    quick = {key: trial.job for key, trial in trials.items() if once[key] < SLOW_SECONDS}
    return {key: np.array([seconds]) for key, seconds in once.items()} | interleave(quick, ROUNDS)


def summary(samples: Samples, digits: int) -> str:
    return spread(samples, digits) if len(samples) > 1 else f"{samples[0]:.{digits}f} (once)"


def race(name: str, search: bool) -> None:
    contest = CONTESTS[name]()
    # So that no trial pays for compiling: skglm's kernels, or our solver with a `tol`.
    for solve in contest.by_tolerance.values():
        solve(1e-5)
    first_call = timed(functools.partial(contest.ours, None))[1]
    jax.block_until_ready(contest.ours(1e-3))
    judge, best = Judge(contest.objective, search), None
    while not np.array_equal(best, judge.best):  # a better value changes every error
        best, columns = judge.best, tune(name, contest, judge)
    seconds = seconds_of({f"{s} {t.setting}": t for _, ts in columns for s, t in ts.items()})

    def cells(solver: str, goal: float, trials: dict[str, Trial]) -> list[str]:
        trial, error = trials[solver], judge.error(trials[solver].values)
        own, ours = (seconds[f"{s} {trials[s].setting}"] for s in (solver, OURS))
        return [
            trial.setting + (f", {work_of(trial.result)[1]} evaluations" if solver == OURS else ""),
            f"{error:.0e}" + ("" if error <= goal else " †"),
            summary(1e3 * own, 0),
            "" if solver == OURS else summary(own / ours, 2),
        ]

    rows = [[s, *cells(s, *columns[0]), *cells(s, *columns[1])] for s in columns[0][1]]
    header = ["solver"]
    for goal, _ in columns:
        header += [f"for an error of {goal:.0e}", "error", "ms", "time / ours"]
    print_table(f"{name}: our first call takes {first_call:.1f} s", header, rows)
    if any("†" in cell for row in rows for cell in row):
        print("\n† Not reached within the bounds of the search. The time is that spent so far.")


def peak_growth(name: str, scale: int) -> int:
    """The bytes that a plain call, with its compilation, adds to this process's peak RSS."""
    jax.config.update("jax_enable_x64", True)
    solve = GROWING[name][0](scale).ours
    before = peak_bytes()
    jax.block_until_ready(solve(0.1))  # the tolerance changes the time, but not the memory
    return peak_bytes() - before


def growth() -> None:
    rows = []
    for name, (build, nonzeros) in GROWING.items():
        jobs = {str(scale): functools.partial(build(scale).ours, None) for scale in SCALES}
        counts, cells = zip(*(work_of(job()) for job in jobs.values()), strict=True)
        # The calls above have warmed up, and `interleave` would spend a round on that again.
        seconds = np.array([[timed(job)[1] for job in jobs.values()] for _ in range(ROUNDS)])
        each = 1e3 * seconds / counts
        small, large = (in_fresh_process(peak_growth, name, scale) for scale in SCALES)
        rows.append(
            [
                name,
                " and ".join(f"{nonzeros * scale:,}" for scale in SCALES),
                " and ".join(cells),
                " and ".join(f"{milliseconds:.3f}" for milliseconds in np.median(each, axis=0)),
                spread(each[:, 1] / each[:, 0], 1),
                spread(seconds[:, 1] / seconds[:, 0], 1),
                f"{small / 1e6:.0f} and {large / 1e6:.0f}",
                f"{(large - small) / (nonzeros * (SCALES[1] - SCALES[0])):.0f}",
            ]
        )
    header = ["problem", "non-zeros", "evaluations", "ms an evaluation", "their ratio"]
    header += ["ratio of times", "peak RSS growth with compilation, MB", "its slope, B a non-zero"]
    print_table("Ten times the non-zeros", header, rows)


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", ConvergenceWarning)
    tables = [*CONTESTS, "growth"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument(
        "--search", action="store_true", help="ignore the recorded settings, and search again"
    )
    options = parser.parse_args()
    print(environment())
    # So that no problem's first call pays for starting JAX.
    jax.block_until_ready(nag.minimize(lambda x: (x - 1) @ (x - 1), np.zeros(2)))
    for name in options.tables:
        if name == "growth":
            growth()
        else:
            race(name, options.search)


if __name__ == "__main__":
    main()
