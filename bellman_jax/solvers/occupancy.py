"""Where a policy spends its time, and what it earns from the start. All of it is differentiable."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.derivatives import nan_where, stand_in
from bellman_jax.core.inputs import ArrayLike
from bellman_jax.core.pytrees import Batch, is_concrete
from bellman_jax.core.reductions import unit_roundoff
from bellman_jax.core.schedule import over_batch
from bellman_jax.models.faults import FLOAT64_ADVICE, first, member_prefix
from bellman_jax.models.lean import LeanMDP
from bellman_jax.models.mdp import MDP
from bellman_jax.models.member import Member, has_fault
from bellman_jax.models.names import keeps_names
from bellman_jax.operators.choice import Choice, check_batches, choose, describe_choice_fault
from bellman_jax.solvers.discounted import evaluate
from bellman_jax.solvers.failures import UNDISCOUNTED, ConvergenceError
from bellman_jax.solvers.implicit import Point, response

_MOST_STEPS = 16
# A step must shrink the change by this much, or the next one looks further ahead.
_ENOUGH_SHRINKING = 0.03


def expected_return(mdp: MDP, policy: ArrayLike = None, **options: Any) -> jax.Array:
    """The [...] mean of a policy's values over `mdp.start`. Its gradient is the exact policy gradient.

    The other arguments are those of `evaluate`.

    >>> import bellman_jax as bj
    >>> round(float(bj.expected_return(bj.problems.two_states(), action=[0, 0])), 3)
    9.5
    """
    return _mean_from_start(mdp, evaluate(mdp, policy, **options).value)


@jax.jit
def _mean_from_start(mdp: MDP, value: jax.Array) -> jax.Array:
    terms = jnp.broadcast_to(mdp.start, value.shape) * stand_in(value, ~jnp.isnan(value), 0.0)
    return nan_where(jnp.isnan(value).any(-1), terms.sum(-1))


@keeps_names
def occupancy(mdp: MDP, policy: ArrayLike = None, *, action: ArrayLike = None) -> jax.Array:
    """The [..., S, A] expected discounted number of times that a policy takes each action, from `mdp.start`.

    Weighted by the rewards, it sums to `expected_return`. Where no episode ends it sums to 1/(1-γ).
    A terminal state holds 0.

    >>> import bellman_jax as bj
    >>> bj.occupancy(bj.problems.two_states(), action=[0, 0]).round(3).tolist()
    [[9.5, 0.0], [0.5, 0.0]]
    """
    return _checked(_occupancy, mdp, policy, action, is_discounted=True)


@keeps_names
def stationary_distribution(mdp: MDP | LeanMDP, policy: ArrayLike = None, *, action: ArrayLike = None) -> jax.Array:
    """The [..., S] long-run share of steps that a policy takes from each state. The discount is ignored.

    The chain begins at `mdp.start`, and begins there again whenever an episode ends. It may be periodic.
    If it has several closed classes, each counts by its chance of being reached. A terminal state holds 0.

    >>> import bellman_jax as bj
    >>> bj.stationary_distribution(bj.problems.two_states(), [[0.25, 0.75], [0.25, 0.75]]).round(3).tolist()
    [0.25, 0.75]
    """
    if isinstance(mdp, LeanMDP) and action is not None:
        mdp, action = mdp.following(action), np.zeros(mdp.num_states, np.int32)
    return _checked(_stationary, mdp, policy, action, is_discounted=False)


def _checked(
    function: Callable[[MDP, Choice], jax.Array], mdp: Any, policy: ArrayLike, action: ArrayLike, is_discounted: bool
) -> jax.Array:
    if policy is None and action is None:
        raise TypeError("pass policy= (probabilities) or action= (indices)")
    choice = choose(mdp, policy, action)
    check_batches(mdp, choice)
    result = function(mdp, choice)
    if is_concrete(seen := lax.stop_gradient(result)) and (failed := np.isnan(np.asarray(seen))).any():
        batch = Batch(lax.stop_gradient((mdp, choice)))
        index = first(failed)[: len(batch.shape)]
        member, its_choice = batch.member(index)
        if (fault := describe_choice_fault(member, its_choice)) is not None:
            raise ValueError(member_prefix(index) + fault)
        if is_discounted and Member(member).complement == 0:
            raise ValueError(
                member_prefix(index)
                + ("at a discount of 1 the policy must end its episodes" if mdp.undiscounted else UNDISCOUNTED)
            )
        cure = f"; {FLOAT64_ADVICE}" if mdp.dtype == np.float32 else ""
        raise ConvergenceError(f"{member_prefix(index)}the chain mixes too slowly to be resolved in {mdp.dtype}{cure}")
    return result


def _is_invalid(job: tuple[MDP, Choice]) -> jax.Array:
    member = Member(job[0])
    return has_fault(member.faults | job[1].rule(member).faults)


def _has_no_occupancy(job: tuple[MDP, Choice]) -> jax.Array:
    member = Member(job[0])
    return _is_invalid(job) | ((member.complement == 0) & ~(member.ends & job[0].undiscounted))


def _visits(mdp: MDP, choice: Choice, failed: jax.Array, mass: jax.Array) -> jax.Array:
    """The occupancy that begins with `mass` [..., S]: the transpose of the map from rewards to values."""
    by_state, by_action = jnp.zeros_like(mass), jnp.zeros((*mass.shape, mdp.num_actions), mass.dtype)
    point = Point(mdp, choice, by_state, by_state[..., 0], by_state, by_action, failed, jnp.int32(4))
    (visits,) = jax.linear_transpose(lambda reward: response(point, (by_state, reward))["value"], by_action)(mass)
    visits = -visits if mdp.minimize else visits
    if mdp.terminal is not None:
        visits = jnp.where(jnp.broadcast_to(mdp.terminal[..., None], visits.shape), 0, visits)
    return stand_in(visits, ~(visits < 0), 0.0)


def _start(mdp: MDP, failed: jax.Array) -> jax.Array:
    """`mdp.start` for each member, and 0 for one that `failed`."""
    if mdp.given_start is not None:
        is_valid = jnp.isfinite(mdp.start).all(-1, keepdims=True)
        mdp = dataclasses.replace(mdp, given_start=stand_in(mdp.given_start, is_valid, 1.0))
    return stand_in(jnp.broadcast_to(mdp.start, (*failed.shape, mdp.num_states)), ~failed[..., None], 0.0)


@jax.jit
def _occupancy(mdp: MDP, choice: Choice) -> jax.Array:
    failed = over_batch(_has_no_occupancy, lax.stop_gradient((mdp, choice)))
    return nan_where(failed[..., None, None], _visits(mdp, choice, failed, _start(mdp, failed)))


class _Search(NamedTuple):
    """`mass` [2, ..., S] holds the answer so far, and a probe that began at random."""

    mass: jax.Array
    complement: jax.Array
    change: jax.Array
    is_done: jax.Array


@jax.jit
def _stationary(mdp: MDP, choice: Choice) -> jax.Array:
    """Repeats `μ ← (1-γ)·μ·(I - γP)⁻¹` with γ near 1, whose limit is the long-run mean for every kind of chain.

    A derivative settles only as fast as an arbitrary distribution does, so the probe decides when to stop.
    """
    failed = over_batch(_is_invalid, lax.stop_gradient((mdp, choice)))
    start, dtype = _start(mdp, failed), mdp.dtype
    roundoff = unit_roundoff(dtype)
    first_complement, shrink, least = (1e-6, 1e-2, 1e-14) if dtype == np.float64 else (1e-2, 1 / 8, 1e-5)
    restarts = mdp.terminal is not None or mdp.table.has_done

    def step(state: _Search) -> _Search:
        discount = 1 - state.complement
        ahead = dataclasses.replace(mdp, discount=discount, discount_residual=(1 - discount) - state.complement)
        is_done = state.is_done[None, ..., None]
        sources = jnp.concatenate([state.mass, start[None]]) if restarts else state.mass
        visits = _visits(ahead, choice, failed, jnp.where(is_done, 0, sources)).sum(-1)
        visits *= state.complement[None, ..., None]
        mass = visits[:2]
        if restarts:  # Whatever has ended begins again, as often as it takes.
            mass += (1 - mass.sum(-1, keepdims=True)) * _normalized(visits[2:])
        mass = jnp.where(is_done, state.mass, _normalized(mass))
        change = lax.stop_gradient(jnp.abs(mass - state.mass).sum(-1).max(0))
        is_slow = change > _ENOUGH_SHRINKING * state.change
        complement = jnp.where(is_slow, jnp.maximum(shrink * state.complement, least), state.complement)
        # The change times 1 - γ is the residual μP - μ.
        is_met = change <= jnp.minimum(32 * roundoff / state.complement, roundoff**0.4)
        return _Search(mass, complement, change, state.is_done | is_met)

    def step_if_needed(state: _Search, _: None) -> tuple[_Search, None]:
        # A while loop would have no reverse derivative.
        return lax.cond(state.is_done.all(), lambda state: state, step, state), None

    probe = lax.stop_gradient(_normalized(jax.random.exponential(jax.random.key(0), (mdp.num_states,), dtype) ** 8))
    mass = jnp.stack([start, jnp.broadcast_to(probe, start.shape)])
    state = _Search(
        mass, jnp.full(failed.shape, first_complement, dtype), jnp.full(failed.shape, jnp.inf, dtype), failed
    )
    state = lax.scan(step_if_needed, state, length=_MOST_STEPS)[0]
    return nan_where((failed | ~state.is_done)[..., None], state.mass[0])


def _normalized(mass: jax.Array) -> jax.Array:
    total = mass.sum(-1, keepdims=True)
    return mass / jnp.where(total == 0, 1, total)
