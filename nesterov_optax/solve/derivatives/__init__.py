"""The result of a solve, with derivatives from its optimality conditions."""
