"""Sparse matrices, tables and bad data in `*args`."""

import functools
import gc
import pickle
import subprocess
import sys
import tracemalloc
from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.experimental.sparse import BCOO, BCSR
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import nesterov_optax as nag
from nesterov_optax.solve.objective import missing_values, traced, traced_objective
from tests.support import counting_compilations

RNG = np.random.default_rng(0)
X = RNG.normal(size=(30, 20)) * (RNG.random((30, 20)) < 0.2)
X[3], X[:, 5] = RNG.normal(size=20), RNG.normal(size=30)
X[7], X[:, 19] = 0, 0
W, Y = RNG.normal(size=20), RNG.normal(size=30)
FRAME = pd.DataFrame({"age": [30, 41, 25], "dose": [0.5, 1.5, 2.0], "male": [True, False, True]})
THREE = np.array([1.0, 2.0, 3.0])


def run(function, params, *args):
    return jax.jit(lambda program, w: program(w))(traced(function, params, args), params)


def seen(argument):
    """What a function gets that needs an array."""
    return run(lambda w, x: jax.lax.stop_gradient(x.at[...].get()), 0.0, argument)


def squares(w, x, y):
    return jnp.mean((x @ w - y) ** 2) / 2


def both_products(w, x):
    return x @ w, x.T @ (x @ w)


def close(found, expected):
    jax.tree.map(functools.partial(assert_allclose, rtol=2e-5, atol=2e-5), found, expected)


@pytest.mark.parametrize("kind", ["matrix", "array"])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia", "dok", "lil"])
def test_every_sparse_format(layout, kind):
    close(run(both_products, W, getattr(sparse, f"{layout}_{kind}")(X)), both_products(W, X))


UNSORTED = np.array([19, 2, 2, 0], np.int64), np.array([0, 3, 3, 4], np.int64)
SUMMED = np.array([0, 0, 1]), np.array([4, 4, 2])


@pytest.mark.parametrize(
    "x",
    [
        sparse.csr_array((np.arange(1.0, 5), *UNSORTED), (3, 20)),
        sparse.coo_array((np.array([1, 2, 3], np.uint8), SUMMED), (3, 20)),
        sparse.csc_array(X > 0),
        sparse.csr_array((X * 1e12).astype(np.int64).clip(0)),
        sparse.csr_array((3, 20)),
        sparse.csr_array((0, 20)),
    ],
)
def test_untidy_matrices_are_right_and_left_alone(x):
    def function(w, x):
        return *both_products(w, x), x**2 @ w

    before = pickle.dumps(x)
    found = run(function, abs(W), x)
    assert pickle.dumps(x) == before
    close(found, function(abs(W), x.toarray().astype(float)))


@pytest.mark.parametrize(
    "function",
    [
        lambda w, x: x @ jnp.outer(w, w[:3]),
        lambda w, x: (x @ w) @ x,
        lambda w, x: jnp.outer(w[:2], Y) @ x,
        lambda w, x: Y @ x * w,
        lambda w, x: x.dot(w) / x.shape[0],
        lambda w, x: (-(2 * x * w[0]) / 3).T @ Y,
        lambda w, x: (x * 2).T.sum(1) @ w + x.sum(0) @ w,
        lambda w, x: (x * w) @ w,
        lambda w, x: x[2:5] @ w,
        lambda w, x: jax.jit(lambda x: x @ w)(x),
    ],
)
def test_a_sparse_matrix_acts_like_a_dense_one(function):
    def with_gradient(x):
        program = traced(function, W, (x,))
        return jax.jit(lambda w: (program(w), jax.grad(lambda w: jnp.sin(program(w)).sum())(w)))(W)

    found, expected = with_gradient(sparse.csr_matrix(X)), with_gradient(X)
    jax.tree.map(functools.partial(assert_allclose, rtol=1e-3, atol=1e-3), found, expected)


def test_higher_derivatives_and_vmap(x64):
    at = jnp.asarray(W.copy())  # JAX would keep the float64 conversion of `W` itself

    def derivatives(x):
        f = traced(lambda w, x: jnp.logaddexp(0, x @ w).sum(), at, (x,)).__call__
        third = jax.grad(lambda w: jax.linearize(jax.grad(f), w)[1](at) @ w)
        chosen = jax.vmap(lambda w: jax.lax.cond(w[0] > 0, f, jnp.sum, w))
        batch = np.stack([W, -W])
        return jax.jit(
            lambda: (jax.hessian(f)(at), third(at), jax.grad(lambda w: chosen(w).sum())(batch))
        )()

    found, expected = derivatives(sparse.csr_array(X)), derivatives(X)
    jax.tree.map(functools.partial(assert_allclose, atol=1e-12), found, expected)


