"""LSTD: the weights that linear TD would reach on a log, solved for at once."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.inputs import ArrayLike
from bellman_jax.core.pytrees import pytree
from bellman_jax.core.reductions import matmul
from bellman_jax.learn.agents.episodes import Step
from bellman_jax.learn.agents.importance import Policies, as_policies
from bellman_jax.learn.engine.execution import execute
from bellman_jax.learn.engine.settings import FRACTION, NOT_NEGATIVE, Number, number
from bellman_jax.learn.linear.features import Features, as_features, pseudoinverse
from bellman_jax.learn.linear.sampled import Seen, see
from bellman_jax.learn.sources.logs import Log, LogWorld, log_world
from bellman_jax.models.member import Faults

_ROWS_AT_ONCE = 1024


@pytree
class _Lstd:
    world: LogWorld
    features: Features
    policies: Policies
    trace_decay: Number
    ridge: Number

    def compute(self) -> tuple[jax.Array, Faults]:
        world, count = self.world, len(self.world.reward)
        state, next_state = world.observations.unpack()
        steps = Step(state, world.action, world.reward, next_state, world.done, world.cuts())

        def follow(trace: jax.Array, seen: Seen) -> tuple[jax.Array, jax.Array]:
            trace = seen.ratio * (trace + seen.features)
            return seen.carried * self.trace_decay.value * trace, trace

        def add(sums: Any, rows: jax.Array) -> tuple[Any, None]:
            block = jax.tree.map(lambda leaf: leaf[jnp.minimum(rows, count - 1)], steps)
            seen = jax.vmap(lambda step: see(world, self.features, self.policies, step))(block)
            trace, traces = lax.scan(follow, sums[0], seen)
            traces = jnp.where((rows < count)[:, None], traces, 0).T
            matrix = sums[1] + matmul(traces, seen.features - seen.next_features)
            return (trace, matrix, sums[2] + matmul(traces, block.reward), sums[3] + (seen.features**2).sum(0)), None

        zeros = jnp.zeros_like(self.features.of(world, jax.tree.map(lambda leaf: leaf[0], state)))
        width = min(count, _ROWS_AT_ONCE)
        blocks = jnp.arange(-(-count // width) * width, dtype=np.int32).reshape(-1, width)
        _, matrix, vector, squares = lax.scan(add, (zeros, jnp.diag(zeros), zeros, zeros), blocks)[0]
        matrix = matrix / count + self.ridge.value * jnp.eye(len(zeros), dtype=world.dtype)
        faults = world.faults() | self.policies.faults(world) | self.features.faults(world)
        faults |= jax.vmap(lambda state, action: self.policies.step_faults(world, state, action))(state, world.action)
        faults["the features of the log are not finite"] = ~jnp.isfinite(matrix)
        # Features of one size, so that a rare or small one is not taken for rounding.
        scale = lax.rsqrt(jnp.where(squares > 0, squares / count + self.ridge.value, 1))
        return scale * matmul(pseudoinverse(jnp.outer(scale, scale) * matrix), scale * vector / count), faults


def lstd(
    log: Log,
    features: Any,
    policy: Any = None,
    *,
    action: ArrayLike = None,
    behavior: Any = None,
    cap: ArrayLike = None,
    trace_decay: ArrayLike = 0.0,
    ridge: ArrayLike = 0.0,
) -> jax.Array:
    """The [..., D] weights at which the TD(λ) updates over `log` add up to 0 (Bradtke and Barto 1996; Boyan 2002).

    The arguments are those of `semi_gradient_td`. `ridge` [...] is added to the diagonal of the mean
    update matrix. Features may be redundant: these are then one of the weights that fit.
    """
    world = log_world(log)
    task = _Lstd(
        world,
        as_features(world, features),
        as_policies(world, policy, action, behavior, cap),
        number("trace_decay", trace_decay, world.dtype, FRACTION),
        number("ridge", ridge, world.dtype, NOT_NEGATIVE),
    )
    return execute(task)
