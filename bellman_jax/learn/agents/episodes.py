"""An agent in a world: acting, restarting, step limits and the tally of returns."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.inputs import ArrayLike
from bellman_jax.core.lookup import barrier, with_entry
from bellman_jax.core.pytrees import pytree, static
from bellman_jax.core.reductions import row_sum
from bellman_jax.learn.agents.policies import Policy
from bellman_jax.learn.engine.driver import Process, RunOptions, drive
from bellman_jax.learn.engine.noise import Noise
from bellman_jax.learn.engine.settings import Number, check_options, count, size
from bellman_jax.learn.runs import Episodes, Run
from bellman_jax.learn.sources.environments import Environment, function_world
from bellman_jax.learn.sources.logs import Log, LogWorld, log_world
from bellman_jax.learn.sources.simulator import model_world
from bellman_jax.learn.sources.worlds import Place, World
from bellman_jax.models.lean import NO_ROOM, LeanMDP
from bellman_jax.models.mdp import MDP
from bellman_jax.models.member import Faults

Source = MDP | Environment | Log


class Options(RunOptions, total=False):
    """The keyword options of every learner that acts in episodes, beside those of `RunOptions`.

    Attributes:
        max_episode_steps: [...] cut an episode off after so many steps. Its last step still bootstraps.
        reward_noise: one number or [..., S, A], the standard deviation of normal noise on a model's rewards.
        record_episodes: keep the return and length of the first so many episodes, as `run.episodes`.
    """

    max_episode_steps: ArrayLike
    reward_noise: ArrayLike
    record_episodes: int | None


class Step(NamedTuple):
    """One transition, with a reward to be maximised. `next_action` is there only for an agent that looks ahead."""

    state: Any
    action: jax.Array
    reward: jax.Array
    next_state: Any
    ended: jax.Array
    cut: jax.Array
    next_action: jax.Array | None = None

    @staticmethod
    def blank(state: Any, dtype: np.dtype) -> "Step":
        """A step that only shows what steps look like."""
        return Step(state, jnp.int32(0), jnp.zeros((), dtype), state, jnp.asarray(False), jnp.asarray(False))

    def taken(self, per_action: jax.Array) -> jax.Array:
        """The entry of `per_action` [A] for this step's action. Unlike an index, its derivative is no scatter."""
        return row_sum(jnp.where(jnp.arange(len(per_action), dtype=np.int32) == self.action, per_action, 0))

    def target(self, discount: jax.Array, next_value: jax.Array) -> jax.Array:
        """The reward and the discounted `next_value`, which counts after a cut but not after an end."""
        return self.reward + discount * jnp.where(self.ended, 0, next_value)

    @property
    def is_last(self) -> jax.Array:
        """Whether a new episode follows."""
        return self.ended | self.cut


class Agent(abc.ABC):
    """An update rule with a way to act: a pytree from `core.pytrees`, whose methods are for one member."""

    # Whether the next action is chosen before the update, and then taken.
    looks_ahead = False
    # Whether `reference` is compared with action values, and not state values.
    estimates_q = False

    @abc.abstractmethod
    def begin(self, world: World, state: Any, noise: Noise) -> Any:
        """What the agent remembers before its first step, which it will take in `state`."""

    @abc.abstractmethod
    def act(self, world: World, memory: Any, state: Any, noise: Noise) -> jax.Array:
        """An allowed action."""

    @abc.abstractmethod
    def update(self, world: World, memory: Any, step: Step, noise: Noise) -> Any:
        """The memory after one step."""

    @abc.abstractmethod
    def answer(self, world: World, memory: Any) -> Run:
        """What has been learned, in the model's own sign."""

    def footprint(self, world: World) -> int | None:
        """As in `Process`."""
        return 2 * (world.num_states or 1) * world.num_actions

    def faults(self, world: World) -> Faults:
        """Where the agent's own arguments are invalid."""
        return {}

    def step_faults(self, world: World, step: Step) -> Faults:
        """Faults that show only when a step is taken."""
        return {}


class _Episode(NamedTuple):
    """The episode so far. `weight` is the discount to the power of its length."""

    length: jax.Array
    total: jax.Array
    discounted: jax.Array
    weight: jax.Array


