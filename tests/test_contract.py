"""The contract that every transformation keeps."""

import itertools

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen

import nesterov_optax as nag
from tests.methods import AVERAGED_ADAMW, AVERAGED_SOAP, DISTINCT, METHODS, each
from tests.support import half_square, import_nnx, run, stepper

pytestmark = each(METHODS)
STEPS = 5


def start(dtype=jnp.float32):
    return {"w": jnp.array([[1.0, -2.0, 0.5], [3.0, 0.0, -1.0]], dtype), "b": jnp.ones(3, dtype)}


def types(tree):
    return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype, leaf.weak_type), tree)


def points(params, state):
    return nag.eval_params(state, params), nag.lookahead_params(state, params)


def assert_close(actual, expected):
    chex.assert_trees_all_close(actual, expected, rtol=2e-5, atol=2e-6)


def test_chex_variants_descend_purely_and_ignore_unknown_arguments(method):
    optimizer = method.build()
    assert isinstance(optimizer, optax.GradientTransformationExtraArgs)
    expected = points(*run(optimizer, start(), STEPS)[-1])
    assert half_square(expected[0]) < half_square(start())
    ran = []

    class Variants(chex.TestCase):
        @chex.variants(with_jit=True, without_jit=True)
        def test(self):
            step = self.variant(stepper(optimizer, unheard_of=3))
            params, state = start(), self.variant(optimizer.init)(start())
            chex.assert_trees_all_equal(step(params, state), step(params, state))
            for _ in range(STEPS):
                params, state = step(params, state)
            assert_close(self.variant(points)(params, state), expected)
            ran.append(self.variant.type)

    for name in filter(lambda name: name.startswith("test"), vars(Variants)):
        Variants(name).debug()
    assert len(set(ran)) == 2


@pytest.mark.parametrize(
    ("param_dtype", "gradient_dtype"),
    [
        ("float32", "float32"),
        ("bfloat16", "bfloat16"),
        ("bfloat16", "float32"),
        ("float32", "float16"),
        ("complex64", "complex64"),
        ("float64", "float64"),
    ],
)
def test_state_keeps_its_types_under_strict_promotion(method, param_dtype, gradient_dtype, x64):
    params, gradients = start(param_dtype), start(gradient_dtype)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        optimizer = method.build(**{name: jnp.float32(x) for name, x in method.numbers.items()})
        state = jax.eval_shape(optimizer.init, params)
        updates, stepped = jax.eval_shape(optimizer.update, gradients, state, params)
        located = jax.eval_shape(points, params, state)
    assert types(stepped) == types(state)
    assert types(updates) == types(gradients)
    assert types(located) == types((params, params))
    for leaf in jax.tree.leaves(state):
        assert not leaf.weak_type
        assert leaf.ndim or leaf.dtype == bool or leaf.dtype.itemsize >= 4


def test_weights_loaded_after_init_are_the_start(method):
    optimizer, step = method.build(), jax.jit(stepper(method.build()))
    params, state = start(), optimizer.init(optax.tree.zeros_like(start()))
    chex.assert_trees_all_equal(points(params, state), (params, params))
    for expected in run(optimizer, start(), 3):
        params, state = step(params, state)
        assert_close(points(params, state), points(*expected))


def test_the_points_outlive_a_step_that_donates(method):
    optimizer = optax.partition({0: method.build(), 1: optax.set_to_zero()}, {"w": 0, "b": 1})
    params, state = run(optimizer, start(), 2)[-1]
    kept = points(params, state)
    expected = jax.tree.map(np.array, kept)
    jax.jit(stepper(optimizer), donate_argnums=(0, 1))(params, state)
    chex.assert_trees_all_equal(kept, expected)


def test_no_tracer_leaks(method):
    optimizer = method.build()
    with jax.checking_leaks():
        updates, _ = jax.jit(optimizer.update)(start(), optimizer.init(start()), start())
    assert_close(optax.apply_updates(start(), updates), run(optimizer, start(), 1)[0][0])


def test_python_floats_compile_once(method):
    optimizer, traces = method.build(), []

    @jax.jit
    def update(gradients, state, params):
        traces.append(None)
        return optimizer.update(gradients, state, params)

    params = {"a": 1.0, "b": -2.0}
    state = optimizer.init(params)
    for _ in range(3):
        _, state = update(params, state, params)
    assert len(traces) == 1


def test_structure_does_not_depend_on_numbers(method):
    for name in method.numbers.keys() & {"momentum", "weight_decay"}:
        zeroed = method.build(**{name: jnp.zeros(())})  # as `inject_hyperparams` passes it
        assert types(zeroed.init(start())) == types(method.build().init(start()))
    assert types(method.build().init(optax.tree.zeros_like(start()))) == types(
        method.build().init(start())
    )


