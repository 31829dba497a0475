"""The returns and TD errors of a log's rows."""

import jax
import jax.numpy as jnp
from jax import lax

from bellman_jax.core.inputs import ArrayLike
from bellman_jax.core.pytrees import array, pytree, static
from bellman_jax.core.reductions import take
from bellman_jax.learn.agents.episodes import Step
from bellman_jax.learn.agents.policies import as_table
from bellman_jax.learn.engine.execution import execute
from bellman_jax.learn.sources.logs import Log, LogWorld, log_world
from bellman_jax.models.member import Faults


@pytree
class _Reading:
    world: LogWorld
    value: jax.Array | None = array(rank=1)
    is_one_step: bool = static()

    def compute(self) -> tuple[jax.Array, Faults]:
        world = self.world
        state, next_state = world.observations.unpack()
        step = Step(state, world.action, world.reward, next_state, world.done, world.cuts())
        next_value = jnp.zeros_like(step.reward) if self.value is None else take(self.value, next_state)
        target = step.target(world.discount, next_value)
        if self.is_one_step and self.value is not None:
            return target - take(self.value, state), world.faults()

        def back(later: jax.Array, row: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
            reward, target, is_last = row
            total = jnp.where(is_last, target, reward + world.discount * later)
            return total, total

        totals = lax.scan(back, jnp.zeros((), world.dtype), (step.reward, target, step.is_last), reverse=True)[1]
        return totals, world.faults()


def _read(log: Log, value: ArrayLike, is_one_step: bool) -> jax.Array:
    world = log_world(log)
    if value is not None or is_one_step:
        if world.num_states is None:
            raise TypeError("a table of values needs numbered states; give the Log num_states=")
        value = as_table("value", value, world, "S")
    return execute(_Reading(world, value, is_one_step))


def returns(log: Log, value: ArrayLike = None) -> jax.Array:
    """The [..., T] discounted return from each row to where its episode stops.

    An episode that is cut off, as the log's last one may be, then earns `value` [..., S], or else nothing.
    """
    return _read(log, value, is_one_step=False)


def td_errors(log: Log, value: ArrayLike) -> jax.Array:
    """The [..., T] errors `reward + discount * value[next_state] - value[state]`, with 0 for the value after an end.

    Their mean in a state is the Bellman residual there of the policy that made the log.
    """
    return _read(log, value, is_one_step=True)
