"""SOAP's direction, and `averaged_soap`. The contract suite covers the latter too."""

import itertools
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from numpy.testing import assert_allclose
from scipy.stats import ortho_group, unitary_group

import nesterov_optax as nag
from nesterov_optax.training.blocks import Blocks
from tests.support import python

TUNED = {"tilt": 0.14, "trust_ratio": True}


def drawn(shape, steps, dtype=np.float32, seed=0):
    """Gradients whose rows and columns are correlated, and differ in size."""
    generator = np.random.default_rng(seed)
    noise = generator.normal(size=(2, steps, *shape))
    values = noise[0] + 1j * noise[1] if np.dtype(dtype).kind == "c" else noise[0]
    for axis, length in enumerate(shape, 1):
        mixing = np.eye(length) + generator.normal(size=(length, length)) / np.sqrt(4 * length)
        values = np.moveaxis(np.tensordot(mixing, values, (1, axis)), 0, axis)
    return values.astype(dtype)


def updates_of(optimizer, gradients, params=None):
    """The update for each gradient along the first axis, with `params` held."""
    params = jax.tree.map(lambda x: x[0], gradients) if params is None else params

    def step(state, gradient):
        return optimizer.update(gradient, state, params)[::-1]

    return jax.device_get(jax.lax.scan(step, optimizer.init(params), gradients)[1])


def rms(array):
    return np.sqrt(np.mean(np.abs(array) ** 2))


def reference(gradients, b2=0.99, factor_decay=0.95, memory=1.0, tilt=0.0):
    """The papers' form, for one block: the factors stay in the leaf's own coordinates."""
    rows, columns = gradients.shape[1:]
    bases, factors = [np.eye(rows), np.eye(columns)], [np.zeros((n, n)) for n in (rows, columns)]
    moment, due = np.zeros((rows, columns)), 1

    def spectrum(side):
        values = np.diag(bases[side].conj().T @ factors[side] @ bases[side]).real
        return 0.1 + (values / values.mean() if values.any() else np.ones_like(values))

    for k, g in enumerate(gradients, 1):
        inverses = [(bases[i] / spectrum(i)) @ bases[i].conj().T for i in (0, 1)]
        samples = g @ inverses[1] @ g.conj().T, g.conj().T @ inverses[0] @ g
        factors = [
            factor_decay * old + (1 - factor_decay) * new
            for old, new in zip(factors, samples, strict=True)
        ]
        if k == due:
            due, new = k + min(math.isqrt(k), 50), [np.linalg.eigh(x)[1] for x in factors]
            left, right = (np.abs(new[i].conj().T @ bases[i]) ** 2 for i in (0, 1))
            moment, bases = left @ moment @ right.T, new
        rotated = bases[0].conj().T @ g @ bases[1]
        remembered = min(np.sum(b2 ** np.arange(k)), 1 + memory * (k - 1))
        moment += (np.abs(rotated) ** 2 - moment) / remembered
        direction = rotated / np.sqrt(moment + 1e-3 * moment.mean())
        powers = tilt * (1.5 + np.sign(columns - rows) * np.array([0.5, -0.5]))
        weights = np.outer(*(spectrum(i) ** -powers[i] for i in (0, 1)))
        yield bases[0] @ (direction * weights / rms(weights)) @ bases[1].conj().T


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((4, 7), np.float64, {}),
        ((9, 3), np.float64, {"b2": 0.9, "factor_decay": 0.8, "tilt": 0.2}),
        ((5, 5), np.complex128, {"tilt": 0.14, "memory": 0.02}),
    ],
)
def test_the_direction_is_that_of_plain_numpy(shape, dtype, options, x64):
    gradients = drawn(shape, 2700, dtype)  # past the step from which the turns come every 50
    found = updates_of(nag.scale_by_soap(**options), gradients)
    assert_allclose(found, list(reference(gradients, **options)), atol=1e-7)


def test_the_first_direction_is_the_polar_factor():
    (gradient,) = gradients = drawn((5, 8), 1)
    left, values, right = np.linalg.svd(gradient, full_matrices=False)
    damped = values / np.sqrt(values**2 + 1e-3 * np.mean(gradient**2))
    assert_allclose(updates_of(nag.scale_by_soap(), gradients)[0], left * damped @ right, atol=1e-3)


