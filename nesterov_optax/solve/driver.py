"""Runs a solve as a few compiled programs. Outside `jit` it returns to Python now and then."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nesterov_optax._core.arguments import CACHED_PROGRAMS
from nesterov_optax._core.hyperparameters import is_traced
from nesterov_optax._core.precision import staging
from nesterov_optax._core.precision.choice import Precision
from nesterov_optax._core.trees import Tree
from nesterov_optax.solve.progress import ProgressBar, over_batch
from nesterov_optax.solve.sweep import Sweep
from nesterov_optax.solve.vector import Vector

_NO_PAUSE = np.iinfo(np.int32).max
_SECONDS = 0.2  # between pauses, at which Python can take a Ctrl-C
_FIRST_INTERVAL = 32  # evaluations, before their cost is known


@functools.cache
def _quick_compilation() -> dict[str, Any]:
    """XLA's older CPU emitters, where it still has them, compile small kernels in half the time."""
    options: dict[str, Any] = {"xla_cpu_use_fusion_emitters": False}
    try:
        jax.jit(lambda x: x).lower(False).compile(options)
    except jax.errors.JaxRuntimeError:
        return {}
    return options


class _Pause(NamedTuple):
    """Over the whole batch of a `vmap`, so that it is concrete wherever `jit` is not in use."""

    running: jax.Array
    doubtful: jax.Array


class _Programs:
    """Those of one kind of job. They are freed with it."""

    def __init__(self, kind: Any, precision: Precision, progress: bool, outermost: bool) -> None:
        names = ("path", "strength") if kind is Sweep else ("minimize", "step")
        report = ProgressBar(*names).report if progress else None
        self.interval: float = _FIRST_INTERVAL  # the evaluations between pauses

        @jax.jit
        def start(job: Any, params: Tree) -> Any:
            return kind.start(job, params)

        @jax.jit
        def advance(job: Any, state: Any, interval: Any) -> tuple[Any, jax.Array, jax.Array]:
            until = state.evaluations + jnp.minimum(interval, _NO_PAUSE - state.evaluations)
            state = state.advanced(job, until, report)
            return state, state.running, state.is_doubtful

        @jax.jit
        def examine(job: Any, state: Any) -> Any:
            return state.examined(job)

        @jax.jit
        def finish(job: Any, state: Any) -> Any:
            return state.finished(precision.cast(job))

        def run(job: Any, params: Tree) -> Any:
            job, params = precision.cast((job, params))
            return examine(job, advance(job, start(job, params), np.int32(_NO_PAUSE))[0])

        def staged(job: Any, params: Tree) -> Any:
            state = staging.call(precision, run, *_constant((job, params)))
            return staging.call(precision, finish, job, state)

        def advance_and_pause(*arguments: Any) -> tuple[Any, _Pause]:
            state, *pause = staging.call(precision, advance, *arguments)
            return state, _Pause(*over_batch(*pause))

        jit = functools.partial(
            jax.jit, compiler_options=_quick_compilation() if outermost else None
        )
        self.staged, self.advance, self.cast = staged, jit(advance_and_pause), jit(precision.cast)
        self.start, self.examine, self.finish = (
            jit(functools.partial(staging.call, precision, f)) for f in (start, examine, finish)
        )


def _constant(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if is_traced(x) else x, tree)


@functools.lru_cache(maxsize=CACHED_PROGRAMS)
def _programs(
    kind: Any, structure: Any, precision: Precision, progress: bool, outermost: bool
) -> _Programs:
    return _Programs(kind, precision, progress, outermost)


def solve(kind: Any, job: Any, params: Tree, progress: bool) -> tuple[Any, Vector]:
    """Runs a `Task` as a `Single` or a `Plan` as a `Sweep`. Also marks diverging entries."""
    staged = is_traced(jnp.logical_not(False))  # as everything is under `jit`, but not under `vmap`
    task = job.task if kind is Sweep else job
    precision, (leaves, structure) = task.precision, jax.tree.flatten((job, params))
    outermost = not staged and not any(map(is_traced, leaves))
    programs = _programs(kind, structure, precision, progress, outermost)
    # A view, so that JAX caches no conversion of the caller's array: see `numpy_views`.
    leaves = [precision.cast(x).view() if isinstance(x, np.ndarray) else x for x in leaves]
    if staged:
        result, diverging = programs.staged(*jax.tree.unflatten(structure, leaves))
    else:
        # A tracer may wrap a number on the host, whose type would change with the flag.
        leaves = [jnp.copy(x) if is_traced(x) else x for x in leaves]
        with precision.context():
            result, diverging = _with_pauses(programs, precision, leaves, structure)
    return result if precision.x64 else task.reported.cast(result), diverging


def _with_pauses(
    programs: _Programs, precision: Precision, leaves: list[Any], structure: Any
) -> Any:
    # The data go to the device, and into the precision, once and not at each pause. A derivative
    # keeps its numbers until the flag has changed back, so for one even the scalars go.
    on_host = (
        (np.ndarray, np.generic, int, float, complex) if any(map(is_traced, leaves)) else np.ndarray
    )
    leaves = _where(lambda x: isinstance(x, on_host), jax.device_put, leaves)
    fixed = _constant(leaves)
    # Under an eager `grad`, `jit` would add an entry to its cache at each call, and search all.
    with contextlib.nullcontext() if any(map(is_traced, fixed)) else jax.core.eval_context():
        fixed = _where(lambda x: not precision.holds(x), programs.cast, fixed)
        state = _last_state(programs, *structure.unflatten(fixed))
    moving = (x if is_traced(x) else cast for x, cast in zip(leaves, fixed, strict=True))
    return programs.finish(structure.unflatten(moving)[0], state)


def _last_state(programs: _Programs, job: Any, params: Tree) -> Any:
    state = programs.start(job, params)
    while True:
        started = time.perf_counter()
        state, pause = programs.advance(job, state, np.int32(programs.interval))
        if not pause.running:
            break
        # Processes that share a solve must pause together, so they cannot go by their clocks.
        if jax.process_count() == 1:
            interval = programs.interval * min(_SECONDS / (time.perf_counter() - started), 32)
            programs.interval = np.clip(interval, _FIRST_INTERVAL / 8, _NO_PAUSE // 2)
    return programs.examine(job, state) if pause.doubtful else state


def _where(
    condition: Callable[[Any], bool], change: Callable[[Any], Any], leaves: list[Any]
) -> list[Any]:
    """Changes all the leaves that meet `condition` in one call."""
    chosen = {index: x for index, x in enumerate(leaves) if condition(x)}
    changed = change(chosen) if chosen else {}
    return [changed.get(index, x) for index, x in enumerate(leaves)]
