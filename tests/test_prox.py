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
from tests.problems import PENALTIES

seeds = st.integers(0, 2**32 - 1)
magnitudes = st.floats(-3, 3).map(lambda exponent: 10.0**exponent)
apply = jax.jit(lambda operator, x, step: operator.apply(x, step))


@pytest.mark.parametrize("draw", PENALTIES[1:], ids=lambda draw: draw.__name__)
@given(seed=seeds, force=magnitudes, step=magnitudes)
def test_optimality_condition(draw, seed, force, step):
    """p = prox_s(z) exactly when (z − p)/s is a subgradient of h at p."""
    operator, point, subgradient, value = draw(np.random.default_rng(seed), 1.0, force)
    with jax.enable_x64():
        found = apply(operator, point + step * subgradient, step)
        assert_allclose(found, point, atol=1e-13 * (1 + step * force))
        assert_array_equal(found == 0, point == 0)
        assert_allclose(operator.value(point), value(point), rtol=1e-12)


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


ON_TREES = {
    "l1": prox.l1(np.array([0.1, 0.5, 2.0])),
    "elastic_net": prox.elastic_net(0.5, 2.0),
    "group_l2": prox.group_l2(np.array([1.0, 2.0, 3.0]), axis=0),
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

    with jax.enable_x64():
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


@pytest.mark.parametrize(
    "matrix", [2 * np.eye(3), np.ones((2, 4)), np.arange(8).reshape(4, 2) ** (1 + 1j)]
)
def test_nuclear_derivative_where_singular_values_repeat(matrix, x64):
    change = np.cos(np.arange(matrix.size)).reshape(matrix.shape) * (
        1 + 1j * np.iscomplexobj(matrix)
    )

    def along(t):
        return prox.nuclear(0.5 + t).apply(matrix + t * change, 1.0)

    assert_allclose(jax.jacfwd(along)(0.0), (along(1e-6) - along(-1e-6)) / 2e-6, atol=1e-7)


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
        (lambda: prox.by_leaf({"v": None}), "must be a prefix"),
        (lambda: prox.by_leaf({"w": prox.l1}), r"by_leaf\['w'\] must be an operator"),
        (lambda: prox.custom(lambda x, step: {"w": x["w"][:1]}), r"has shape \(1,\)"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make().apply({"w": jnp.ones(3, complex)}, 1.0)