class _Carry(NamedTuple):
    place: Place
    planned: jax.Array | None  # The action chosen for this place, or -1.
    episode: _Episode
    memory: Any


class _Tally(NamedTuple):
    sums: dict[str, jax.Array] | None  # Since the last record, by their names in `Curves`.
    finished: jax.Array | None
    episodes: Episodes | None  # With one spare entry, which takes what is not kept.
    faults: Faults


def _either(condition: jax.Array, chosen: Any, other: Any) -> Any:
    return jax.tree.map(lambda left, right: lax.select(condition, left, right), chosen, other)


@pytree
class Interaction(Process):
    """The process in which an agent acts in a world, episode after episode."""

    world: World
    agent: Agent
    limit: Number | None
    kept_episodes: int | None = static()

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self.world.dtype

    @property
    def estimate_axes(self) -> dict[str, int] | None:  # type: ignore[override]
        if self.world.num_states is None:
            return None
        return {"S": self.world.num_states} | ({"A": self.world.num_actions} if self.agent.estimates_q else {})

    @property
    def footprint(self) -> int | None:  # type: ignore[override]
        return self.agent.footprint(self.world)

    def prepared(self) -> "Interaction":
        world = self.world.prepared()
        agent = jax.tree.map(
            lambda part: part.prepared(world) if isinstance(part, Policy) else part,
            self.agent,
            is_leaf=lambda part: isinstance(part, Policy),
        )
        return dataclasses.replace(self, world=world, agent=agent)

    def _new_episode(self) -> _Episode:
        zero = jnp.zeros((), self.dtype)
        return _Episode(jnp.int32(0), zero, zero, zero + 1)

    def begin(self, noise: Noise) -> _Carry:
        place = self.world.restart(None, noise)
        planned = jnp.int32(-1) if self.agent.looks_ahead else None
        return _Carry(place, planned, self._new_episode(), self.agent.begin(self.world, place.state, noise))

    def _transition(self, carry: _Carry, noise: Noise) -> tuple[Step, Place, Faults]:
        world, agent, place = self.world, self.agent, carry.place
        action = agent.act(world, carry.memory, place.state, noise)
        if carry.planned is not None:
            action = jnp.where(carry.planned < 0, action, carry.planned)
        action = barrier(world.dictated(place, action))
        outcome = world.step(place, action, noise)
        ended, cut = (jnp.asarray(False) if flag is None else flag for flag in (outcome.ended, outcome.cut))
        if self.limit is not None:
            cut |= carry.episode.length + 1 >= self.limit.value
        step = Step(place.state, action, world.sign * outcome.reward, outcome.place.state, ended, cut & ~ended)
        if agent.looks_ahead:
            wanted = agent.act(world, carry.memory, step.next_state, noise)
            step = step._replace(next_action=barrier(jnp.where(cut, wanted, world.dictated(outcome.place, wanted))))
        return step, outcome.place, world.step_faults(place, outcome) | agent.step_faults(world, step)

    def step(self, carry: _Carry, tally: Any, noise: Noise) -> tuple[_Carry, Any]:
        step, place, faults = self._transition(carry, noise)
        memory = self.agent.update(self.world, carry.memory, step, noise)
        reward, episode, planned = self.world.sign * step.reward, carry.episode, step.next_action
        if has_episodes := self.world.can_end or self.limit is not None:
            length, total, discounted, weight = episode
            episode = _Episode(length + 1, total + reward, discounted + weight * reward, weight * self.world.discount)
        tally = _tallied(tally, reward, step.is_last, episode, faults)
        if has_episodes:
            fresh = (self.world.restart(place, noise), self._new_episode())
            place, episode = _either(step.is_last, fresh, (place, episode))
            planned = None if planned is None else jnp.where(step.is_last, -1, planned)
        return _Carry(place, planned, episode, memory), tally

    def answer(self, carry: _Carry) -> Run:
        return self.agent.answer(self.world, carry.memory)

    def _blank_sums(self) -> dict[str, jax.Array]:
        sums = dict.fromkeys(("reward", "episode_return", "discounted_return"), jnp.zeros((), self.dtype))
        return sums | {"episodes": jnp.int32(0)}

    def blank_tally(self, is_recorded: bool) -> Any:
        def step_faults() -> Faults:
            noise = Noise.blank()
            return self._transition(self.begin(noise), noise)[2]

        faults = {message: jnp.asarray(False) for message in jax.eval_shape(step_faults)}
        sums = self._blank_sums() if is_recorded else None
        if self.kept_episodes is None:
            return _Tally(sums, None, None, faults)
        missing = jnp.full(self.kept_episodes + 1, jnp.nan, self.dtype)
        return _Tally(sums, jnp.int32(0), Episodes(missing, missing, jnp.zeros(len(missing), np.int32)), faults)

    def record(self, carry: _Carry, tally: _Tally, steps: int) -> tuple[dict[str, jax.Array], _Tally]:
        assert tally.sums is not None
        episodes = tally.sums["episodes"]
        fields = {"episodes": episodes, "reward": tally.sums["reward"] / steps}
        for name in ("episode_return", "discounted_return"):
            mean = tally.sums[name] / jnp.maximum(episodes, 1).astype(self.dtype)
            fields[name] = jnp.where(episodes > 0, mean, jnp.nan)
        return fields, tally._replace(sums=self._blank_sums())

    def finish(self, run: Run, tally: Any) -> tuple[Run, Faults]:
        run = dataclasses.replace(run, episodes=jax.tree.map(lambda leaf: leaf[:-1], tally.episodes))
        return run, self.world.faults() | self.agent.faults(self.world) | tally.faults


