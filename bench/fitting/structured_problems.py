"""The structured problems: their data, their objectives, and how each solver is called."""

import functools
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse
from scipy.interpolate import make_interp_spline
from skglm import datafits, penalties, solvers
from sklearn import linear_model

import nesterov_optax as nag
from bench.fitting import structured_images as images

STRENGTHS = 50
SPAN = 1e-2  # the least strength over the largest: glmnet's default for more columns than rows
FOLDS = 5
QUANTILE = 0.9
MAX_SWEEPS = 50_000  # so many that a peer's tolerance decides when it stops


class Contest(NamedTuple):
    """Each solver returns an answer that `objective` takes, which gives a value for each fit."""

    objective: Callable[[Any], Any]
    ours: Callable[[float | None], Any]  # from `tol` to a result, or to a list of them
    by_tolerance: Mapping[str, Callable[[float], Any]] = {}
    exact: Mapping[str, Callable[[], Any]] = {}
    restoration: images.Restoration | None = None


def squared_loss(w: Any, x: Any, y: Any) -> jax.Array:
    return jnp.mean((x @ w - y) ** 2) / 2


def weighted_loss(w: Any, x: Any, y: Any, weights: Any) -> jax.Array:
    return jnp.average((x @ w - y) ** 2, weights=weights) / 2


def logistic_loss(w: Any, x: Any, y: Any) -> jax.Array:
    return jnp.mean(jax.nn.softplus(-y * (x @ w)))


def residuals(w: Any, x: Any, y: Any) -> jax.Array:
    return y - x @ w


def wide_table() -> tuple[np.ndarray, np.ndarray]:
    """200 × 2,000, with neighbouring columns correlated by 0.5, and 20 columns that matter."""
    generator = np.random.default_rng(0)
    x = np.asfortranarray(generator.normal(size=(200, 2000)))
    for column in range(1, 2000):
        x[:, column] = 0.5 * x[:, column - 1] + 0.75**0.5 * x[:, column]
    return x, x[:, ::100] @ generator.normal(size=20) + generator.normal(size=200)


def grid_from(gradient_at_zero: np.ndarray) -> np.ndarray:
    return np.abs(gradient_at_zero).max() * np.geomspace(1, SPAN, STRENGTHS)


def lasso_values(x: Any, y: Any, strengths: Any, fits: Any) -> np.ndarray:
    return np.mean(((x @ fits.T).T - y) ** 2, axis=-1) / 2 + strengths * np.abs(fits).sum(axis=-1)


def our_path(loss: Callable[..., Any], data: Any, strengths: Any, tol: float | None) -> nag.Path:
    start, l1 = np.zeros(data[0].shape[1]), nag.prox.l1(1.0)
    return nag.path(loss, start, *data, prox=l1, strengths=strengths, tol=tol, throw=False)


def descent_path(x: Any, y: Any, strengths: Any, tol: float) -> np.ndarray:
    settings = {"tol": tol, "max_iter": MAX_SWEEPS, "precompute": False, "check_input": False}
    return linear_model.lasso_path(x, y, alphas=strengths, **settings)[1].T


def lars_path(x: Any, y: Any, strengths: Any) -> np.ndarray:
    """The path is linear between its knots, so interpolation is exact."""
    # It finds its last knot only to float32's precision, so it is sent a little further.
    least = 0.99 * strengths[-1]
    knots, _, fits = linear_model.lars_path(x, y, method="lasso", alpha_min=least, max_iter=5000)
    return make_interp_spline(knots[::-1], fits.T[::-1], k=1)(np.minimum(strengths, knots[0]))


def skglm_path(method: Any, datafit: Any, x: Any, y: Any, strengths: Any, tol: float) -> np.ndarray:
    """Each fit starts from the last, as in `AndersonCD.path`, which `ProxNewton` lacks."""
    solver, fits = method(tol=tol, max_iter=200, fit_intercept=False), [np.zeros(x.shape[1])]
    for strength in strengths:
        start = fits[-1].copy()
        fits.append(solver.solve(x, y, datafit(), penalties.L1(strength), start, x @ start)[0])
    return np.array(fits[1:])


skglm_lasso = functools.partial(skglm_path, solvers.AndersonCD, datafits.Quadratic)


def lasso_path() -> Contest:
    x, y = wide_table()
    strengths = grid_from(x.T @ y / len(y))
    return Contest(
        functools.partial(lasso_values, x, y, strengths),
        functools.partial(our_path, squared_loss, jax.device_put((x, y)), strengths),
        {
            "`lasso_path`": functools.partial(descent_path, x, y, strengths),
            "skglm": functools.partial(skglm_lasso, x, y, strengths),
        },
        {"`lars_path`": functools.partial(lars_path, x, y, strengths)},
    )


def cross_validation() -> Contest:
    """The folds' paths. `LassoCV` discards their fits, so its loop of `lasso_path` is run here."""
    x, y = wide_table()
    strengths, data = grid_from(x.T @ y / len(y)), jax.device_put((x, y))
    masks = [np.arange(len(y)) % FOLDS != fold for fold in range(FOLDS)]
    folds = [(np.asfortranarray(x[mask]), y[mask], strengths) for mask in masks]

    def objective(paths: Iterable[Any]) -> np.ndarray:
        return np.array([lasso_values(*f, fits) for f, fits in zip(folds, paths, strict=True)])

    def in_threads(tol: float) -> list[np.ndarray]:
        with ThreadPoolExecutor(FOLDS) as pool:  # as `LassoCV` does with `n_jobs`
            return list(pool.map(lambda fold: descent_path(*fold, tol), folds))

    return Contest(
        objective,
        lambda tol: [our_path(weighted_loss, (*data, 1.0 * m), strengths, tol) for m in masks],
        {"`LassoCV`": in_threads, "skglm": lambda tol: [skglm_lasso(*f, tol) for f in folds]},
        {"`lars_path`": lambda: [lars_path(*fold) for fold in folds]},
    )


