"""`minimize` with its stopping rule, in float64, beside peers that are told when to stop.

A peer runs in one compiled loop for exactly the steps that it needs to match `minimize`'s answer:
in accuracy, which is the norm of the gradient or of the gradient mapping, and in value, within
4 ulps. Its time is given relative to that of `minimize` under `jax.jit`.
"""

import collections
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import nesterov_optax as nag
from bench.fitting.checkouts import package_in, parser_with_checkout
from bench.fitting.problems import Problem, chosen_problems, evaluations_of, rosenbrock
from bench.fitting.solvers import Solver, compiled_loop, solvers_for
from bench.timing import environment, geometric_mean, interleave, print_table, spread, timed

MAX_STEPS = 5000
FROZEN = 100  # steps without any motion, after which a peer is not followed further
ROUNDS = 5
PEERS = ("L-BFGS", "restarted FISTA")
GOALS = ("accuracy", "value")


class Finish(NamedTuple):
    """The step at which a peer first met a goal or, if it never did, was nearest."""

    steps: int
    reached: bool
    best: float


class Race(NamedTuple):
    results: dict[str, nag.Result]  # for "ours", and perhaps "other"
    first_calls: dict[str, float]
    accuracy: float
    finishes: dict[str, Finish]
    seconds: dict[str, Any]


def inaccuracy(problem: Problem, rate: float, x: Any) -> jax.Array:
    gradient, penalty = jax.grad(problem.fun)(x, *problem.data), problem.penalty
    if penalty.ours is None:
        return jnp.linalg.norm(gradient)
    moved = penalty.theirs(x - rate * gradient, penalty.their_numbers, rate)
    return jnp.linalg.norm(x - moved) / rate


def mapping_rate(problem: Problem, solution: Any) -> float:
    """1/L, with the curvature at the solution where there is no global L."""
    if problem.lipschitz is not None:
        return 1 / problem.lipschitz
    return 1 / np.linalg.norm(jax.jit(jax.hessian(problem.fun))(solution, *problem.data), 2)


def finishes_of(
    make: Callable[..., Solver], problem: Problem, rate: float, goals: Any
) -> list[Finish]:
    """Follows a peer, and finds its finish for each of the goals."""

    def run(start: Any, data: Any) -> Any:
        solver, traced = make(lambda x: problem.fun(x, *data), problem), problem._replace(data=data)

        def unfinished(loop: Any) -> Any:
            steps, _, still, best, _ = loop
            return (steps < MAX_STEPS) & (still < FROZEN) & jnp.any(best > goals)

        def advance(loop: Any) -> Any:
            steps, carry, still, best, best_steps = loop
            old, carry = solver.answer(carry), solver.step(carry)
            x = solver.answer(carry)
            now = jnp.stack([inaccuracy(traced, rate, x), traced.objective(x)])
            better = (now < best) & (best > goals)
            still = jnp.where(jnp.any(jnp.abs(x - old) > 0), 0, still + 1)
            best_steps = jnp.where(better, steps + 1, best_steps)
            return steps + 1, carry, still, jnp.where(better, now, best), best_steps

        first = (0, solver.start(start), 0, jnp.full(2, jnp.inf), jnp.zeros(2, int))
        return jax.lax.while_loop(unfinished, advance, first)[3:]

    return [
        Finish(int(steps), bool(best <= goal), float(best))
        for best, steps, goal in zip(*problem.compiled(run)(), goals, strict=True)
    ]


