"""With JAX's defaults, answers are right on data that float32 would spoil."""

import threading

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from statsmodels.api import Logit

import nesterov_optax as nag
from nesterov_optax import prox
from nesterov_optax._core.tracing import enable_x64
from tests.solve.references import least_squares, logistic, on_standardized_columns, squares
from tests.support import counting_compilations

pytestmark = pytest.mark.usefixtures("as_for_users")

STAMPS = 1.7e9 + np.arange(60)
LINE = 20 + 0.05 * (STAMPS - STAMPS.mean())
ZEROS = np.zeros(2)


def centered(w, t, y):
    return jnp.mean((w[0] + w[1] * (t - t.mean()) - y) ** 2)


def assert_line(result):
    assert result.params.dtype == result.value.dtype == np.float32
    assert_allclose(result.params, [20, 0.05], rtol=1e-6)


def years(rng, rows):
    price, year = 2e5 * rng.lognormal(0, 0.4, rows), rng.integers(1990, 2021, rows)
    return np.c_[np.ones(rows), price, year], 0.05 * (year - 2005) + price / 2e5 - 1


def ten_minutes(rng, rows):
    other, seconds = rng.normal(size=rows), rng.uniform(0, 600, rows)
    return np.c_[np.ones(rows), other, 1.7e9 + seconds], (seconds - 300) / 300 + other / 2


def labelled(table, seed, rows):
    rng = np.random.default_rng(seed)
    x, logits = table(rng, rows)
    return x, 1.0 * (rng.logistic(size=rows) < logits)


@pytest.mark.parametrize(("rows", "seeds"), [(30_000, 3), (1000, 40)])
@pytest.mark.parametrize("table", [years, ten_minutes])
def test_logistic_regression_on_raw_columns(table, rows, seeds):
    for seed in range(seeds):
        x, y = labelled(table, seed, rows)
        found = nag.minimize(logistic, jnp.zeros(3), x, y).params
        assert_allclose(found, on_standardized_columns(Logit, x, y), rtol=1e-4)


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_a_batch_of_large_fits(outer):
    """Here XLA's fusion of a product with a sum is wrong before jax 0.12."""
    x, y = labelled(years, 0, 30_000)
    fits = outer(jax.vmap(lambda start: nag.minimize(logistic, start, x, y)))(np.zeros((2, 3)))
    expected = on_standardized_columns(Logit, x, y)
    assert_allclose(fits.params, [expected] * 2, rtol=1e-4)
    assert_allclose(fits.value, np.mean(np.logaddexp(0, x @ expected) - y * (x @ expected)), 1e-6)


@pytest.mark.parametrize(
    "kind",
    [
        np.array,
        pd.Series,
        np.int64,
        lambda t: pd.Series(t, dtype=int),
        lambda t: jnp.int32(np.int32(t)),
    ],
)
def test_time_stamps_keep_their_digits(kind):
    t = kind(STAMPS)
    assert_line(nag.minimize(centered, ZEROS, t, LINE))
    closed_over = t.to_numpy() if isinstance(t, pd.Series) else t
    assert_line(nag.minimize(lambda w: centered(w, jnp.asarray(closed_over), LINE), ZEROS))


def test_they_do_under_jit_and_in_frames_sparse_matrices_constants_and_starts():
    x = np.c_[np.ones(60), STAMPS]
    for table in (pd.DataFrame(x), sparse.csr_array(x)):
        fit = jax.jit(lambda w, table=table: nag.minimize(squares, w, table, LINE))(ZEROS)
        assert_allclose(fit.params, least_squares(x, LINE), rtol=1e-6)

    def offsets(p):
        return (p[0] - 1700000030.5) ** 2, p - 1.7e9

    found = nag.minimize(offsets, np.array([0, 1700000028.5]), has_aux=True).aux
    assert_allclose(found, [30.5, 28.5], rtol=1e-6)