def test_vectors_and_scalars_get_rmsprop():
    gradients = {"v": drawn((6,), 9), "s": drawn((), 9), "column": drawn((6, 1), 9)}
    expected = updates_of(optax.scale_by_rms(0.99, eps=0, bias_correction=True), gradients)
    chex.assert_trees_all_close(updates_of(nag.scale_by_soap(), gradients), expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("group", "dtype"), [(ortho_group, "float32"), (unitary_group, "complex64")]
)
@pytest.mark.parametrize("optimizer", [nag.scale_by_soap(), nag.averaged_soap(1.0)], ids=["d", "u"])
def test_rotating_the_problem_rotates_the_updates(optimizer, group, dtype):
    gradients = drawn((12, 4), 40, dtype)
    left, right = (group.rvs(n, random_state=0).astype(dtype) for n in (12, 4))
    expected = left @ updates_of(optimizer, gradients) @ right
    found = updates_of(optimizer, left @ gradients @ right)
    assert_allclose(found, expected, atol=5e-3 * rms(expected))


def test_averaged_soap_follows_its_equations(x64):
    gradients = {"a": drawn((3, 5), 30, float), "b": 0.03 * drawn((4, 4), 30, float)}
    params = {"a": np.full((3, 5), 0.02), "b": np.full((4, 4), -0.7)}
    k = np.arange(1.0, 31)[:, None, None]
    annealed = (np.maximum(k, 15) / 100) ** -0.4
    # A turn keeps the sum of v, so its mean is that of the squared gradients.
    means = np.array([np.mean(g**2, (1, 2)) for g in gradients.values()])
    for step in range(1, 30):
        means[:, step] = np.average(means[:, step - 1 : step + 1], 1, [0.07 * step, 1])
    tilts = (means / means.mean(0) + 1e-3) ** -0.14
    found = updates_of(nag.averaged_soap(0.01, momentum=0), gradients, params)
    for name, tilt in zip(params, tilts / np.sqrt(np.mean(tilts**2, 0)), strict=True):
        size = 10 * np.hypot(rms(params[name]), 0.005)
        directions = reference(gradients[name], b2=0.999, memory=0.07, tilt=0.14)
        moves = [t * d * (size / rms(d)) ** 0.6 for t, d in zip(tilt, directions, strict=True)]
        decayed = moves + annealed * 0.25 * params[name]
        assert_allclose(found[name], -0.01 * annealed * np.minimum(k / 15, 1) * decayed, atol=1e-9)


def test_without_its_own_schedule_it_is_a_chain_of_public_parts():
    gradients, rate = {"w": drawn((3, 5), 9), "b": drawn((5,), 9)}, optax.linear_schedule(1, 0, 9)
    decay = optax.add_decayed_weights(0.25, {"w": True, "b": False})
    inner = optax.chain(
        nag.scale_by_soap(b2=0.999, memory=0.07, **TUNED), decay, optax.scale_by_learning_rate(rate)
    )
    chain = nag.average(inner, momentum=0.65, decay=nag.schedules.window(0.25))
    found = updates_of(nag.averaged_soap(rate, warmup_steps=0, annealing=0), gradients)
    chex.assert_trees_all_close(found, updates_of(chain, gradients), atol=1e-4)


# These are part of the stored format.
LAYOUTS = {
    (64, 192): (1, 64, 192),
    (784, 128): (4, 128, 196),
    (3, 3, 3, 64): (1, 27, 64),
    (3, 3, 64, 128): (3, 128, 192),
    (128, 64, 3, 3): (3, 128, 192),
    (128, 4, 32): (1, 128, 128),
    (5, 48, 300): (10, 48, 150),
    (6, 128, 4, 32): (6, 128, 128),
    (12, 768): (16, 12, 48),
    (1, 1, 32, 8): (1, 8, 32),
    (50_257, 768): (591, 256, 256),
    (1000, 1): (1, 1000),
    (): (1, 1),
}


