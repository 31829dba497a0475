"""Tabular prediction: the values of a fixed policy (Sutton and Barto 2018, chapters 5 to 7 and 12)."""

from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.inputs import ArrayLike
from bellman_jax.core.lookup import barrier, counted, entry, with_entry
from bellman_jax.core.pytrees import array, pytree, static
from bellman_jax.learn.agents.episodes import Options, Source, Step, as_world, interact
from bellman_jax.learn.agents.importance import Follower, as_policies
from bellman_jax.learn.agents.policies import as_table
from bellman_jax.learn.engine.noise import Noise
from bellman_jax.learn.engine.settings import (
    DEFAULT_STEP_SIZE,
    FRACTION,
    SAMPLE_MEAN,
    Number,
    Rate,
    RateLike,
    number,
    rate,
    size,
)
from bellman_jax.learn.runs import PredictionRun
from bellman_jax.learn.sources.worlds import World
from bellman_jax.models.member import Faults

_STATES_IN_COMPANY = 512


class _Memory(NamedTuple):
    value: jax.Array
    visits: jax.Array | None
    pending: Any  # What the rule keeps of the steps behind it.
    step_sizes: jax.Array | None = None  # Those that the visits give, if every step needs them all.


@pytree
class _Td(Follower):
    """TD(0), and what the other rules share with it."""

    learning_rate: Rate
    initial_value: jax.Array | None = array(rank=1)

    def _first_value(self, world: World) -> jax.Array:
        if self.initial_value is None:
            return jnp.zeros(world.num_states, world.dtype)
        return world.at_terminals(0, world.sign * self.initial_value)

    def _nothing_pending(self, world: World) -> Any:
        return None

    def _moved(
        self, memory: _Memory, state: jax.Array, change: jax.Array, time: jax.Array, is_visit: Any = True
    ) -> _Memory:
        visits, count = counted(memory.visits, state, by=is_visit)
        value = entry(memory.value, state) + self.learning_rate.at(time, count) * change
        return _Memory(with_entry(memory.value, value, state), visits, memory.pending)

    def _weighted_error(self, world: World, memory: _Memory, step: Step) -> tuple[jax.Array, jax.Array]:
        """The TD error times the importance ratio, and that ratio."""
        error = step.target(world.discount, entry(memory.value, step.next_state)) - entry(memory.value, step.state)
        ratio = self.policies.ratio(world, step.state, step.action)
        return ratio * error, ratio

    def begin(self, world: World, state: Any, noise: Noise) -> _Memory:
        visits = None if self.learning_rate.by_visits is None else jnp.zeros(world.num_states, np.int32)
        return _Memory(self._first_value(world), visits, self._nothing_pending(world))

    def update(self, world: World, memory: _Memory, step: Step, noise: Noise) -> _Memory:
        return self._moved(memory, step.state, self._weighted_error(world, memory, step)[0], noise.time)

    def answer(self, world: World, memory: _Memory) -> PredictionRun:
        return PredictionRun(world.sign * memory.value)

    def faults(self, world: World) -> Faults:
        return super().faults(world) | {
            "state {}: initial_value must be finite": ~jnp.isfinite(self._first_value(world))
        }


@pytree
class _NStepTd(_Td):
    """Keeps the returns of the last n states as they grow, and spends the oldest at each step."""

    n: int = static()

    def _nothing_pending(self, world: World) -> tuple[jax.Array, ...]:
        zeros = jnp.zeros(self.n - 1, world.dtype)
        return jnp.full(self.n - 1, -1, np.int32), zeros, zeros

    def update(self, world: World, memory: _Memory, step: Step, noise: Noise) -> _Memory:
        newest = (step.state, 0, 1)
        states, sums, weights = (
            jnp.append(old, jnp.asarray(new, old.dtype)) for old, new in zip(memory.pending, newest, strict=True)
        )
        # The end of an episode completes every return, and otherwise only the oldest is complete.
        is_complete = step.is_last | (np.arange(self.n) == 0)
        target = barrier(step.target(world.discount, entry(memory.value, step.next_state)))
        sums = sums + weights * jnp.where(is_complete, target, step.reward)
        weights = jnp.where(is_complete, 0, weights * world.discount)
        is_due, state = states[0] >= 0, jnp.maximum(states[0], 0)
        error = jnp.where(is_due, sums[0] - entry(memory.value, state), 0)
        return self._moved(memory, state, error, noise.time, is_due)._replace(
            pending=(states[1:], sums[1:], weights[1:])
        )


