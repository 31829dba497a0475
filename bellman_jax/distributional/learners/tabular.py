"""Categorical and quantile TD and Q-learning, in tables (Rowland et al. 2018, Dabney et al. 2018)."""

from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.inputs import ArrayLike
from bellman_jax.core.lookup import barrier, counted, entry, row, with_entry
from bellman_jax.core.pytrees import pytree, static
from bellman_jax.core.reductions import row_sum
from bellman_jax.distributional.backups.covering import DEFAULT_SIZE
from bellman_jax.distributional.distributions import Distribution
from bellman_jax.distributional.learners.heads import Head, QuantileHead, Target, categorical_head
from bellman_jax.learn.agents.episodes import Agent, Options, Source, Step, as_world, interact
from bellman_jax.learn.agents.exploration import Exploration, as_exploration
from bellman_jax.learn.agents.importance import Follower, as_policies
from bellman_jax.learn.agents.targets import control_run
from bellman_jax.learn.engine.noise import Noise
from bellman_jax.learn.engine.settings import DEFAULT_STEP_SIZE, FRACTION, NOT_NEGATIVE, Rate, RateLike, rate, size
from bellman_jax.learn.runs import ControlRun, PredictionRun
from bellman_jax.learn.sources.worlds import World
from bellman_jax.models.member import Faults
from bellman_jax.operators.rules import best_action


@pytree
class DistributionPredictionRun(PredictionRun):
    """A policy's learned [..., S] `distribution`. `value` is its mean."""

    distribution: Distribution


@pytree
class DistributionControlRun(ControlRun):
    """The learned [..., S, A] `distribution`. `q` is its mean."""

    distribution: Distribution


class _Table(NamedTuple):
    """T distributions and their visits. `scale` is each one's mean absolute error, if steps go by that."""

    rows: jax.Array
    visits: jax.Array
    scale: jax.Array | None


@pytree
class _Rule:
    """Moves one distribution of a table towards its target."""

    head: Head
    learning_rate: Rate
    is_scaled: bool = static()

    def begin(self, count: int, dtype: np.dtype) -> _Table:
        rows = lax.broadcast(self.head.nothing(dtype), (count,))
        return _Table(rows, jnp.zeros(count, np.int32), jnp.zeros(count, dtype) if self.is_scaled else None)

    def moved(self, table: _Table, index: jax.Array, target: Target, time: jax.Array) -> tuple[_Table, jax.Array]:
        """The table after one step, and the distribution that moved."""
        visits: Any
        visits, count = counted(table.visits, index)
        current, step_size, scales = row(table.rows, index), self.learning_rate.at(time, count), table.scale
        if scales is not None:
            error, scale = target.reward + target.discount * target.following - current, entry(scales, index)
            scale = barrier(scale + step_size * (self.head.mean(jnp.abs(error)) - scale))
            # The median's direction is ½, so that a first visit takes it all the way.
            scales, step_size = with_entry(scales, scale, index), 2 * step_size * scale
        new = barrier(current + step_size * self.head.direction(current, target))
        return _Table(with_entry(table.rows, new, index), visits, scales), new


@pytree
class _Td(Follower):
    rule: _Rule

    def begin(self, world: World, state: Any, noise: Noise) -> _Table:
        assert world.num_states is not None
        return self.rule.begin(world.num_states, world.dtype)

    def update(self, world: World, memory: _Table, step: Step, noise: Noise) -> _Table:
        return self.rule.moved(
            memory, step.state, Target.of(world, step, row(memory.rows, step.next_state)), noise.time
        )[0]

    def answer(self, world: World, memory: _Table) -> DistributionPredictionRun:
        head = self.rule.head
        distribution = head.published(world, memory.rows, jnp.ones(len(memory.rows), bool))
        return DistributionPredictionRun(world.at_terminals(0, head.mean(memory.rows)), distribution)

    def footprint(self, world: World) -> int:
        return (world.num_states or 1) * (self.rule.head.size or 1)

    def faults(self, world: World) -> Faults:
        return super().faults(world) | self.rule.head.faults()


class _Memory(NamedTuple):
    """A row for each pair, and their [S, A] means: maximised, and -inf where forbidden."""

    table: _Table
    q: jax.Array


@pytree
class _QLearning(Agent):
    rule: _Rule
    exploration: Exploration

    estimates_q = True

    def begin(self, world: World, state: Any, noise: Noise) -> _Memory:
        allowed = world.learnable()[0]
        table = self.rule.begin(allowed.size, world.dtype)
        return _Memory(table, jnp.where(allowed, world.sign * self.rule.head.mean(table.rows[0]), -jnp.inf))

    def act(self, world: World, memory: _Memory, state: Any, noise: Noise) -> jax.Array:
        visits = row_sum(row(memory.table.visits.reshape(memory.q.shape), state)) + 1
        return self.exploration.draw(world, state, row(memory.q, state), visits, noise)

    def update(self, world: World, memory: _Memory, step: Step, noise: Noise) -> _Memory:
        next_pair = step.next_state * world.num_actions + best_action(row(memory.q, step.next_state))
        target = Target.of(world, step, row(memory.table.rows, next_pair))
        table, new = self.rule.moved(memory.table, step.state * world.num_actions + step.action, target, noise.time)
        return _Memory(table, with_entry(memory.q, world.sign * self.rule.head.mean(new), step.state, step.action))

    def answer(self, world: World, memory: _Memory) -> DistributionControlRun:
        allowed, terminal = world.learnable()
        distribution = self.rule.head.published(world, memory.table.rows.reshape(*allowed.shape, -1), allowed)
        return DistributionControlRun(**vars(control_run(world, memory.q, terminal, None)), distribution=distribution)

    def footprint(self, world: World) -> int:
        return (world.num_states or 1) * world.num_actions * (self.rule.head.size or 1)

    def faults(self, world: World) -> Faults:
        return self.exploration.faults(world) | self.rule.head.faults()