def test_the_blocks_of_each_kind_of_leaf():
    for shape, stack in LAYOUTS.items():
        state = jax.eval_shape(nag.scale_by_soap().init, jax.ShapeDtypeStruct(shape, "float32"))
        found = {name: each.second_moment.shape for name, each in state.soap_stacks.items()}
        assert found == {"x".join(map(str, stack[1:])): stack}, shape


def test_blocks_hold_each_entry_once():
    shapes = [(7, 9), (9, 7), (3, 7, 9), (2, 2, 3, 5), (23, 2), (4,), (), (0, 3)]
    leaves = [1 + drawn(shape, 1, seed=i)[0] ** 2 for i, shape in enumerate(shapes)]
    blocks = Blocks(leaves, 4)
    stacks = blocks.stacked(leaves, np.dtype("float32"))
    assert sum(map(np.count_nonzero, stacks.values())) == sum(leaf.size for leaf in leaves)
    chex.assert_trees_all_equal(blocks.unstacked(stacks, [0 * leaf for leaf in leaves]), leaves)


def test_a_large_leaf_steps_as_its_blocks_do():
    gradients, optimizer = drawn((10, 12), 12), nag.scale_by_soap(block_size=6)
    parts = [np.split(half, 2, axis=2) for half in np.split(gradients, 2, axis=1)]
    expected = np.block(updates_of(optimizer, parts))
    assert_allclose(updates_of(optimizer, gradients), expected, atol=1e-3)


def test_stacked_layers_step_as_separate_ones():
    gradients = drawn((3, 8, 6), 20) * np.float32([[[1]], [[0.01]], [[30]]])
    separate = updates_of(nag.averaged_soap(1.0), list(gradients.swapaxes(0, 1)))
    assert_allclose(updates_of(nag.averaged_soap(1.0), gradients), np.stack(separate, 1), atol=1e-3)


def test_every_kind_of_leaf_trains_at_the_rate_of_a_matrix():
    shapes = [(16, 16), (3, 3, 4, 8), (16, 2, 8), (3, 8, 12), (4, 16), (16,), ()]
    targets = [0.1 * drawn(shape, 1)[0] for shape in shapes] + [0.1 * drawn((8, 8), 1, "F")[0]]
    noise = [0.05 * drawn(target.shape, 300, target.dtype, seed=1) for target in targets]
    optimizer = nag.averaged_soap(0.01)

    def step(carry, noise):
        params, state = carry
        gradients = jax.tree.map(lambda p, t, n: p - t + n, params, targets, noise)
        updates, state = optimizer.update(gradients, state, params)
        return (optax.apply_updates(params, updates), state), None

    start = [target + np.float32(0.1) for target in targets]
    params, state = jax.lax.scan(step, (start, optimizer.init(start)), noise)[0]
    errors = jax.tree.map(lambda p, t: rms(p - t), nag.eval_params(state, params), targets)
    assert max(errors) < 0.012, errors  # the mean of all the noise would be 0.004 off


@pytest.mark.parametrize("scale", [1e-6, 1e8])
def test_the_size_of_the_gradients_does_not_matter(scale):
    gradients = {"w": drawn((6, 9), 30), "u": drawn((4, 4), 30), "b": drawn((5,), 30)}
    optimizer, params = nag.scale_by_soap(**TUNED), jax.tree.map(lambda x: x[0], gradients)
    found = updates_of(optimizer, jax.tree.map(lambda x: x * np.float32(scale), gradients), params)
    chex.assert_trees_all_close(found, updates_of(optimizer, gradients, params), atol=0.02)


@pytest.mark.parametrize("options", [{}, TUNED])
def test_gradients_of_rank_one_stay_in_their_line(options):
    line = np.outer(*drawn((40,), 2))
    found = updates_of(nag.scale_by_soap(**options), drawn((1, 1), 60) * line)
    cosines = np.sum(found * line, (1, 2)) / np.linalg.norm(found, axis=(1, 2))
    assert np.abs(cosines / np.linalg.norm(line)).min() > 0.95


