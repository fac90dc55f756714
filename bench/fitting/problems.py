"""The ten convex benchmark problems, and others on which no constant was chosen."""

import argparse
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jaxopt
import numpy as np
import optax
from sklearn import datasets
from sklearn.preprocessing import PolynomialFeatures, scale

import nesterov_optax as nag

SOFTMAX_RIDGE = 5e-5


class Penalty(NamedTuple):
    """One h, as our operator and as jaxopt's."""

    build: Callable[[ModuleType], Any] = lambda prox: None  # from any checkout's `prox` module
    theirs: Callable[..., Any] = jaxopt.prox.prox_none
    their_numbers: Any = None

    @property
    def ours(self) -> nag.prox.Prox | None:
        return self.build(nag.prox)


class Problem(NamedTuple):
    fun: Callable[..., jax.Array]  # fun(params, *data)
    start: Any
    data: tuple[Any, ...] = ()
    penalty: Penalty = Penalty()
    lipschitz: float | None = None  # L, if the curvature of `fun` has a global bound

    def objective(self, params: Any) -> jax.Array:
        ours = self.penalty.ours
        return self.fun(params, *self.data) + (0 if ours is None else ours.value(params))

    def minimizer(self, package: ModuleType = nag) -> Callable[[], nag.Result]:
        """A plain call of the package's `minimize`, at its defaults."""
        start, data = jax.device_put((self.start, self.data))
        prox = self.penalty.build(package.prox)
        return functools.partial(package.minimize, self.fun, start, *data, prox=prox, throw=False)

    def compiled(self, run: Callable[..., Any], *more: Any) -> functools.partial[Any]:
        """`run(start, data)`, compiled. `more` holds examples of arguments that it still needs."""
        arguments = jax.device_put((self.start, self.data))
        return functools.partial(jax.jit(run).lower(*arguments, *more).compile(), *arguments)

    def compiled_minimizer(self) -> functools.partial[nag.Result]:
        """The same call under `jax.jit`."""
        return self.compiled(lambda x, data: self._replace(start=x, data=data).minimizer()())


def evaluations_of(result: nag.Result) -> str:
    """A table's cell, which does not let a failure pass for a solve."""
    return f"{int(result.evaluations):,}" + ("" if result.converged else " (failed)")


def l1(strength: float) -> Penalty:
    return Penalty(lambda prox: prox.l1(strength), jaxopt.prox.prox_lasso, strength)


def projection(build: Callable[..., Any], theirs: Callable[..., Any], numbers: Any) -> Penalty:
    return Penalty(build, jaxopt.prox.make_prox_from_projection(theirs), numbers)


NONNEGATIVE = projection(
    lambda prox: prox.nonnegative(), jaxopt.projection.projection_non_negative, None
)


def squared_norm(matrix: Any) -> float:
    """The largest eigenvalue of AᵀA."""
    return float(np.linalg.norm(matrix, 2) ** 2)


def logistic(w: Any, x: Any, signs: Any, ridge: float = 0.0) -> jax.Array:
    return jnp.mean(jax.nn.softplus(-signs * (x @ w))) + ridge * jnp.sum(w**2)


def softmax(w: Any, x: Any, labels: Any) -> jax.Array:
    losses = optax.softmax_cross_entropy_with_integer_labels(x @ w, labels)
    return jnp.mean(losses) + SOFTMAX_RIDGE * jnp.sum(w**2)


def squares(w: Any, matrix: Any, target: Any) -> jax.Array:
    return jnp.sum((matrix @ w - target) ** 2) / 2


def mean_squares(w: Any, matrix: Any, target: Any) -> jax.Array:
    return squares(w, matrix, target) / len(target)


def poisson(w: Any, x: Any, counts: Any) -> jax.Array:
    return jnp.mean(jnp.exp(x @ w) - counts * (x @ w))


def rosenbrock(x: Any) -> jax.Array:
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def logistic_problem(x: Any, signs: Any, ridge: float) -> Problem:
    lipschitz = squared_norm(x) / (4 * len(x)) + 2 * ridge
    fun = functools.partial(logistic, ridge=ridge) if ridge else logistic
    return Problem(fun, np.zeros(x.shape[1]), (x, signs), lipschitz=lipschitz)


def softmax_problem(x: Any, labels: Any) -> Problem:
    """A row's curvature is at most ½, which it nears when two classes share all the probability."""
    lipschitz = squared_norm(x) / (2 * len(x)) + 2 * SOFTMAX_RIDGE
    return Problem(
        softmax, np.zeros((x.shape[1], labels.max() + 1)), (x, labels), lipschitz=lipschitz
    )


def regression(x: Any, target: Any, penalty: Penalty) -> Problem:
    return Problem(
        mean_squares, np.zeros(x.shape[1]), (x, target), penalty, squared_norm(x) / len(x)
    )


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
            lambda x, d: jnp.sum(d * x**2) / 2,
            np.ones(1000),
            (np.logspace(0, 4, 1000),),
            lipschitz=1e4,
        ),
        "logistic": logistic_problem(cancer, signs, 5e-5),
        "sparse logistic": logistic_problem(cancer, signs, 0)._replace(penalty=l1(1e-3)),
        "softmax": softmax_problem(digits, labels),
        "lasso": regression(cubic, scale(progression), l1(3e-3)),
        "NNLS": Problem(squares, np.zeros(500), mixture, NONNEGATIVE, squared_norm(mixture[0])),
        "convex hull": Problem(
            squares,
            np.full(500, 1 / 500),
            mixture,
            projection(lambda prox: prox.simplex(), jaxopt.projection.projection_simplex, 1.0),
            squared_norm(mixture[0]),
        ),
        "SVM dual": Problem(
            lambda z, x, y: jnp.sum(((z * y) @ x) ** 2) / 2 - jnp.sum(z),
            np.zeros(len(signs)),
            (cancer, signs),
            projection(lambda prox: prox.box(0, 1), jaxopt.projection.projection_box, (0.0, 1.0)),
            squared_norm(cancer),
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
        "wine softmax": softmax_problem(scale(wine), cultivar),
        "odd digits, logistic": logistic_problem(digits, odd, 1e-4),
        "odd digits, elastic net": regression(
            digits,
            odd,
            Penalty(
                lambda prox: prox.elastic_net(1e-3, 1e-3), jaxopt.prox.prox_elastic_net, (1e-3, 1.0)
            ),
        ),
        "deconvolution": Problem(
            squares,
            np.zeros(200),
            (blur, blur @ spikes + 0.05 * generator.normal(size=200)),
            NONNEGATIVE,
            squared_norm(blur),
        ),
        "matrix completion": Problem(
            lambda x, known, mask: jnp.sum(mask * (x - known) ** 2) / 2,
            np.zeros((30, 20)),
            (low_rank, seen),
            Penalty(lambda prox: prox.nuclear(0.1), svt, 0.1),
            1.0,
        ),
    }


def chosen_problems(parser: argparse.ArgumentParser) -> dict[str, dict[str, Problem]]:
    """The problems that the command line names, or else all, under the titles of their tables."""
    parser.add_argument("problems", nargs="*", help="run only these")
    names = parser.parse_args().problems
    groups = {"The ten problems": ten_problems(), "Other problems": other_problems()}
    known = [name for group in groups.values() for name in group]
    if set(names) - set(known):
        parser.error(f"the problems are {known}")
    chosen = {
        title: {name: p for name, p in group.items() if name in (names or known)}
        for title, group in groups.items()
    }
    return {title: group for title, group in chosen.items() if group}
