"""`minimize`: scale, accelerate, correct. docs/minimize.md describes the method and its files."""
