"""Loops and problems that several test files use."""

import contextlib
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest

ROOT = Path(__file__).parent.parent


def import_nnx():
    """flax 0.12.12's nnx cannot be imported under jax 0.12, although its linen can."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def half_square(params):
    """q(x) = ‖x‖²/2."""
    return sum(jnp.vdot(leaf, leaf).real for leaf in jax.tree.leaves(params)) / 2


def stepper(optimizer, fun=half_square, **extra_args):
    def step(params, state):
        gradients = optax.tree.conj(jax.grad(fun)(params))
        updates, state = optimizer.update(gradients, state, params, **extra_args)
        return optax.apply_updates(params, updates), state

    return step


def run(optimizer, params, steps, fun=half_square, **extra_args):
    """Returns `(params, state)` after each step."""
    step = jax.jit(stepper(optimizer, fun, **extra_args))
    history = [(params, optimizer.init(params))]
    for _ in range(steps):
        history.append(step(*history[-1]))
    return history[1:]


_COUNTERS = []


def _count(event, duration, **details):
    if event.endswith("backend_compile_duration"):
        for compilations in _COUNTERS:
            compilations.append(details)


jax.monitoring.register_event_duration_secs_listener(_count)  # jax 0.7 cannot remove one


@contextlib.contextmanager
def counting_compilations():
    _COUNTERS.append([])
    try:
        yield _COUNTERS[-1]
    finally:
        _COUNTERS.pop()


def python(*arguments, **options):
    """Runs a fresh interpreter, which has one CPU device."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, **options)
