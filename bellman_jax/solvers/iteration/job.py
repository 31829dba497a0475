"""A request to solve, and its answer for one batch member."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.inputs import ArrayLike, as_argument, as_array
from bellman_jax.core.pytrees import array, is_concrete, pytree, static
from bellman_jax.models.mdp import MDP
from bellman_jax.models.member import Member, has_fault
from bellman_jax.models.remembered import with_known_mass, without_zeros
from bellman_jax.models.shared import SharedTable
from bellman_jax.models.tables import DenseTable
from bellman_jax.operators.choice import Choice, as_field, check_batches
from bellman_jax.operators.rules import Rule
from bellman_jax.solvers.iteration.certificate import Certifier
from bellman_jax.solvers.iteration.equation import Equation
from bellman_jax.solvers.iteration.loop import Iterate, Loop, Status, first_status
from bellman_jax.solvers.iteration.methods import METHODS
from bellman_jax.solvers.linear.exact import DENSE_LU_STATES
from bellman_jax.solvers.solution import Solution

_SHARING_LANES = 32


@pytree
class Job:
    """The arguments of `solve` and `evaluate`."""

    mdp: MDP
    choice: Choice
    tol: jax.Array | None = array(rank=0)
    initial_value: jax.Array | None = array(rank=1)
    max_iterations: jax.Array | None = array(rank=0)
    method: str = static()
    throw: bool = static()

    @property
    def workspace(self) -> int:
        """Roughly the bytes that one member needs while it is being solved."""
        return workspace(self.mdp)

    @property
    def lanes(self) -> int:
        """How many members a CPU takes side by side."""
        return _SHARING_LANES if isinstance(self.mdp.table, SharedTable) else 1

    def lightened(self) -> "Job":
        """The job with its table in the form that is quickest to sweep. A checkpoint knows only the given one."""
        mdp = without_zeros(self.mdp)
        mdp = mdp if mdp.undiscounted else with_known_mass(mdp)
        return self if mdp is self.mdp else dataclasses.replace(self, mdp=mdp)

    def together(self) -> "Job":
        """The job in the form that suits its whole batch."""
        # Without a discount, the steps around the loop take members in turn.
        table = None if self.mdp.undiscounted else SharedTable.if_shared(self.mdp.table, self)
        return self if table is None else dataclasses.replace(self, mdp=dataclasses.replace(self.mdp, table=table))


def workspace(mdp: MDP) -> int:
    """Roughly the bytes that a solver needs for one member."""
    states, actions = mdp.num_states, mdp.num_actions
    has_matrix = isinstance(mdp.table, DenseTable) or states <= DENSE_LU_STATES
    return mdp.dtype.itemsize * states * ((3 + actions // 4) * states * has_matrix + 16 * actions + 32)


class Outcome(NamedTuple):
    """A solution and its report. Its values, before any change of sign, are `centered + rate/(1-γ)`."""

    solution: Solution
    report: jax.Array
    centered: jax.Array
    rate: jax.Array
    play: Any = None


class Report(NamedTuple):
    """What an error message needs, even where the solution is NaN. It travels as one array."""

    status: float
    bound: float
    tol: float
    floor: float


def make_job(
    mdp: MDP,
    choice: Choice,
    tol: ArrayLike,
    method: str,
    initial_value: ArrayLike,
    max_iterations: ArrayLike,
    throw: bool,
) -> Job:
    """The job that a user's arguments stand for."""
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(map(repr, METHODS))}; got {method!r}")
    shapes = {}
    if tol is not None:
        tol = as_tol(tol, mdp.dtype)
        shapes["tol"] = tol.shape
    if initial_value is not None:
        initial_value = as_field("initial_value", initial_value, mdp, "S")
        shapes["initial_value"] = initial_value.shape[:-1]
    if max_iterations is not None:
        limit = as_array("max_iterations", max_iterations)
        max_iterations = as_argument(np.clip(limit, 0, 2.0**30) if is_concrete(limit) else limit, np.int32)
        shapes["max_iterations"] = max_iterations.shape
    check_batches(mdp, choice, **shapes)
    return Job(mdp, choice, tol, initial_value, max_iterations, method, bool(throw)).together()


