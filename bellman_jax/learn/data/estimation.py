"""The empirical model of a log."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.pytrees import array, is_concrete, pytree, static
from bellman_jax.learn.engine.execution import execute
from bellman_jax.learn.engine.settings import size
from bellman_jax.learn.sources.logs import Log, LogWorld, log_world
from bellman_jax.models.mdp import MDP
from bellman_jax.models.member import Faults


@pytree
class _Numbering:
    """Numbers the distinct outcomes of each state and action, and gives each row the number of its own."""

    world: LogWorld

    def compute(self) -> tuple[jax.Array, Faults]:
        world = self.world
        state, next_state = world.observations.unpack()
        rows = jnp.arange(len(state), dtype=np.int32)
        keys = (state * world.num_actions + world.action, 2 * next_state + world.done.astype(np.int32))
        pair, outcome, order = lax.sort((*keys, rows), num_keys=2, is_stable=False)
        is_new_pair = (pair != jnp.roll(pair, 1)) | (rows == 0)
        distinct = jnp.cumsum(is_new_pair | (outcome != jnp.roll(outcome, 1)), dtype=np.int32)
        slot = distinct - lax.cummax(jnp.where(is_new_pair, distinct, 0))
        return jnp.zeros_like(slot).at[order].set(slot), world.faults()


@pytree
class _Counting:
    world: LogWorld
    slot: jax.Array = array(rank=1)
    width: int = static()

    def compute(self) -> tuple[dict[str, jax.Array], Faults]:
        world, dtype = self.world, self.world.dtype
        state, next_state = world.observations.unpack()
        place = (state, world.action, self.slot)

        def table(kind: Any) -> Any:
            return jnp.zeros((world.num_states, world.num_actions, self.width), kind).at[place]

        counts = table(np.int32).add(1).astype(dtype)
        mean = table(dtype).add(world.reward) / jnp.maximum(counts, 1)
        # A second pass takes back what rounding did to long sums.
        mean += table(dtype).add(world.reward - mean[place]) / jnp.maximum(counts, 1)
        allowed, terminal = world.learnable()
        is_first = jnp.roll(world.done | world.cuts(), 1)
        starts = jnp.zeros(world.num_states, np.int32).at[state].add(is_first.astype(np.int32)).astype(dtype)
        fields = {
            "next_state": table(np.int32).set(next_state),
            "probability": counts / jnp.maximum(counts.sum(-1, keepdims=True), 1),
            "reward": jnp.zeros(allowed.shape, dtype),
            "outcome_reward": mean,
            "done": table(bool).set(world.done),
            "mask": allowed,
            "terminal": terminal,
            "start": starts / starts.sum(),
        }
        faults = {
            "row {} of the log: its state and action have more than max_outcomes outcomes": self.slot >= self.width
        }
        return fields, world.faults() | faults


def estimate_mdp(log: Log, max_outcomes: int | None = None) -> MDP:
    """The sparse model in which each outcome is as frequent, and pays as much on average, as in `log`.

    An action that the log never shows is forbidden. A state that it never leaves is terminal.
    `start` is how often each state begins an episode.

    >>> import bellman_jax as bj
    >>> log = bj.learn.simulate(0, bj.problems.two_states(), steps=100)
    >>> bj.solve(bj.learn.estimate_mdp(log)).value.round(3).tolist()
    [18.0, 20.0]

    Args:
        log: a log over numbered states, or a batch of them.
        max_outcomes: K, the room for the distinct outcomes of one state and action. By default just
            what the log needs; under a trace that is unknown, so there it is the most possible.
    """
    world = log_world(log)
    if world.num_states is None:
        raise TypeError("a model needs numbered states; give the Log num_states=")
    slot = execute(_Numbering(world))
    if max_outcomes is None:
        max_outcomes = np.max(np.asarray(slot)) + 1 if is_concrete(slot) else min(len(log), 2 * world.num_states)
    fields = execute(_Counting(world, slot, size("max_outcomes", max_outcomes)))
    return MDP.sparse(discount=log.discount, minimize=log.minimize, **fields)
