"""Solves for a finite total reward, and proves the answer by a bracket.

Let h have a residual of at most ρ, and let `T(U) <= U - 2ρ`. Then every policy that never ends loses
without limit, and U lies above the solution. T is convex, so `L = 2h - U` has `T(L) >= L` and lies below
it. The error is at most `U - h`.

Where steps cost something, U lies on the way from h to a `_Ceiling` near 0, which takes one sweep to check.
Otherwise, or if that is too loose, U solves the same equation with a small bonus for each step.

A free cycle would admit no such U. So each set of free cycles counts as one state, which can stop.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.reductions import largest, row_max, take, take_action, unit_roundoff
from bellman_jax.models.chains import Chain
from bellman_jax.models.member import Member
from bellman_jax.operators.rules import Greedy, Rule, best_action
from bellman_jax.solvers.iteration.certificate import SIZE_SHARE, USELESS_SHARE, Certificate, Certifier
from bellman_jax.solvers.iteration.equation import Equation
from bellman_jax.solvers.iteration.loop import Iterate, Loop, Status, first_status, undiscounted_iterations
from bellman_jax.solvers.undiscounted.cycles import LOST

_FEW_ITERATIONS = 50
# The bonus shows no progress until sweeps have crossed a whole episode. So they get a long first try.
_PROOF_SWEEPS = 128
# The rest of a tolerance is left to what callers add to the bound.
_TOL_SHARE = 0.25


class Collapsed(Greedy):
    """Takes the best action of any state in the same set. `root` [S] is the first state of each state's set."""

    def __init__(self, member: Member, root: jax.Array) -> None:
        super().__init__(member)
        self.root = root

    def value(self, q: jax.Array) -> jax.Array:
        best = row_max(q)
        return take(best.at[self.root].max(best), self.root)

    def exit_state(self, q: jax.Array) -> jax.Array:
        """The state [S] in each state's set whose action is taken."""
        state = lax.iota(np.int32, len(q))
        candidate = jnp.where(row_max(q) == self.value(q), state, len(q) - 1)
        return take(candidate.at[self.root].min(candidate), self.root)

    def chain(self, q: jax.Array) -> Chain:
        return super().chain(q).merged(self.exit_state(q), self.root)


class _Episodic(Equation):
    """The equation with a `bonus` for each step."""

    def __init__(self, rule: Rule, bonus: jax.Array) -> None:
        super().__init__(rule)
        # Where episodes end, rewards are not centred. The bound's rounding for that serves this sum.
        self.reward += self.member.at_terminals(0, jnp.full_like(self.reward, bonus))

    def corrected(self, h: jax.Array, correction: jax.Array) -> jax.Array:
        h = super().corrected(h, correction)
        return take(h, self.rule.root) if isinstance(self.rule, Collapsed) else h


def _least_noise(dtype: np.dtype) -> float:
    """What keeps the bonus clear of underflow."""
    return float(np.finfo(dtype).tiny) / unit_roundoff(dtype)


class _Ceiling(NamedTuple):
    """Values of at most `top` that a sweep lowers by at least `margin`, unless that is 0.

    By convexity, a share `3ρ / margin` of the way from h to them is a U.
    """

    top: jax.Array
    margin: jax.Array

    @staticmethod
    def of(equation: Equation) -> "_Ceiling":
        """Half a sweep from 0, so that one cheap state among dear ones does not decide the margin."""
        values = 0.5 * equation.rule.value(equation.reward)
        # The barriers make the sweep one fused pass.
        values = lax.optimization_barrier(equation.corrected(values, jnp.zeros_like(values)))
        gains = lax.optimization_barrier(equation.gains(values))
        residual = equation.rule.value(gains)
        *_, sweep_error, rule_error = Certifier(equation, None).measure(values, gains, residual)
        top, rise = largest(values, equation.member.at_terminals(-jnp.inf, residual))
        margin = -(rise + 2 * (sweep_error + rule_error) + _least_noise(rise.dtype))
        return _Ceiling(top, jnp.where(margin > 0, margin, 0))

    def factor(self, spread: jax.Array) -> jax.Array:
        """The error for each unit of ρ, of values up to `spread` in size. It holds if 3ρ is within the margin."""
        return jnp.where(self.margin > 0, 3.01 * (spread + jnp.maximum(self.top, 0)) / self.margin + 2, jnp.inf)


class _ToResidual(Certifier):
    """Asks only for a residual that meets `goal(spread, noise)`, or one at the level of rounding."""

    def __init__(self, equation: Equation, goal: Callable[[jax.Array, jax.Array], jax.Array]) -> None:
        super().__init__(equation, None)
        self._goal = goal

    def __call__(self, h: jax.Array, gains: jax.Array, residual: jax.Array) -> Certificate:
        center, radius, spread, sweep_error, rule_error = self.measure(h, gains, residual)
        noise = sweep_error + rule_error + _least_noise(h.dtype)
        goal, zero = jnp.maximum(self._goal(spread, noise), noise / 4), jnp.zeros_like(noise)
        return Certificate(center, radius, spread, noise, zero, radius, zero, goal, goal)


class Bracket(NamedTuple):
    """Values, the gains of their last sweep, and a proof. The fields after those are as in a `Certificate`."""

    value: jax.Array
    gains: jax.Array
    bound: jax.Array
    floor: jax.Array
    tol: jax.Array
    noise: jax.Array
    status: jax.Array
    iterations: jax.Array


