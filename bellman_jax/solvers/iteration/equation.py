"""One model's discounted Bellman equation, in centred form.

Values are held as `h`, their differences from a constant that is never added in until the end.
Rewards are centred too. So rounding errors scale with the spread of the values, not their size.
"""

import copy
from typing import Any

import jax
import jax.numpy as jnp

from bellman_jax.core.reductions import largest, row_max
from bellman_jax.operators.rules import Rule
from bellman_jax.operators.search import Search
from bellman_jax.solvers.linear.system import System, least_complement

# Counting lesser chances of staying only makes the first iterate ragged.
_STICKY = 0.9


class Equation:
    """The equation `v = T(v)` under one action rule.

    Attributes:
        reward_center: the constant taken out of every reward.
        reward_radius: how far from that the reward of a state can be, under the rule.
        reward: the [S, A] rewards that remain.
    """

    # Whether neither a discount nor the end of an episode keeps corrections from going round in circles.
    can_cycle = False
    _leak: jax.Array | None = None

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.member = member = rule.member
        high, negated_low = _extremes(rule.estimate(member.reward))
        self.reward_center, self.reward_radius = self.interval(high, negated_low)
        self._least_reward = -negated_low - self.reward_center
        self.reward = member.reward - self.reward_center

    def given(self, play: Any, leak: jax.Array | None = None) -> "Equation":
        """The equation at a game's `play`, to be linearised over a horizon of `1 / leak`, or for ever."""
        equation = copy.copy(self)
        equation.rule, equation._leak = self.rule.given(play), leak
        return equation

    def interval(self, high: jax.Array, negated_low: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The centre and radius of a range. The end of an episode is worth 0, which pins the centre."""
        ends = self.member.ends
        center = jnp.where(ends, 0, 0.5 * high - 0.5 * negated_low)
        return center, jnp.maximum(high - center, negated_low + center)

    def centered(self, value: jax.Array) -> jax.Array:
        """`value` without its constant part."""
        return value - self.interval(*_extremes(value))[0]

    def corrected(self, h: jax.Array, correction: jax.Array) -> jax.Array:
        """The next iterate."""
        return self.centered(self.member.at_terminals(0, h + correction))

    def lower_start(self) -> jax.Array:
        """A first iterate below the optimal values: stay for as long as an action does, then earn the least.

        From below, good news spreads outward from goals and greedy policies follow it. From above,
        they chase cycles that only look cheap, and a maze takes twice as long.
        """
        member = self.member
        least = jnp.minimum(self._least_reward, 0)
        complement = jnp.where(member.complement > 0, member.complement, 1 / (4 * len(self.reward)))
        worst = jnp.where(member.ends, least / complement, 0)  # Without ends, a constant is of no account.
        bonus = self.rule.estimate(self.reward) - row_max(self.reward)  # What a soft rule adds.
        surplus = self.reward + bonus[:, None] - least - member.discount * member.ending * worst
        leaving = jnp.where(member.staying() > _STICKY, jnp.maximum(1 - member.staying(), 0), 1)
        value = worst + row_max(surplus / (complement + member.discount * leaving))
        return self.centered(member.at_terminals(0, jnp.where(jnp.isfinite(value), value, 0)))

    def warm_start(self, value: jax.Array) -> jax.Array:
        """A user's first iterate, within the range that the solution must lie in."""
        complement = self.member.complement
        reach = self.reward_radius / jnp.where(complement > 0, complement, least_complement(value.dtype))
        return jnp.clip(self.centered(self.member.at_terminals(0, self.member.sign * value)), -reach, reach)

    def gains(self, h: jax.Array) -> jax.Array:
        """The [S, A] action values against `h`, less `h`. The rule's value of them is the residual `T(h) - h`."""
        member, own = self.member, h[:, None]
        # Uses the exact 1 - discount, and is exact where a state leads to itself.
        return (self.reward - member.complement * own) + member.discount * (member.expect(h) - own)

    def sweep(self, h: jax.Array) -> tuple[jax.Array, Any]:
        """The `gains` against `h`, and the rule's `play` against them."""
        if isinstance(self.rule, Search):
            return self.rule.search(h, self.reward_center)
        gains = self.gains(h)
        return gains, self.rule.play(gains)

    def linearized(self, gains: jax.Array) -> System:
        """The system whose solution for the residual is a Newton step."""
        system = System.of(self.member, self.rule.chain(gains))
        if self._leak is None:
            return system
        discount = system.discount - (self._leak - system.complement)
        return System(system.chain, discount, self._leak, jnp.minimum(system.pin, discount))


def _extremes(array: jax.Array) -> tuple[jax.Array, ...]:
    return largest(array, -array)
