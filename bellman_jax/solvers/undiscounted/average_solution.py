"""What the average-reward solvers return."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from bellman_jax.core.pytrees import array, pytree, static
from bellman_jax.models.names import Named, Names
from bellman_jax.operators.rules import Rule, one_hot_policy
from bellman_jax.solvers.iteration.job import Job
from bellman_jax.solvers.iteration.loop import Iterate, Status
from bellman_jax.solvers.solution import kept
from bellman_jax.solvers.summary import summary


@pytree
class AverageSolution(Named):
    """Gains, relative values and actions: an immutable pytree, with the batch axes in front.

    Attributes:
        gain: [..., S] the long-run mean reward per step from each state.
        bias: [..., S] relative values, with `gain + bias = r + P·bias` under the policy. Only differences
            within a closed class mean anything. State 0 holds 0, unless episodes can end: then the end does.
        advantage: [..., S, A] `r + P·bias - gain - bias`. An action that is forbidden, or that lowers the
            gain, holds -inf (+inf for costs).
        action: [..., S] best actions.
        error_bound: [...] bounds on the error of every gain, rounding included.
        tol, converged, iterations: as in a `Solution`.
    """

    gain: jax.Array = array(rank=1)
    bias: jax.Array = array(rank=1)
    advantage: jax.Array = array(rank=2)
    action: jax.Array = array(rank=1)
    error_bound: jax.Array = array(rank=0)
    tol: jax.Array = array(rank=0)
    converged: jax.Array = array(rank=0)
    iterations: jax.Array = array(rank=0)
    mixed_policy: jax.Array | None = array(rank=2)
    names: Names | None = static(default=None)

    def __repr__(self) -> str:
        return summary(self, "gain")

    @property
    def policy(self) -> jax.Array:
        """The [..., S, A] probabilities that earn `gain`."""
        if self.mixed_policy is not None:
            return self.mixed_policy
        return one_hot_policy(self.action, kept(self.advantage).shape[-1], self.gain.dtype)


class AverageOutcome(NamedTuple):
    """A solution, its report, and whether one gain was found for all states."""

    solution: AverageSolution
    report: jax.Array
    has_one_gain: jax.Array


def read_off_average(
    job: Job,
    rule: Rule,
    last: Iterate,
    gain: jax.Array,
    report: jax.Array,
    has_one_gain: bool,
    ends: jax.Array | None = None,
) -> AverageOutcome:
    """One member's outcome, from its last sweep. `ends` overrides the member's own flag."""
    member, (status, bound, tol, _) = rule.member, report
    converged = status == float(Status.CONVERGED)
    is_shown = converged if job.throw else status < float(Status.INVALID)

    def shown(array: jax.Array) -> jax.Array:
        return jnp.where(is_shown, array, jnp.nan)

    bias = last.h - jnp.where(member.ends if ends is None else ends, 0, last.h[0])
    parts = (gain, bias, last.gains - last.residual[:, None])
    gain, bias, advantage = (shown(member.signed(part)) for part in parts)
    action, policy = (
        jnp.where(is_shown, rule.given(last.play).best(last.gains), -1),
        jax.tree.map(shown, rule.policy(last.gains)),
    )
    solution = AverageSolution(
        gain, bias, advantage, action, shown(bound), shown(tol), converged, last.iterations, policy
    )
    return AverageOutcome(solution, report, jnp.asarray(has_one_gain))