def bracket(
    rule: Rule,
    method: str,
    first: jax.Array,
    limit: jax.Array | None,
    status: jax.Array,
    tol: jax.Array | None = None,
    reward_error: jax.Array | float = 0.0,
) -> Bracket:
    """The total reward under a rule for a member that `ends`, from `first` values, unless `status` is a fault.

    The bound is infinite if there is no proof, and may be as loose as `tol` allows. `reward_error` bounds errors
    that the member does not know of.
    """
    zero, running = jnp.zeros((), first.dtype), np.int32(Status.RUNNING)
    most = jnp.asarray(undiscounted_iterations(method, len(first)), np.int32)

    plain = _Episodic(rule, zero)
    ceiling = _Ceiling.of(plain)
    ceiling = ceiling._replace(margin=jnp.maximum(ceiling.margin - reward_error, 0))

    def ceiling_goal(spread: jax.Array, noise: jax.Array) -> jax.Array:
        """The radius at which the ceiling proves enough."""
        aim = _TOL_SHARE * (SIZE_SHARE * spread if tol is None else tol)
        return jnp.minimum(aim / ceiling.factor(spread), ceiling.margin / 4) - (noise + reward_error)

    def slack(proof: Certificate) -> jax.Array:
        return proof.radius + proof.noise + reward_error

    def bonus_for(proof: Certificate) -> jax.Array:
        return 2.6 * slack(proof) + 1.2 * (proof.noise + reward_error)

    def earns_nothing(proof: Certificate) -> jax.Array:
        """Whether each state's best reward is exactly 0. Then so are the values, however long episodes are."""
        return (proof.spread == 0) & (proof.radius == 0) & (slack(proof) <= 2 * _least_noise(first.dtype))

    def needs_bonus(proof: Certificate) -> jax.Array:
        return ~(earns_nothing(proof) | (proof.radius <= ceiling_goal(proof.spread, proof.noise)))

    def one_of_two(turn: jax.Array, states: tuple[Iterate, Iterate]) -> tuple[Iterate, Iterate]:
        """Solves for h and then for U, in a loop so that the solver is compiled once."""
        last, is_first = states[1], turn == 0
        proof = last.certificate
        certifier = _ToResidual(
            _Episodic(rule, jnp.where(is_first, 0, bonus_for(proof))),
            lambda spread, noise: jnp.where(is_first, ceiling_goal(spread, noise), slack(proof) / 2),
        )
        # Far from the solution the bonus may outweigh the cost of a cycle, and then there is no U.
        patience = jnp.where(proof.radius <= 4 * proof.noise, most, np.int32(_FEW_ITERATIONS))
        loop = Loop(certifier, method, jnp.where(is_first, most if limit is None else limit, patience))
        is_needed = (last.status < np.int32(Status.INVALID)) & (is_first | needs_bonus(proof))
        state = loop.before(last.h, jnp.where(is_needed, running, last.status))
        budget = jnp.where(is_first, zero, _PROOF_SWEEPS)
        return last, loop.run(state._replace(memory=state.memory._replace(budget=budget)))

    loop = Loop(_ToResidual(plain, ceiling_goal), method, most)
    start = loop.before(plain.corrected(first, jnp.zeros_like(first)), status)
    middle, upper = lax.fori_loop(0, 2, one_of_two, (start, start))

    proof, roundoff = middle.certificate, unit_roundoff(first.dtype)
    bonus, (width,), noise = bonus_for(proof), largest(upper.h - middle.h), proof.noise + reward_error
    by_bonus = (needs_bonus(proof) & (bonus - slack(upper.certificate) >= 2 * slack(proof))) | earns_nothing(proof)
    factor = jnp.where(3 * slack(proof) <= ceiling.margin, ceiling.factor(proof.spread), jnp.inf)
    is_proved = by_bonus | (factor < jnp.inf)
    bound = jnp.where(by_bonus, (1 + 8 * roundoff) * width + 2 * slack(proof), jnp.inf)
    bound = jnp.minimum(bound, jnp.where(factor < jnp.inf, factor * slack(proof), jnp.inf))
    # The width over the bonus is the greatest expected number of steps.
    floor = jnp.where(by_bonus, 4 * (width / bonus + 1), factor) * noise
    # That is the largest value, unless all are near 0 and the rewards' own rounding is what remains.
    size = proof.noise / (roundoff * (2 * rule.member.roundings + 17))
    # A ceiling's floor can be far above what rounding allows, so it excuses nothing.
    attainable = jnp.where(by_bonus | ~is_proved, jnp.minimum(2.5 * floor, USELESS_SHARE * size), 0)
    status = first_status(
        (middle.status >= np.int32(Status.INVALID), middle.status),
        (middle.status == np.int32(Status.OUT_OF_ITERATIONS), Status.OUT_OF_ITERATIONS),
        (~is_proved, Status.UNPROVED),
        (is_proved, Status.OUT_OF_PRECISION),
    )
    default_tol = jnp.maximum(SIZE_SHARE * proof.spread, attainable)
    return Bracket(
        middle.h + middle.residual, middle.gains, bound, floor, default_tol, noise, status, middle.iterations
    )


def exit_actions(rule: Rule, gains: jax.Array, inside: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The [S] best actions, some of which may be `LOST`, and flags of those that stop."""
    action = best_action(gains)
    stops = take_action(inside, action)
    if not isinstance(rule, Collapsed):
        return action, stops
    chosen = rule.exit_state(gains)
    stops = take(stops, chosen)
    moving = jnp.where(chosen == lax.iota(np.int32, len(chosen)), action, LOST)
    return jnp.where(stops, best_action(inside.astype(np.int32)), moving), stops