@pytest.mark.parametrize("jit_init", [False, True])
def test_params_and_state_can_both_be_donated(method, jit_init):
    optimizer, params = method.build(), start()
    state = (jax.jit(optimizer.init) if jit_init else optimizer.init)(params)
    step = jax.jit(stepper(optimizer), donate_argnums=(0, 1))
    for _ in range(STEPS):
        buffers = [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves((params, state))]
        assert len(set(buffers)) == len(buffers)
        params, state = step(params, state)
    assert_close(params, run(optimizer, start(), STEPS)[-1][0])


def nnx_parameters():
    nnx = import_nnx()
    return nnx.state(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), nnx.Param)


TREES = {
    "gaps": lambda: {"a": None, "b": {}, "c": (1.5, [jnp.ones(2)]), "d": jnp.zeros((0, 3))},
    "complex": lambda: {"z": jnp.array([1 + 2j, -1j]), "x": np.ones(2, np.float32)},
    "linen": lambda: linen.Dense(2).init(jax.random.key(0), jnp.ones(3)),
    "nnx": nnx_parameters,
}


@pytest.mark.parametrize("tree", TREES.values(), ids=TREES.keys())
def test_any_tree_moves_like_a_vector_of_its_real_coordinates(method, tree):
    def coordinates(params):
        flat = jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(params)])
        return jnp.concatenate([flat.real, flat.imag])

    if method is AVERAGED_ADAMW and tree is TREES["complex"]:
        pytest.skip("Adam scales a complex entry as a whole: see training/test_averaging.py")
    iterate = nag.eval_params(*run(method.build(), tree(), 3)[-1][::-1])
    plain = jax.tree.leaves if method is AVERAGED_SOAP else coordinates  # which reads the shapes
    expected = nag.eval_params(*run(method.build(), plain(tree()), 3)[-1][::-1])
    expected = coordinates(expected) if method is AVERAGED_SOAP else expected
    assert jax.tree.structure(iterate) == jax.tree.structure(tree())
    np.testing.assert_allclose(coordinates(iterate), expected, rtol=1e-4, atol=1e-5)


def test_leafless_trees(method):
    optimizer = method.build()
    updates, state = optimizer.update({}, optimizer.init({}), {})
    assert updates == nag.eval_params(state, {}) == {}
    # `map_params` finds the state's vectors by calling `init` on optax's placeholder.
    scalars = optax.tree.map_params(optimizer, lambda _: None, optimizer.init(start()))
    stacks = {2, 3} if method is AVERAGED_SOAP else set()  # which are not shaped like `params`
    assert {leaf.ndim for leaf in jax.tree.leaves(scalars)} == {0} | stacks


WRAPPERS = {
    "chain": lambda m: optax.chain(optax.clip(100.0), optax.chain(m.build())),
    "named_chain": lambda m: optax.named_chain(("z", optax.clip(100.0)), ("a", m.build())),
    "inject_hyperparams": lambda m: optax.inject_hyperparams(m.factory, tuple(m.static))(
        **m.numbers, **m.static
    ),
    "apply_if_finite": lambda m: optax.apply_if_finite(m.build(), 3),
    "masked": lambda m: optax.masked(m.build(), {"w": True, "b": True}),
    "partition": lambda m: optax.partition(
        {"used": m.build(), "empty": m.build()}, {"w": "used", "b": "used"}
    ),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS.keys())
def test_wrappers_change_nothing(method, wrap):
    expected = points(*run(method.build(), start(), STEPS)[-1])
    assert_close(points(*run(wrap(method), start(), STEPS)[-1]), expected)


def test_multi_steps_holds_both_points_between_updates(method):
    accumulated = run(optax.MultiSteps(method.build(), 2), start(), 2 * STEPS + 1)
    expected = points(*run(method.build(), start(), STEPS)[-1])
    assert_close(points(*accumulated[-2]), expected)
    assert_close(points(*accumulated[-1]), expected)


def test_partition_merges_groups_and_leaves_frozen_leaves(method):
    params = start() | {"frozen": jnp.ones(2)}
    groups = {"w": method.build(), "b": nag.nesterov(0.2), "frozen": optax.set_to_zero()}
    merged = points(*run(optax.partition(groups, {k: k for k in params}), params, STEPS)[-1])
    for name in ("w", "b"):
        alone = points(*run(groups[name], params[name], STEPS)[-1])
        assert_close((merged[0][name], merged[1][name]), alone)
    chex.assert_trees_all_equal(merged[0]["frozen"], merged[1]["frozen"], params["frozen"])


