"""States saved by a release must open in every later one, and mean the same there.

Never rewrite a folder of `tests/stored/`. For a new type of state, run this file as a script: it
writes only the folders that are missing.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from numpy.testing import assert_allclose

import nesterov_optax as nag
from nesterov_optax._core.tracing import enable_x64
from tests.methods import DISTINCT, METHODS
from tests.support import ROOT, run, stepper

STORED = ROOT / "tests" / "stored"
NAMES = [*DISTINCT, "fista_prox", "pogm_prox", "auto_fista_prox"]
NAMES += ["averaged_adamw", "sgd_prox", "heavy_ball_prox_decoupled"]
NAMES += ["average_watching", "averaged_soap"]
SAVED_AT, FURTHER = 5, 3
OUTDATED = ("average", "averaged_adamw")  # their folders hold format 2, which `upgrade` opens


def folder(name):
    return f"{name}_format_3" if name in OUTDATED else name


def fields(tree):
    """Leaves by their dotted names, which a checkpoint's dicts share with a state's tuples."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): np.asarray(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def as_stored(name):
    """Restores with no target, since orbax would cast to a target's dtypes."""
    return ocp.StandardCheckpointer().restore(STORED / name)


def assert_same_fields(today, stored, rtol):
    today, stored = fields(today), fields(stored)
    formats = [{name: (x.shape, x.dtype) for name, x in each.items()} for each in (today, stored)]
    assert formats[0] == formats[1]
    for name, expected in stored.items():
        if np.issubdtype(expected.dtype, np.inexact):
            scale = np.abs(expected).max(where=np.isfinite(expected), initial=0)
            assert_allclose(today[name], expected, rtol=0, atol=rtol * scale, err_msg=name)
        else:
            np.testing.assert_array_equal(today[name], expected, err_msg=name)


def start():
    return {"w": jnp.array([[1.0, -2.0], [3.0, 0.5]]), "b": jnp.array([0.25, 4.0])}


def loss(params):
    return sum(jnp.sum(jnp.sqrt(1 + x**2) + x**2 / 4) for x in params.values())


def record(optimizer):
    """A state, and what the release that saved it made of it."""
    history = run(optimizer, start(), SAVED_AT + FURTHER, loss)
    (params, state), (later, later_state) = history[SAVED_AT - 1], history[-1]
    iterates = {"now": nag.eval_params(state, params), "later": nag.eval_params(later_state, later)}
    return {"params": params, "state": state, "iterates": iterates}


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_state_is_what_would_be_stored_today(name):
    params, state = run(METHODS[name].build(), start(), SAVED_AT, loss)[-1]
    stored = as_stored(folder(name))
    del stored["iterates"]
    assert_same_fields({"params": params, "state": state}, stored, rtol=1e-4)


@pytest.mark.parametrize("has_target", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_a_stored_state_restores_and_steps_on(name, has_target):
    optimizer = METHODS[name].build()
    iterates = {"now": start(), "later": start()}
    target = {"params": start(), "state": optimizer.init(start()), "iterates": iterates}
    if has_target:
        stored = ocp.StandardCheckpointer().restore(STORED / folder(name), target)
        params, state = stored["params"], stored["state"]
    else:
        stored = as_stored(name)
        params, state = stored["params"], nag.upgrade(stored["state"], optimizer, stored["params"])
    for either in (state, stored["state"]):
        found = nag.eval_params(either, params)
        chex.assert_trees_all_close(found, stored["iterates"]["now"], atol=1e-6)
    step = jax.jit(stepper(optimizer, loss))
    for _ in range(FURTHER):
        params, state = step(params, state)
    chex.assert_trees_all_close(
        nag.eval_params(state, params), stored["iterates"]["later"], atol=1e-4
    )


class HardRun(NamedTuple):
    """A float64 run of `auto_fista`, with values, that moves fields which an easy one leaves alone.

    Rounding grows over such a run, so its folder holds single steps, each from a stored state.
    """

    fun: object
    start: np.ndarray
    prox: object
    length: int

    def first(self):
        params = jnp.asarray(self.start)
        return {"params": params, "state": nag.auto_fista(prox=self.prox).init(params)}

    def step(self, now):
        params, optimizer = now["params"], nag.auto_fista(prox=self.prox)
        value, gradient = jax.value_and_grad(self.fun)(params)
        updates, state = optimizer.update(gradient, now["state"], params, value=value)
        return {"params": optax.apply_updates(params, updates), "state": state}

    def record(self):
        """The first step of each kind, as told by the flags and counters before and after it."""
        step, before, kinds = jax.jit(self.step), self.first(), {}
        for _ in range(self.length):
            after = step(before)
            pair = {"before": before, "after": after}
            kind = [
                x.item()
                for name, x in fields(pair).items()
                if x.dtype.kind != "f" and not name.endswith("waited")
            ]
            kinds.setdefault(tuple(kind), pair)
            before = after
        return jax.tree.map(lambda *leaves: np.stack(leaves), *kinds.values())


CURVATURES = np.logspace(0, 12, 12)
HARD_RUNS = {
    # It leaves the logarithm's domain, and has to backtrack and return to its refuge.
    "auto_fista_barrier": HardRun(
        lambda x: jnp.sum(10 * x - jnp.log(x)), np.array([20.0, 1.0, 3.0]), nag.prox.l1(0.5), 40
    ),
    # It retries moves, and stalls for long enough to make a safe phase.
    "auto_fista_stall": HardRun(lambda x: CURVATURES @ x**2 / 2, 1 / CURVATURES, None, 230),
}


def unstacked(tree):
    count = len(jax.tree.leaves(tree)[0])
    return [jax.tree.map(lambda x, k=k: x[k], tree) for k in range(count)]


@pytest.mark.parametrize("name", HARD_RUNS)
def test_a_stored_step_is_the_step_taken_today(name, x64):
    hard, stored = HARD_RUNS[name], as_stored(name)
    assert_same_fields(hard.first(), unstacked(stored["before"])[0], rtol=1e-12)
    target = {"before": hard.first(), "after": hard.first()}
    count = len(stored["before"]["params"])
    target = jax.tree.map(lambda x: np.stack([x] * count), target)
    restored = ocp.StandardCheckpointer().restore(STORED / name, target)
    step = jax.jit(hard.step)
    for before, after in zip(*map(unstacked, (restored["before"], stored["after"])), strict=True):
        assert_same_fields(step(before), after, rtol=1e-4)


def test_every_field_of_auto_fista_moves_in_a_stored_step():
    """A field that stayed at its initial value could change its meaning unseen."""
    runs = [fields(as_stored(name)["after"]["state"]) for name in HARD_RUNS]
    for name in fields(nag.auto_fista().init(1.0)):
        assert any((each[name] != each[name][0]).any() for each in runs), name


def save(name, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(STORED / name, jax.device_get(tree))
    (STORED / name / "commit_success.txt").write_text("")  # it names a local path


if __name__ == "__main__":
    for name in NAMES:
        if not (STORED / folder(name)).exists():
            save(folder(name), record(METHODS[name].build()))
    with enable_x64():
        for name, hard in HARD_RUNS.items():
            if not (STORED / name).exists():
                save(name, hard.record())
