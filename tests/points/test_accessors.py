"""What the accessors answer, what they refuse, and the fixes that they name."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen
from numpy.testing import assert_allclose

import nesterov_optax as nag
from tests.support import half_square, import_nnx, run

PARAMS = {"a": jnp.ones(2), "b": jnp.ones(3)}
ONLY_A, ONLY_B = {"a": True, "b": False}, {"a": False, "b": True}
OURS = nag.nesterov(0.1)
PLATEAU = optax.contrib.reduce_on_plateau(factor=0.5, patience=1)
accessors = pytest.mark.parametrize("accessor", [nag.eval_params, nag.lookahead_params])


def iterate(optimizer, steps=2, check=True, **extra_args):
    params, state = run(optimizer, PARAMS, steps, **extra_args)[-1]
    return nag.eval_params(state, params, check=check)


REFUSED = {
    "none of ours": (optax.adam(0.1), "holds no state of a nesterov_optax method"),
    "scale after": (optax.chain(OURS, optax.scale(0.5)), "scale into `learning_rate`"),
    "clip after": (optax.chain(optax.chain(OURS), optax.clip(1.0)), "clipping before"),
    "named": (optax.named_chain(("z", OURS), ("a", optax.clip(1.0))), "after ours in a chain"),
    "freeze after": (optax.chain(OURS, optax.transforms.freeze(ONLY_A)), "optax.partition"),
    "after a wrapper": (optax.chain(optax.masked(OURS, ONLY_A), optax.ema(0.9)), "EmaState"),
    "hidden between": (
        optax.chain(
            optax.masked(OURS, ONLY_A), optax.chain(optax.clip(1.0), optax.masked(OURS, ONLY_B))
        ),
        "after ours in a chain",
    ),
    "masked sgd after": (
        optax.chain(optax.masked(OURS, ONLY_A), optax.masked(nag.sgd(0.1), ONLY_A)),
        "after ours in a chain",
    ),
    "stateless after": (
        optax.chain(OURS, optax.GradientTransformation(lambda p: (), lambda u, s, p: (u, s))),
        "after ours in a chain",
    ),
    "two in a row": (optax.chain(nag.sgd(0.1), OURS), "Two nesterov_optax methods"),
    "two masks": (
        optax.chain(optax.masked(OURS, ONLY_A), optax.masked(OURS, ONLY_A)),
        r"Two nesterov_optax methods update params\['a'\]",
    ),
    "schedule_free": (optax.contrib.schedule_free(OURS, 0.1), "ScheduleFreeState, an unknown"),
    "mechanize": (optax.contrib.mechanize(OURS), "MechanicState, an unknown"),
    "flatten": (optax.flatten(OURS), "optax.flatten"),
    "plateau after a prox": (
        optax.chain(nag.sgd(0.1, prox=nag.prox.l1(1.0)), PLATEAU),
        "scale into `learning_rate`",
    ),
    "stale plateau": (optax.chain(optax.apply_if_finite(OURS, 3), PLATEAU), "inside that wrapper"),
}


@accessors
@pytest.mark.parametrize(("optimizer", "message"), REFUSED.values(), ids=REFUSED.keys())
def test_refusals_leave_training_alone(accessor, optimizer, message):
    params, state = run(optimizer, PARAMS, 1, value=1.0)[-1]
    with pytest.raises(ValueError, match=message):
        accessor(state, params)


@accessors
@pytest.mark.parametrize(
    ("params", "message"),
    [
        (PARAMS | {"b": jnp.ones(1)}, r"params\['b'\] has shape \(1,\), not \(3,\)"),
        ({"params": PARAMS}, r"params\['a'\] that it lacks"),
        (PARAMS | {"c": 1.0}, "3 leaves, not 2"),
    ],
)
def test_params_must_fit(accessor, params, message):
    with pytest.raises(ValueError, match=message):
        accessor(OURS.init(PARAMS), params)


def test_fix_clipping_before():
    # Both gradients are clipped to 0.5: v = −0.05, then −0.095.
    assert_allclose(iterate(optax.chain(optax.clip(0.5), OURS))["a"], 0.855, rtol=1e-6)


def test_fix_scale_in_the_rate():
    scaled = optax.chain(nag.nesterov(0.2, weight_decay=0.1), optax.scale(0.5))
    fixed = nag.nesterov(0.1, weight_decay=0.1)
    chex.assert_trees_all_close(run(fixed, PARAMS, 3)[-1][0], run(scaled, PARAMS, 3)[-1][0])
    assert_allclose(iterate(fixed, 1)["a"], 0.89, rtol=1e-6)


def test_fix_freezing_by_partition():
    decayed = nag.nesterov(0.1, weight_decay=0.1)
    frozen = optax.chain(decayed, optax.transforms.freeze(ONLY_B))
    fixed = optax.partition({"a": decayed, "b": optax.set_to_zero()}, {"a": "a", "b": "b"})
    chex.assert_trees_all_close(run(fixed, PARAMS, 3)[-1][0], run(frozen, PARAMS, 3)[-1][0])
    chex.assert_trees_all_close(iterate(fixed, 1), {"a": jnp.full(2, 0.89), "b": PARAMS["b"]})


def test_masked_methods_in_a_chain_are_merged():
    both = optax.chain(optax.masked(OURS, ONLY_A), optax.masked(nag.heavy_ball(0.1), ONLY_B))
    chex.assert_trees_all_close(iterate(both), {"a": jnp.full(2, 0.729), "b": jnp.full(3, 0.72)})


def test_unchecked_trusts_what_follows_and_wraps():
    for trusted in (
        optax.chain(OURS, optax.identity()),
        optax.conditionally_transform(OURS, lambda step: step >= 0),
    ):
        assert_allclose(iterate(trusted, check=False)["a"], 0.729, rtol=1e-6)
    assert nag.eval_params(optax.adam(0.1).init(PARAMS), PARAMS, check=False) == PARAMS


@pytest.mark.parametrize(
    "wrap", [lambda chain: chain, lambda chain: optax.apply_if_finite(chain, 3)]
)
def test_reduce_on_plateau_acts_as_a_schedule(wrap):
    # A constant value halves the scale at every step but the first.
    scheduled = iterate(nag.nesterov(lambda count: 0.1 * 0.5**count), 4)
    reduced = iterate(wrap(optax.chain(OURS, PLATEAU)), 4, value=1.0)
    chex.assert_trees_all_close(reduced, scheduled, rtol=1e-6)


def test_stacked_states_answer_lane_by_lane():
    def train(rate):
        return run(nag.nesterov(rate), PARAMS, 2)[-1][::-1]

    stacked = jax.vmap(train)(jnp.array([0.1, 0.0]))
    assert_allclose(nag.eval_params(*stacked)["a"], [[0.729, 0.729], [1, 1]], rtol=1e-6)


def test_nnx_optimizer_with_a_partition():
    def labels(params):
        return jax.tree.map(lambda leaf: "train" if leaf.ndim > 1 else "freeze", params)

    nnx = import_nnx()
    model = nnx.Linear(2, 2, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    groups = optax.partition({"train": OURS, "freeze": optax.set_to_zero()}, labels)
    optimizer = nnx.Optimizer(model, groups, wrt=nnx.Param)
    for _ in range(2):
        optimizer.update(model, nnx.state(model, nnx.Param))
    point = nag.eval_params(optimizer.opt_state, nnx.state(model, nnx.Param))
    assert_allclose(point["kernel"][...], 0.729, rtol=1e-6)
    assert_allclose(point["bias"][...], 0)


@pytest.mark.parametrize(
    "watcher",
    [optax.snapshot("norm", optax.tree.norm), optax.monitor({"norm": optax.tree.norm})],
    ids=["snapshot", "monitor"],
)
def test_a_transformation_that_only_watches_may_follow(watcher, eps):
    assert_allclose(iterate(optax.chain(OURS, watcher))["a"], 0.729, rtol=1e-6)
    with pytest.raises(ValueError, match="after ours"):
        iterate(optax.chain(OURS, watcher, optax.scale(0.5)))


def test_the_training_point_of_schedule_free_is_not_passed_off_as_the_iterate(eps):
    free = optax.contrib.schedule_free_sgd(0.1)
    beside = optax.partition({"a": OURS, "b": free}, {"a": "a", "b": "b"})
    for optimizer in (nag.accelerate(free, period=2), beside):
        with pytest.raises(ValueError, match="schedule_free_eval_params"):
            iterate(optimizer, 3)


@pytest.mark.parametrize("is_partial", [False, True])
def test_nnx_model_with_a_param_named_value(is_partial, eps):
    nnx = import_nnx()

    class Model(nnx.Module):
        def __init__(self):
            self.value = nnx.Param(jnp.ones(2))
            self.other = nnx.Param(jnp.ones(3))
            self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    model, wrt = Model(), nnx.PathContains("value") if is_partial else nnx.Param
    optimizer = nnx.Optimizer(model, OURS, wrt=nnx.All(nnx.Param, wrt))
    for _ in range(2):
        optimizer.update(model, nnx.state(model, nnx.All(nnx.Param, wrt)))
    for params in (nnx.state(model, nnx.Param), nnx.state(model), model):
        point = nag.eval_params(optimizer.opt_state, params)
        assert type(point) is type(params)
        assert_allclose(point.value[...], 0.729, rtol=1e-6)
        assert_allclose(point.other[...], 1 if is_partial else 0.729, rtol=1e-6)
    assert_allclose(model.value[...], 0.5751, rtol=1e-6)


@pytest.mark.parametrize("shares_module", [False, True])
def test_an_nnx_model_keeps_its_ties(shares_module):
    nnx = import_nnx()

    class Tied(nnx.Module):
        def __init__(self):
            one = nnx.Param(jnp.ones(()))
            self.embed = nnx.Dict(w=one)
            self.head = self.embed if shares_module else nnx.Dict(w=one)

    model = Tied()
    optimizer = nnx.Optimizer(model, OURS, wrt=nnx.Param)
    for _ in range(2):
        optimizer.update(model, nnx.grad(lambda m: m.embed.w[...] * m.head.w[...] / 2)(model))
    for accessor in (nag.eval_params, nnx.jit(nag.eval_params)):
        point = accessor(optimizer.opt_state, model)
        assert point.head.w is point.embed.w is not model.embed.w
        assert (point.head is point.embed) == shares_module
        assert_allclose(point.head.w[...], 0.729, rtol=1e-6)
    assert_allclose(model.head.w[...], 0.5751, rtol=1e-6)


@pytest.mark.parametrize("tx", [OURS, optax.adam(0.1)], ids=["ours", "adam"])
def test_an_nnx_model_outlives_a_step_that_donates_its_frozen_weights(tx):
    nnx, x = import_nnx(), jnp.ones(2)
    model = nnx.Sequential(
        nnx.LoRALinear(2, 2, lora_rank=1, rngs=nnx.Rngs(0)), nnx.Dropout(0.0, rngs=nnx.Rngs(0))
    )
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.LoRAParam)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer):
        optimizer.update(model, nnx.state(model, nnx.LoRAParam))

    step(model, optimizer)
    point = nag.eval_params(optimizer.opt_state, model, check=tx is OURS)
    before = point(x)
    step(model, optimizer)
    chex.assert_trees_all_equal(point(x), before)


def test_linen_boxes_may_be_on_either_side():
    boxed = {"value": linen.Partitioned(jnp.ones(2), ("rows",))}
    params, state = run(OURS, boxed, 2)[-1]
    assert_allclose(nag.eval_params(state, params)["value"].value, 0.729, rtol=1e-6)
    assert_allclose(nag.eval_params(state, linen.unbox(params))["value"], 0.729, rtol=1e-6)


def test_an_equinox_model_with_a_frozen_part(eps):
    model = eqx.nn.Linear(2, 2, key=jax.random.key(0))
    trained, frozen = eqx.partition(model, lambda leaf: leaf.ndim > 1)
    trained, state = run(OURS, trained, 2, half_square)[-1]
    point = nag.eval_params(state, eqx.combine(trained, frozen))
    assert_allclose(point.weight, 0.729 * model.weight, rtol=1e-6)
    chex.assert_trees_all_equal(point.bias, model.bias)
