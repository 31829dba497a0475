"""Applies an operator that is written for one member to a user's batch: checked, compiled and differentiable."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from bellman_jax.core.derivatives import moving, nan_where, push
from bellman_jax.core.inputs import ArrayLike, as_array, float_dtype
from bellman_jax.core.processes import to_host
from bellman_jax.core.pytrees import Batch, array, is_concrete, pytree, static
from bellman_jax.core.schedule import over_batch, vectorized
from bellman_jax.models.faults import first, member_prefix
from bellman_jax.models.mdp import MDP
from bellman_jax.models.member import Member, has_fault
from bellman_jax.models.remembered import with_known_mass
from bellman_jax.operators.choice import Choice, as_field, check_batches, choose, describe_choice_fault
from bellman_jax.operators.rules import Rule

# Takes a rule and values to be maximised; gives the result in the model's own sign.
Operator = Callable[[Rule, jax.Array], jax.Array]


@pytree
class _Application:
    operator: Operator = static()
    mdp: MDP
    choice: Choice
    by_state: jax.Array | None = array(rank=1, default=None)
    by_action: jax.Array | None = array(rank=2, default=None)


def _apply_to_member(job: _Application, differentiable: bool = False) -> tuple[jax.Array, jax.Array]:
    """One member's result, and whether its input is invalid."""
    member = Member(job.mdp, differentiable=differentiable)
    rule = job.choice.rule(member)
    result = job.operator(rule, member.sign * jnp.asarray(job.by_action if job.by_state is None else job.by_state))
    invalid = has_fault(member.faults | rule.faults)
    return nan_where(invalid, result) if result.dtype.kind == "f" else jnp.where(invalid, -1, result), invalid


@jax.custom_jvp
def _apply_to_batch(job: _Application) -> tuple[jax.Array, jax.Array]:
    return over_batch(_apply_to_member, job)


@jax.jit
def _pushed(job: _Application, tangents: _Application) -> Any:
    return push(functools.partial(vectorized, functools.partial(_apply_to_member, differentiable=True)), job, tangents)


_apply_to_batch.defjvp(lambda primals, tangents: _pushed(*primals, *moving(tangents)), symbolic_zeros=True)


def apply(operator: Operator, mdp: MDP, name: str, given: ArrayLike, axes: str = "S", **rule: ArrayLike) -> jax.Array:
    """`operator` of the argument `name`, whose own axes are "S" or "SA". `rule` goes to `choose`."""
    given = as_array(name, given)
    if isinstance(mdp, MDP) and (dtype := float_dtype(mdp.reward, given)) != mdp.dtype:
        mdp = jax.tree.map(lambda leaf: leaf.astype(dtype) if leaf.dtype.kind == "f" else leaf, mdp)
    choice = choose(mdp, **rule)
    field = as_field(name, given, mdp, axes)
    check_batches(mdp, choice, **{name: field.shape[: -len(axes)]})
    job = _Application(operator, with_known_mass(mdp), choice, **{"by_state" if axes == "S" else "by_action": field})
    result, invalid = over_batch(_apply_to_member, job) if is_concrete(job) else _apply_to_batch(job)
    if is_concrete(invalid) and to_host(invalid).any():
        index = first(invalid)
        member = Batch(jax.lax.stop_gradient(job)).member(index)
        raise ValueError(member_prefix(index) + str(describe_choice_fault(member.mdp, member.choice)))
    return result
