"""The proximal operators against the conditions that define them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from nesterov_optax import prox
from nesterov_optax._core.tracing import enable_x64
from tests.problems import PENALTIES, STRUCTURED, custom

seeds = st.integers(0, 2**32 - 1)
magnitudes = st.floats(-3, 3).map(lambda exponent: 10.0**exponent)
apply = jax.jit(lambda operator, x, step: operator.apply(x, step))
apply_scaled = jax.jit(lambda operator, *arguments: operator.apply_scaled(*arguments))
every_operator = pytest.mark.parametrize(
    "draw", PENALTIES[1:] + STRUCTURED, ids=lambda draw: draw.__name__
)
structured = pytest.mark.parametrize("draw", STRUCTURED, ids=lambda draw: draw.__name__)


@every_operator
@given(seed=seeds, force=magnitudes, step=magnitudes)
def test_optimality_condition(draw, seed, force, step):
    """p = prox_s(z) exactly when (z − p)/s is a subgradient of h at p."""
    operator, point, subgradient, value = draw(np.random.default_rng(seed), 1.0, force)
    with enable_x64():
        found = apply(operator, point + step * subgradient, step)
        assert_allclose(found, point, atol=1e-13 * (1 + step * force))
        assert_array_equal(found == 0, point == 0)
        assert_allclose(operator.value(point), value(point), rtol=1e-12)


@structured
def test_optimality_condition_with_a_scale_for_each_entry(draw, x64):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        operator, point, subgradient, _ = draw(rng, 1.0, 1.0)
        scale = operator.tie(jnp.asarray(2.0 ** rng.integers(-5, 6, point.shape)))
        found = apply_scaled(operator, point / scale + 0.7 * subgradient * scale, 0.7, scale)
        assert_allclose(found, point / scale, atol=1e-11)
        assert_array_equal(found == 0, point == 0)


@structured
def test_derivatives_in_the_point_the_step_and_the_numbers(draw, x64):
    """Of first and second order, in both modes, under `vmap` and strict promotion."""
    rng = np.random.default_rng(0)
    operator, point, subgradient, _ = draw(rng, 1.0, 1.0)
    z, change, weights = rng.normal(size=(3, *point.shape)) / 10
    z += point + subgradient

    def along(t):
        scaled = jax.tree.map(lambda number: number * (1 + t), operator)
        if hasattr(operator, "matrix"):  # whose redundant row must stay so
            scaled = prox.affine(operator.matrix * (1 + t * change.ravel()), operator.target)
        moved = scaled.apply(z + t * change, 1 + t)
        return jnp.sum(weights * jnp.sin(moved)) + scaled.value(moved)

    with jax.numpy_dtype_promotion("strict"):
        orders = jax.jit(jax.vmap(lambda t: jax.jvp(jax.value_and_grad(along), (t,), (1.0,))))
        (value, reverse), (forward, second) = orders(jnp.array([-1e-6, 0, 1e-6]))
    assert_allclose([reverse[1], forward[1]], (value[2] - value[0]) / 2e-6, atol=1e-7)
    assert_allclose(second[1], (reverse[2] - reverse[0]) / 2e-6, atol=1e-7)


@structured
def test_derivatives_are_finite_at_ties_and_nan_is_kept(draw):
    operator, point, *_ = draw(np.random.default_rng(0), 1.0, 1.0)

    @jax.jit
    @jax.value_and_grad
    def total(arguments):
        operator, x, step = arguments
        return jnp.sum(operator.apply(x, step) ** 2)

    for entry, step in [(0.0, 0.5), (0.0, 0.0), (2.0, 0.5)]:
        assert np.isfinite(flat(total((operator, np.full(point.shape, entry), step)))).all()
    point[1, 1] = np.nan
    assert np.isnan(total((operator, point, 0.5))[0])


@every_operator
def test_a_multiple_is_the_operator_at_a_longer_step(draw):
    operator, point, subgradient, value = draw(np.random.default_rng(0), 1.0, 1.0)
    operator = operator.resolved(jnp.asarray(point))

    @jax.jit
    def of_multiple(factor, z):
        multiple = operator.times(factor)
        return multiple.apply_scaled(z, jnp.asarray(0.5), 1.0), multiple.value(point)

    for factor in (0.0, 3.0):
        moved, found = of_multiple(factor, point + 0.5 * factor * subgradient)
        assert_allclose(moved, point, atol=2e-5)
        assert_allclose(found, factor * value(point), rtol=1e-5)
    assert (operator.times(2.0).separable(point) is None) == (operator.separable(point) is None)


@pytest.mark.parametrize(
    "draw",
    [
        draw
        for draw in PENALTIES + STRUCTURED
        if draw is not custom and draw(np.random.default_rng(0), 1, 1).value(np.eye(6, 4))
    ],
    ids=lambda draw: draw.__name__,
)
def test_a_huge_step_brings_a_penalty_exactly_to_rest(draw):
    rng = np.random.default_rng(0)
    operator, point, *_ = draw(rng, 1.0, 1e6)
    scale = operator.tie(jnp.asarray(2.0 ** rng.integers(-15, 15, point.shape)))
    moved = apply_scaled(operator, rng.normal(size=point.shape), 1e30, scale)
    assert operator.value(moved * scale) == 0


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


ON_TREES = {
    "l1": prox.l1(np.array([0.1, 0.5, 2.0])),
    "elastic_net": prox.elastic_net(0.5, 2.0),
    "group_l2": prox.group_l2(np.array([1.0, 2.0, 3.0]), axis=0),
    "labelled groups": prox.group_l2([0.5, 2.0], groups=["b", "a", "b"]),
    "sparse_group": prox.sparse_group(0.3, 1.0, groups=[1, 0, 1]),
    "sorted_l1": prox.sorted_l1(np.linspace(2, 0, 18)),
    "nuclear": prox.nuclear(1.5),
    "l1_ball": prox.l1_ball(2.0),
    "l1_ball by row": prox.l1_ball(1.0, axis=1),
    "l2_ball": prox.l2_ball(2.0),
    "l2_ball by column": prox.l2_ball(np.array([0.0, 1.0, 9.0]), axis=0),
    "by_leaf": prox.by_leaf(lambda params: {"a": prox.nuclear(1.0), "b": None}),
}


@pytest.mark.parametrize("operator", ON_TREES.values(), ids=ON_TREES.keys())
@given(seed=seeds)
def test_no_feasible_point_does_better_on_a_complex_tree(operator, seed):
    rng = np.random.default_rng(seed)

    def draw():
        return {"a": rng.normal(size=(4, 3, 2)) @ [1, 1j], "b": [rng.normal(size=(2, 3))]}

    with enable_x64():
        z = draw()
        p = apply(operator, z, 0.7)
        for distance in (1e-3, 1.0):
            rival = apply(operator, optax.tree.add_scale(p, distance, draw()), 0.0)
            pull = np.vdot(flat(z) - flat(p), flat(rival) - flat(p)).real / 0.7
            assert operator.value(rival) >= operator.value(p) + pull - 1e-12


def test_sets_bind_leaves_jointly_or_by_slice():
    tree = {"a": jnp.array([[3.0, 1.0], [-2.0, 0.5]]), "b": jnp.array([[2.5, -4.0]])}
    for ours, theirs in [
        (prox.simplex, optax.projections.projection_simplex),
        (prox.l1_ball, optax.projections.projection_l1_ball),
        (prox.l2_ball, optax.projections.projection_l2_ball),
    ]:
        assert_allclose(flat(ours(2).apply(tree, 1)), flat(theirs(tree, 2)), atol=1e-6)
        rows = jax.tree.map(jax.vmap(lambda row, theirs=theirs: theirs(row, 2)), tree)
        assert_allclose(flat(ours(2, axis=-1).apply(tree, 1)), flat(rows), atol=1e-6)
        for point in (tree, optax.tree.zeros_like(tree)):
            assert_array_equal(flat(ours(0).apply(point, 1)), 0)
    assert_allclose(prox.l1_ball(4).apply(jnp.array([3 + 4j, 0.5j]), 1), [2.4 + 3.2j, 0], rtol=1e-6)


def test_operators_with_like_fields_never_share_a_compiled_program():
    factories = [prox.l1, prox.nuclear, prox.simplex, prox.l1_ball, prox.l2_ball]
    structures = [jax.tree.structure(factory(1.0)) for factory in factories]
    assert [structures.count(structure) for structure in structures] == [1] * len(factories)


def test_large_inputs_are_projected_exactly():
    assert_array_equal(prox.simplex().apply(jnp.array([1e30, 1e30, 0.0]), 1), [0.5, 0.5, 0])
    assert_allclose(prox.l2_ball(1).apply(jnp.array([3e30, 4e30]), 1), [0.6, 0.8], rtol=1e-6)


@pytest.mark.parametrize("operator", [*ON_TREES.values(), prox.simplex(), prox.box(-1, 1)])
def test_zeros_have_finite_derivatives_and_nan_is_kept(operator):
    zeros = {"a": jnp.zeros((4, 3)), "b": [jnp.zeros((2, 3))]}

    def total(operator, x):
        return optax.tree.sum(operator.apply(x, 0.5)) + operator.value(x)

    assert np.isfinite(flat(jax.grad(total, (0, 1))(operator, zeros))).all()
    assert np.isnan(total(operator, zeros | {"a": zeros["a"].at[0, 0].set(jnp.nan)}))
    assert not callable(operator)


def test_a_traced_number_out_of_range_gives_nan():
    for factory in (
        prox.l1,
        prox.simplex,
        prox.l1_ball,
        prox.l2_ball,
        lambda upper: prox.box(0, upper),
    ):
        lanes = jax.vmap(lambda n, factory=factory: factory(n).apply(2.0, 1))(
            jnp.array([1.0, -1.0])
        )
        assert_array_equal(lanes, [1, np.nan])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: prox.l1(-0.1), "`strength` must be finite and at least 0"),
        (lambda: prox.elastic_net(1, [1, np.nan]), "`l2` must be finite"),
        (lambda: prox.l1({"w": 1.0}), "use `prox.by_leaf`"),
        (lambda: prox.l1(np.ones((2, 3))), r"\(2, 3\), which does not broadcast to \(3,\)"),
        (lambda: prox.group_l2(np.ones(3)), r"does not broadcast to \(1,\)"),
        (lambda: prox.group_l2(1, axis=1), "`axis`=1 does not fit"),
        (lambda: prox.nuclear(1), "needs matrices"),
        (lambda: prox.box([0, 2, 0], 1), "`lower` must not exceed `upper`"),
        (lambda: prox.l2_ball(np.ones(3)), "must be a scalar unless `axis`"),
        (lambda: prox.nonnegative(), r"params\['w'\] is complex"),
        (lambda: prox.pinball(1.5), r"`quantile` must be in \[0, 1\]"),
        (lambda: prox.pinball([0.1, 0.2], np.ones(3)), "must broadcast together"),
        (lambda: prox.pinball(0.5), "`prox.pinball` needs real numbers"),
        (lambda: prox.l1(1, nonnegative=True), "needs real numbers"),
        (lambda: prox.group_l2(1, groups=[0, 1]), "`groups` has 2 labels, but a leaf"),
        (lambda: prox.group_l2(1, groups=[0, 1, np.nan]), "got the label nan"),
        (lambda: prox.group_l2(1, groups=["a", None, "b"]), "some are missing"),
        (lambda: prox.group_l2(1, groups=[[0, 1], [2]]), "nested"),
        (lambda: prox.group_l2(1, None, groups=[0, 1, 1]), "`axis` must be one integer"),
        (lambda: prox.sparse_group(1, [1, 2, 3], groups=[0, 2, 2]), "each of the 2 distinct"),
        (lambda: prox.sorted_l1([2, 1, 3]), "must not increase.*entry 2"),
        (lambda: prox.sorted_l1([2, 1]), "have 3 entries in all"),
        (lambda: prox.sorted_l1(1.0), "must be a vector"),
        (lambda: prox.total_variation(1), "needs real numbers"),
        (lambda: prox.simplex(upper=-1), "`upper` must be at least 0"),
        (lambda: prox.affine(np.ones((2, 3)), np.ones(3)), "a number for each row"),
        (lambda: prox.affine([[1, np.nan, 1]], 0), "`matrix` must be finite"),
        (lambda: prox.positive_semidefinite(), "needs square matrices"),
        (lambda: prox.by_leaf({"v": None}), "must be a prefix"),
        (lambda: prox.by_leaf({"w": prox.l1}), r"by_leaf\['w'\] must be an operator"),
        (lambda: prox.custom(lambda x, step: {"w": x["w"][:1]}), r"has shape \(1,\)"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make().apply({"w": jnp.ones(3, complex)}, 1.0)
