"""`minimize`: the loop, the stopping rule and implicit derivatives."""
