"""Objectives on tables, and independent answers for them."""

import jax.numpy as jnp
import numpy as np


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


def exact_in_float32(*arrays):
    return [np.asarray(array, np.float32).astype(float) for array in arrays]


def allowed(eps):
    """The relative error of a right answer."""
    return 1e-2 if eps > 1e-10 else 1e-6