def test_an_infinite_entry_spoils_only_the_rows_that_read_it():
    w = np.r_[np.inf, W[1:]]
    assert_array_equal(np.isfinite(run(lambda w, x: x @ w, w, sparse.csr_array(X))), X[:, 0] == 0)


def test_a_dense_row_and_column_cost_no_more_than_their_entries():
    n = 50_000
    line, zeros = np.arange(n), np.zeros(n, int)
    x = sparse.coo_array((np.ones(2 * n), (np.r_[line, zeros], np.r_[zeros, line])))
    program = traced_objective(squares, np.zeros(n), (x, np.ones(n)))
    gradient = jax.jit(jax.grad(lambda w, program: program(w)[0]))
    lowered = gradient.trace(np.zeros(n), program)
    memory = lowered.lower().compile().memory_analysis()
    assert memory.argument_size_in_bytes + memory.temp_size_in_bytes < 300 * x.nnz
    for platform in ("cuda", "tpu"):
        assert "custom_call" not in lowered.lower(lowering_platforms=(platform,)).as_text()


def test_an_operand_is_computed_once_and_not_for_each_non_zero(optimized):
    program = traced(lambda w, x: x @ jnp.exp(w), W, (sparse.csr_array(np.ones((1000, 20))),))
    compiled = jax.jit(lambda program, w: program(w)).lower(program, W).compile()
    kernels = compiled.as_text().split("\n\n")
    assert any(" exponential(" in kernel for kernel in kernels)
    assert not any(" exponential(" in kernel and " gather(" in kernel for kernel in kernels)


def test_a_matrix_is_converted_inside_jit():
    x = sparse.csr_array(X)
    close(jax.jit(lambda w: traced(both_products, w, (x,))(w))(W), both_products(W, X))


@pytest.mark.parametrize("make", [BCOO.fromdense, BCSR.fromdense])
def test_the_sparse_arrays_of_jax(make):
    close(run(lambda w, x: x @ w, W, make(X)), X @ W)


def test_a_sparse_vector():
    close(run(lambda w, x: x @ w, W, sparse.coo_array(X[0])), X[0] @ W)


@pytest.mark.parametrize("function", [jnp.dot, lambda x, w: jnp.asarray(x) @ w])
def test_dense_functions_of_a_sparse_matrix_are_explained(function):
    with pytest.raises(TypeError, match=r"`x` \(args\[0\]\). Write `x @ w`"):
        traced(lambda w, x: function(x, w), W, (sparse.csr_array(X),))


def test_a_sparse_lasso_its_derivative_and_its_second_call(x64):
    def solve(x, strength=0.05):
        return nag.minimize(squares, np.zeros(20), x, pd.Series(Y), prox=nag.prox.l1(strength))

    x = sparse.csc_matrix(X)
    w = np.asarray(solve(x).params)
    active, correlation = w != 0, X.T @ (Y - X @ w) / 30
    assert 0 < active.sum() < 19
    assert_allclose(correlation[active], 0.05 * np.sign(w[active]), rtol=1e-8)
    assert np.all(abs(correlation[~active]) <= 0.05)
    with counting_compilations() as compilations:
        doubled = solve(2 * x, 0.1).params
    assert not compilations
    assert_allclose(doubled, w / 2, atol=1e-9)
    slope = -np.linalg.solve(X[:, active].T @ X[:, active] / 30, np.sign(w[active])).sum()
    assert_allclose(jax.grad(lambda s: solve(x, s).params.sum())(0.05), slope, rtol=1e-7)


@pytest.mark.parametrize(
    "frame",
    [
        FRAME,
        FRAME.convert_dtypes(),
        FRAME.astype(object),
        FRAME.to_numpy(),
        FRAME.assign(dose=[Decimal("0.5"), Decimal("1.5"), Decimal(2)]),
        FRAME.astype({"male": pd.SparseDtype(bool), "age": pd.SparseDtype(int, 30)}),
    ],
)
def test_frames_of_any_numbers(frame):
    close(run(lambda w, x: x @ w, THREE, frame), np.array([34, 44, 32]))


def test_arrow_columns():
    pytest.importorskip("pyarrow")
    frame = FRAME.convert_dtypes(dtype_backend="pyarrow")
    close(seen(frame), FRAME.to_numpy(float))
    assert seen(frame.age).dtype == np.int32
    with pytest.raises(ValueError, match=r"'age' .* missing"):
        seen(frame.shift())


@pytest.mark.parametrize("is_sparse", [False, True])
def test_dummies(is_sparse):
    dummies = pd.get_dummies(pd.Series(list("abca")), sparse=is_sparse)
    close(run(both_products, THREE, dummies), (np.array([1, 2, 3, 1]), np.array([2, 2, 3])))