def test_large_integers_do_not_wrap():
    def parabola(w, a, y):
        return jnp.mean((w[0] + w[1] * a**2 - y) ** 2)

    a = np.arange(20_000, 150_001, 1000)
    y = 3 + 2e-9 * a**2
    for kind in (np.array, pd.Series, np.int32, jnp.asarray):
        assert_allclose(nag.minimize(parabola, ZEROS, kind(a), y).params, [3, 2e-9], rtol=1e-6)
    huge = a * 10**7  # whose squares do not fit 64 bits
    assert_allclose(nag.minimize(parabola, ZEROS, huge, y).params, [3, 2e-23], rtol=1e-6)
    above = a**2
    found = nag.minimize(lambda w: jnp.mean((w[0] + w[1] * above - y) ** 2), ZEROS).params
    assert_allclose(found, [3, 2e-9], rtol=1e-6)


def test_large_integers_stay_whole_where_floats_would_not_do():
    def since_first(w, t, y):
        return jnp.mean((w * (t - t[0]) - y) ** 2)

    nanoseconds, ids = 17 * 10**17 + np.arange(4), pd.Series(10**12 + np.arange(4))
    assert_allclose(nag.minimize(since_first, 0.0, nanoseconds, 2.0 * np.arange(4)).params, 2)
    found = nag.minimize(lambda w, ids: jnp.sum((w[ids % 2] - ids % 4) ** 2), ZEROS, ids).params
    assert_allclose(found, [1, 2])


def test_an_array_that_a_jitted_function_holds_is_read_as_it_is_now():
    t, y = STAMPS.copy(), np.zeros(60)

    def loss(w):
        return centered(w, jnp.asarray(t), y)

    held = jax.jit(loss)
    held(ZEROS)
    y[:] = LINE
    for fun in (loss, held):
        assert_line(nag.minimize(fun, ZEROS))
    assert_line(jax.jit(lambda w: nag.minimize(centered, w, t, y))(ZEROS))


def test_the_callers_arrays_and_flag_are_as_they_were_and_other_threads_see_no_change():
    y, seen = np.array([0.1, 0.2]), []

    def look():
        seen.append((jax.config.jax_enable_x64, (jnp.zeros(2) + y).dtype, jnp.asarray(y).dtype))

    @jax.jit
    def loss(w):
        distance = jnp.sum((w - y) ** 2)
        thread = threading.Thread(target=look)
        thread.start()
        thread.join()
        return distance

    assert_allclose(nag.minimize(loss, ZEROS).params, y, rtol=1e-7)
    look()
    with pytest.raises(ZeroDivisionError):
        nag.minimize(lambda w: 1 / 0, ZEROS)
    look()
    assert seen == [(False, np.float32, np.float32)] * 3


def test_a_linear_program_with_one_huge_cost():
    a, b = np.array([[1.0, 1, 1, 0], [2, 0, 1, 0], [0, 0, 0, 1]]), np.array([7.0, 5, 1])
    terms = [(lambda w: a @ w, prox.box(b, np.inf))]
    for huge in (1e5, 1e7, 1e9):
        costs = np.array([3, 2, 4, huge])
        fit = nag.minimize(
            lambda w, c=costs: c @ w, np.zeros(4), prox=prox.box(0, 100), terms=terms
        )
        assert_allclose(fit.params, [2.5, 4.5, 0, 1], atol=1e-4)
        assert fit.multipliers[0].dtype == np.float32


def test_the_value_under_a_strong_penalty_on_differences():
    t, y = np.arange(60), 100 + 0.1 * np.random.default_rng(0).normal(size=60)
    terms = [(lambda w: jnp.diff(w, 2), prox.l1(60.0))]
    fit = nag.minimize(lambda w: jnp.sum((w - y) ** 2) / 2, np.zeros(60), terms=terms)
    line = np.polyval(np.polyfit(t, y, 1), t)
    assert_allclose(fit.value, np.sum((line - y) ** 2) / 2, rtol=1e-6)


