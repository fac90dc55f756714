"""The phases that try points along Newton's correction."""

import jax
import jax.numpy as jnp

from nesterov_optax._core.vectors import dots, first_that_holds
from nesterov_optax.solve import acceleration, divergence, rounding, stopping
from nesterov_optax.solve.state import Line, Phase, Run, Task, Trial, select
from nesterov_optax.solve.vector import choose, where

_BACKTRACKS = (30, 6)  # while the value is clearly too high, and where it is not
_SUFFICIENT = 0.2  # of what the slope promised (Armijo): a whole Newton step gains a half
_GENTLE_STEP = 1 / 16  # of the prox: it holds the active set, but hardly bends a line
_STEEP = 0.25  # of the first slope: with this much left after a whole step, a longer one is tried
_TRUSTED = 0.1  # of a correction: after a shorter step, the method may take over again
_RESCALE = (
    1.0  # of ‖u‖: the distance after which the scale is checked, or a twentieth before the probe
)


def evaluate(task: Task, run: Run) -> Run:
    """The one place for all single evaluations, so that the objective is compiled once for them."""
    problem, line, d = task.problem, run.line, run.scale.d
    searching = run.then == int(Phase.SEARCH)
    step = jnp.where(searching, line.length, _GENTLE_STEP)
    z = line.origin + (line.bias * step + line.step * line.length)
    # A shortened step stops where a penalized entry changes its sign.
    exact = task.inner is not None
    shortened = exact | ((line.tries > 0) & (step < 1))
    z = choose(searching & shortened, problem.within_orthant(z, step, line.bias, d), z)
    u = problem.prox(z, step, d)
    point = problem.evaluate(choose(run.then == int(Phase.ACCEPT_STAGE), run.stage.best, u * d))
    gradient, h_subgradient = point.gradient * d, (z - u) / step
    # An exact search follows the arc, along which a pinned entry no longer moves.
    of_pinned = d.filled(0) if exact else gradient + h_subgradient
    subgradient = problem.subgradient(z, step, u, gradient, d, of_pinned)
    # The rounding of u would swamp the slope where curvature is low, so it is left out.
    planned, chord = line.step * line.length, u - line.origin
    bent = (abs(chord - planned) > (abs(z) + abs(line.origin)) * (4 * problem.eps)) & searching
    chord = where(bent, chord, planned)
    slopes = dots(
        (subgradient, chord), (line.subgradient, chord), (run.point.gradient, point.x - run.point.x)
    )
    return run._replace(
        phase=run.then, evaluations=run.evaluations + 1, trial=Trial(point, h_subgradient, *slopes)
    )


def search(task: Task, run: Run) -> Run:
    """Backtracks along Newton's correction, or doubles it while the objective keeps falling."""
    trial, line, correction = run.trial, run.line, run.correction
    rise = trial.point.value - run.point.value
    rose, fell = (sign * rise > rounding.of_value(task, run.point.value) for sign in (1, -1))
    lower = rise < -rounding.of_value(task, run.point.value, run.size)
    # A step that changes the active set and goes uphill is no rounding noise.
    below_rounding = correction.below_rounding & (correction.same_active_set | ~rose)
    trusted = correction.small & below_rounding
    accepted = _is_acceptable(task, run, lower, trusted, rose)

    extending = line.moved > 0
    steep = extending | (trial.slope < _STEEP * trial.first_slope)
    extend = accepted & lower & steep & (line.length >= 1) & ~correction.small
    extend &= trial.point.value > -jnp.inf
    retry = ~accepted & ~extending & (line.tries < jnp.where(rose, *_BACKTRACKS))
    retry &= ~trusted | (~correction.final & correction.unconverged.any())
    # Kinks may turn the whole arc uphill.
    retry &= (trial.first_slope < 0) | (line.tries < 2)
    length = jnp.where(extend, 2 * line.length, _shorter(line, trial, rise))

    # A step that gains all that its slope promised has met none of the curvature that was claimed.
    understated = fell & (jnp.abs(rise / trial.first_slope - 1) < _STEEP)
    understated &= run.residual > stopping.tolerances(task).target
    moved = jnp.where(accepted, line.length, line.moved)
    cut_short = ~trusted & (moved < _TRUSTED)
    rescale = correction.travelled * moved > jnp.where(run.probe.wanted, _RESCALE / 20, _RESCALE)
    run = run._replace(
        point=choose(accepted, trial.point, run.point),
        h_subgradient=choose(
            accepted & (moved != 1) & (~below_rounding | (line.tries > 0)),
            trial.h_subgradient,
            run.h_subgradient,
        ),
        line=line._replace(length=length, tries=line.tries + 1, moved=moved),
        stage=run.stage._replace(stale=run.stage.stale | accepted),
        correction=correction._replace(
            below_rounding=below_rounding,
            descended=accepted & fell,
            cut_short=cut_short,
        ),
        progress=run.progress._replace(
            cuts=run.progress.cuts + (accepted & cut_short).astype(jnp.int32)
        ),
        phase=select(
            (extend | retry, Phase.EVALUATE),
            (correction.final & ~understated & (trusted | (moved == 1)), Phase.BEGIN_VERIFY),
            (~trusted & (moved == 0), Phase.NEXT_ROUND),
            (rescale, Phase.SCALE),
            otherwise=Phase.PREPARE,
        ),
    )
    return acceleration.recorded(task, run)


def _is_acceptable(
    task: Task, run: Run, lower: jax.Array, trusted: jax.Array, rose: jax.Array
) -> jax.Array:
    """Where values differ only by rounding, slopes decide, as in Hager and Zhang's search."""
    trial, line = run.trial, run.line
    rise = trial.point.value - run.point.value
    noise = rounding.of_value(task, run.point.value, run.size)
    level = rise <= noise + task.problem.eps * run.size * run.size
    # Up to its first kink a Newton step descends, whatever the slope on the kink.
    downhill = (trial.slope <= -trial.first_slope / 2) | (line.length == line.kink)
    below_tangent = divergence.is_below_tangent(task, run, trial.point.smooth, trial.tangent)
    return first_that_holds(
        (line.moved > 0, (rise < 0) & (trial.slope <= 0) & ~below_tangent),
        (lower, ~below_tangent & (rise <= _SUFFICIENT * trial.first_slope)),
        otherwise=(level & downhill) | (trusted & ~rose),
    )


def _shorter(line: Line, trial: Trial, rise: jax.Array) -> jax.Array:
    """The minimum of the power of α that fits both ends, but not short of the first kink.

    In a narrow valley, only a step that ends just on the kink changes the active set.
    """
    excess = rise - trial.first_slope
    power = jnp.clip((trial.slope - trial.first_slope) / excess, 2, 4)
    share = (-trial.first_slope / (power * excess)) ** (1 / (power - 1))
    shorter = line.length * jnp.clip(jnp.nan_to_num(share), 0.1, 0.5)
    at_kink = (line.kink < line.length) & ((shorter < line.kink) | (line.tries > 0))
    return jnp.where(at_kink, line.kink, shorter)
