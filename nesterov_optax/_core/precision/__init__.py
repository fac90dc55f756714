"""Computes in float64, whatever JAX's x64 flag says."""
