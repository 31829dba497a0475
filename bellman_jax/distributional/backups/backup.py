"""One model under one policy, as the outcomes that a distributional backup mixes.

A backup's targets are the states, or the pairs of state and action. Rewards keep the model's own sign.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.derivatives import stand_in
from bellman_jax.core.loops import while_loop
from bellman_jax.core.reductions import (
    SHORT_AXIS,
    add_pairwise,
    columns,
    magnitude,
    matmul,
    row_sum,
    sum_roundings,
    take,
    take_action,
    unit_roundoff,
)
from bellman_jax.models.mdp import MDP
from bellman_jax.models.member import Member
from bellman_jax.models.outcomes import list_outcomes
from bellman_jax.models.tables import DenseTable, RaggedTable
from bellman_jax.operators.rules import FixedAction, FixedPolicy, Rule

_SURVIVAL_STEPS = 100_000


class Rows(NamedTuple):
    """R rows of K outcomes, with the `target` [R] that each row adds to.

    The probability of an outcome, the policy's included, is in `going_on` or in `ending`.
    `reward` is [R, 1] if outcomes have no rewards of their own.
    """

    target: jax.Array
    next_state: jax.Array
    going_on: jax.Array
    ending: jax.Array
    reward: jax.Array


def mix(weights: jax.Array, index: jax.Array, table: jax.Array) -> jax.Array:
    """The [R, C] sums of the rows `index` [R, K] of `table`, with `weights` [R, K]."""
    if weights.shape[1] > SHORT_AXIS:
        return (weights[..., None] * take(table, index)).sum(1)
    pairs = zip(columns(weights), columns(index), strict=True)
    return add_pairwise([weight[:, None] * take(table, row) for weight, row in pairs])


class Backup:
    """The outcomes of each of T targets, under a fixed action or policy.

    A terminal target has one outcome, which pays 0 and ends. A forbidden pair has none. Nothing here
    is NaN or out of range even for an invalid model, so a zero cotangent stays 0.

    Attributes:
        shape: (S,) or (S, A).
        blocks: the first has equally many rows for each target, in order. A ragged table adds its long rows.
        is_used: [T], False for a forbidden pair.
        choices, weights: [S, G] the targets that each state stands for, and their probabilities.
        has_shared_outcomes: each target has one reward, and an outcome for each state that ends if that is terminal.
    """

    def __init__(self, mdp: MDP, member: Member, rule: Rule, per_action: bool) -> None:
        assert isinstance(rule, FixedAction | FixedPolicy)
        states, actions = mdp.reward.shape
        self.member, self.discount, self.per_action = member, member.discount, per_action
        self.shape = (states, actions) if per_action else (states,)
        self.count = states * actions if per_action else states
        self.can_end = mdp.terminal is not None or mdp.table.has_done
        self._is_dense = isinstance(mdp.table, DenseTable)
        self._is_picked = isinstance(rule, FixedAction) and not per_action
        self.is_used = member.at_terminals(True, member.allowed).ravel() if per_action else jnp.ones(states, bool)

        pair = lax.iota(np.int32, states * actions).reshape(states, actions)
        self.choices, self.weights = lax.iota(np.int32, states)[:, None], jnp.ones((states, 1), mdp.dtype)
        if per_action and isinstance(rule, FixedAction):
            self.choices = take_action(pair, rule.action)[:, None]
        elif per_action:
            self.choices, self.weights = pair, rule.policy(member.reward)

        table: Any = mdp.table.short if isinstance(mdp.table, RaggedTable) else mdp.table
        self.blocks: list[Rows] = []
        # Outcome rewards can cancel the pair's own, whose rounding then outweighs that of their sum.
        self.cancelled = jnp.zeros((), mdp.dtype)
        for number, listing in enumerate(list_outcomes(dataclasses.replace(mdp, table=mdp.table.finite()))):
            if number == 0 and isinstance(rule, FixedAction) and not per_action:
                picked = take_action(pair, rule.action)
                listing = jax.tree.map(lambda field, picked=picked: take(field, picked), listing)
            state, action, next_state, probability, reward, ends = listing
            own = mdp.reward[state, action][:, None]
            reward = own if table.outcome_reward is None else reward
            if number == 0 and mdp.terminal is not None:
                is_over = take(mdp.terminal, state)[:, None]
                probability = jnp.where(is_over, (np.arange(ends.shape[1]) == 0)[None].astype(mdp.dtype), probability)
                reward, ends = jnp.where(is_over, 0, reward), ends | is_over
            if not per_action:
                probability = probability * rule.policy(member.reward)[state, action][:, None]
            if table.outcome_reward is not None:
                is_taken = (row_sum(probability) > 0)[:, None] & jnp.isfinite(own)
                self.cancelled = jnp.maximum(self.cancelled, magnitude(jnp.where(is_taken, lax.stop_gradient(own), 0)))
            rows = Rows(
                state * actions + action if per_action else state,
                jnp.clip(next_state, 0, states - 1),
                jnp.where(ends, 0, probability),
                jnp.where(ends, probability, 0),
                stand_in(reward, jnp.isfinite(reward), 0.0),
            )
            self.blocks.append(rows)
        has_own_outcomes = not self._is_dense or table.outcome_reward is not None or table.has_done
        self.has_shared_outcomes = not has_own_outcomes and (per_action or self._is_picked)

    @property
    def roundings(self) -> int:
        """The most roundings that an outcome's probability meets, from the model as given to a row's mixture."""
        dtype, width = self.discount.dtype, self.member.width
        mixing = width if width > SHORT_AXIS else sum_roundings(width, dtype)
        actions = self.member.reward.shape[1]
        return self.member.roundings + mixing + (0 if self._is_picked else 2 * actions + 4) + 6

    def by_state(self, table: jax.Array) -> jax.Array:
        """The [S, C] means under the policy of a `table` [T, C]."""
        return mix(self.weights, self.choices, table) if self.per_action else table

    def mixture(self, rows: Rows, by_state: jax.Array) -> jax.Array:
        """The [R, C] sums of `by_state` [S, C] over the outcomes that go on."""
        return matmul(rows.going_on, by_state) if self._is_dense else mix(rows.going_on, rows.next_state, by_state)

    def total(self, per_row: list[jax.Array]) -> jax.Array:
        """The [T, ...] sums of what is given for each row of each block."""
        result = row_sum(jnp.moveaxis(per_row[0].reshape(self.count, -1, *per_row[0].shape[1:]), 1, -1))
        for rows, part in zip(self.blocks[1:], per_row[1:], strict=True):
            result = result.at[rows.target].add(part)
        return result

    def following(self, by_state: jax.Array) -> jax.Array:
        """The [T, C] expectations of `by_state` [S, C] after each target, with 0 after an end."""
        return self.total([self.mixture(rows, by_state) for rows in self.blocks])

    def chain(self) -> jax.Array:
        """The [S, S] probabilities of going on from each state to each other."""
        states, actions = self.member.reward.shape
        matrix = jnp.zeros((states, states), self.discount.dtype)
        shares = jnp.zeros(self.count, matrix.dtype).at[self.choices].set(self.weights)
        for rows in self.blocks:
            state = rows.target // actions if self.per_action else rows.target
            matrix = matrix.at[state[:, None], rows.next_state].add(take(shares, rows.target)[:, None] * rows.going_on)
        return matrix

    def with_forbidden(self, quantiles: jax.Array) -> jax.Array:
        """[T, N] `quantiles` as a user gets them: by state and action, and the worst possible where forbidden."""
        return jnp.where(self.is_used[:, None], quantiles, -self.member.sign * jnp.inf).reshape(*self.shape, -1)

    def lifetime(self, factor: jax.Array, complement: jax.Array) -> jax.Array:
        """A bound on the expected sum of `factor**t` over the steps t of an episode. `complement` is 1 - `factor`."""
        if not self.can_end:
            return 1 / complement

        def step(state: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array, jax.Array]:
            alive, lived, steps = state
            return factor * self.following(self.by_state(alive[:, None]))[:, 0], lived + alive, steps + 1

        def unfinished(state: tuple[jax.Array, ...]) -> jax.Array:
            return (magnitude(state[0]) > 0.125) & (state[2] < _SURVIVAL_STEPS + self.count)

        ones = jnp.ones(self.count, factor.dtype)
        alive, lived, steps = while_loop(unfinished, step, (ones, 0 * ones, jnp.int32(0)))
        drift = jnp.exp(steps.astype(factor.dtype) * (self.roundings + 4) * unit_roundoff(factor.dtype))
        # What is still alive after so many steps begins again, at worst.
        return jnp.minimum(drift * magnitude(lived) / jnp.maximum(1 - drift * magnitude(alive), 0), 1 / complement)
