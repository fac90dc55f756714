"""The command line: flax models, data sets and a training loop."""
