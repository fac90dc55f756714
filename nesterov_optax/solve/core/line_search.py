"""The line search, for Newton's corrections and for their quadratic models."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nesterov_optax._core.trees import epsilon
from nesterov_optax._core.vectors import choose

_LEVEL = 0.1  # of the first slope: a point with less ends the search (Wolfe's condition)
_LONGEST = 64  # Newton steps: enough to take an exponential tail below rounding


class End(NamedTuple):
    """A point of the line."""

    length: jax.Array
    slope: jax.Array


class Found(NamedTuple):
    length: jax.Array  # of the best step, or 0 if none will do
    rise: jax.Array
    result: Any  # of that step or, lacking one, of the last that was tried
    tries: jax.Array


# From a length to the rise of the value in units of its rounding, the slope, and anything else.
Line = Callable[[jax.Array], tuple[Any, jax.Array, Any]]


def line_search(
    line: Line, slope: jax.Array, like: Any, tries: Any, exact: Any = True, negligible: Any = 0.0
) -> Found:
    """Brackets the root of the slope, from a length of 1. Values only rule points out.

    Slopes stay accurate where values differ by rounding alone, as in Hager and Zhang's search.
    Unless it is `exact`, it ends within a factor of 2.
    """
    zero, level = jnp.zeros_like(slope), -_LEVEL * slope
    width = jnp.where(exact, epsilon(slope.dtype) ** 0.5, 1)

    def narrow(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        best, low, high, length, _ = carry
        rise, slope, result = line(length)
        here, sound = End(length, slope), rise <= best.rise + 1
        falling = sound & (slope < 0)
        accepted = sound & ((slope <= level) | (rise < best.rise - 1))
        beyond, low, high = high, choose(falling, here, low), choose(falling, high, here)
        # A slope that only fades is followed until it has a `negligible` fall left.
        onward = falling & (high.length == jnp.inf)
        fading = onward & (length > 1)
        done = accepted & (jnp.abs(slope) <= level) & ~fading
        done |= onward & ((-slope * length <= negligible) | (length >= _LONGEST))
        done |= (accepted | (best.length > 0)) & (high.length - low.length <= width * length)
        best = Found(
            jnp.where(accepted, length, best.length),
            jnp.where(accepted, rise, best.rise),
            choose(accepted | (best.length == 0), result, best.result),
            best.tries + 1,
        )
        length = jnp.where(onward, 2 * length, _between(low, high, beyond, falling))
        return best, low, high, length, done

    nothing = Found(zero, zero, like, jnp.zeros((), jnp.int32))
    first = nothing, End(zero, slope), End(zero + jnp.inf, zero), zero + 1, jnp.zeros((), bool)
    if isinstance(tries, int) and tries == 1:
        return narrow(first)[0]  # type: ignore[no-any-return]
    return jax.lax.while_loop(lambda c: ~c[-1] & (c[0].tries < tries), narrow, first)[0]


def _between(low: End, high: End, beyond: End, was_short: jax.Array) -> jax.Array:
    """By a secant. After a kink the slope is a steep ramp, whose foot two points on it give."""
    span = high.length - low.length
    ramp = 1 - high.slope / (beyond.slope - high.slope) * ((beyond.length - high.length) / span)
    least = jnp.where(was_short, 0.5, 0.1)  # or a steep far end would hold the secant back
    secant = jnp.clip(jnp.nan_to_num(low.slope / (low.slope - high.slope)), least, 0.9)
    on_ramp = (high.slope > 0) & (ramp > 0) & (ramp < 1)
    share = jnp.where(on_ramp, jnp.minimum(ramp, 0.5), jnp.where(high.slope > 0, secant, 0.3))
    return low.length + span * share
