"""Rewards that lead to a known policy: shaped ones, and those that a soft policy implies."""

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.derivatives import safe_log
from bellman_jax.core.inputs import ArrayLike, as_array, batch_axes, common_batch, float_dtype, to_device
from bellman_jax.core.pytrees import is_concrete
from bellman_jax.models.faults import first, member_prefix
from bellman_jax.models.mdp import MDP
from bellman_jax.models.member import is_distribution
from bellman_jax.operators.apply import apply
from bellman_jax.operators.rules import Rule
from bellman_jax.operators.soft import is_prior


def shape_rewards(mdp: MDP, potential: ArrayLike) -> MDP:
    """The model with `γ·E[potential(next state)] - potential(state)` added to each reward or cost.

    Every policy's values fall by `potential` [..., S], so advantages and optimal policies stay as they
    were. The potential counts as 0 in a terminal state and after `done`.

    >>> import bellman_jax as bj
    >>> bj.solve(bj.shape_rewards(bj.problems.two_states(), [10, 5])).value.round(3).tolist()
    [8.0, 15.0]
    """
    change = apply(_shaped, mdp, "potential", potential)
    return mdp.replace(reward=jnp.broadcast_to(mdp.reward, change.shape).astype(change.dtype) + change)


def _shaped(rule: Rule, potential: jax.Array) -> jax.Array:
    member = rule.member
    potential = member.at_terminals(0, potential)
    return member.sign * (member.discount * member.expect(potential) - potential[:, None])


def implied_reward(
    policy: ArrayLike = None, temperature: ArrayLike = 1.0, prior: ArrayLike = None, *, log_policy: ArrayLike = None
) -> jax.Array:
    """`τ·log(policy / prior)`: the [..., S, A] reward whose soft solution is `policy`, with every value 0.

    This holds under any transitions and discount, and every other such reward is a shaping of this one.
    It is the identity behind direct preference optimisation. Negate the result for costs.

    An action that the policy never takes gets -inf, which forbids it. As in `solve`, the prior is
    normalised over the other actions. Pass `log_policy` in place of a `policy` that underflows.

    >>> import bellman_jax as bj
    >>> reward = bj.implied_reward([[0.25, 0.75], [0.5, 0.5]], 0.1)
    >>> bj.solve(bj.problems.two_states().replace(reward=reward), temperature=0.1).policy.round(3).tolist()
    [[0.25, 0.75], [0.5, 0.5]]
    """
    if (policy is None) == (log_policy is None):
        raise TypeError("pass either policy= or log_policy=")
    name, given = ("policy", policy) if log_policy is None else ("log_policy", log_policy)
    arrays = {name: as_array(name, given), "temperature": as_array("temperature", temperature)}
    if arrays[name].ndim < 2 or arrays[name].size == 0:
        raise ValueError(f"{name} must have shape [..., S, A]; got {arrays[name].shape}")
    if prior is not None:
        arrays["prior"] = as_array("prior", prior)
    pairs = dict(zip("SA", arrays[name].shape[-2:], strict=True))
    common_batch(
        {key: batch_axes(key, part, **({} if key == "temperature" else pairs)) for key, part in arrays.items()}
    )
    dtype = float_dtype(arrays[name], arrays.get("prior"))
    fields = {key: to_device(part, dtype) for key, part in arrays.items()}
    reward, faults = _implied(fields)
    if is_concrete(faults):
        for message, where in faults.items():
            if np.any(where):
                *member, state = first(where)
                raise ValueError(f"{member_prefix(tuple(member))}state {state}: {message}")
    return reward


@jax.jit
def _implied(fields: dict[str, jax.Array]) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The reward, and where [..., S] each message applies."""
    fields = fields | {"temperature": fields["temperature"][..., None, None]}
    fields = dict(zip(fields, jnp.broadcast_arrays(*fields.values()), strict=True))
    temperature = fields["temperature"]
    logs = fields["log_policy"] if "log_policy" in fields else safe_log(fields["policy"])
    is_taken = logs > -jnp.inf
    faults = {
        "the policy's probabilities must not be negative, and must sum to 1": ~is_distribution(jnp.exp(logs)),
        "the temperature must be positive and finite": ~((temperature > 0) & (temperature < jnp.inf))[..., 0],
    }
    ratio = jax.nn.log_softmax(logs)
    if "prior" in fields:
        prior = jnp.where(is_taken, fields["prior"], 1)
        total = jnp.where(is_taken, prior, 0).sum(-1, keepdims=True)
        is_row = (prior > 0).all(-1) & is_prior(fields["prior"], is_taken)
        faults["the prior must sum to 1, and be positive wherever the policy is"] = ~is_row
        ratio -= safe_log(prior) - safe_log(total)
    reward = jnp.where(is_taken, temperature * jnp.where(is_taken, ratio, 0), -jnp.inf)
    return jnp.where(jnp.stack(list(faults.values())).any(0)[..., None], jnp.nan, reward), faults
