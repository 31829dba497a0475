"""Tabular control: Q-learning, Double Q-learning, SARSA, Expected SARSA and soft Q-learning.

Each moves one entry a step towards `reward + discount * next value`, and differs from the others
only in that next value (Sutton and Barto 2018, chapter 6).
"""

import abc
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.inputs import ArrayLike
from bellman_jax.core.lookup import counted, entry, row, total, with_entry
from bellman_jax.core.pytrees import array, pytree
from bellman_jax.learn.agents.episodes import Agent, Options, Source, Step, as_world, interact
from bellman_jax.learn.agents.exploration import Exploration, as_exploration
from bellman_jax.learn.agents.policies import as_table
from bellman_jax.learn.agents.targets import (
    Softness,
    as_softness,
    control_run,
    double_value,
    expected_value,
    state_value,
)
from bellman_jax.learn.engine.noise import Noise
from bellman_jax.learn.engine.settings import DEFAULT_STEP_SIZE, Rate, RateLike, parts_of, rate
from bellman_jax.learn.runs import ControlRun
from bellman_jax.learn.sources.worlds import World
from bellman_jax.models.member import Faults


def first_q(world: World, initial_q: jax.Array | None) -> tuple[jax.Array, Faults]:
    """The [S, A] table to start from, maximised and with -inf where forbidden, and its faults."""
    allowed, terminal = world.learnable()
    q = jnp.zeros(allowed.shape, world.dtype)
    faults = {}
    if initial_q is not None:
        q = jnp.where(terminal[:, None], 0, world.sign * initial_q)
        faults["state {}, action {}: initial_q must be finite"] = allowed & ~jnp.isfinite(q)
    return jnp.where(allowed, q, -jnp.inf), faults


class Tables(NamedTuple):
    """Action values, and the visits to each if some rate goes by them."""

    q: jax.Array
    visits: jax.Array | None


@pytree
class TabularControl(Agent):
    """What the one-step rules share."""

    learning_rate: Rate
    exploration: Exploration
    softness: Softness | None
    initial_q: jax.Array | None = array(rank=2)

    estimates_q = True

    @abc.abstractmethod
    def next_value(self, world: World, tables: Tables, step: Step, noise: Noise) -> jax.Array:
        """What the step's next state is taken to be worth."""

    def _tables(self, q: jax.Array) -> Tables:
        is_counted = any(rate.by_visits is not None for rate in parts_of(self, Rate))
        return Tables(q, jnp.zeros(q.shape, np.int32) if is_counted else None)

    def _state_visits(self, tables: Tables, state: jax.Array) -> jax.Array | None:
        return None if tables.visits is None else total(row(tables.visits, state)) + 1

    def _moved(self, tables: Tables, target: jax.Array, time: jax.Array, *index: jax.Array) -> Tables:
        # The target may rest on the next state's visits. Unless the count rests on it, XLA copies their table.
        is_visit = ~jnp.isnan(target) if any(rate.by_visits for rate in parts_of(self.exploration, Rate)) else 1
        visits, count = counted(tables.visits, *index, by=is_visit)
        old = entry(tables.q, *index)
        return Tables(with_entry(tables.q, old + self.learning_rate.at(time, count) * (target - old), *index), visits)

    def begin(self, world: World, state: Any, noise: Noise) -> Tables:
        return self._tables(first_q(world, self.initial_q)[0])

    def act(self, world: World, memory: Tables, state: Any, noise: Noise) -> jax.Array:
        return self.exploration.draw(world, state, row(memory.q, state), self._state_visits(memory, state), noise)

    def update(self, world: World, memory: Tables, step: Step, noise: Noise) -> Tables:
        target = step.target(world.discount, self.next_value(world, memory, step, noise))
        return self._moved(memory, target, noise.time, step.state, step.action)

    def answer(self, world: World, memory: Tables) -> ControlRun:
        return control_run(world, memory.q, world.learnable()[1], self.softness)

    def faults(self, world: World) -> Faults:
        faults = first_q(world, self.initial_q)[1] | self.exploration.faults(world)
        return faults if self.softness is None else faults | self.softness.faults(world)


@pytree
class _QLearning(TabularControl):
    def next_value(self, world: World, tables: Tables, step: Step, noise: Noise) -> jax.Array:
        return state_value(self.softness, step.next_state, row(tables.q, step.next_state))


@pytree
class _Sarsa(TabularControl):
    looks_ahead = True

    def next_value(self, world: World, tables: Tables, step: Step, noise: Noise) -> jax.Array:
        assert step.next_action is not None
        value = entry(tables.q, step.next_state, step.next_action)
        # A behaviour policy can ask for an action that a log never shows.
        return value if self.exploration.behavior is None else jnp.where(value > -jnp.inf, value, 0)


@pytree
class _ExpectedSarsa(TabularControl):
    def next_value(self, world: World, tables: Tables, step: Step, noise: Noise) -> jax.Array:
        q, visits = row(tables.q, step.next_state), self._state_visits(tables, step.next_state)
        return expected_value(self.exploration.probabilities(world, step.next_state, q, visits, noise.time), q)