def race(problem: Problem, packages: dict[str, ModuleType]) -> Race:
    jobs = {key: problem.minimizer(package) for key, package in packages.items()}
    results, first_calls = {}, {}
    for key, job in jobs.items():
        results[key], first_calls[key] = timed(job)
    jobs["jit"] = problem.compiled_minimizer()
    answer = results["ours"].params
    rate = mapping_rate(problem, answer)
    accuracy = float(jax.jit(functools.partial(inaccuracy, problem, rate))(answer))
    value = float(results["ours"].value)
    goals = np.array([accuracy, value + 4 * np.spacing(abs(value))])
    finishes = {}
    for peer, make in solvers_for(problem).items():
        if peer in PEERS:
            loop = compiled_loop(make, problem)
            for goal, finish in zip(GOALS, finishes_of(make, problem, rate, goals), strict=True):
                finishes[f"{peer}, same {goal}"] = finish
                jobs[f"{peer}, same {goal}"] = functools.partial(loop, finish.steps)
    return Race(results, first_calls, accuracy, finishes, interleave(jobs, ROUNDS))


def own_cells(race: Race, key: str) -> list[str]:
    milliseconds, first_call = 1e3 * np.median(race.seconds[key]), race.first_calls[key]
    return [evaluations_of(race.results[key]), f"{milliseconds:.1f}", f"{first_call:.1f}"]


def print_own(title: str, races: dict[str, Race]) -> None:
    rows = [
        [
            name,
            *own_cells(r, "ours"),
            f"{1e3 * np.median(r.seconds['jit']):.1f}",
            f"{r.accuracy:.0e}",
        ]
        for name, r in races.items()
    ]
    header = ["problem", "evaluations", "ms", "first call, s", "ms under `jit`", "accuracy"]
    print_table(f"{title}: `minimize`", header, rows)


def print_peers(title: str, races: dict[str, Race]) -> None:
    columns = [f"{peer}, same {goal}" for peer in PEERS for goal in GOALS]
    rows, ratios = [], collections.defaultdict(list)
    for name, r in races.items():
        cells = {}
        for key, finish in r.finishes.items():
            ratios[key].append(r.seconds[key] / r.seconds["jit"])
            cells[key] = f"{spread(ratios[key][-1])}, {finish.steps:,} steps"
            if not finish.reached:
                cells[key] += f" † {finish.best:.0e}" if key.endswith("accuracy") else " †"
        rows.append([name, *(cells.get(key, "") for key in columns)])
    means = [spread(geometric_mean(ratios[key])) if key in ratios else "" for key in columns]
    rows.append(["geometric mean", *means])
    print_table(f"{title}: a peer's time over ours under `jit`", ["problem", *columns], rows)
    print(f"\n† Not reached in {MAX_STEPS:,} steps, and timed to the step where it was best.")


def print_other(title: str, races: dict[str, Race]) -> None:
    def cells(work: float, times: Any, first_call: float) -> list[str]:
        return [f"{work:.2f}", spread(times), f"{first_call:.2f}"]

    rows, ratios = [], []
    for name, r in races.items():
        work = {key: int(result.evaluations) for key, result in r.results.items()}
        ratios.append([pair["ours"] / pair["other"] for pair in (work, r.seconds, r.first_calls)])
        rows.append([name, *own_cells(r, "other"), *cells(*ratios[-1])])
    rows.append(
        ["geometric mean", "", "", "", *cells(*map(geometric_mean, zip(*ratios, strict=True)))]
    )
    header = ["problem", "its evaluations", "its ms", "its first call, s"]
    header += [f"{column}, ours / its" for column in ("evaluations", "time", "first call")]
    print_table(f"{title}: the other checkout", header, rows)


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    parser = parser_with_checkout(__doc__)
    groups, against = chosen_problems(parser), parser.parse_args().against
    packages = {"ours": nag} | ({"other": package_in(against)} if against else {})
    print(environment())
    for package in packages.values():  # so that no problem's first call pays for starting JAX
        jax.block_until_ready(Problem(rosenbrock, np.zeros(2)).minimizer(package)())
    for title, problems in groups.items():
        races = {name: race(problem, packages) for name, problem in problems.items()}
        print_own(title, races)
        print_peers(title, races)
        if against:
            print_other(title, races)


if __name__ == "__main__":
    main()
