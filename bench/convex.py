"""`auto_fista` beside jaxopt and L-BFGS: the work to close all but 10⁻⁸ of the starting gap.

A gradient with its value counts 1, and a bare value ½. Each solver is then timed for exactly the
steps that it needed, in one compiled loop with no stopping rule.
"""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jaxopt
import numpy as np
import optax

import nesterov_optax as nag
from bench.problems import Problem, other_problems, ten_problems
from bench.timing import environment, interleave, print_table, spread

GAP = 1e-8
MAX_STEPS = 20_000
ROUNDS = 9


class Solver(NamedTuple):
    start: Callable[[Any], Any]
    step: Callable[[Any], Any]
    answer: Callable[[Any], Any]


def ours(fun: Callable[..., Any], problem: Problem) -> Solver:
    optimizer = nag.auto_fista(prox=problem.penalty.ours)

    def step(carry: Any) -> Any:
        params, state = carry
        value, gradient = jax.value_and_grad(fun)(params)
        updates, state = optimizer.update(gradient, state, params, value=value)
        return optax.apply_updates(params, updates), state

    return Solver(lambda x: (x, optimizer.init(x)), step, lambda c: nag.eval_params(c[1], c[0]))


def proximal_gradient(fun: Callable[..., Any], problem: Problem) -> Solver:
    solver = jaxopt.ProximalGradient(fun, problem.penalty.theirs)
    numbers = problem.penalty.their_numbers
    return Solver(
        lambda x: (x, solver.init_state(x, numbers)),
        lambda carry: tuple(solver.update(*carry, numbers)),
        lambda carry: carry[0],
    )


def lbfgs(fun: Callable[..., Any], problem: Problem) -> Solver:
    optimizer = optax.lbfgs()

    def step(carry: Any) -> Any:
        params, state = carry
        value, gradient = optax.value_and_grad_from_state(fun)(params, state=state)
        updates, state = optimizer.update(
            gradient, state, params, value=value, grad=gradient, value_fn=fun
        )
        return optax.apply_updates(params, updates), state

    return Solver(lambda x: (x, optimizer.init(x)), step, lambda carry: carry[0])


def solvers_for(problem: Problem) -> dict[str, Callable[..., Solver]]:
    smooth = {"L-BFGS": lbfgs} if problem.penalty.ours is None else {}
    return {"ours": ours, "jaxopt": proximal_gradient} | smooth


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


def compiled_run(make: Callable[..., Solver], problem: Problem, steps: int) -> Any:
    def run(start: Any, data: Any) -> Any:
        solver = make(lambda x: problem.fun(x, *data), problem)
        carry = jax.lax.fori_loop(0, steps, lambda _, c: solver.step(c), solver.start(start))
        return solver.answer(carry)

    arguments = jax.device_put((problem.start, problem.data))
    return functools.partial(jax.jit(run).lower(*arguments).compile(), *arguments)


def solve(problem: Problem, **options: Any) -> nag.Result:
    return nag.minimize(
        problem.fun, problem.start, *problem.data, prox=problem.penalty.ours, **options
    )


def target_of(problem: Problem) -> float:
    """The peers must reach it too, so an optimum that was too low could not go unnoticed."""
    peer = compiled_run(proximal_gradient, problem, 5000)()
    optimum = min(solve(problem).value, problem.objective(peer))
    return float(optimum + GAP * (problem.objective(problem.start) - optimum))


def geometric_mean(ratios: list[Any]) -> Any:
    return np.exp(np.mean(np.log(ratios), axis=0))


def compare(title: str, problems: dict[str, Problem]) -> None:
    peers = ("jaxopt", "L-BFGS")
    rows, work_ratios, time_ratios = [], {peer: [] for peer in peers}, {peer: [] for peer in peers}
    for name, problem in problems.items():
        problem = problem._replace(data=jax.device_put(problem.data))
        started = time.perf_counter()
        whole = jax.block_until_ready(solve(problem))
        first_call = time.perf_counter() - started
        target, solvers = target_of(problem), solvers_for(problem)
        work = {key: work_needed(make, problem, target) for key, make in solvers.items()}
        jobs = {key: compiled_run(make, problem, work[key][0]) for key, make in solvers.items()}
        seconds = interleave(jobs | {"minimize": functools.partial(solve, problem)}, ROUNDS)
        row = [name, f"{work['ours'][1]:,.0f}", f"{1e3 * np.median(seconds['ours']):.1f}"]
        for peer in peers:
            if peer not in solvers:
                row += ["", ""]
                continue
            work_ratios[peer].append(work[peer][1] / work["ours"][1])
            time_ratios[peer].append(seconds[peer] / seconds["ours"])
            row += [f"{work[peer][1]:,.0f}", spread(time_ratios[peer][-1], 1)]
        milliseconds = 1e3 * np.median(seconds["minimize"])
        rows.append([*row, f"{whole.evaluations:,} in {milliseconds:.0f} ms ({first_call:.1f} s)"])
    means = ["geometric mean of the ratios", "", ""]
    for peer in peers:
        means += [
            f"{geometric_mean(work_ratios[peer]):.2f}×",
            spread(geometric_mean(time_ratios[peer])),
        ]
    header = ["problem", "our evaluations", "our ms"]
    header += [f"{peer} {column}" for peer in peers for column in ("evaluations", "time / ours")]
    print_table(title, [*header, "`minimize` (first call)"], [*rows, [*means, ""]])


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    print(environment())
    compare("The ten problems", ten_problems())
    compare("Other problems", other_problems())


if __name__ == "__main__":
    main()
