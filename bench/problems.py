"""The ten convex benchmark problems, and others on which no constant was chosen."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jaxopt
import numpy as np
import optax
from sklearn import datasets
from sklearn.preprocessing import PolynomialFeatures, scale

from nesterov_optax import prox


class Penalty(NamedTuple):
    """One h, as our operator and as jaxopt's."""

    ours: prox.Prox | None = None
    theirs: Callable[..., Any] = jaxopt.prox.prox_none
    their_numbers: Any = None


class Problem(NamedTuple):
    fun: Callable[..., jax.Array]  # fun(params, *data)
    start: Any
    data: tuple[Any, ...] = ()
    penalty: Penalty = Penalty()

    def objective(self, params: Any) -> jax.Array:
        ours = self.penalty.ours
        return self.fun(params, *self.data) + (0 if ours is None else ours.value(params))


def l1(strength: float) -> Penalty:
    return Penalty(prox.l1(strength), jaxopt.prox.prox_lasso, strength)


def projection(ours: prox.Prox, theirs: Callable[..., Any], numbers: Any) -> Penalty:
    return Penalty(ours, jaxopt.prox.make_prox_from_projection(theirs), numbers)


def logistic(w: Any, x: Any, signs: Any, ridge: float = 0.0) -> jax.Array:
    return jnp.mean(jax.nn.softplus(-signs * (x @ w))) + ridge * jnp.sum(w**2)


def softmax(w: Any, x: Any, labels: Any) -> jax.Array:
    losses = optax.softmax_cross_entropy_with_integer_labels(x @ w, labels)
    return jnp.mean(losses) + 5e-5 * jnp.sum(w**2)


def squares(w: Any, matrix: Any, target: Any) -> jax.Array:
    return jnp.sum((matrix @ w - target) ** 2) / 2


def mean_squares(w: Any, matrix: Any, target: Any) -> jax.Array:
    return squares(w, matrix, target) / len(target)


def poisson(w: Any, x: Any, counts: Any) -> jax.Array:
    return jnp.mean(jnp.exp(x @ w) - counts * (x @ w))


def rosenbrock(x: Any) -> jax.Array:
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def ten_problems() -> dict[str, Problem]:
    cancer, malignant = datasets.load_breast_cancer(return_X_y=True)
    cancer, signs = scale(cancer), 2.0 * malignant - 1
    digits, labels = datasets.load_digits(return_X_y=True)
    digits = digits / 16
    diabetes, progression = datasets.load_diabetes(return_X_y=True)
    diabetes = scale(diabetes)
    cubic = scale(PolynomialFeatures(3, include_bias=False).fit_transform(diabetes))
    with_ones = np.column_stack([diabetes, np.ones(len(diabetes))])
    mixture = (digits[1:501].T, digits[0])
    return {
        "quadratic": Problem(
            lambda x, d: jnp.sum(d * x**2) / 2, np.ones(1000), (np.logspace(0, 4, 1000),)
        ),
        "logistic": Problem(lambda w, x, y: logistic(w, x, y, 5e-5), np.zeros(30), (cancer, signs)),
        "sparse logistic": Problem(logistic, np.zeros(30), (cancer, signs), l1(1e-3)),
        "softmax": Problem(softmax, np.zeros((64, 10)), (digits, labels)),
        "lasso": Problem(mean_squares, np.zeros(285), (cubic, scale(progression)), l1(3e-3)),
        "NNLS": Problem(
            squares,
            np.zeros(500),
            mixture,
            projection(prox.nonnegative(), jaxopt.projection.projection_non_negative, None),
        ),
        "convex hull": Problem(
            squares,
            np.full(500, 1 / 500),
            mixture,
            projection(prox.simplex(), jaxopt.projection.projection_simplex, 1.0),
        ),
        "SVM dual": Problem(
            lambda z, x, y: jnp.sum(((z * y) @ x) ** 2) / 2 - jnp.sum(z),
            np.zeros(len(signs)),
            (cancer, signs),
            projection(prox.box(0, 1), jaxopt.projection.projection_box, (0.0, 1.0)),
        ),
        "Poisson lasso": Problem(poisson, np.zeros(11), (with_ones, progression), l1(0.1)),
        "Rosenbrock": Problem(rosenbrock, np.zeros(10)),
    }


def other_problems() -> dict[str, Problem]:
    generator = np.random.default_rng(2026)
    wine, cultivar = datasets.load_wine(return_X_y=True)
    digits, labels = datasets.load_digits(return_X_y=True)
    digits, odd = digits[:600] / 16, 2.0 * (labels[:600] % 2) - 1
    blur = np.exp(-(((np.arange(200) - np.arange(200)[:, None]) / 3) ** 2))
    spikes = generator.exponential(size=200) * (generator.random(200) < 0.1)
    low_rank = generator.normal(size=(30, 3)) @ generator.normal(size=(3, 20))
    seen = generator.random((30, 20)) < 0.4

    def svt(x: Any, strength: float, step: float) -> Any:
        left, values, right = jnp.linalg.svd(x, full_matrices=False)
        return left * jnp.maximum(values - strength * step, 0) @ right

    return {
        "wine softmax": Problem(softmax, np.zeros((13, 3)), (scale(wine), cultivar)),
        "odd digits, logistic": Problem(
            lambda w, x, y: logistic(w, x, y, 1e-4), np.zeros(64), (digits, odd)
        ),
        "odd digits, elastic net": Problem(
            mean_squares,
            np.zeros(64),
            (digits, odd),
            Penalty(prox.elastic_net(1e-3, 1e-3), jaxopt.prox.prox_elastic_net, (1e-3, 1.0)),
        ),
        "deconvolution": Problem(
            squares,
            np.zeros(200),
            (blur, blur @ spikes + 0.05 * generator.normal(size=200)),
            projection(prox.nonnegative(), jaxopt.projection.projection_non_negative, None),
        ),
        "matrix completion": Problem(
            lambda x, known, mask: jnp.sum(mask * (x - known) ** 2) / 2,
            np.zeros((30, 20)),
            (low_rank, seen),
            Penalty(prox.nuclear(0.1), svt, 0.1),
        ),
    }
