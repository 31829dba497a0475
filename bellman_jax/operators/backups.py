"""One application of a Bellman operator, over a batch (Sutton and Barto 2018, sections 3.5 and 3.6).

                       of state values         of action values
    optimality         bellman(mdp, v)         bellman_q(mdp, q)
    expectation        bellman(mdp, v, policy) bellman_q(mdp, q, policy)

All are compiled and differentiable. What an argument holds for a terminal state or a forbidden
action is ignored.
"""

import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.inputs import ArrayLike, as_array, float_dtype
from bellman_jax.core.pytrees import Batch, array, is_concrete, pytree, static
from bellman_jax.core.schedule import over_batch, vectorized
from bellman_jax.models.faults import first, member_prefix
from bellman_jax.models.mdp import MDP
from bellman_jax.models.member import Member, has_fault
from bellman_jax.operators.choice import Choice, as_field, check_batches, choose, describe_choice_fault
from bellman_jax.operators.rules import Rule, best_action

# Takes a rule and values to be maximised; gives the result in the model's own sign.
Operator = Callable[[Rule, jax.Array], jax.Array]


def q_values(mdp: MDP, value: ArrayLike) -> jax.Array:
    """The [..., S, A] values of acting once and then earning `value` [..., S].

    A forbidden action holds -inf (+inf for costs), and a terminal state 0.
    """
    return _apply(_q_values, mdp, value=value)


def bellman(mdp: MDP, value: ArrayLike, policy: ArrayLike = None, *, action: ArrayLike = None) -> jax.Array:
    """The backup of state values [..., S]: optimal, or expected under `policy` or `action`.

    >>> import bellman_jax as bj
    >>> bj.bellman(bj.problems.two_states(), [0, 0]).tolist()
    [1.0, 2.0]
    """
    return _apply(_bellman, mdp, value=value, policy=policy, action=action)


def bellman_q(mdp: MDP, q: ArrayLike, policy: ArrayLike = None, *, action: ArrayLike = None) -> jax.Array:
    """The backup of action values [..., S, A]: optimal, or expected under `policy` or `action`."""
    return _apply(_bellman_q, mdp, q=q, policy=policy, action=action)


def bellman_residual(mdp: MDP, value: ArrayLike, policy: ArrayLike = None, *, action: ArrayLike = None) -> jax.Array:
    """`bellman(mdp, value, ...) - value`, for each state. It is 0 at the fixed point."""
    return _apply(_residual, mdp, value=value, policy=policy, action=action)


def advantages(mdp: MDP, value: ArrayLike, policy: ArrayLike = None, *, action: ArrayLike = None) -> jax.Array:
    """`q_values(mdp, value)` less `bellman(mdp, value, ...)`: what each action gains over the best or given one."""
    return _apply(_advantages, mdp, value=value, policy=policy, action=action)


def greedy_action(mdp: MDP, value: ArrayLike) -> jax.Array:
    """The [..., S] best actions against `value`. A tie goes to the lowest index."""
    return _apply(_greedy_action, mdp, value=value)


def greedy_policy(mdp: MDP, value: ArrayLike) -> jax.Array:
    """`greedy_action` as one-hot probabilities [..., S, A]."""
    return _apply(_greedy_policy, mdp, value=value)


def _q_values(rule: Rule, value: jax.Array) -> jax.Array:
    return rule.member.at_terminals(0, rule.member.sign * rule.member.lookahead(value))


def _bellman(rule: Rule, value: jax.Array) -> jax.Array:
    return rule.member.at_terminals(0, rule.member.sign * rule.value(rule.member.lookahead(value)))


def _bellman_q(rule: Rule, q: jax.Array) -> jax.Array:
    chex.assert_equal_shape([q, rule.member.reward])
    return _q_values(rule, rule.value(jnp.where(rule.member.allowed, rule.member.at_terminals(0, q), -jnp.inf)))


def _residual(rule: Rule, value: jax.Array) -> jax.Array:
    return _bellman(rule, value) - rule.member.at_terminals(0, rule.member.sign * value)


def _advantages(rule: Rule, value: jax.Array) -> jax.Array:
    q = rule.member.lookahead(value)
    return rule.member.at_terminals(0, rule.member.sign * (q - rule.value(q)[:, None]))


def _greedy_action(rule: Rule, value: jax.Array) -> jax.Array:
    q = rule.member.lookahead(value)
    return jnp.where(jnp.isnan(rule.value(q)), -1, best_action(q))


def _greedy_policy(rule: Rule, value: jax.Array) -> jax.Array:
    return one_hot_policy(_greedy_action(rule, value), rule.member.reward.shape[1], value.dtype)


def one_hot_policy(action: jax.Array, num_actions: int, dtype: np.dtype) -> jax.Array:
    """The probabilities that take `action`, and NaN where it is -1."""
    return jnp.where(action[..., None] < 0, jnp.nan, jax.nn.one_hot(action, num_actions, dtype=dtype))


@pytree
class _Backup:
    operator: Operator = static()
    mdp: MDP
    choice: Choice
    value: jax.Array | None = array(rank=1, default=None)
    q: jax.Array | None = array(rank=2, default=None)


def _backup(job: _Backup, differentiable: bool = False) -> tuple[jax.Array, jax.Array]:
    """One member's result, and whether its input is invalid."""
    member = Member(job.mdp, differentiable=differentiable)
    rule = job.choice.rule(member)
    result = job.operator(rule, member.sign * jnp.asarray(job.q if job.value is None else job.value))
    invalid = has_fault(member.faults | rule.faults)
    return jnp.where(invalid, jnp.nan if result.dtype.kind == "f" else -1, result), invalid


@jax.custom_jvp
def _backups(job: _Backup) -> tuple[jax.Array, jax.Array]:
    return over_batch(_backup, job)


@_backups.defjvp
@jax.jit
def _backups_jvp(primals: tuple[_Backup], tangents: tuple[_Backup]) -> Any:
    return jax.jvp(functools.partial(vectorized, functools.partial(_backup, differentiable=True)), primals, tangents)


def _apply(operator: Operator, mdp: MDP, value: ArrayLike = None, q: ArrayLike = None, **rule: ArrayLike) -> jax.Array:
    name, axes, given = ("value", "S", value) if q is None else ("q", "SA", q)
    given = as_array(name, given)
    choice = choose(mdp, **rule)
    if (dtype := float_dtype(mdp.reward, given)) != mdp.dtype:
        mdp, choice = jax.tree.map(lambda leaf: leaf.astype(dtype) if leaf.dtype.kind == "f" else leaf, (mdp, choice))
    field = as_field(name, given, mdp, axes)
    check_batches(mdp, choice, **{name: field.shape[: -len(axes)]})
    job = _Backup(operator, mdp, choice, **{name: field})
    result, invalid = _backups(job)
    if is_concrete(invalid) and np.any(invalid):
        index = first(invalid)
        member = Batch(jax.lax.stop_gradient(job)).member(index)
        raise ValueError(member_prefix(index) + str(describe_choice_fault(member.mdp, member.choice)))
    return result
