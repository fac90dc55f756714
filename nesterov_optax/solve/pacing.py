"""How narrow the smoothing is, and how much work each round gets.

A narrow envelope moves its multiplier far, but is hard to minimize. The two are in balance when
what the method still gains in the second half of a stretch equals the multipliers' change, μ‖Δy‖².
Stretches grow to a limit, since the method can take no smaller step than the rounding of x allows.
From there on, Nesterov's momentum on the multipliers does what a narrower width would.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from nesterov_optax.solve.state import Aim
from nesterov_optax.solve.stopping import relative

_STRETCHES = (12, 200)  # the method's steps in the first round, and in any
SMALL = 256  # parameters: up to here, Newton's method is tried in every round
_NEWTON_STEPS = 6  # on a small problem: what the first allowance pays for
_ROUGH = 1e-2  # of the multipliers' last change: what Newton's method may leave ungained
_NARROWING = 4  # after a round that Newton's method solved
_FAST = 0.1  # of the last violation: a term that gets this near keeps its width
STUCK = 0.9  # of the last violation: above this, the width narrows twice over
_FACTORS = (0.35, 2)  # on a width, after a round that it did not solve
_DAMPING = (0.25, 0.1)  # the power of the balance in that factor, without and with momentum
_GENTLE_WIDENING = 1.25  # with momentum, which assumes a steady width
_CAUTION = 30  # times the method's gain: momentum adds up the errors of many rounds


class Pace(NamedTuple):
    aim: Aim
    allowance: jax.Array  # of Newton's next attempt
    due: jax.Array  # the count of steps before which it makes none
    streak: jax.Array  # rounds of momentum


class Round(NamedTuple):
    """What one has shown."""

    steps: jax.Array  # of the whole solve
    solved: jax.Array  # by Newton's method
    left: jax.Array  # what the second half of it gained, beyond rounding
    noise: jax.Array  # that rounding
    change: jax.Array  # Σ μ‖Δy‖²
    progress: jax.Array  # each term's violation over its last
    met: jax.Array  # whether each term is within the tolerance
    turned: jax.Array  # whether the multipliers moved against their momentum
    curvature: jax.Array  # the least, if the probe found one
    headroom: jax.Array  # each term's first width over its present one
    perfect: jax.Array  # whether the value is 0 but for the rounding of the terms
    slack: jax.Array  # the tolerance, in the objective's units


def first(size: int, energy: jax.Array) -> Pace:
    """The first round is probed, since a soft direction is cheapest to find at the first width."""
    stretch, zero = jnp.asarray(_STRETCHES[0], jnp.int32), jnp.zeros((), jnp.int32)
    allowance = zero + _NEWTON_STEPS * (min(size, SMALL) + _STRETCHES[0])
    aim = Aim(
        energy * _ROUGH**2,
        jnp.ones_like(energy),
        stretch,
        allowance,
        stretch + allowance,
        jnp.ones((), bool),
        jnp.zeros((), bool),
    )
    return Pace(aim, allowance, zero, zero)


def following(pace: Pace, last: Round, size: int) -> tuple[Pace, jax.Array, jax.Array]:
    """Returns the next round's pace, the factor on each width, and the multipliers' momentum."""
    aim, balance = pace.aim, relative(last.left, last.change)
    coasting = (aim.stretch == _STRETCHES[1]) & ~last.solved
    gentle = (_CAUTION * relative(last.left + last.noise, last.change)) ** _DAMPING[1]
    # A gain that is lost in rounding is no reason to widen.
    gentle = jnp.clip(gentle, _FACTORS[0], jnp.where(last.left > 0, _GENTLE_WIDENING, 1))
    factor = jnp.where(coasting, gentle, jnp.clip(balance ** _DAMPING[0], *_FACTORS))
    factor = jnp.where(last.solved, 1 / _NARROWING, factor)
    factors = jnp.where(last.solved & (last.progress > STUCK), factor**2, factor)
    content = last.met | (last.solved & (last.progress <= _FAST))
    factors = jnp.where(content, jnp.maximum(factor, 1), factors)
    # Beyond the first width, the envelopes are no longer what makes a round hard.
    factors = jnp.minimum(factors, last.headroom)

    # After a failure, Newton's method waits until the method has had as many steps.
    failed = (aim.allowance > 0) & ~last.solved
    due = jnp.where(failed, last.steps + pace.allowance, pace.due)
    allowance = jnp.where(failed, pace.allowance + pace.allowance // 2, pace.allowance)
    near = jnp.all(last.met) & ((last.left <= last.slack) | last.perfect)
    corrected = (near | (size <= SMALL)) & (last.steps >= due)
    granted = jnp.where(corrected, allowance, 0)
    stretch = aim.stretch + jnp.where(last.solved, 0, (aim.stretch + 4) // 5)
    stretch = jnp.minimum(stretch, _STRETCHES[1])
    gain = jnp.where(near, last.slack / 2, jnp.inf)
    gain = jnp.where(last.solved | ~near, jnp.minimum(gain, _ROUGH * last.change), gain)
    softness = jnp.where(last.curvature < jnp.inf, last.curvature, aim.softness)
    softness = jnp.minimum(softness * jnp.min(factors), 1)

    streak = jnp.where(coasting & ~last.turned & ~(near & corrected), pace.streak + 1, 0)
    count = streak.astype(factor.dtype)
    aim = Aim(gain, softness, stretch, granted, last.steps + stretch + granted, near, last.perfect)
    return Pace(aim, allowance, due, streak), factors, jnp.maximum(count - 1, 0) / (count + 2)
