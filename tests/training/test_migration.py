"""`from_optax`: the resumed run is the one that our method would have made from the start."""

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import nesterov_optax as nag
from tests.support import import_nnx, run, stepper

RATE = optax.cosine_decay_schedule(0.1, 20)
LABELS = {"a": "fast", "b": "slow"}
WRAPPERS = {
    "none": lambda method: method,
    "chain": lambda method: optax.chain(optax.clip(1.0), optax.add_decayed_weights(0.1), method),
    "multi_steps": lambda method: optax.MultiSteps(method, 3),
    "apply_if_finite": lambda method: optax.apply_if_finite(method, 3),
    "partition": lambda method: optax.partition({"fast": method, "slow": method}, LABELS),
    "frozen": lambda method: optax.partition({"fast": method, "slow": optax.set_to_zero()}, LABELS),
}


def start():
    return {"a": jnp.array([1.0, -2.0]), "b": jnp.array([3.0])}


def check(old, new, method, stop=5):
    params, state = run(old, start(), stop)[-1] if stop else (start(), old.init(start()))
    resumed, unbroken = (params, nag.from_optax(state, method, stop)), run(new, start(), stop + 6)
    if stop:
        chex.assert_trees_all_close(resumed, unbroken[stop - 1], atol=1e-6)
    step = jax.jit(stepper(new))
    for _ in range(6):
        resumed = step(*resumed)
    chex.assert_trees_all_close(resumed, unbroken[-1], atol=1e-6)


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS.keys())
def test_wrappers_keep_what_they_hold(wrap, eps):
    method = nag.nesterov(RATE, 0.9)
    check(wrap(optax.sgd(RATE, 0.9, nesterov=True)), wrap(method), method)


@pytest.mark.parametrize("stop", [0, 5])
@pytest.mark.parametrize("convention", ["gradient", "displacement"])
def test_heavy_ball_at_a_constant_rate(stop, convention):
    method = nag.heavy_ball(0.1, 0.9, convention=convention)
    check(optax.sgd(0.1, 0.9), method, method, stop)


def test_each_group_may_have_its_own_method():
    old = {"fast": optax.sgd(RATE, 0.9, nesterov=True), "slow": optax.sgd(0.01, 0.5)}
    new = {"fast": nag.nesterov(RATE, 0.9), "slow": nag.heavy_ball(0.01, 0.5)}
    check(optax.partition(old, LABELS), optax.partition(new, LABELS), new)


def test_a_chain_with_decoupled_decay():
    links = (
        optax.trace(0.9, True),
        optax.add_decayed_weights(0.1),
        optax.scale_by_learning_rate(RATE),
    )
    method = nag.nesterov(RATE, 0.9, weight_decay=0.1, decoupled=True)
    check(optax.chain(*links), method, method)
    check(optax.chain(optax.clip(1.0), *links), optax.chain(optax.clip(1.0), method), method)


def test_an_nnx_optimizer():
    nnx, method = import_nnx(), nag.nesterov(RATE, 0.9)

    def trained(model, optimizer, steps):
        for _ in range(steps):
            optimizer.update(model, nnx.state(model, nnx.Param))
        return model.kernel[...]

    model, other = (nnx.Linear(2, 2, rngs=nnx.Rngs(0)) for _ in range(2))
    old = nnx.Optimizer(model, optax.sgd(RATE, 0.9, nesterov=True), wrt=nnx.Param)
    trained(model, old, 3)
    new = nnx.Optimizer(model, method, wrt=nnx.Param)
    nnx.update(new.opt_state, nnx.state(nag.from_optax(old.opt_state, method, 3)))
    unbroken = trained(other, nnx.Optimizer(other, method, wrt=nnx.Param), 6)
    chex.assert_trees_all_close(trained(model, new, 3), unbroken, atol=1e-6)


def test_bad_input():
    method, state = nag.nesterov(0.1), optax.sgd(0.1, 0.9).init(start())
    with pytest.raises(ValueError, match="holds no momentum"):
        nag.from_optax(optax.adam(0.1).init(start()), method, 1)
    with pytest.raises(ValueError, match="without a `prox` or wrappers"):
        nag.from_optax(state, optax.chain(method), 1)
    groups = WRAPPERS["partition"](optax.sgd(0.1, 0.9)).init(start())
    with pytest.raises(ValueError, match="not labels of the partition"):
        nag.from_optax(groups, {"quick": method}, 1)