def in_a_scan(x, y):
    zero = jnp.zeros(())

    def loss(w):
        return jax.lax.scan(lambda s, row: (s + (row[0] @ w - row[1]) ** 2, None), zero, (x, y))[0]

    return loss


def in_a_flax_layer(x, y):
    layer = nn.Dense(1, use_bias=False, dtype=jnp.float32)
    return lambda w: jnp.sum((layer.apply({"params": {"kernel": w[:, None]}}, x)[:, 0] - y) ** 2)


def with_a_float32_vjp(x, y):
    x, y = jnp.asarray(x), jnp.asarray(y)
    f = jax.custom_vjp(lambda w: jnp.sum((x @ w - y) ** 2))
    f.defvjp(lambda w: (f.fun(w), x @ w - y), lambda r, c: (jnp.float32(2 * c * (r @ x)),))
    return f


def with_a_float32_jvp(x, y):
    square = jax.custom_jvp(jnp.square)
    square.defjvp(lambda r, t: (square(r[0]), 2 * r[0] * t[0]))
    return lambda w: square(jnp.float32(x) @ jnp.float32(w) - jnp.float32(y)).sum()


def with_control_flow(x, y):
    def loss(w):
        r = jax.checkpoint(jnp.matmul)(jnp.float32(x), jnp.float32(w)) - jnp.float32(y)
        r = jax.lax.cond(w[0] > 0, lambda: r, lambda: -r)
        r = jnp.linalg.solve(2 * jnp.eye(60, dtype="f"), jnp.zeros(60, "f").at[::-1].add(r))
        return jnp.sum(jnp.sort(r) ** 2) + 0 * jnp.float32(jax.random.randint(KEY, (), 0, 9))

    return loss


KEY = jax.random.key(0)


@pytest.mark.parametrize(
    "make", [in_a_scan, in_a_flax_layer, with_a_float32_vjp, with_a_float32_jvp, with_control_flow]
)
def test_float32_inside_a_function_is_taken_as_float64(make):
    """Float32 holds these data, but could not solve for them."""
    x = np.c_[np.ones(60), 1e6 + np.arange(60)]
    y = np.random.default_rng(0).integers(-99, 99, 60) / 4
    assert_allclose(nag.minimize(make(x, y), ZEROS).params, least_squares(x, y), rtol=1e-6)


def test_random_numbers_are_those_that_the_caller_draws():
    def loss(w, a):
        noise = jax.random.normal(KEY, (60,))
        return centered(w, jnp.asarray(STAMPS), noise + a**2 / 1e10)

    a = 10**5 + 1000 * np.arange(60)
    y = np.asarray(jax.random.normal(KEY, (60,))) + a**2 / 1e10
    expected = least_squares(np.c_[np.ones(60), STAMPS - STAMPS.mean()], y)
    assert_allclose(nag.minimize(loss, ZEROS, a).params, expected, rtol=1e-5)


def test_columns_that_are_dependent_but_for_float32s_rounding_are_refused():
    """The exact answer fits that rounding, with coefficients in the millions."""
    rng = np.random.default_rng(0)
    x, y = np.c_[np.ones(200), rng.dirichlet(np.ones(3), 200)], rng.normal(size=200)
    with pytest.raises(nag.ConvergenceError, match="redundant in float32 data"):
        nag.minimize(squares, np.zeros(4), jnp.asarray(x), y)
    found = nag.minimize(squares, np.zeros(4), x, y).params
    assert_allclose(x @ found, x @ least_squares(x, y), atol=1e-6)


def test_an_answer_that_its_dtype_cannot_hold_is_not_converged():
    assert not nag.minimize(lambda w: (w / 1e45 - 1) ** 2, 0.0, throw=False).converged


