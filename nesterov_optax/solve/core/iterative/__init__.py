"""Stages of the method, and Newton's correction from products with the true Hessian."""
