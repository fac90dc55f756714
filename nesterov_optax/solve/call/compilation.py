"""Options that make XLA compile a solve sooner on a CPU."""

import functools
import os
from typing import Any

import jax

from nesterov_optax._core.programs import programs_in
from nesterov_optax.solve.job import Job

# Numbers in the largest array of a round. Up to here, optimizing the machine code takes over a
# second, and saves each call a millisecond or two.
_TINY = 2**15
_MANY_ROUNDS = 8  # how many times as many a path or an outer loop has


def options(job: Job, is_path: bool = False) -> dict[str, Any]:
    problem = job.task.problem
    footprints = [program.footprint() for program in programs_in((problem, job.terms))]
    work = max(max(f.data, f.derived * problem.layout.size) for f in footprints)
    work *= _MANY_ROUNDS if is_path or job.terms else 1
    if work > _TINY or any(f.has_loops for f in footprints) or jax.default_backend() != "cpu":
        return _quick_emitters()
    return _quick_emitters() | {"xla_backend_optimization_level": 0}


@functools.cache
def _quick_emitters() -> dict[str, Any]:
    """XLA's older CPU emitters, where it still has them, compile small kernels in half the time."""
    chosen: dict[str, Any] = {
        "xla_cpu_use_fusion_emitters": False,
        "xla_cpu_parallel_codegen_split_count": os.cpu_count() or 1,
    }
    try:
        jax.jit(lambda x: x).lower(False).compile(chosen)
    except jax.errors.JaxRuntimeError:
        return {}
    return chosen
