"""The entry points, their checks, and the compiled programs that serve them."""
