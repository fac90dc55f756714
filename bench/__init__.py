"""Benchmarks. Run each from the project root, as in `python -m bench.training.step`."""