def dtypes_of(start, data, **options):
    def fun(p, data):
        distance = jnp.sum(jnp.abs(p["a"] - data) ** 2) + jnp.abs(p["b"] - 1) ** 2
        return distance, (data, jnp.sum(data > 0), jnp.bfloat16(distance))

    terms = [(lambda p: p["a"], prox.l1(0.1))]
    solve = lambda: nag.minimize(  # noqa: E731
        fun, start, data, terms=terms, has_aux=True, history=True, throw=False, **options
    )
    found, expected = jax.eval_shape(solve), jax.eval_shape(fun, start, data)
    assert jax.tree.map(np.dtype, (found.value, found.aux)) == jax.tree.map(np.dtype, expected)
    reals = found.residual, found.history.value, found.multipliers[0]
    return [x.dtype.name for x in (found.params["a"], found.params["b"], *reals)]


@pytest.mark.parametrize("dtype", [None, jnp.float32])
def test_results_have_the_callers_dtypes(dtype):
    start, single = {"a": ZEROS, "b": 0j}, {"a": np.zeros(2, "f"), "b": np.complex64(0)}
    narrow = ["float32", "complex64", "float32", "float32", "float32"]
    assert dtypes_of(start, ZEROS, dtype=dtype) == narrow
    with enable_x64():
        assert dtypes_of(single, np.zeros(2, "f"), dtype=dtype) == narrow
        wide = ["float64", "complex128", "float64", "float64", "float64"]
        assert dtypes_of(start, np.zeros(2, "f"), dtype=dtype) == wide


def test_the_flag_only_rounds_the_answer_and_new_data_compile_nothing():
    x, y = labelled(years, 0, 1000)
    rounded = nag.minimize(logistic, np.zeros(3), x, y)
    with counting_compilations() as compilations:
        nag.minimize(logistic, np.zeros(3), *labelled(years, 1, 1000))
    with enable_x64():
        exact = nag.minimize(logistic, np.zeros(3), x, y)
    assert not compilations
    assert (rounded.steps, exact.params.dtype) == (exact.steps, np.float64)
    assert_array_equal(rounded.params, np.asarray(exact.params, np.float32))


@pytest.mark.parametrize("dtype", [None, jnp.float32])
@pytest.mark.parametrize("origin", [1_700_000_050, np.float64(1_700_000_050)])
def test_a_written_number_keeps_its_digits_in_a_function_that_x64_would_change(origin, dtype):
    def loss(w, t, y):
        return jnp.mean((w[0] + w[1] * (t - origin) - y) ** 2) + jax.random.normal(
            jax.random.key(0)
        )

    t = 1_700_000_000 + np.arange(100)
    fit = nag.minimize(loss, jnp.zeros(2), t, 20 + 0.05 * (t - origin), dtype=dtype)
    assert_allclose(fit.params, [20, 0.05], rtol=1e-4)


def test_a_function_sees_the_ties_and_random_numbers_that_its_caller_does():
    def draws():
        return jax.random.t(jax.random.key(0), 3.0, (20,))

    doses = jnp.array([0.1, 0.7, 0.7, 0.9])
    fit = nag.minimize(lambda w, x: (w - jnp.sum(x >= 0.7) - jnp.sum(x == 0.1)) ** 2, 0.0, doses)
    assert_allclose(fit.params, 4)
    fit = nag.minimize(lambda w: jnp.mean((w - draws()) ** 2), 0.0)
    assert_allclose(fit.params, draws().mean(), atol=1e-6)


def test_a_custom_derivative_may_close_over_float32_data():
    x = jnp.asarray(np.random.default_rng(0).normal(size=(40, 3)))
    y = x @ jnp.arange(3.0)

    @jax.custom_vjp
    def loss(w):
        return jnp.mean((x @ w - y) ** 2) / 2

    loss.defvjp(lambda w: (loss(w), w), lambda w, g: (g * x.T @ (x @ w - y) / 40,))
    assert_allclose(nag.minimize(loss, jnp.zeros(3)).params, np.arange(3), atol=1e-6)


def test_it_runs_with_jit_disabled():
    with jax.disable_jit():
        assert_allclose(nag.minimize(lambda w: (w - 1) ** 2, 1.0).value, 0)
