"""Linear prediction from samples: semi-gradient, gradient and emphatic TD.

Sutton and Barto 2018, chapters 9, 11 and 12.
"""

from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp

from bellman_jax.core.inputs import ArrayLike
from bellman_jax.core.lookup import entry, total
from bellman_jax.core.pytrees import array, pytree
from bellman_jax.learn.agents.episodes import Options, Source, Step, as_world, interact
from bellman_jax.learn.agents.importance import Follower, Policies, as_policies
from bellman_jax.learn.agents.policies import as_table
from bellman_jax.learn.engine.noise import Noise
from bellman_jax.learn.engine.settings import FRACTION, NOT_NEGATIVE, Number, Rate, RateLike, number, rate
from bellman_jax.learn.linear.features import Features, as_features, as_weights
from bellman_jax.learn.runs import LinearRun
from bellman_jax.learn.sources.worlds import World
from bellman_jax.models.member import Faults

_DEFAULT_RATE = 0.01


class _Memory(NamedTuple):
    weights: jax.Array
    trace: jax.Array
    extra: Any  # The rule's own.


class Seen(NamedTuple):
    """A step as the linear rules see it. The next features are discounted, and 0 after an end."""

    features: jax.Array
    next_features: jax.Array
    ratio: jax.Array
    carried: jax.Array  # The discount, or 0 if a new episode follows.


def see(world: World, features: Features, policies: Policies, step: Step) -> Seen:
    """The step through its features and its importance ratio."""
    return Seen(
        features.of(world, step.state),
        world.discount * jnp.where(step.ended, 0, features.of(world, step.next_state)),
        policies.ratio(world, step.state, step.action),
        jnp.where(step.is_last, 0, world.discount),
    )


@pytree
class _SemiGradient(Follower):
    """Semi-gradient TD(λ), and what the other rules share with it."""

    features: Features
    learning_rate: Rate
    trace_decay: Number
    initial_weights: jax.Array | None = array(rank=1)

    def _first_extra(self, zeros: jax.Array) -> Any:
        return None

    def _direction(
        self, memory: _Memory, step: Step, seen: Seen, error: jax.Array, time: jax.Array
    ) -> tuple[jax.Array, jax.Array, Any]:
        """Where the weights move, this step's trace, and the next `extra`."""
        trace = seen.ratio * (memory.trace + seen.features)
        return error * trace, trace, None

    def begin(self, world: World, state: Any, noise: Noise) -> _Memory:
        zeros = jnp.zeros_like(self.features.of(world, state))
        if self.initial_weights is None:
            return _Memory(zeros, zeros, self._first_extra(zeros))
        if self.initial_weights.shape != zeros.shape:
            raise ValueError(f"initial_weights must have {len(zeros)} entries; got {len(self.initial_weights)}")
        return _Memory(world.sign * self.initial_weights, zeros, self._first_extra(zeros))

    def update(self, world: World, memory: _Memory, step: Step, noise: Noise) -> _Memory:
        seen = see(world, self.features, self.policies, step)
        error = step.reward + total((seen.next_features - seen.features) * memory.weights)
        direction, trace, extra = self._direction(memory, step, seen, error, noise.time)
        weights = memory.weights + self.learning_rate.at(noise.time) * direction
        return _Memory(weights, seen.carried * self.trace_decay.value * trace, extra)

    def answer(self, world: World, memory: _Memory) -> LinearRun:
        return self.features.answer(world, world.sign * memory.weights)

    def footprint(self, world: World) -> int:
        return 4 * (256 if self.features.table is None else self.features.table.shape[-1])

    def faults(self, world: World) -> Faults:
        faults = super().faults(world) | self.features.faults(world)
        if self.initial_weights is not None:
            faults["initial_weights must be finite"] = ~jnp.isfinite(self.initial_weights)
        return faults