class TdOptions(Options, total=False):
    """The keyword options of distributional TD, beside those of `Options`: `action` [..., S] in place of `policy`."""

    action: ArrayLike


class QLearningOptions(Options, total=False):
    """The keyword options of distributional Q-learning, beside those of `Options`: other ways to explore."""

    softmax: RateLike
    behavior: ArrayLike


def _categorical_rule(source: Source, world: World, atoms: ArrayLike, learning_rate: RateLike) -> _Rule:
    return _Rule(
        categorical_head(source, world, atoms), rate("learning_rate", learning_rate, world.dtype, FRACTION), False
    )


def _quantile_rule(world: World, num_quantiles: int, learning_rate: RateLike) -> _Rule:
    step_size = rate(
        "learning_rate", DEFAULT_STEP_SIZE if learning_rate is None else learning_rate, world.dtype, NOT_NEGATIVE
    )
    return _Rule(QuantileHead(size("num_quantiles", num_quantiles)), step_size, learning_rate is None)


def _exploration(world: World, epsilon: RateLike, options: QLearningOptions) -> Exploration:
    return as_exploration(world, epsilon, options.get("softmax"), options.get("behavior"), None)


def categorical_td(
    key: ArrayLike,
    mdp: Source,
    policy: Any = None,
    steps: int | None = None,
    learning_rate: RateLike = DEFAULT_STEP_SIZE,
    *,
    atoms: ArrayLike = None,
    **options: Unpack[TdOptions],
) -> DistributionPredictionRun:
    """As `bj.learn.td`, towards `categorical(mdp, atoms, policy, clip=True)`. By default `atoms` is `support(mdp)`.

    >>> import bellman_jax as bj
    >>> mdp = bj.problems.corridor(discount=0.5)
    >>> run = bj.distributional.categorical_td(0, mdp, action=[1, 1, 1, 1], steps=999, atoms=[0, 0.5, 1])
    >>> run.distribution.probabilities[0].round(1).tolist()
    [0.5, 0.5, 0.0]
    """
    world = as_world(mdp, options, TdOptions, is_tabular=True)
    agent = _Td(as_policies(world, policy, options.get("action")), _categorical_rule(mdp, world, atoms, learning_rate))
    return interact(key, world, agent, steps, options)


def quantile_td(
    key: ArrayLike,
    mdp: Source,
    policy: Any = None,
    steps: int | None = None,
    learning_rate: RateLike = None,
    *,
    num_quantiles: int = DEFAULT_SIZE,
    **options: Unpack[TdOptions],
) -> DistributionPredictionRun:
    """As `bj.learn.td`, towards `quantile(mdp, num_quantiles, policy)`.

    A `learning_rate` is in the units of the returns. The default needs none: it falls with the visits
    to a state, times twice that state's mean absolute TD error.
    """
    world = as_world(mdp, options, TdOptions, is_tabular=True)
    agent = _Td(as_policies(world, policy, options.get("action")), _quantile_rule(world, num_quantiles, learning_rate))
    return interact(key, world, agent, steps, options)


def categorical_q_learning(
    key: ArrayLike,
    mdp: Source,
    steps: int | None = None,
    learning_rate: RateLike = DEFAULT_STEP_SIZE,
    epsilon: RateLike = None,
    *,
    atoms: ArrayLike = None,
    **options: Unpack[QLearningOptions],
) -> DistributionControlRun:
    """As `bj.learn.q_learning`, with `atoms` as in `categorical_td`. The next action is the one with the best mean."""
    world = as_world(mdp, options, QLearningOptions, is_tabular=True)
    agent = _QLearning(_categorical_rule(mdp, world, atoms, learning_rate), _exploration(world, epsilon, options))
    return interact(key, world, agent, steps, options)


def quantile_q_learning(
    key: ArrayLike,
    mdp: Source,
    steps: int | None = None,
    learning_rate: RateLike = None,
    epsilon: RateLike = None,
    *,
    num_quantiles: int = DEFAULT_SIZE,
    **options: Unpack[QLearningOptions],
) -> DistributionControlRun:
    """As `categorical_q_learning`, with quantiles and a `learning_rate` as in `quantile_td`."""
    world = as_world(mdp, options, QLearningOptions, is_tabular=True)
    agent = _QLearning(_quantile_rule(world, num_quantiles, learning_rate), _exploration(world, epsilon, options))
    return interact(key, world, agent, steps, options)
