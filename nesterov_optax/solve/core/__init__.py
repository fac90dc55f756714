"""One round of the solver: scale, accelerate, correct, judge. Start at `round.py`."""
