"""The two points of a method, read from an optimizer's state."""
