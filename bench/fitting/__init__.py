"""`minimize`, `path` and the convex methods, beside their peers."""