def _tallied(tally: _Tally, reward: jax.Array, is_last: jax.Array, episode: _Episode, faults: Faults) -> _Tally:
    sums, finished, episodes = tally.sums, tally.finished, tally.episodes
    if sums is not None:
        sums = {
            "reward": sums["reward"] + reward,
            "episodes": sums["episodes"] + is_last.astype(np.int32),
            "episode_return": sums["episode_return"] + jnp.where(is_last, episode.total, 0),
            "discounted_return": sums["discounted_return"] + jnp.where(is_last, episode.discounted, 0),
        }
    if episodes is not None and finished is not None:
        spare = len(episodes.length) - 1
        position = jnp.where(is_last, jnp.minimum(finished, spare), spare)
        latest = Episodes(episode.total, episode.discounted, episode.length)
        episodes = jax.tree.map(lambda kept, value: with_entry(kept, value, position), episodes, latest)
        finished = finished + is_last.astype(np.int32)
    return _Tally(sums, finished, episodes, {message: seen | faults[message] for message, seen in tally.faults.items()})


def as_world(source: Source, options: Mapping[str, Any], known: Any, *, is_tabular: bool = False) -> World:
    """The world that a user's `source` stands for. `known` is the learner's kind of `Options`."""
    check_options(options, known)
    if isinstance(source, MDP):
        return model_world(source, options.get("reward_noise"))
    if isinstance(source, LeanMDP):
        raise TypeError(f"a simulation {NO_ROOM}")
    if not isinstance(source, Environment | Log):
        raise TypeError(f"expected an MDP, an Environment or a Log; got {type(source).__name__}")
    if options.get("reward_noise") is not None:
        raise TypeError("reward_noise is for an MDP; an Environment or a Log gives its own rewards")
    if is_tabular and source.num_states is None:
        raise TypeError(f"a tabular learner needs numbered states; give the {type(source).__name__} num_states=")
    return function_world(source) if isinstance(source, Environment) else log_world(source)


def episode_limit(given: ArrayLike) -> Number | None:
    """A user's `max_episode_steps`."""
    return None if given is None else count("max_episode_steps", given)


def interact(key: ArrayLike, world: World, agent: Agent, steps: int | None, options: Mapping[str, Any]) -> Any:
    """Runs `agent` in `world`. A log is replayed once unless `steps` says otherwise."""
    if steps is None:
        if not isinstance(world, LogWorld):
            raise TypeError("pass steps=, the number of steps to take")
        steps = world.reward.shape[-1]
    limit, kept = episode_limit(options.get("max_episode_steps")), options.get("record_episodes")
    kept = None if kept is None else size("record_episodes", kept)
    return drive(key, Interaction(world, agent, limit, kept), steps, options)