def test_nnx_optimizer_state_is_taken_as_it_is(method):
    nnx = import_nnx()
    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    plain = nnx.to_pure_dict(nnx.state(model, nnx.Param))
    optimizer = nnx.Optimizer(model, optax.chain(optax.clip(9.0), method.build()), wrt=nnx.Param)
    step = nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.grad(half_square)(model)))
    for _ in range(STEPS):
        step(model, optimizer)
    iterate = nag.eval_params(optimizer.opt_state, nnx.state(model, nnx.Param))
    assert_close(nnx.to_pure_dict(iterate), points(*run(method.build(), plain, STEPS)[-1])[0])


def test_an_equinox_model_is_taken_as_it_is(method):
    model = eqx.nn.Sequential([eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.5)])
    weights, optimizer = eqx.filter(model, eqx.is_inexact_array), method.build()
    state = optimizer.init(weights)

    @eqx.filter_jit
    def step(model, state):
        gradients = eqx.filter_grad(lambda m: half_square(eqx.filter(m, eqx.is_array)))(model)
        updates, state = optimizer.update(gradients, state, model)
        return eqx.apply_updates(model, updates), state

    for _ in range(STEPS):
        model, state = step(model, state)
    found = points(model, state)
    assert found[0].layers[0].activation is model.layers[0].activation
    expected = points(*run(optimizer, jax.tree.leaves(weights), STEPS)[-1])
    assert_close(jax.tree.leaves(eqx.filter(found, eqx.is_array)), jax.tree.leaves(expected))


def test_hyperparameters_may_be_tracers(method):
    def final(params, numbers):
        optimizer = method.build(**numbers)
        state, step = optimizer.init(params), stepper(optimizer)
        return points(*jax.lax.fori_loop(0, STEPS, lambda _, c: step(*c), (params, state)))

    halved = {name: value / 2 for name, value in method.numbers.items()}
    stacked = jax.tree.map(lambda *x: jnp.stack(x), (start(), method.numbers), (start(), halved))
    lanes = jax.jit(jax.vmap(final))(*stacked)
    for lane, numbers in enumerate([method.numbers, halved]):
        expected = points(*run(method.build(**numbers), start(), STEPS)[-1])
        assert_close(jax.tree.map(lambda x, lane=lane: x[lane], lanes), expected)


def test_bad_input_names_its_cause(method):
    for name, bad in itertools.product(method.numbers, [-0.1, np.nan, np.inf]):
        with pytest.raises(ValueError, match=name):
            method.build(**{name: bad})
    optimizer, params = method.build(), start()
    state = optimizer.init(params)
    with pytest.raises(ValueError, match=r"params\['n'\] has type int32.*Convert"):
        optimizer.init(params | {"n": jnp.arange(3)})
    for gradients, message in [
        (params | {"w": jnp.ones(3)}, r"\['w'\] has shape \(3,\).*\(2, 3\)"),
        ({"w": params["w"]}, r"\['b'\] is missing"),
        (params | {"c": 1.0}, r"\['c'\] is unexpected"),
        (params | {"b": jnp.ones(3) * 1j}, r"\['b'\] is complex"),
    ]:
        with pytest.raises(ValueError, match=message):
            jax.jit(optimizer.update)(gradients, state, params)


def test_state_keys_are_its_own(method):
    def keys(method):
        return frozenset(method.build().init(start())._fields)

    assert not keys(method) & {"value", "grad", "learning_rate"}
    assert sum(keys(other) == keys(method) for other in DISTINCT.values()) == 1


def test_a_checkpoint_resumes_bitwise_and_fits_no_other_method(method, tmp_path):
    def chained(method):
        return optax.chain(optax.clip(2.0), method.build())

    unbroken = run(chained(method), start(), 10)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "5", unbroken[4])
        checkpointer.wait_until_finished()
        target = (start(), chained(method).init(start()))
        resumed = checkpointer.restore(tmp_path / "5", target)
        chex.assert_trees_all_equal(points(*resumed), points(*unbroken[4]))
        params, untyped = checkpointer.restore(tmp_path / "5")
        chex.assert_trees_all_equal(points(params, untyped), points(*resumed))
        chex.assert_trees_all_equal(nag.upgrade(untyped, chained(method), params), resumed[1])
        for other in DISTINCT.values():
            foreign = chained(other).init(start())
            if type(foreign[1]) is not type(target[1][1]):
                with pytest.raises(ValueError, match="do not match"):
                    checkpointer.restore(tmp_path / "5", (start(), foreign))
    step = jax.jit(stepper(chained(method)))
    for _ in range(5):
        resumed = step(*resumed)
    chex.assert_trees_all_equal(resumed, unbroken[-1])
    chex.assert_trees_all_equal(points(*resumed), points(*unbroken[-1]))
