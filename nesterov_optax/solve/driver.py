"""Runs a solve as a few compiled programs. Outside `jit` it returns to Python now and then."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nesterov_optax._core.arguments import CACHED_PROGRAMS
from nesterov_optax._core.hyperparameters import is_traced
from nesterov_optax._core.trees import Tree
from nesterov_optax.solve import implicit, loop, plateau
from nesterov_optax.solve.problem import Problem
from nesterov_optax.solve.progress import ProgressBar, over_lanes
from nesterov_optax.solve.result import Result, Status
from nesterov_optax.solve.state import Phase, Run, Task
from nesterov_optax.solve.vector import Vector

_NO_PAUSE = np.iinfo(np.int32).max
_SECONDS = 0.2  # between pauses, at which Python can take a Ctrl-C
_FIRST_ALLOWANCE = 32  # evaluations, before their cost is known


@functools.cache
def _quick_compilation() -> dict[str, Any]:
    """XLA's older CPU emitters, where it still has them, compile small kernels in half the time."""
    options: dict[str, Any] = {"xla_cpu_use_fusion_emitters": False}
    try:
        jax.jit(lambda x: x).lower(False).compile(options)
    except jax.errors.JaxRuntimeError:
        return {}
    return options


def _compiled(function: Callable[..., Any], outermost: bool) -> Any:
    @functools.wraps(function)
    def at_full_precision(*arguments: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*arguments)

    return jax.jit(at_full_precision, compiler_options=_quick_compilation() if outermost else None)


def _prepared(task: Task, x: Vector) -> Task:
    problem = task.problem.prepared(x)
    return task._replace(problem=problem, max_steps=jnp.asarray(task.max_steps, jnp.int32))


class _Pause(NamedTuple):
    """Over all lanes of a `vmap`, so that it is concrete wherever `jit` is not in use."""

    running: jax.Array
    on_plateau: jax.Array


class _Programs:
    """Those of one kind of task. They are freed with it."""

    def __init__(self, progress: bool, outermost: bool) -> None:
        bar = ProgressBar() if progress else None
        self.allowance: float = _FIRST_ALLOWANCE  # the evaluations between pauses

        def start(task: Task, params: Tree) -> Run:
            task, params = jax.lax.stop_gradient((task, params))
            if task.problem.operator is not None:  # for its checks of shapes
                jax.eval_shape(task.problem.operator.apply, params, 0.0)
            x = task.problem.layout.pack(params)
            return loop.start(_prepared(task, x), x)

        def advance(task: Task, run: Run, allowance: jax.Array) -> tuple[Run, _Pause]:
            task = _prepared(jax.lax.stop_gradient(task), run.start)
            report = None if bar is None else functools.partial(bar.report, task.max_steps)
            until = run.evaluations + jnp.minimum(allowance, _NO_PAUSE - run.evaluations)
            run = loop.advance(task, run, until, report)
            return run, _Pause(*over_lanes(run.phase != int(Phase.DONE), plateau.is_needed(run)))

        def examine(task: Task, run: Run) -> tuple[jax.Array, jax.Array, Vector]:
            run, marks = plateau.examine(_prepared(jax.lax.stop_gradient(task), run.start), run)
            return run.status, run.evaluations, marks

        def finish(problem: Problem, run: Run) -> Result:
            return _result(problem, run)

        self.start, self.advance, self.examine, self.finish = (
            _compiled(f, outermost) for f in (start, advance, examine, finish)
        )


@functools.lru_cache(maxsize=CACHED_PROGRAMS)
def _programs(structure: Any, progress: bool, outermost: bool) -> _Programs:
    return _Programs(progress, outermost)


def solve(task: Task, params: Tree, progress: bool) -> tuple[Result, Vector | None]:
    """Returns the result, and marks on the entries that run away, if any may."""
    staged = is_traced(jnp.logical_not(False))  # as everything is under `jit`, but not under `vmap`
    leaves, structure = jax.tree.flatten((task, params))
    programs = _programs(structure, progress, not staged and not any(map(is_traced, leaves)))
    run = programs.start(task, params)
    while True:
        started = time.perf_counter()
        run, pause = programs.advance(
            task, run, np.int32(_NO_PAUSE if staged else programs.allowance)
        )
        if staged or not pause.running:
            break
        # Processes that share a solve must pause together, so they cannot go by their clocks.
        if jax.process_count() == 1:
            allowance = programs.allowance * min(_SECONDS / (time.perf_counter() - started), 32)
            programs.allowance = np.clip(allowance, _FIRST_ALLOWANCE / 8, _NO_PAUSE // 2)
    marks = None
    if staged or pause.on_plateau:
        status, evaluations, marks = programs.examine(task, run)
        run = run._replace(status=status, evaluations=evaluations)
    return programs.finish(task.problem, run), marks


def _result(problem: Problem, run: Run) -> Result:
    x, scale = jax.lax.stop_gradient((run.point.x, run.scale))
    params = problem.layout.unpack(implicit.solution(problem, x, scale))
    pushed = implicit.pushed(problem, x, scale)
    value = problem.objective(problem.layout.unpack(pushed))[0]
    aux = problem.objective(params)[1]
    return Result(
        params=params,
        value=value + jnp.asarray(problem.prepared(x).penalty(pushed), value.dtype),
        aux=aux,
        residual=run.residual,
        steps=run.steps,
        evaluations=run.evaluations + (1 if aux is None else 2),
        status=run.status,
        converged=run.status == int(Status.CONVERGED),
    )
