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
from nesterov_optax.solve.call import compilation
from nesterov_optax.solve.call.progress import ProgressBar, over_batch
from nesterov_optax.solve.call.sweep import Sweep
from nesterov_optax.solve.core.state import Algebra
from nesterov_optax.solve.core.vector import Vector
from nesterov_optax.solve.job import Job

_NO_PAUSE = np.iinfo(np.int32).max
_SECONDS = 0.2  # between pauses, at which Python can take a Ctrl-C
_FIRST_INTERVAL = 128  # evaluations, before their cost is known


class _Pause(NamedTuple):
    """Over the whole batch of a `vmap`, so that it is concrete wherever `jit` is not in use."""

    running: jax.Array
    doubtful: jax.Array
    needs_krylov: jax.Array
    overflowed: jax.Array


def _advanced(job: Any, state: Any, algebra: Algebra, until: Any, bar: ProgressBar | None) -> Any:
    """Runs rounds until it is done, needs another algebra, or has spent `until` evaluations."""

    def goes_on(state: Any) -> jax.Array:
        return state.running & (state.evaluations < until) & algebra.serves(*state.needs)  # type: ignore[no-any-return]

    def one_round(state: Any) -> Any:
        state = state.advanced(job, algebra)
        if bar is not None:
            total, done, residual = state.progress(job)
            bar.report(total, done, residual, state.running)
        return state

    return jax.lax.while_loop(goes_on, one_round, state)


class _Programs:
    """Those of one kind of job. They are freed with it."""

    def __init__(self, kind: Any, job: Job, progress: bool, outermost: bool) -> None:
        precision, algebras = job.precision, job.algebras
        names = ("path", "strength") if kind is Sweep else ("minimize", "step")
        bar = ProgressBar(*names) if progress else None
        self.interval: float = _FIRST_INTERVAL  # the evaluations between pauses

        @jax.jit
        def run(job: Any, params: Tree) -> Any:
            job, params = precision.cast((job, params))
            state = kind.start(job, params)
            # The last of the algebras that hold the same Hessian does all that the others do.
            for algebra in {algebra.capacity: algebra for algebra in algebras}.values():
                state = _advanced(job, state, algebra, _NO_PAUSE, bar)
            return kind.examined(job, state.ending())

        @jax.jit
        def finish(job: Any, ending: Any) -> Any:
            return kind.finished(precision.cast(job), ending)

        def staged(job: Any, params: Tree) -> Any:
            ending = staging.call(precision, run, *_constant((job, params)))
            return staging.call(precision, finish, job, ending)

        def advance(algebra: Algebra, job: Any, state: Any, interval: Any) -> Any:
            until = state.evaluations + jnp.minimum(interval, _NO_PAUSE - state.evaluations)
            state = _advanced(job, state, algebra, until, bar)
            pause = (
                state.running,
                state.is_doubtful,
                *(state.running & need for need in state.needs),
            )
            return state, state.ending(), pause

        def advance_and_pause(algebra: Algebra, *arguments: Any) -> tuple[Any, Any, _Pause]:
            *results, pause = staging.call(
                precision, functools.partial(advance, algebra), *arguments
            )
            return results[0], results[1], _Pause(*over_batch(*pause))

        options = compilation.options(job, kind is Sweep) if outermost else None
        jit = functools.partial(jax.jit, compiler_options=options)
        self.staged, self.cast = staged, jit(precision.cast)
        self.advances = [
            (algebra, jit(functools.partial(advance_and_pause, algebra), donate_argnums=1))
            for algebra in algebras
        ]
        self.start, self.examine, self.finish = (
            jit(functools.partial(staging.call, precision, f))
            for f in (kind.start, kind.examined, finish)
        )


def _constant(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if is_traced(x) else x, tree)


@functools.lru_cache(maxsize=CACHED_PROGRAMS)
def _programs(kind: Any, structure: Any, progress: bool, outermost: bool) -> _Programs:
    job, _ = structure.unflatten([None] * structure.num_leaves)
    return _Programs(kind, job.job if kind is Sweep else job, progress, outermost)


