"""The optimizers for networks: their races, and the cost of a step."""
