"""Penalties on affine functions, by an outer loop of smooth solves."""

from nesterov_optax.solve.terms.term import traced_terms

__all__ = ["traced_terms"]
