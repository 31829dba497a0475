"""The arguments that choose an action rule, and what to say when they are invalid."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.inputs import (
    AnyArray,
    ArrayLike,
    as_argument,
    as_array,
    as_indices,
    batch_axes,
    common_batch,
    to_device,
)
from bellman_jax.core.processes import to_host
from bellman_jax.core.pytrees import Batch, Shape, array, pytree
from bellman_jax.models.faults import describe_fault, describe_weights, first_fault
from bellman_jax.models.game import LONE_INFINITY
from bellman_jax.models.lean import NO_ROOM, LeanMDP
from bellman_jax.models.mdp import MDP
from bellman_jax.models.member import Faults, Member
from bellman_jax.operators.rules import FixedAction, FixedPolicy, Greedy, Rule
from bellman_jax.operators.search import Search
from bellman_jax.operators.soft import Regularized, Regularizer, Soft


@pytree
class Choice:
    """How actions are chosen: by a given `policy` or `action`, or else optimally. A `temperature` softens it."""

    policy: jax.Array | None = array(rank=2, default=None)
    action: jax.Array | None = array(rank=1, default=None)
    temperature: jax.Array | None = array(rank=0, default=None)
    prior: jax.Array | None = array(rank=2, default=None)

    @property
    def is_given(self) -> bool:
        """Whether a policy is evaluated, and not sought."""
        return self.policy is not None or self.action is not None

    def rule(self, member: Member) -> Rule:
        """The rule for one batch member."""
        rule: Rule = Greedy(member) if member.outline is None else Search(member, member.outline)
        if self.policy is not None:
            rule = FixedPolicy(member, self.policy)
        elif self.action is not None:
            rule = FixedAction(member, self.action)
        if self.temperature is None:
            return rule
        regularizer = Regularizer(member, self.temperature, self.prior)
        return Regularized(rule, regularizer) if rule.is_linear else Soft(member, regularizer)


def as_field(name: str, given: ArrayLike, mdp: MDP, axes: str) -> jax.Array:
    """A float argument whose own axes are some of "SA", in the model's dtype."""
    field = as_array(name, given)
    batch_axes(name, field, **{axis: {"S": mdp.num_states, "A": mdp.num_actions}[axis] for axis in axes})
    return as_argument(field, mdp.dtype)


def choose(
    mdp: MDP, policy: ArrayLike = None, action: ArrayLike = None, temperature: ArrayLike = None, prior: ArrayLike = None
) -> Choice:
    """The `Choice` that a user's arguments stand for."""
    if isinstance(mdp, LeanMDP):
        raise TypeError(f"this {NO_ROOM}")
    if not isinstance(mdp, MDP):
        raise TypeError(f"expected an MDP, such as MDP.dense(...) builds; got {type(mdp).__name__}")
    if policy is not None and action is not None:
        raise TypeError("pass either policy= (probabilities) or action= (indices), not both")
    if policy is not None:
        policy = as_array("policy", policy)
        if policy.shape[-2:] != mdp.reward.shape[-2:] and policy.shape[-1:] == (mdp.num_states,):
            raise ValueError(
                f"policy must have shape [..., S, A] with S = {mdp.num_states}, A = {mdp.num_actions}; "
                f"got {policy.shape}. Pass one action for each state as action="
            )
        policy = as_field("policy", policy, mdp, "SA")
    if action is not None:
        action = as_array("action", action)
        batch_axes("action", action, S=mdp.num_states)
        action = to_device(as_indices(action, mdp.num_actions), np.int32)
    if temperature is not None:
        temperature = as_field("temperature", temperature, mdp, "")
    if prior is not None:
        if temperature is None:
            raise TypeError("prior= needs temperature=, the price of each nat of divergence from it")
        prior = as_field("prior", without_underflow(as_array("prior", prior), mdp.dtype), mdp, "SA")
    return Choice(policy, action, temperature, prior)


def without_underflow(prior: AnyArray, dtype: np.dtype) -> AnyArray:
    """A prior of 0 would forbid an action that a low temperature still takes. The bound counts this change."""
    xp: Any = jnp if isinstance(prior, jax.Array) else np
    tiny = float(np.finfo(dtype).tiny)
    return xp.where((prior > 0) & (prior < tiny), tiny, prior) if xp is np or prior.dtype != dtype else prior


def check_batches(mdp: MDP, choice: Choice, **others: Shape) -> None:
    """Raises ValueError, with names, unless the batch axes of all arguments broadcast."""
    given = {name: leaf for name, leaf in vars(choice).items() if isinstance(leaf, AnyArray)}
    shapes = dict(zip(given, Batch(choice).leaf_shapes, strict=True)) | others if given else others
    if any(shapes.values()):
        common_batch({"the model": mdp.batch_shape, **shapes})


@jax.jit
def _faults(mdp: MDP, choice: Choice) -> Faults:
    return choice.rule(Member(mdp)).faults


def describe_choice_fault(mdp: MDP, choice: Choice) -> str | None:
    """What is wrong with an unbatched model or choice, if anything."""
    if (fault := describe_fault(mdp, {})) is not None:
        return fault
    order = ("action", "forbidden action", "policy", "forbidden policy", "temperature", "prior", "outside prior")
    match first_fault(_faults(mdp, choice), (*order, "lone infinity")):
        case "lone infinity", (state, action):
            return f"state {state}, action {action}: {LONE_INFINITY}"
        case "action", (state,):
            return (
                f"state {state}: the action is out of range; it must be a whole number from 0 to {mdp.num_actions - 1}"
            )
        case "forbidden action", (state,):
            return f"state {state}: action {to_host(choice.action)[state]} is forbidden there"
        case "policy", (state,):
            return f"state {state}: the policy {describe_weights(to_host(choice.policy)[state], 'action')}"
        case "forbidden policy", (state, action):
            return f"state {state}: the policy gives positive probability to action {action}, which is forbidden there"
        case "temperature", _:
            return f"temperature must be positive and finite, or None for the hard problem; got {choice.temperature}"
        case "prior", (state,):
            weights = np.where(to_host(Member(mdp).allowed)[state], to_host(choice.prior)[state], 0)
            return f"state {state}: over the allowed actions, the prior {describe_weights(weights, 'action')}"
        case "outside prior", (state, action):
            return f"state {state}: the policy takes action {action}, whose prior is 0, at an infinite cost"
    return None