def test_a_sparse_frame_is_never_dense_even_when_the_call_fails():
    n = 100_000
    x = pd.get_dummies(pd.Series(np.arange(n) % 500), sparse=True, dtype=float)
    tracemalloc.start()
    traced(squares, np.zeros(500), (x, pd.Series(np.ones(n))))
    gc.collect()  # jax 0.7.2 leaves a trace's arguments in a cycle
    with pytest.raises(ValueError, match="missing"):
        traced(squares, np.zeros(500), (x, pd.Series(np.full(n, np.nan))))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.size


@pytest.mark.parametrize("make", [pd.Series, pd.Index, lambda x: pd.Series(x, dtype="UInt8")])
def test_integers_stay_labels(make):
    found = run(lambda w, labels: (w[labels], w * (2 * labels - 1)), THREE, make([2, 0, 1]))
    close(found, (np.array([3, 1, 2]), np.array([3, -2, 3])))


@pytest.mark.parametrize(
    ("make", "stamp"),
    [(pd.Series, 17 * 10**8), (pd.Series, 17 * 10**17), (pd.DataFrame, 2**40), (np.array, 2**40)],
)
def test_time_stamps_do_not_wrap(make, stamp):
    assert_allclose(seen(make([stamp, stamp])).sum(), 2.0 * stamp, rtol=1e-6)


@pytest.mark.parametrize(
    ("column", "words"),
    [
        ([1.0, np.nan, np.nan], "missing or infinite values: 2 of 3, the first in row 1. Fill"),
        ([1.0, 2.0, -np.inf], "infinite values: 1 of 3, the first in row 2"),
        (pd.array([1, None, 2], "Int64"), "missing"),
        (np.array([1, None, 2.5], object), "missing"),
        (pd.arrays.SparseArray([1.0, np.nan, 0], fill_value=0), "missing"),
        (pd.arrays.SparseArray([1.0, np.nan, 0]), r"fillna\(0\)"),
        (["1", None, "b"], "text, such as '1'.*get_dummies"),
        (pd.Categorical([1, 2, 1]), "categorical"),
        (pd.date_range("2020", periods=3, tz="UTC"), "dates"),
        (pd.to_timedelta([1, 2, 3]), "durations"),
    ],
)
def test_a_bad_column_is_named(column, words):
    with pytest.raises(ValueError, match=rf"Column 'dose' of `x` \(args\[0\]\) .*{words}"):
        traced(squares, THREE, (FRAME.assign(dose=column), THREE))


def test_nested_and_bound_arguments():
    def nested(w, data):
        return squares(w, data["x"], *data["rest"])

    x, y, bad = sparse.csr_array(X), pd.Series(Y), pd.Series(Y).shift()
    close(run(nested, W, {"x": x, "rest": (y,)}), squares(W, X, Y))
    close(run(functools.partial(squares, x=x, y=y), W), squares(W, X, Y))
    with pytest.raises(ValueError, match=r"`data\['rest'\]\[0\]` \(args\[0\]\) has missing"):
        run(nested, W, {"x": x, "rest": (bad,)})
    with pytest.raises(ValueError, match=r"`y` \(bound by partial\) has missing"):
        run(functools.partial(squares, y=bad), W, x)
    with pytest.raises(ValueError, match=r"`args\[1\]` has missing"):
        run(lambda w, *data: squares(w, *data), W, x, bad)


def test_rows_in_another_order_are_refused():
    y = pd.Series(THREE)
    with pytest.raises(ValueError, match=r"`x` .* and `y` .* different orders"):
        run(squares, THREE, FRAME, y[::-1])
    close(run(squares, THREE, FRAME, y.set_axis([5, 6, 7])), run(squares, THREE, FRAME, y))


def test_a_frame_of_one_column_never_broadcasts_to_a_square():
    y = pd.DataFrame({"y": Y})
    with pytest.raises(ValueError, match=r"`y` \(args\[1\]\) is a frame of one column"):
        run(squares, W, X, y)
    with pytest.raises(ValueError, match=r"`x` .* or `y` .* one column"):
        run(squares, W[:1], pd.DataFrame(X[:, 5]), y)
    close(run(squares, W[:, None], X, y), squares(W, X, Y))
    close(run(squares, np.ones(1), y, pd.Series(2 * Y)), np.mean(Y**2) / 2)


@pytest.mark.parametrize(
    "function",
    [
        lambda w, t: w * t["age"].to_numpy(),
        lambda w, t: w[0] * t.dropna().dose.values,
        lambda w, t: w * (t.name == "b").to_numpy(),
        lambda w, t: w * jnp.asarray(t.age / t.age.std()),
    ],
)
def test_a_function_written_for_pandas_gets_pandas(function):
    table = FRAME.assign(name=["a", "b", None])
    close(run(function, THREE, table), function(THREE, table))


