"""Newton's correction from a Hessian that is held: of all entries, or of a working set."""
