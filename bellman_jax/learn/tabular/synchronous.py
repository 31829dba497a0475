"""Q-learning from a generative model: every state and action is sampled and updated at each step."""

import dataclasses
from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.inputs import ArrayLike
from bellman_jax.core.lookup import barrier
from bellman_jax.core.pytrees import array, pytree
from bellman_jax.core.reductions import take
from bellman_jax.learn.agents.episodes import Step
from bellman_jax.learn.agents.policies import as_table
from bellman_jax.learn.agents.targets import Softness, as_softness, control_run, state_values
from bellman_jax.learn.engine.driver import Process, RunOptions, drive
from bellman_jax.learn.engine.noise import Noise
from bellman_jax.learn.engine.settings import DEFAULT_STEP_SIZE, Rate, RateLike, check_options, rate
from bellman_jax.learn.runs import ControlRun, Run
from bellman_jax.learn.sources.simulator import ModelWorld, model_world
from bellman_jax.learn.sources.worlds import Place
from bellman_jax.learn.tabular.control import first_q
from bellman_jax.models.mdp import MDP
from bellman_jax.models.member import Faults


@pytree
class _Sweeps(Process):
    world: ModelWorld
    learning_rate: Rate
    softness: Softness | None
    initial_q: jax.Array | None = array(rank=2)

    footprint = None

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self.world.dtype

    @property
    def estimate_axes(self) -> dict[str, int]:  # type: ignore[override]
        return {"S": self.world.num_states, "A": self.world.num_actions}

    def prepared(self) -> "_Sweeps":
        return dataclasses.replace(self, world=self.world.prepared())

    def begin(self, noise: Noise) -> jax.Array:
        return first_q(self.world, self.initial_q)[0]

    def step(self, carry: jax.Array, tally: None, noise: Noise) -> tuple[jax.Array, None]:
        world, q = self.world, carry
        state, action = jnp.divmod(jnp.arange(q.size, dtype=np.int32), np.int32(world.num_actions))
        outcome = world.step(Place(state), action, noise)
        ended = jnp.asarray(False) if outcome.ended is None else outcome.ended
        step = Step(state, action, world.sign * outcome.reward, outcome.place.state, ended, jnp.asarray(False))
        value = barrier(state_values(self.softness, q))
        target = step.target(world.discount, take(value, step.next_state)).reshape(q.shape)
        allowed = world.allowed_table()
        error = jnp.where(allowed, target - q, 0)
        return q + self.learning_rate.at(noise.time, noise.time + 1) * error, None

    def answer(self, carry: jax.Array) -> ControlRun:
        return control_run(self.world, carry, self.world.terminal_table(), self.softness)

    def finish(self, run: Run, tally: None) -> tuple[Run, Faults]:
        faults = self.world.faults() | first_q(self.world, self.initial_q)[1]
        return run, faults if self.softness is None else faults | self.softness.faults(self.world)


def synchronous_q_learning(
    key: ArrayLike,
    mdp: MDP,
    steps: int,
    learning_rate: RateLike = DEFAULT_STEP_SIZE,
    *,
    temperature: ArrayLike = None,
    prior: ArrayLike = None,
    initial_q: ArrayLike = None,
    reward_noise: ArrayLike = None,
    **options: Unpack[RunOptions],
) -> ControlRun:
    """Q-learning in which each step draws one outcome of every state and action (Kearns and Singh 1999).

    There are no episodes and no exploration. The arguments are those of `q_learning` and
    `soft_q_learning`; without a `temperature` the backup is hard.
    """
    check_options(options, RunOptions)
    if not isinstance(mdp, MDP):
        raise TypeError(
            f"synchronous learning samples every state, so it needs an MDP; got {type(mdp).__name__}. "
            "For a Log, see estimate_mdp"
        )
    world = model_world(mdp, reward_noise)
    process = _Sweeps(
        world,
        rate("learning_rate", learning_rate, world.dtype),
        as_softness(world, temperature, prior),
        None if initial_q is None else as_table("initial_q", initial_q, world, "SA", allow_scalar=True),
    )
    return drive(key, process, steps, options)
