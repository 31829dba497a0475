"""The arguments that choose an action rule, and what to say when they are invalid."""

import jax
import numpy as np

from bellman_jax.core.inputs import ArrayLike, as_array, as_indices, batch_axes, common_batch, to_device
from bellman_jax.core.pytrees import Batch, Shape, array, pytree
from bellman_jax.models.faults import describe_fault, describe_weights, first_fault
from bellman_jax.models.mdp import MDP
from bellman_jax.models.member import Faults, Member
from bellman_jax.operators.rules import FixedAction, FixedPolicy, Greedy, Rule


@pytree
class Choice:
    """How actions are chosen: by a given `policy`, a given `action`, or else greedily."""

    policy: jax.Array | None = array(rank=2, default=None)
    action: jax.Array | None = array(rank=1, default=None)

    def rule(self, member: Member) -> Rule:
        """The rule for one batch member."""
        if self.policy is not None:
            return FixedPolicy(member, self.policy)
        return Greedy(member) if self.action is None else FixedAction(member, self.action)


def as_field(name: str, given: ArrayLike, mdp: MDP, axes: str) -> jax.Array:
    """A float argument whose own axes are some of "SA", in the model's dtype."""
    field = as_array(name, given)
    batch_axes(name, field, **{axis: {"S": mdp.num_states, "A": mdp.num_actions}[axis] for axis in axes})
    return to_device(field, mdp.dtype)


def choose(mdp: MDP, policy: ArrayLike = None, action: ArrayLike = None) -> Choice:
    """The `Choice` that a user's arguments stand for."""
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
    return Choice(policy, action)


def check_batches(mdp: MDP, choice: Choice, **others: Shape) -> None:
    """Raises ValueError, with names, unless the batch axes of all arguments broadcast."""
    if (shape := Batch(choice).shape) or any(others.values()):
        common_batch({"the model": mdp.batch_shape, "the policy": shape, **others})


@jax.jit
def _faults(mdp: MDP, choice: Choice) -> Faults:
    return choice.rule(Member(mdp)).faults


def describe_choice_fault(mdp: MDP, choice: Choice) -> str | None:
    """What is wrong with an unbatched model or choice, if anything."""
    if (fault := describe_fault(mdp, {})) is not None:
        return fault
    match first_fault(_faults(mdp, choice), ("action", "forbidden action", "policy", "forbidden policy")):
        case "action", (state,):
            return (
                f"state {state}: the action is out of range; it must be a whole number from 0 to {mdp.num_actions - 1}"
            )
        case "forbidden action", (state,):
            return f"state {state}: action {np.asarray(choice.action)[state]} is forbidden there"
        case "policy", (state,):
            return f"state {state}: the policy {describe_weights(np.asarray(choice.policy)[state], 'action')}"
        case "forbidden policy", (state, action):
            return f"state {state}: the policy gives positive probability to action {action}, which is forbidden there"
    return None