@pytree
class _WholeTable(_Td):
    """A rule whose every step passes over all states, so that a large table should have the cache to itself."""

    def footprint(self, world: World) -> int | None:
        assert world.num_states is not None
        return super().footprint(world) if world.num_states <= _STATES_IN_COMPANY else None

    def begin(self, world: World, state: Any, noise: Noise) -> _Memory:
        memory = super().begin(world, state, noise)
        return memory if memory.visits is None else memory._replace(step_sizes=jnp.zeros_like(memory.value))

    def _visited(
        self, memory: _Memory, state: jax.Array, time: jax.Array, is_visit: Any = True
    ) -> tuple[_Memory, jax.Array]:
        """The memory with one more visit, and the step size of each state that has had any."""
        visits, count = counted(memory.visits, state, by=is_visit)
        step_size = self.learning_rate.at(time, count)
        if memory.step_sizes is None:
            return memory, step_size
        step_sizes = with_entry(memory.step_sizes, step_size, state)
        return memory._replace(visits=visits, step_sizes=step_sizes), step_sizes


@pytree
class _TdLambda(_WholeTable):
    trace_decay: Number
    replacing: bool = static()

    def _nothing_pending(self, world: World) -> jax.Array:
        return jnp.zeros(world.num_states, world.dtype)

    def update(self, world: World, memory: _Memory, step: Step, noise: Noise) -> _Memory:
        error, ratio = self._weighted_error(world, memory, step)
        memory, step_size = self._visited(memory, step.state, noise.time)
        is_here = jnp.arange(len(memory.value), dtype=np.int32) == step.state
        trace = jnp.where(is_here, 1 if self.replacing else memory.pending + 1, memory.pending)
        value = memory.value + step_size * barrier(error) * trace
        decay = jnp.where(step.is_last, 0, world.discount * self.trace_decay.value * ratio)
        return memory._replace(value=value, pending=barrier(decay) * trace)


@pytree
class _MonteCarlo(_WholeTable):
    """Builds up each state's returns as the episode goes on, so that no episode is too long to hold."""

    first_visit: bool = static()

    def _nothing_pending(self, world: World) -> tuple[jax.Array, ...]:
        zeros = jnp.zeros(world.num_states, world.dtype)
        return jnp.zeros(world.num_states, np.int32), zeros, zeros

    def update(self, world: World, memory: _Memory, step: Step, noise: Noise) -> _Memory:
        counts, sums, weights = memory.pending
        is_visit = barrier(entry(counts, step.state) == 0) if self.first_visit else True
        memory, step_size = self._visited(memory, step.state, noise.time, is_visit)
        is_new = (jnp.arange(len(counts), dtype=np.int32) == step.state) & is_visit
        counts, weights = jnp.where(is_new, counts + 1, counts), jnp.where(is_new, weights + 1, weights)
        target = step.target(world.discount, entry(memory.value, step.next_state))
        sums = sums + weights * barrier(jnp.where(step.is_last, target, step.reward))

        due = jnp.where(step.is_last, counts, 0)
        # So many returns move a value so many times as far, but never past their mean.
        share = jnp.minimum(due.astype(world.dtype) * step_size, 1)
        value = memory.value + share * (sums / jnp.maximum(counts, 1).astype(world.dtype) - memory.value)
        pending = (jnp.where(step.is_last, 0, part) for part in (counts, sums, weights * world.discount))
        return memory._replace(value=value, pending=tuple(pending))


class PredictionOptions(Options, total=False):
    """The keyword options of tabular prediction, beside those of `Options`.

    Attributes:
        action: [..., S] one action for each state, in place of `policy`.
        initial_value: one number or [..., S], the values to start from. By default 0.
    """

    action: ArrayLike
    initial_value: ArrayLike


def _prepared(
    source: Source, policy: Any, learning_rate: RateLike, options: PredictionOptions, *off_policy: Any
) -> tuple[World, tuple[Any, Any, Any]]:
    """The world, and the fields that every rule has."""
    world = as_world(source, options, PredictionOptions, is_tabular=True)
    initial = options.get("initial_value")
    return world, (
        as_policies(world, policy, options.get("action"), *off_policy),
        rate("learning_rate", learning_rate, world.dtype),
        None if initial is None else as_table("initial_value", initial, world, "S", allow_scalar=True),
    )


