"""Decoupled weight decay, and masks of JAX booleans."""

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import nesterov_optax as nag
from tests.methods import AVERAGED_ADAMW, TRAINING, each
from tests.support import run, stepper

MASK = {"w": True, "b": False}


def start():
    return {"w": jnp.array([1.0, -2.0]), "b": jnp.array([0.5, 3.0])}


@pytest.mark.parametrize("name", TRAINING)
def test_decoupled_is_optaxs_chain(name, eps):
    method = TRAINING[name]
    rate = 0.1 if method.static else optax.cosine_decay_schedule(0.1, 12)  # the conventions agree
    chain = optax.chain(
        optax.trace(method.numbers.get("momentum", 0), nesterov=name.startswith("nesterov")),
        optax.add_decayed_weights(0.3, MASK),
        optax.scale_by_learning_rate(rate),
    )
    ours = method.build(learning_rate=rate, weight_decay=0.3, mask=MASK, decoupled=True)
    found, expected = ([p for p, _ in run(o, start(), 10)] for o in (ours, chain))
    chex.assert_trees_all_close(found, expected, rtol=0, atol=1e-7 + 20 * eps)


def test_the_decoupled_iterate_is_a_plain_step_from_the_lookahead():
    optimizer = nag.nesterov(0.1, weight_decay=0.5, decoupled=True)
    (before, _), (after, state) = run(optimizer, 1.0, 4)[-2:]
    chex.assert_trees_all_close(nag.eval_params(state, after), before * (1 - 0.1 - 0.05))


@each(TRAINING | {"averaged_adamw": AVERAGED_ADAMW})
def test_a_mask_of_jax_booleans_under_jit(method, eps):
    def after_a_step(mask):
        optimizer = method.build(weight_decay=0.3, mask=mask)
        return stepper(optimizer)(start(), optimizer.init(start()))[0]

    arrays = jax.tree.map(jnp.asarray, MASK)
    for found in (
        jax.jit(after_a_step)(arrays),
        jax.jit(lambda: after_a_step(arrays))(),
        jax.jit(lambda: after_a_step(lambda p: jax.tree.map(lambda x: x[0] > 0.7, p)))(),
    ):
        chex.assert_trees_all_close(found, after_a_step(MASK))
