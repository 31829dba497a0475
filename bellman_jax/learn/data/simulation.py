"""Draws a log of transitions."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from bellman_jax.core.inputs import ArrayLike
from bellman_jax.core.pytrees import pytree, static
from bellman_jax.learn.agents.episodes import Interaction, Options, Step, as_world, episode_limit
from bellman_jax.learn.agents.importance import Follower, as_policies
from bellman_jax.learn.engine.driver import drive
from bellman_jax.learn.engine.noise import Noise
from bellman_jax.learn.engine.settings import size
from bellman_jax.learn.networks.replay import empty_ring, stored
from bellman_jax.learn.runs import Run
from bellman_jax.learn.sources.environments import Environment, FunctionWorld
from bellman_jax.learn.sources.logs import Log, unchecked_log
from bellman_jax.learn.sources.worlds import World
from bellman_jax.models.mdp import MDP
from bellman_jax.models.member import Faults


@pytree
class _Recorded(Run):
    rows: Step
    mask: jax.Array | None


@pytree
class _Watcher(Follower):
    """Learns nothing, and remembers the last step."""

    def begin(self, world: World, state: Any, noise: Noise) -> Step:
        return Step.blank(state, world.dtype)

    def update(self, world: World, memory: Step, step: Step, noise: Noise) -> Step:
        return step._replace(reward=world.sign * step.reward)

    def answer(self, world: World, memory: Step) -> _Recorded:
        is_unknown = world.num_states is None or (isinstance(world, FunctionWorld) and world.mask is None)
        return _Recorded(memory, None if is_unknown else world.at_terminals(False, world.allowed_table()))


@pytree
class _Recording(Interaction):
    """Adds every step to its tally."""

    steps: int = static()

    @property
    def footprint(self) -> int:  # type: ignore[override]
        return 16 * self.steps

    def blank_tally(self, is_recorded: bool) -> tuple[Any, Step]:
        return super().blank_tally(is_recorded), empty_ring(self.begin(Noise.blank()).memory, self.steps)

    def step(self, carry: Any, tally: Any, noise: Noise) -> tuple[Any, Any]:
        carry, own = super().step(carry, tally[0], noise)
        return carry, (own, stored(tally[1], carry.memory, noise.time))

    def finish(self, run: Any, tally: Any) -> tuple[Run, Faults]:
        return super().finish(dataclasses.replace(run, rows=tally[1]), tally[0])


def simulate(
    key: ArrayLike,
    mdp: MDP | Environment,
    policy: Any = None,
    steps: int | None = None,
    *,
    action: ArrayLike = None,
    max_episode_steps: ArrayLike = None,
    reward_noise: ArrayLike = None,
) -> Log:
    """A log of so many `steps` under a policy, with a restart from `start` whenever an episode stops.

    The arguments are those of `td`, and their batch axes broadcast.

    >>> import bellman_jax as bj
    >>> mdp = bj.problems.corridor().replace(start=[1, 0, 0, 0])
    >>> bj.learn.simulate(0, mdp, action=[1, 1, 1, 1], steps=5).state.tolist()
    [0, 1, 2, 0, 1]
    """
    if isinstance(mdp, Log):
        raise TypeError("a Log cannot be simulated; simulate the model that estimate_mdp makes of it")
    world, steps = as_world(mdp, {"reward_noise": reward_noise}, Options), size("steps", steps)
    watcher = _Watcher(as_policies(world, policy, action))
    run = drive(key, _Recording(world, watcher, episode_limit(max_episode_steps), None, steps), steps, {})
    rows = run.rows
    return unchecked_log(
        **{name: getattr(rows, name) for name in ("state", "action", "reward", "next_state")},
        **{name: getattr(world, name) for name in ("num_states", "num_actions", "minimize")},
        done=rows.ended,
        truncated=rows.cut,
        discount=jnp.broadcast_to(world.discount, run.state.step.shape),
        mask=run.mask,
    )
