"""Objectives on tables, and independent answers for them."""

import jax.numpy as jnp
import numpy as np
from statsmodels.api import OLS

EPS = np.finfo(float).eps
ALLOWED = 1e-6  # the relative error of a right answer, with results in float64


def squares(w, x, y):
    return jnp.mean((x @ w - y) ** 2) / 2


def logistic(w, x, y):
    """Far out, its two terms cancel."""
    return jnp.mean(jnp.logaddexp(0, x @ w) - y * (x @ w))


def softplus(w, x, y):
    """The same loss, in a form that underflows instead."""
    return jnp.mean(jnp.logaddexp(0, (1 - 2 * y) * (x @ w)))


def poisson(w, x, y):
    return jnp.mean(jnp.exp(x @ w) - y * (x @ w))


def least_squares(x, y):
    """In float64, on columns of length 1."""
    lengths = np.linalg.norm(x, axis=0)
    return np.linalg.lstsq(x / lengths, y)[0] / lengths


def on_standardized_columns(model, x, y):
    """The coefficients of a model of statsmodels. The first column is the intercept's."""
    means, deviations = x[:, 1:].mean(0), x[:, 1:].std(0)
    standard = np.c_[x[:, 0], (x[:, 1:] - means) / deviations]
    options = {} if model is OLS else {"disp": 0, "tol": 1e-12}
    intercept, *slopes = model(y, standard).fit(**options).params
    return np.r_[intercept - means @ (slopes / deviations), slopes / deviations]
