"""Solves for a finite total reward, and proves the answer by a bracket.

Let h have a residual of at most ρ. Let U solve the same equation with a small bonus for each step, so
that `T(U) <= U - 2ρ`. Then every policy that never ends loses without limit, and U lies above the
solution. T is convex, so `L = 2h - U` has `T(L) >= L` and lies below it. The error is at most `U - h`.

A free cycle would admit no such U. So each set of free cycles counts as one state, which can stop.
"""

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

_FEW_ITERATIONS = 50
# The bonus shows no progress until sweeps have crossed a whole episode. So they get a long first try.
_PROOF_SWEEPS = 128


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


class _ToResidual(Certifier):
    """Asks only for a residual of `goal`, or one at the level of rounding."""

    def __init__(self, equation: Equation, goal: jax.Array) -> None:
        super().__init__(equation, None)
        self._goal = goal

    def __call__(self, h: jax.Array, gains: jax.Array, residual: jax.Array) -> Certificate:
        center, radius, spread, sweep_error, rule_error = self.measure(h, gains, residual)
        noise = sweep_error + rule_error + _least_noise(h.dtype)
        goal, zero = jnp.maximum(self._goal, noise / 4), jnp.zeros_like(noise)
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
    reward_error: jax.Array | float = 0.0,
) -> Bracket:
    """The total reward under a rule for a member that `ends`, from `first` values, unless `status` is a fault.

    The bound is infinite if there is no proof. `reward_error` bounds errors that the member does not know of.
    """
    zero, running = jnp.zeros((), first.dtype), np.int32(Status.RUNNING)
    most = jnp.asarray(undiscounted_iterations(method, len(first)), np.int32)

    def loop_for(bonus: jax.Array, goal: jax.Array, limit: jax.Array) -> Loop:
        return Loop(_ToResidual(_Episodic(rule, bonus), goal), method, limit)

    def slack(proof: Certificate) -> jax.Array:
        return proof.radius + proof.noise + reward_error

    def bonus_for(proof: Certificate) -> jax.Array:
        return 2.6 * slack(proof) + 1.2 * (proof.noise + reward_error)

    def earns_nothing(proof: Certificate) -> jax.Array:
        """Whether each state's best reward is exactly 0. Then so are the values, however long episodes are."""
        return (proof.spread == 0) & (proof.radius == 0) & (slack(proof) <= 2 * _least_noise(first.dtype))

    def one_of_two(turn: jax.Array, states: tuple[Iterate, Iterate]) -> tuple[Iterate, Iterate]:
        """Solves for h and then for U, in a loop so that the solver is compiled once."""
        last, is_first = states[1], turn == 0
        proof = last.certificate
        bonus, goal = jnp.where(is_first, 0, bonus_for(proof)), jnp.where(is_first, 0, slack(proof) / 2)
        # Far from the solution the bonus may outweigh the cost of a cycle, and then there is no U.
        patience = jnp.where(proof.radius <= 4 * proof.noise, most, np.int32(_FEW_ITERATIONS))
        loop = loop_for(bonus, goal, jnp.where(is_first, most if limit is None else limit, patience))
        is_needed = (last.status < np.int32(Status.INVALID)) & (is_first | ~earns_nothing(proof))
        state = loop.before(last.h, jnp.where(is_needed, running, last.status))
        budget = jnp.where(is_first, zero, _PROOF_SWEEPS)
        return last, loop.run(state._replace(memory=state.memory._replace(budget=budget)))

    start = loop_for(zero, zero, most).before(_Episodic(rule, zero).corrected(first, jnp.zeros_like(first)), status)
    middle, upper = lax.fori_loop(0, 2, one_of_two, (start, start))

    proof, roundoff = middle.certificate, unit_roundoff(first.dtype)
    bonus, (width,) = bonus_for(proof), largest(upper.h - middle.h)
    is_proved = (bonus - slack(upper.certificate) >= 2 * slack(proof)) | earns_nothing(proof)
    bound = jnp.where(is_proved, (1 + 8 * roundoff) * width + 2 * slack(proof), jnp.inf)
    # The width over the bonus is the greatest expected number of steps.
    floor = jnp.where(is_proved, 4 * (proof.noise + reward_error) * (width / bonus + 1), jnp.inf)
    # That is the largest value, unless all are near 0 and the rewards' own rounding is what remains.
    size = proof.noise / (roundoff * (2 * rule.member.roundings + 17))
    tol = jnp.maximum(SIZE_SHARE * proof.spread, jnp.minimum(2.5 * floor, USELESS_SHARE * size))
    status = first_status(
        (middle.status >= np.int32(Status.INVALID), middle.status),
        (middle.status == np.int32(Status.OUT_OF_ITERATIONS), Status.OUT_OF_ITERATIONS),
        (~is_proved, Status.UNPROVED),
        (is_proved, Status.OUT_OF_PRECISION),
    )
    return Bracket(
        middle.h + middle.residual,
        middle.gains,
        bound,
        floor,
        tol,
        proof.noise + reward_error,
        status,
        middle.iterations,
    )


def exit_actions(rule: Rule, gains: jax.Array, inside: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The [S] best actions, with -2 for a state that must first move within its set, and flags of those that stop."""
    action = best_action(gains)
    stops = take_action(inside, action)
    if not isinstance(rule, Collapsed):
        return action, stops
    chosen = rule.exit_state(gains)
    stops = take(stops, chosen)
    moving = jnp.where(chosen == lax.iota(np.int32, len(chosen)), action, -2)
    return jnp.where(stops, best_action(inside.astype(np.int32)), moving), stops