def logistic_path() -> Contest:
    x, response = wide_table()
    y, by_rows = np.sign(response), np.ascontiguousarray(x)
    strengths = grid_from(x.T @ y / (2 * len(y)))

    def objective(fits: Any) -> np.ndarray:
        return np.logaddexp(0, -y * (fits @ x.T)).mean(1) + strengths * np.abs(fits).sum(1)

    def liblinear(tol: float) -> np.ndarray:
        """It has no warm start, but SAGA, the other solver for this penalty, is slower with one."""
        settings = {"l1_ratio": 1, "solver": "liblinear", "fit_intercept": False, "random_state": 0}
        model = functools.partial(linear_model.LogisticRegression, tol=tol, **settings)
        return np.array([model(C=1 / (len(y) * s)).fit(by_rows, y).coef_[0] for s in strengths])

    newton = functools.partial(skglm_path, solvers.ProxNewton, datafits.Logistic, x, y, strengths)
    ours = functools.partial(our_path, logistic_loss, jax.device_put((x, y)), strengths)
    return Contest(objective, ours, {"liblinear": liblinear, "skglm": newton})


def sparse_lasso(scale: int = 1) -> Contest:
    """5,000 × 20,000 with 200,000 non-zeros, each times `scale`."""
    generator, shape = np.random.default_rng(0), (5000 * scale, 20_000 * scale)
    settings = {"format": "csc", "rng": generator, "data_sampler": generator.standard_normal}
    x = sparse.csc_matrix(sparse.random_array(shape, density=10 / shape[0], **settings))
    y = x[:, ::100] @ generator.normal(size=shape[1] // 100) + 0.1 * generator.normal(size=shape[0])
    # In units that do not depend on `scale`, so that the same share of columns is active.
    strength = 1.0 / shape[0]

    def ours(tol: float | None) -> nag.Result:
        start, l1 = np.zeros(shape[1]), nag.prox.l1(strength)
        return nag.minimize(squared_loss, start, x, y, prox=l1, tol=tol, throw=False)

    def descent(tol: float) -> np.ndarray:
        settings = {"tol": tol, "max_iter": MAX_SWEEPS, "fit_intercept": False, "copy_X": False}
        return linear_model.Lasso(strength, **settings).fit(x, y, check_input=False).coef_

    peers = {"`Lasso`": descent, "skglm": lambda tol: skglm_lasso(x, y, [strength], tol)[0]}
    return Contest(functools.partial(lasso_values, x, y, strength), ours, peers)


def quantile_contest(x: Any) -> Contest:
    generator = np.random.default_rng(1)
    y = x @ generator.normal(size=x.shape[1]) + generator.standard_t(3, size=x.shape[0])

    def objective(w: Any) -> float:
        errors = y - x @ w
        return np.sum(np.maximum(QUANTILE * errors, (QUANTILE - 1) * errors))

    def ours(tol: float | None) -> nag.Result:
        terms = [(residuals, nag.prox.pinball(QUANTILE))]
        return nag.minimize(None, np.zeros(x.shape[1]), x, y, terms=terms, tol=tol, throw=False)

    def linear_program(solver: str) -> np.ndarray:
        settings = {"quantile": QUANTILE, "alpha": 0, "fit_intercept": False}
        return linear_model.QuantileRegressor(solver=solver, **settings).fit(x, y).coef_

    peers = {
        f"`QuantileRegressor`, {solver}": functools.partial(linear_program, solver)
        for solver in ("highs-ds", "highs-ipm")
    }
    return Contest(objective, ours, exact=peers)


def quantile_regression() -> Contest:
    """2,000 × 20, of which one column is the intercept."""
    columns = np.random.default_rng(0).normal(size=(2000, 19))
    return quantile_contest(np.column_stack([np.ones(2000), columns]))


def sparse_quantile_regression(scale: int = 1) -> Contest:
    """5,000 × 50 with an intercept and 25,000 non-zeros; rows and non-zeros times `scale`."""
    generator, rows = np.random.default_rng(0), 5000 * scale
    settings = {"density": 4 / 49, "rng": generator, "data_sampler": generator.standard_normal}
    columns = sparse.random_array((rows, 49), **settings)
    return quantile_contest(sparse.hstack([np.ones((rows, 1)), columns], format="csr"))


def image_contest(blurred: bool) -> Contest:
    problem = images.restoration(blurred)
    return Contest(problem.objective, problem.minimize, restoration=problem)


CONTESTS: dict[str, Callable[[], Contest]] = {
    "lasso-path": lasso_path,
    "cross-validation": cross_validation,
    "logistic-path": logistic_path,
    "sparse-lasso": sparse_lasso,
    "quantile": quantile_regression,
    "denoising": functools.partial(image_contest, blurred=False),
    "deblurring": functools.partial(image_contest, blurred=True),
}