@pytest.mark.parametrize("options", [{}, TUNED])
def test_zero_gradients_move_nothing(options):
    """The pause is long enough for the factors and the second moment to underflow."""
    steps = np.arange(2100)
    masks = {"always": steps < 0, "at first": steps > 20, "later": (steps < 20) | (steps > 2050)}
    gradients = {
        (name, shape): (drawn(shape, 2100).T * mask).T
        for (name, mask), shape in itertools.product(masks.items(), [(3, 5), (3,)])
    }
    optimizer = nag.scale_by_soap(b2=0.9, **options)
    for (name, _), found in updates_of(optimizer, gradients).items():
        assert not found[~masks[name]].any()
        assert found[masks[name]].all()
        assert np.abs(found).max() < 100


def test_a_turn_does_not_make_the_direction_jump():
    gradients, optimizer = drawn((12, 16), 400), nag.scale_by_soap(**TUNED)
    params, update = gradients[0], jax.jit(optimizer.update)
    state, cosines = optimizer.init(params), []
    for gradient in gradients:
        held = state._replace(soap_next_turn=state.soap_next_turn + 1)
        direction, new = update(gradient, state, params)
        if state.soap_count > 50 and new.soap_next_turn != state.soap_next_turn:
            unturned = update(gradient, held, params)[0]
            assert rms(direction) == pytest.approx(rms(unturned), rel=0.1)
            cosines.append(np.mean(direction * unturned) / rms(direction) / rms(unturned))
        state = new
    assert len(cosines) > 20
    assert min(cosines) > 0.95


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_computed_in_float32(dtype):
    gradients = {"w": 300 * drawn((6, 9), 12, dtype), "b": drawn((5,), 12, dtype) / 4096}
    gradients, optimizer = optax.tree.cast(gradients, dtype), nag.scale_by_soap(**TUNED)
    state = optimizer.init(jax.tree.map(lambda x: x[0], gradients))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state.soap_stacks)} == {"float32"}
    expected = optax.tree.cast(updates_of(optimizer, optax.tree.cast(gradients, "float32")), dtype)
    found = updates_of(optimizer, gradients)
    chex.assert_trees_all_equal_dtypes(found, gradients)
    chex.assert_trees_all_equal(found, expected)


@pytest.mark.parametrize(("shape", "limit"), [((50_257, 768), 7.1), ((100_000, 8), 13)])
def test_the_state_of_an_embedding(shape, limit):
    state = jax.eval_shape(nag.averaged_soap(0.01).init, jax.ShapeDtypeStruct(shape, "float32"))
    assert sum(leaf.size for leaf in jax.tree.leaves(state)) <= limit * math.prod(shape)


def test_a_resume_between_two_turns_is_bitwise(tmp_path):
    gradients, optimizer = drawn((6, 9), 40), nag.scale_by_soap()
    update, state = jax.jit(optimizer.update), optimizer.init(gradients[0])
    for gradient in gradients[:21]:
        state = update(gradient, state)[1]
    assert state.soap_next_turn == 24  # after 1, 2, 3, 4, 6, 8, 10, 13, 16 and 20
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "21", state)
        checkpointer.wait_until_finished()
        resumed = checkpointer.restore(tmp_path / "21", optimizer.init(gradients[0]))
    for gradient in gradients[21:]:
        (expected, state), (found, resumed) = update(gradient, state), update(gradient, resumed)
        np.testing.assert_array_equal(found, expected)


def test_apply_if_finite_skips_a_nan():
    gradients, optimizer = drawn((6, 9), 12), optax.apply_if_finite(nag.averaged_soap(1.0), 1)
    found = updates_of(optimizer, np.insert(gradients, 5, np.nan, axis=0))  # when a turn is due
    assert_allclose(found, np.insert(updates_of(optimizer, gradients), 5, 0, axis=0), atol=1e-6)