@pytree
class _Gradient(_SemiGradient):
    """GTD(λ), which is TDC at λ = 0. Its extra weights estimate the expected error."""

    correction_rate: Rate

    def _first_extra(self, zeros: jax.Array) -> jax.Array:
        return zeros

    def _direction(
        self, memory: _Memory, step: Step, seen: Seen, error: jax.Array, time: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        direction, trace, _ = super()._direction(memory, step, seen, error, time)
        # A cut-off trace bootstraps in full, as if λ were 0 there.
        share = jnp.where(step.cut, 1, 1 - self.trace_decay.value)
        correction = share * total(trace * memory.extra) * seen.next_features
        residual = direction - total(seen.features * memory.extra) * seen.features
        return direction - correction, trace, memory.extra + self.correction_rate.at(time) * residual


@pytree
class _Emphatic(_SemiGradient):
    """Emphatic TD(λ) (Sutton, Mahmood and White 2016). Its extra is the follow-on trace that reaches the next step."""

    interest: jax.Array | None = array(rank=1)

    def _first_extra(self, zeros: jax.Array) -> jax.Array:
        return jnp.zeros((), zeros.dtype)

    def _direction(
        self, memory: _Memory, step: Step, seen: Seen, error: jax.Array, time: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        interest = 1 if self.interest is None else entry(self.interest, step.state)
        emphasis = interest + (1 - self.trace_decay.value) * memory.extra
        trace = seen.ratio * (memory.trace + emphasis * seen.features)
        return error * trace, trace, seen.carried * seen.ratio * (memory.extra + interest)

    def faults(self, world: World) -> Faults:
        if self.interest is None:
            return super().faults(world)
        is_valid = (self.interest >= 0) & (self.interest < jnp.inf)
        return super().faults(world) | {"state {}: interest must be finite and at least 0": ~is_valid}


class LinearOptions(Options, total=False):
    """The keyword options of linear prediction, beside those of `Options`.

    Attributes:
        action: [..., S] one action for each state, in place of `policy`.
        behavior: the policy that acts, if it is not the one that is evaluated.
        cap: [...] the largest importance ratio.
        trace_decay: [...] the λ of eligibility traces. By default 0.
        initial_weights: [..., D] the weights to start from. By default 0.
    """

    action: ArrayLike
    behavior: Any
    cap: ArrayLike
    trace_decay: ArrayLike
    initial_weights: ArrayLike


def _step_size(name: str, given: RateLike, world: World) -> Rate:
    return rate(name, given, world.dtype, NOT_NEGATIVE, has_visits=False)


def _prepared(
    source: Source, features: Any, policy: Any, learning_rate: RateLike, options: LinearOptions
) -> tuple[World, tuple[Any, Any, Any, Any, Any]]:
    """The world, and the fields that every rule has."""
    world = as_world(source, options, LinearOptions)
    features, initial = as_features(world, features), options.get("initial_weights")
    return world, (
        as_policies(world, policy, options.get("action"), options.get("behavior"), options.get("cap")),
        features,
        _step_size("learning_rate", learning_rate, world),
        number("trace_decay", options.get("trace_decay", 0.0), world.dtype, FRACTION),
        None if initial is None else as_weights("initial_weights", initial, features.table, world.dtype),
    )


def semi_gradient_td(
    key: ArrayLike,
    mdp: Source,
    features: Any,
    policy: Any = None,
    steps: int | None = None,
    learning_rate: RateLike = _DEFAULT_RATE,
    **options: Unpack[LinearOptions],
) -> LinearRun:
    """Learns values `features @ weights` by semi-gradient TD. Off-policy it can diverge: see `contraction_modulus`.

    `features` is [..., S, D], or a function from an observation to [D]. `learning_rate` is a constant or a
    schedule, and should be well below 1 over the features' squared length. The rest is as in `td`.
    """
    world, fields = _prepared(mdp, features, policy, learning_rate, options)
    return interact(key, world, _SemiGradient(*fields), steps, options)


def gradient_td(
    key: ArrayLike,
    mdp: Source,
    features: Any,
    policy: Any = None,
    steps: int | None = None,
    learning_rate: RateLike = _DEFAULT_RATE,
    *,
    correction_rate: RateLike = None,
    **options: Unpack[LinearOptions],
) -> LinearRun:
    """As `semi_gradient_td`, but descends the projected Bellman error, so it is stable off-policy (TDC).

    `correction_rate` is the step size of its second weights, by default the `learning_rate`.
    """
    world, fields = _prepared(mdp, features, policy, learning_rate, options)
    second = _step_size("correction_rate", learning_rate if correction_rate is None else correction_rate, world)
    return interact(key, world, _Gradient(*fields, second), steps, options)


def emphatic_td(
    key: ArrayLike,
    mdp: Source,
    features: Any,
    policy: Any = None,
    steps: int | None = None,
    learning_rate: RateLike = _DEFAULT_RATE,
    *,
    interest: ArrayLike = None,
    **options: Unpack[LinearOptions],
) -> LinearRun:
    """As `semi_gradient_td`, with states reweighted so that the expected update is stable off-policy.

    `interest` [..., S] says how much each state matters, by default 1. The weighting grows as far as
    1 / (1 - discount), and its variance can be infinite, so this needs a small `learning_rate`.
    """
    world, fields = _prepared(mdp, features, policy, learning_rate, options)
    if interest is not None:
        if world.num_states is None:
            raise TypeError("interest= needs numbered states")
        interest = as_table("interest", interest, world, "S")
    return interact(key, world, _Emphatic(*fields, interest), steps, options)
