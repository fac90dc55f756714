"""Tree arithmetic, argument checks and tracing, which know no method."""
