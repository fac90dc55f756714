"""Interleaved timing, and the tables that report it."""

import multiprocessing
import os
import platform
import resource
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np
import optax
from numpy.typing import NDArray

Samples = NDArray[np.float64]


def environment() -> str:
    device = jax.devices()[0]
    return (
        f"{device.device_kind} ({platform.machine()}, {os.cpu_count()} cores),"
        f" Python {platform.python_version()}, jax {jax.__version__}, optax {optax.__version__}"
    )


def timed(job: Callable[[], Any]) -> tuple[Any, float]:
    """The job's result, and the seconds that it took."""
    started = time.perf_counter()
    result = jax.block_until_ready(job())
    return result, time.perf_counter() - started


def peak_bytes() -> int:
    """This process's peak RSS."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def in_fresh_process(job: Callable[..., Any], *args: Any) -> Any:
    """Calls `job` where nothing has been compiled. A spawned child would inherit our peak RSS."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(job, *args).result()


def interleave(
    jobs: Mapping[str, Callable[[], object]], rounds: int, warm_up: bool = True
) -> dict[str, Samples]:
    """Seconds for each job in each round, by default after a round that warms up.

    The order is shuffled in each round, so that no job always inherits another's cache.
    """
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    generator = np.random.default_rng(0)
    for _ in range(rounds + warm_up):
        for name in generator.permutation(list(jobs)):
            seconds[name].append(timed(jobs[name])[1])
    return {name: np.array(samples[warm_up:]) for name, samples in seconds.items()}


def geometric_mean(ratios: Sequence[Any]) -> Any:
    return np.exp(np.mean(np.log(ratios), axis=0))


def spread(samples: Samples, digits: int = 2) -> str:
    """The median, and the quartiles in brackets."""
    low, median, high = np.quantile(samples, [0.25, 0.5, 0.75])
    return f"{median:.{digits}f} ({low:.{digits}f}–{high:.{digits}f})"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{title}\n")
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
