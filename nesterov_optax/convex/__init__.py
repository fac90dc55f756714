"""Methods for f + h, where f is smooth with an exact gradient and h is a `prox`."""
