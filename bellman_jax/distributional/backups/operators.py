"""One application of each distributional Bellman operator, to build on."""

from typing import Any

import jax
import jax.numpy as jnp

from bellman_jax.core.derivatives import stand_in
from bellman_jax.core.inputs import ArrayLike, as_array, batch_axes, to_device
from bellman_jax.core.pytrees import Batch, array, pytree
from bellman_jax.core.reductions import row_sum
from bellman_jax.distributional.backups.backup import Backup
from bellman_jax.distributional.backups.categorical import CategoricalOperator
from bellman_jax.distributional.backups.quantile import QuantileOperator
from bellman_jax.distributional.projection import BAD_ATOMS, as_atoms, screened
from bellman_jax.distributional.statistics import normalized
from bellman_jax.learn.engine.execution import SEE_EXPLAIN, Explained, execute
from bellman_jax.models.mdp import MDP
from bellman_jax.models.member import Faults, Member, has_fault, is_distribution
from bellman_jax.operators.choice import Choice, check_batches, choose, describe_choice_fault
from bellman_jax.operators.rules import FixedAction, best_action


@pytree
class _Application(Explained):
    """A backup of probabilities on `atoms`, or without atoms, of quantiles."""

    mdp: MDP
    choice: Choice
    atoms: jax.Array | None = array(rank=1)
    by_state: jax.Array | None = array(rank=2, default=None)
    by_action: jax.Array | None = array(rank=3, default=None)

    @property
    def entries(self) -> int:
        """The work of one member, for the schedule."""
        return Batch(self.mdp).member_size() * self._table.shape[-1]

    @property
    def _table(self) -> Any:
        return self.by_action if self.by_state is None else self.by_state

    def explain(self) -> str:
        return str(describe_choice_fault(self.mdp, self.choice))

    def compute(self) -> tuple[jax.Array, Faults]:
        member, table, per_action = Member(self.mdp, differentiable=True), self._table, self.by_state is None
        rule = self.choice.rule(member)
        faults = {SEE_EXPLAIN: has_fault(member.faults | rule.faults)}
        is_read = member.at_terminals(False, member.allowed if per_action else jnp.ones(len(table), bool))
        place = "state {}, action {}" if per_action else "state {}"
        if self.atoms is None:
            faults[f"{place}: the quantiles must be finite"] = is_read & ~jnp.isfinite(table).all(-1)
        else:
            atoms, faults[BAD_ATOMS] = screened(self.atoms)
            faults[f"{place}: the probabilities must be at least 0 and sum to 1"] = is_read & ~is_distribution(table)
        table = jnp.where(is_read[..., None], stand_in(table, jnp.isfinite(table), 0.0), 0)
        table = table if self.atoms is None else normalized(table)

        if not rule.is_linear:
            mean = table.mean(-1) if self.atoms is None else row_sum(table * jnp.broadcast_to(atoms, table.shape))
            mean = member.sign * mean
            q = jnp.where(member.allowed, mean, -jnp.inf) if per_action else member.lookahead(mean)
            rule = FixedAction(member, best_action(q))
        backup = Backup(self.mdp, member, rule, per_action)
        flat = table.reshape(backup.count, -1)
        if self.atoms is None:
            return backup.with_forbidden(QuantileOperator(backup).select(flat).apply(flat)), faults
        return CategoricalOperator(backup, atoms)(flat).reshape(table.shape), faults


def _apply(mdp: MDP, name: str, given: ArrayLike, atoms: ArrayLike, per_action: bool, **rule: ArrayLike) -> jax.Array:
    choice, table = choose(mdp, **rule), as_array(name, given)
    mdp = mdp.with_events()
    sizes = {"S": mdp.num_states} | ({"A": mdp.num_actions} if per_action else {})
    if name == "quantiles":
        shapes = {name: batch_axes(name, table, **sizes, N_=max(1, *table.shape[-1:], 1))}
    else:
        atoms = as_atoms(atoms, mdp.dtype)
        shapes = {name: batch_axes(name, table, **sizes, M=atoms.shape[-1]), "atoms": atoms.shape[:-1]}
    check_batches(mdp, choice, **shapes)
    field = {"by_action" if per_action else "by_state": to_device(table, mdp.dtype)}
    return execute(_Application(mdp, choice, atoms, **field))


def categorical_bellman(
    mdp: MDP, probabilities: ArrayLike, atoms: ArrayLike, policy: ArrayLike = None, *, action: ArrayLike = None
) -> jax.Array:
    """One projected backup of `probabilities` [..., S, M] on `atoms` [M]. Mass outside the support is clipped.

    With neither `policy` nor `action`, each state takes the action with the best mean. That operator
    is no contraction. What stands in a terminal state is ignored.

    >>> import bellman_jax as bj
    >>> bj.distributional.categorical_bellman(bj.problems.two_states(), [[1, 0], [1, 0]], [0, 4]).tolist()
    [[0.75, 0.25], [0.5, 0.5]]
    """
    return _apply(mdp, "probabilities", probabilities, atoms, False, policy=policy, action=action)


def categorical_bellman_q(
    mdp: MDP, probabilities: ArrayLike, atoms: ArrayLike, policy: ArrayLike = None, *, action: ArrayLike = None
) -> jax.Array:
    """As `categorical_bellman`, for [..., S, A, M]. The policy chooses the next action. A forbidden pair holds 0."""
    return _apply(mdp, "probabilities", probabilities, atoms, True, policy=policy, action=action)


def quantile_bellman(
    mdp: MDP, quantiles: ArrayLike, policy: ArrayLike = None, *, action: ArrayLike = None
) -> jax.Array:
    """As `categorical_bellman`, for equally likely `quantiles` [..., S, N]."""
    return _apply(mdp, "quantiles", quantiles, None, False, policy=policy, action=action)


def quantile_bellman_q(
    mdp: MDP, quantiles: ArrayLike, policy: ArrayLike = None, *, action: ArrayLike = None
) -> jax.Array:
    """As `quantile_bellman`, for [..., S, A, N]. A forbidden pair holds -inf (+inf for costs)."""
    return _apply(mdp, "quantiles", quantiles, None, True, policy=policy, action=action)