def test_it_chains_with_optax_and_takes_injected_numbers():
    def build(learning_rate, b2):
        return optax.chain(nag.scale_by_soap(b2=b2), optax.ema(0.9), optax.scale(-learning_rate))

    gradients = drawn((4, 7), 9, float)
    expected = updates_of(optax.ema(0.9), np.float32(list(reference(gradients, b2=0.9)))) * -0.1
    injected = optax.inject_hyperparams(build)(learning_rate=0.1, b2=0.9)
    assert_allclose(updates_of(injected, gradients), expected, atol=1e-4)
    direct = optax.inject_hyperparams(nag.scale_by_soap, "block_size")(block_size=4)
    assert "4x4" in jax.jit(direct.init)(gradients[0]).inner_state.soap_stacks
    with pytest.raises(TypeError, match="static_args"):
        updates_of(optax.inject_hyperparams(nag.scale_by_soap)(block_size=4), gradients)


def test_the_biases_of_rare_classes_stay_right():
    chances = 1 / np.arange(1, 1001) / np.sum(1 / np.arange(1, 1001))
    counts = np.random.default_rng(0).multinomial(32, chances, 2000).astype("f")
    optimizer, start = nag.averaged_soap(0.01), jnp.zeros(1000)

    def step(carry, count):
        bias, state = carry
        update, state = optimizer.update(jax.nn.softmax(bias) - count / 32, state, bias)
        return (bias + update, state), None

    bias, state = jax.lax.scan(step, (start, optimizer.init(start)), counts)[0]
    assert chances @ (np.log(chances) - jax.nn.log_softmax(nag.eval_params(state, bias))) < 0.03


def test_a_rate_can_be_differentiated():
    def loss_after(rate):
        optimizer, params = nag.averaged_soap(rate), jnp.asarray(drawn((3, 5), 1)[0])
        updates = optimizer.update(params, optimizer.init(params), params)[0]
        again = optimizer.update(params + updates, optimizer.init(params), params)[0]
        return jnp.sum((params + updates + again) ** 2)

    slope = (loss_after(0.011) - loss_after(0.009)) / 0.002
    assert_allclose(jax.jit(jax.grad(loss_after))(0.01), slope, rtol=0.05)


def test_the_program_grows_with_the_shapes_and_not_with_the_leaves():
    def costly_operations(layers):
        params, optimizer = [jnp.ones((4, 6)), jnp.ones((6, 4))] * layers, nag.averaged_soap(0.1)
        text = jax.jit(optimizer.update).lower(params, optimizer.init(params), params).as_text()
        return [text.count(name) for name in ("dot_general", "custom_call", "stablehlo.while")]

    assert costly_operations(1) == costly_operations(8)
    assert all(costly_operations(1))


def test_many_blocks_under_vmap_do_not_hang_a_cpu():
    script = (
        "import jax, nesterov_optax as nag\n"
        "shapes = [(8, 3, n, n) for n in (64, 96, 100, 128)]\n"
        "lanes = [jax.random.normal(jax.random.key(0), shape) for shape in shapes]\n"
        "opt = nag.scale_by_soap()\n"
        "jax.block_until_ready(jax.jit(jax.vmap(lambda g: opt.update(g, opt.init(g))))(lanes))"
    )
    finished = python("-c", script, timeout=120)
    assert finished.returncode == 0, finished.stderr


def test_bad_input_names_its_cause():
    for name, bad in [
        ("b2", 1),
        ("factor_decay", -0.1),
        ("tilt", 0.6),
        ("memory", 0),
        ("block_size", 0),
    ]:
        with pytest.raises(ValueError, match=name):
            nag.scale_by_soap(**{name: bad})
    for name, bad in [("warmup_steps", -1), ("annealing", 2)]:
        with pytest.raises(ValueError, match=name):
            nag.averaged_soap(0.01, **{name: bad})
    params, optimizer = {"w": jnp.ones((4, 6))}, nag.scale_by_soap()
    state, wrong = optimizer.init(params), {"w": jnp.ones((4, 5))}
    with pytest.raises(ValueError, match=r"\['w'\] has shape \(4, 5\)"):
        optimizer.update(wrong, state, params)
    with pytest.raises(ValueError, match=r"blocks.*4x5.*4x6"):
        optimizer.update(wrong, state)
    with pytest.raises(ValueError, match="block_size"):
        nag.scale_by_soap(block_size=3).update(params, state)
    with pytest.raises(ValueError, match="`trust_ratio` needs `params`"):
        nag.scale_by_soap(trust_ratio=True).update(params, state)