def solve(kind: Any, job: Any, params: Tree, progress: bool) -> tuple[Any, Vector]:
    """Runs a `Job` as a `Single` or a `Plan` as a `Sweep`. Also marks the entries to blame."""
    staged = _is_staged()
    own = job.job if kind is Sweep else job
    precision, (leaves, structure) = own.precision, jax.tree.flatten((job, params))
    outermost = not staged and not any(map(is_traced, leaves))
    programs = _programs(kind, structure, progress, outermost)
    leaves = _viewed(precision, leaves)
    if staged:
        result, blamed = programs.staged(*jax.tree.unflatten(structure, leaves))
    else:
        # A tracer may wrap a number on the host, whose type would change with the flag.
        leaves = [jnp.copy(x) if is_traced(x) else x for x in leaves]
        with precision.context():
            result, blamed = _with_pauses(programs, precision, leaves, structure)
    return result if precision.x64 else own.reported.cast(result), blamed


def evaluate(function: Callable[[Job, Tree], Any], job: Job, params: Tree) -> Any:
    """A jitted `function` of the two, in the job's precision."""
    precision, (leaves, structure) = job.precision, jax.tree.flatten((job, params))
    leaves = _viewed(precision, leaves)
    if _is_staged() or any(map(is_traced, leaves)):
        return staging.call(precision, function, *jax.tree.unflatten(structure, leaves))
    with precision.context():
        options = tuple(compilation.options(job).items())
        return _fenced(function, precision, options)(*jax.tree.unflatten(structure, leaves))


@functools.cache
def _fenced(function: Callable[..., Any], precision: Precision, options: Any) -> Any:
    return jax.jit(
        functools.partial(staging.call, precision, function), compiler_options=dict(options)
    )


def _is_staged() -> bool:
    """As everything is under `jit`, but not under `vmap`."""
    return is_traced(jnp.logical_not(False))


def _viewed(precision: Precision, leaves: list[Any]) -> list[Any]:
    """Views, so that JAX caches no conversion of the caller's arrays: see `numpy_views`."""
    return [precision.cast(x).view() if isinstance(x, np.ndarray) else x for x in leaves]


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
        ending = _ending(programs, *structure.unflatten(fixed))
    moving = (x if is_traced(x) else cast for x, cast in zip(leaves, fixed, strict=True))
    return programs.finish(structure.unflatten(moving)[0], ending)


def _ending(programs: _Programs, job: Any, params: Tree) -> Any:
    """Each program is compiled only once a solve needs it."""
    state, advances = programs.start(job, params), programs.advances
    needs = (
        (np.False_, np.False_)
        if is_traced(state.needs[1]) or len(advances) < 3
        else jax.device_get(state.needs)
    )
    while True:
        while not advances[0][0].serves(*needs):
            advances = advances[1:]
        started = time.perf_counter()
        state, ending, pause = advances[0][1](job, state, np.int32(programs.interval))
        running, doubtful, *needs = map(np.bool_, jax.block_until_ready(pause))
        if not running:
            return programs.examine(job, ending) if doubtful else ending
        # Processes that share a solve must pause together, so they cannot go by their clocks.
        if jax.process_count() == 1:
            interval = programs.interval * min(_SECONDS / (time.perf_counter() - started), 32)
            programs.interval = np.clip(interval, _FIRST_INTERVAL / 8, _NO_PAUSE // 2)


def _where(
    condition: Callable[[Any], bool], change: Callable[[Any], Any], leaves: list[Any]
) -> list[Any]:
    """Changes all the leaves that meet `condition` in one call."""
    chosen = {index: x for index, x in enumerate(leaves) if condition(x)}
    changed = change(chosen) if chosen else {}
    return [changed.get(index, x) for index, x in enumerate(leaves)]
