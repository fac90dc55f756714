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


def _compiled(function: Callable[..., Any], outermost: bool) -> Any:
    @functools.wraps(function)
    def at_full_precision(*arguments: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*arguments)

    return jax.jit(at_full_precision, compiler_options=_quick_compilation() if outermost else None)


class _Pause(NamedTuple):
    """Over the whole batch of a `vmap`, so that it is concrete wherever `jit` is not in use."""

    running: jax.Array
    doubtful: jax.Array


class _Programs:
    """Those of one kind of job. They are freed with it."""

    def __init__(self, kind: Any, progress: bool, outermost: bool) -> None:
        names = ("path", "strength") if kind is Sweep else ("minimize", "step")
        report = ProgressBar(*names).report if progress else None
        self.interval: float = _FIRST_INTERVAL  # the evaluations between pauses

        def start(job: Any, params: Tree) -> Any:
            return kind.start(*jax.lax.stop_gradient((job, params)))

        def advance(job: Any, state: Any, interval: jax.Array) -> tuple[Any, _Pause]:
            until = state.evaluations + jnp.minimum(interval, _NO_PAUSE - state.evaluations)
            state = state.advanced(jax.lax.stop_gradient(job), until, report)
            return state, _Pause(*over_batch(state.running, state.is_doubtful))

        def examine(job: Any, state: Any) -> Any:
            return state.examined(jax.lax.stop_gradient(job))

        def finish(job: Any, state: Any) -> Any:
            return state.finished(job)

        self.start, self.advance, self.examine, self.finish = (
            _compiled(f, outermost) for f in (start, advance, examine, finish)
        )


@functools.lru_cache(maxsize=CACHED_PROGRAMS)
def _programs(kind: Any, structure: Any, progress: bool, outermost: bool) -> _Programs:
    return _Programs(kind, progress, outermost)


def solve(kind: Any, job: Any, params: Tree, progress: bool) -> tuple[Any, Vector]:
    """Runs a `Task` as a `Single` or a `Plan` as a `Sweep`. Also marks diverging entries."""
    staged = is_traced(jnp.logical_not(False))  # as everything is under `jit`, but not under `vmap`
    leaves, structure = jax.tree.flatten((job, params))
    programs = _programs(kind, structure, progress, not staged and not any(map(is_traced, leaves)))
    state = programs.start(job, params)
    while True:
        started = time.perf_counter()
        state, pause = programs.advance(
            job, state, np.int32(_NO_PAUSE if staged else programs.interval)
        )
        if staged or not pause.running:
            break
        # Processes that share a solve must pause together, so they cannot go by their clocks.
        if jax.process_count() == 1:
            interval = programs.interval * min(_SECONDS / (time.perf_counter() - started), 32)
            programs.interval = np.clip(interval, _FIRST_INTERVAL / 8, _NO_PAUSE // 2)
    if staged or pause.doubtful:
        state = programs.examine(job, state)
    return programs.finish(job, state)  # type: ignore[no-any-return]