def td(
    key: ArrayLike,
    mdp: Source,
    policy: Any = None,
    steps: int | None = None,
    learning_rate: RateLike = DEFAULT_STEP_SIZE,
    **options: Unpack[PredictionOptions],
) -> PredictionRun:
    """Learns the values of a policy by TD(0). The batch axes of all arguments broadcast.

    >>> import bellman_jax as bj
    >>> bj.learn.td(0, bj.problems.corridor(discount=0.5), action=[1, 1, 1, 1], steps=999).value.round(2).tolist()
    [0.25, 0.5, 1.0, 0.0]

    Args:
        key: [...] JAX keys, or one integer seed.
        mdp: an `MDP`, an `Environment` or a `Log`.
        policy: [..., S, A] probabilities, or a function from a state to [A] of them. By default uniform
            over the allowed actions. A log is evaluated under the policy that made it.
        steps: how many steps to take. A log is replayed once by default.
        learning_rate: [...] constants, a schedule of the step, or `ByVisits`.
        options: see `PredictionOptions`.
    """
    world, fields = _prepared(mdp, policy, learning_rate, options)
    return interact(key, world, _Td(*fields), steps, options)


def n_step_td(
    key: ArrayLike,
    mdp: Source,
    policy: Any = None,
    steps: int | None = None,
    learning_rate: RateLike = DEFAULT_STEP_SIZE,
    *,
    n: int,
    **options: Unpack[PredictionOptions],
) -> PredictionRun:
    """As `td`, with `n` rewards before the bootstrap. A state is updated n - 1 steps after it is left."""
    world, fields = _prepared(mdp, policy, learning_rate, options)
    return interact(key, world, _NStepTd(*fields, size("n", n)), steps, options)


def td_lambda(
    key: ArrayLike,
    mdp: Source,
    policy: Any = None,
    steps: int | None = None,
    learning_rate: RateLike = DEFAULT_STEP_SIZE,
    *,
    trace_decay: ArrayLike,
    replacing: bool = False,
    **options: Unpack[PredictionOptions],
) -> PredictionRun:
    """As `td`, with eligibility traces that fade by `trace_decay`, the λ [...], and accumulate unless `replacing`."""
    world, fields = _prepared(mdp, policy, learning_rate, options)
    agent = _TdLambda(*fields, number("trace_decay", trace_decay, world.dtype, FRACTION), bool(replacing))
    return interact(key, world, agent, steps, options)


def monte_carlo(
    key: ArrayLike,
    mdp: Source,
    policy: Any = None,
    steps: int | None = None,
    learning_rate: RateLike = SAMPLE_MEAN,
    *,
    first_visit: bool = True,
    **options: Unpack[PredictionOptions],
) -> PredictionRun:
    """As `td`, from whole returns when an episode stops: by default their mean. Only a cut-off episode bootstraps."""
    world, fields = _prepared(mdp, policy, learning_rate, options)
    if not world.can_end and options.get("max_episode_steps") is None:
        raise ValueError("Monte Carlo learns when an episode stops, and this model's never do; pass max_episode_steps=")
    return interact(key, world, _MonteCarlo(*fields, bool(first_visit)), steps, options)


def off_policy_td(
    key: ArrayLike,
    mdp: Source,
    policy: Any = None,
    steps: int | None = None,
    learning_rate: RateLike = DEFAULT_STEP_SIZE,
    *,
    behavior: Any,
    cap: ArrayLike = None,
    trace_decay: ArrayLike = None,
    **options: Unpack[PredictionOptions],
) -> PredictionRun:
    """As `td`, while acting by `behavior`. Each error is weighted by `min(policy / behavior, cap)`.

    A cap lowers the variance and moves the fixed point, to the values of the policy in proportion to
    `min(policy, cap * behavior)`. With a `trace_decay` this is V-trace (Espeholt et al. 2018).
    """
    world, fields = _prepared(mdp, policy, learning_rate, options, behavior, cap)
    if trace_decay is None:
        return interact(key, world, _Td(*fields), steps, options)
    agent = _TdLambda(*fields, number("trace_decay", trace_decay, world.dtype, FRACTION), False)
    return interact(key, world, agent, steps, options)