@pytree
class _DoubleQLearning(TabularControl):
    """Its two tables are interleaved: row 2s + i is state s of table i."""

    def begin(self, world: World, state: Any, noise: Noise) -> Tables:
        return self._tables(jnp.repeat(first_q(world, self.initial_q)[0], 2, axis=0))

    def act(self, world: World, memory: Tables, state: Any, noise: Noise) -> jax.Array:
        q = (row(memory.q, 2 * state) + row(memory.q, 2 * state + 1)) / 2
        visits = None
        if memory.visits is not None:
            visits = total(row(memory.visits, 2 * state) + row(memory.visits, 2 * state + 1)) + 1
        return self.exploration.draw(world, state, q, visits, noise)

    def next_value(self, world: World, tables: Tables, step: Step, noise: Noise) -> jax.Array:
        return double_value(row(tables.q, step.next_state), row(tables.q, step.next_state ^ 1))

    def update(self, world: World, memory: Tables, step: Step, noise: Noise) -> Tables:
        coin = (noise.bits() >> np.uint32(31)).astype(np.int32)
        step = step._replace(state=2 * step.state + coin, next_state=2 * step.next_state + coin)
        return super().update(world, memory, step, noise)

    def answer(self, world: World, memory: Tables) -> ControlRun:
        return super().answer(world, Tables((memory.q[::2] + memory.q[1::2]) / 2, None))


class ControlOptions(Options, total=False):
    """The keyword options of tabular control, beside those of `Options`.

    Attributes:
        softmax: explore by a softmax of the action values at this temperature, in place of `epsilon`.
        behavior: explore by these fixed [..., S, A] probabilities, in place of `epsilon`.
        initial_q: one number or [..., S, A], the values to start from. By default 0.
    """

    softmax: RateLike
    behavior: ArrayLike
    initial_q: ArrayLike


def _control(
    kind: type[TabularControl],
    key: ArrayLike,
    source: Source,
    steps: int | None,
    learning_rate: RateLike,
    epsilon: RateLike,
    options: ControlOptions,
    temperature: ArrayLike = None,
    prior: ArrayLike = None,
) -> ControlRun:
    world = as_world(source, options, ControlOptions, is_tabular=True)
    softmax, behavior, initial_q = options.get("softmax"), options.get("behavior"), options.get("initial_q")
    softness = as_softness(world, temperature, prior)
    agent = kind(
        rate("learning_rate", learning_rate, world.dtype),
        as_exploration(world, epsilon, softmax, behavior, softness),
        softness,
        None if initial_q is None else as_table("initial_q", initial_q, world, "SA", allow_scalar=True),
    )
    return interact(key, world, agent, steps, options)


def q_learning(
    key: ArrayLike,
    mdp: Source,
    steps: int | None = None,
    learning_rate: RateLike = DEFAULT_STEP_SIZE,
    epsilon: RateLike = None,
    **options: Unpack[ControlOptions],
) -> ControlRun:
    """Learns the optimal action values by Q-learning. The batch axes of all arguments broadcast.

    >>> import bellman_jax as bj
    >>> bj.learn.q_learning(0, bj.problems.corridor(), steps=2000).action.tolist()
    [1, 1, 1, 0]

    Args:
        key: [...] JAX keys, or one integer seed.
        mdp: an `MDP`, an `Environment` or a `Log`.
        steps: how many steps to take. A log is replayed once by default.
        learning_rate: [...] constants, a schedule of the step, or `ByVisits`.
        epsilon: the probability of a random action, in the same forms. By default 0.1. Ties are broken at random.
        options: see `ControlOptions`.
    """
    return _control(_QLearning, key, mdp, steps, learning_rate, epsilon, options)


def double_q_learning(
    key: ArrayLike,
    mdp: Source,
    steps: int | None = None,
    learning_rate: RateLike = DEFAULT_STEP_SIZE,
    epsilon: RateLike = None,
    **options: Unpack[ControlOptions],
) -> ControlRun:
    """As `q_learning`, with one table to choose the next action and another to value it. `q` is their mean."""
    return _control(_DoubleQLearning, key, mdp, steps, learning_rate, epsilon, options)


def sarsa(
    key: ArrayLike,
    mdp: Source,
    steps: int | None = None,
    learning_rate: RateLike = DEFAULT_STEP_SIZE,
    epsilon: RateLike = None,
    **options: Unpack[ControlOptions],
) -> ControlRun:
    """As `q_learning`, but learns the values of the exploring policy itself, from the action that it takes next."""
    return _control(_Sarsa, key, mdp, steps, learning_rate, epsilon, options)


def expected_sarsa(
    key: ArrayLike,
    mdp: Source,
    steps: int | None = None,
    learning_rate: RateLike = DEFAULT_STEP_SIZE,
    epsilon: RateLike = None,
    **options: Unpack[ControlOptions],
) -> ControlRun:
    """As `sarsa`, with the mean over the next action in place of one draw."""
    return _control(_ExpectedSarsa, key, mdp, steps, learning_rate, epsilon, options)


def soft_q_learning(
    key: ArrayLike,
    mdp: Source,
    steps: int | None = None,
    learning_rate: RateLike = DEFAULT_STEP_SIZE,
    epsilon: RateLike = None,
    *,
    temperature: ArrayLike,
    prior: ArrayLike = None,
    **options: Unpack[ControlOptions],
) -> ControlRun:
    """As `q_learning`, towards `solve(mdp, temperature=, prior=)`. By default it explores by its own soft policy."""
    if temperature is None:
        raise TypeError("soft_q_learning needs a temperature; without one, use q_learning")
    return _control(_QLearning, key, mdp, steps, learning_rate, epsilon, options, temperature, prior)
