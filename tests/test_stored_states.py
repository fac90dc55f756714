"""States saved by a release must open in every later one.

Never rewrite a folder of `tests/stored/`. For a new type of state, run this file as a script: it
writes only the folders that are missing.
"""

import chex
import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest

import nesterov_optax as nag
from tests.methods import DISTINCT, METHODS
from tests.support import ROOT, run, stepper

STORED = ROOT / "tests" / "stored"
NAMES = [*DISTINCT, "fista_prox", "pogm_prox", "auto_fista_prox"]
SAVED_AT, FURTHER = 5, 3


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
def test_a_stored_state_restores_and_steps_on(name):
    optimizer = METHODS[name].build()
    iterates = {"now": start(), "later": start()}
    target = {"params": start(), "state": optimizer.init(start()), "iterates": iterates}
    stored = ocp.StandardCheckpointer().restore(STORED / name, target)
    params, state = stored["params"], stored["state"]
    chex.assert_trees_all_close(
        nag.eval_params(state, params), stored["iterates"]["now"], atol=1e-6
    )
    step = jax.jit(stepper(optimizer, loss))
    for _ in range(FURTHER):
        params, state = step(params, state)
    chex.assert_trees_all_close(
        nag.eval_params(state, params), stored["iterates"]["later"], atol=1e-4
    )


if __name__ == "__main__":
    with ocp.StandardCheckpointer() as checkpointer:
        for name in NAMES:
            if not (STORED / name).exists():
                checkpointer.save(STORED / name, jax.device_get(record(METHODS[name].build())))
                checkpointer.wait_until_finished()
                (STORED / name / "commit_success.txt").write_text("")  # it names a local path