def as_tol(tol: ArrayLike, dtype: np.dtype) -> jax.Array:
    """A tolerance in the model's dtype."""
    tol = as_array("tol", tol)
    return as_argument(
        np.minimum(tol, float(np.finfo(dtype).max), dtype=float) if isinstance(tol, np.ndarray) else tol, dtype
    )


def input_status(job: Job, rule: Rule, undiscounted: bool, ignored: jax.Array | bool = False) -> jax.Array:
    """RUNNING, or the fault of one member's input, for a solver that needs a discount or none.

    `ignored` flags more states [S] than the terminal ones whose initial value does not matter.
    """
    member = rule.member
    faults = member.faults | rule.faults
    if job.tol is not None:
        faults["tol"] = ~(job.tol >= 0)
    if job.max_iterations is not None:
        faults["max_iterations"] = job.max_iterations < 1
    if job.initial_value is not None:
        faults["initial_value"] = ~(jnp.isfinite(member.at_terminals(0, job.initial_value)) | ignored)
    return first_status(
        (has_fault(faults), Status.INVALID), ((member.complement == 0) != undiscounted, Status.UNDISCOUNTED)
    )


def first_values(job: Job, equation: Equation) -> jax.Array:
    """The centred values that the first sweep starts from."""
    if job.initial_value is not None:
        return equation.warm_start(job.initial_value)
    if equation.rule.is_linear or job.method == "value_iteration":
        return equation.rule.estimate(equation.reward)  # The first iterate from 0, which needs no sweep.
    return equation.lower_start()


def begin(job: Job) -> tuple[Equation, Loop, Iterate]:
    """One member's discounted equation, its loop, and the state before the first sweep."""
    equation = Equation(job.choice.rule(Member(job.mdp)))
    loop = Loop(Certifier(equation, job.tol), job.method, job.max_iterations)
    return equation, loop, loop.before(first_values(job, equation), input_status(job, equation.rule, False))


def read_off(equation: Equation, h: jax.Array, last: Iterate, throw: bool) -> Solution:
    """The solution that the sweep of `h` certifies."""
    member, proof = equation.member, last.certificate
    converged = last.status == np.int32(Status.CONVERGED)
    is_shown = converged if throw else last.status < np.int32(Status.INVALID)

    def shown(array: jax.Array) -> jax.Array:
        return jnp.where(is_shown, array, jnp.nan)

    rule = equation.rule.given(last.play)
    policy, log_policy = jax.tree.map(shown, (rule.policy(last.gains), rule.log_policy(last.gains)))
    return Solution(
        value=shown(member.signed((h + last.residual) + proof.offset)),
        advantage=shown(member.signed(rule.marked(last.gains - last.residual[:, None]))),
        action=jnp.where(is_shown, rule.best(last.gains), -1),
        error_bound=shown(proof.bound),
        tol=shown(proof.tol),
        converged=converged,
        iterations=last.iterations,
        mixed_policy=policy,
        mixed_log_policy=log_policy,
    )


def report(last: Iterate) -> jax.Array:
    """A `Report` as an array."""
    proof = last.certificate
    return jnp.stack([last.status.astype(proof.bound.dtype), proof.bound, proof.tol, proof.floor])


def solve_member_for_derivative(job: Job) -> Outcome:
    """One member's outcome."""
    equation, loop, state = begin(job)
    last = loop.run(state)
    solution = read_off(equation, last.h, last, job.throw)
    centered, rate = last.h + last.residual, last.certificate.offset * equation.member.complement
    failed = jnp.isnan(solution.error_bound)
    at = jax.tree.map(lambda leaf: jnp.where(failed, jnp.zeros_like(leaf), leaf), (centered, rate, last.play))
    return Outcome(solution, report(last), *at)


def solve_member(job: Job) -> tuple[Solution, jax.Array]:
    """One member's solution and report."""
    return solve_member_for_derivative(job)[:2]