def test_a_function_that_wants_some_arguments_as_they_are():
    expected = squares(THREE, FRAME.to_numpy(float), THREE)
    close(run(lambda w, x, y: squares(w, x, y.values), THREE, FRAME, pd.Series(THREE)), expected)
    close(run(lambda w, x: x.toarray() @ w, W, sparse.csr_array(X)), X @ W)
    close(run(lambda w, x: BCOO.from_scipy_sparse(x) @ w, W, sparse.csr_array(X)), X @ W)
    close(run(lambda w, s: w * (s == "a"), THREE, np.array(list("aba"))), np.array([1, 0, 3]))
    dummies = pd.get_dummies(pd.Series(list("aba")), sparse=True)
    close(run(lambda w, x: w * x["a"].to_numpy(), THREE, dummies), np.array([1, 0, 3]))


def test_mistakes_with_columns_are_explained():
    with pytest.raises(TypeError, match=r"`t` \(args\[0\]\) as JAX's arrays.*to_numpy"):
        run(lambda w, t: w * t["age"], THREE, FRAME)
    with pytest.raises(ValueError, match="KeyError: 'agee'"):
        run(lambda w, t: w * t["agee"].to_numpy(), THREE, FRAME.assign(name="a"))


def test_other_errors_pass_unchanged():
    with pytest.raises(ZeroDivisionError):
        run(lambda w, x: (x @ w) * (1 // 0), THREE, FRAME)


@pytest.mark.parametrize("make", [np.asarray, sparse.csr_array, pd.DataFrame, BCOO.fromdense])
def test_mismatched_lengths_are_named(make):
    with pytest.raises(ValueError, match=r"`x` .* shape \(30, 20\), `y` .* shape \(29,\)"):
        traced_objective(squares, W, (make(X), Y[1:]))
    with pytest.raises(ValueError, match=r"`x` .* shape \(30, 19\)"):
        traced_objective(squares, W, (make(X[:, 1:]), Y))


def test_masked_and_text_arrays():
    close(run(squares, W, X, np.ma.masked_invalid(Y)), squares(W, X, Y))
    with pytest.raises(ValueError, match=r"`y` \(args\[1\]\) has masked entries: 1 of 30"):
        run(squares, W, X, np.ma.masked_equal(Y, Y[4]))
    with pytest.raises(ValueError, match=r"`y` \(args\[1\]\) holds text"):
        run(squares, W, X, Y.astype(str))


@pytest.mark.parametrize("x", [sparse.csr_array(X), pd.DataFrame(X)])
def test_data_that_is_closed_over_is_sent_to_args(x):
    for function in (lambda w: x @ w, lambda w: jnp.dot(x, w), lambda w: w @ x.T):
        with pytest.raises(TypeError, match=r"reads `x`, .* through `\*args`"):
            run(function, W)


@pytest.mark.parametrize(
    "make", [np.asarray, jnp.asarray, sparse.lil_array, pd.DataFrame, BCOO.fromdense]
)
def test_missing_values_are_named(make):
    assert missing_values(squares, (make(X), Y, "text", 3, jax.random.key(0))) == ""
    sentence = missing_values(squares, (make(np.where(X > 1, np.nan, X)), Y))
    assert sentence == "There are missing or infinite values in `x` (args[0])."


def test_missing_values_may_be_masked_by_the_loss_or_traced():
    y = jnp.array([1.0, np.nan])
    assert run(lambda w, y: w * jnp.nansum(y), 2.0, np.asarray(y)) == 2
    found = []
    jax.jit(lambda x: found.append(missing_values(squares, (x, y))))(y)
    assert found == ["There are missing or infinite values in `y` (args[1])."]


def test_pandas_is_not_imported():
    code = "import sys, nesterov_optax; sys.exit('pandas' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda w, x: (x - x.mean()) / x.std() @ w,
        lambda w, x: x @ (w / x.std()),
        lambda w, x: (x - x.min()) / (x.max() - x.min()) @ w,
        lambda w, x: x @ w - jnp.sum(w * (x**2).sum() ** 0.5),
    ],
)
def test_a_reduction_that_pandas_would_do_by_column_is_refused(function):
    with pytest.raises(ValueError, match=r"reduces `x` \(args\[0\]\) to one number.*axis=0"):
        run(function, W, pd.DataFrame(X))


@pytest.mark.parametrize(
    "function",
    [
        lambda w, x: (x - x.mean(axis=0)) @ w,
        lambda w, x: x / x.max().max() @ w,
        lambda w, x: ((x - w) ** 2).sum() / (x**2).sum(),
    ],
)
def test_a_reduction_with_one_meaning_is_not(function):
    close(run(function, W, pd.DataFrame(X)), function(W, X))
