"""A request for return distributions, and its answer for one batch member."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.derivatives import nan_where
from bellman_jax.core.pytrees import Batch, array, pytree, static
from bellman_jax.distributional.backups.backup import Backup
from bellman_jax.distributional.backups.categorical import CategoricalOperator
from bellman_jax.distributional.backups.covering import covering_atoms
from bellman_jax.distributional.backups.quantile import QuantileOperator
from bellman_jax.distributional.projection import screened
from bellman_jax.distributional.solutions import CategoricalSolution, QuantileSolution
from bellman_jax.distributional.solvers.fixed_point import Progress, iterate, with_derivative
from bellman_jax.distributional.solvers.krylov import MOST_INVERTED_STATES
from bellman_jax.distributional.solvers.methods import CategoricalMethod, QuantileMethod
from bellman_jax.distributional.statistics import normalized
from bellman_jax.models.member import Member
from bellman_jax.solvers.iteration.job import Job, input_status
from bellman_jax.solvers.iteration.loop import Status, first_status

# Clipping is real once it could move a mean by this share of the support's width.
_REAL_CLIPPING = 1e-5


@pytree
class Request:
    """The arguments of `categorical` and `quantile`. `size` counts the atoms or quantiles."""

    job: Job
    size: int = static()
    per_action: bool = static()
    atoms: jax.Array | None = array(rank=1, default=None)
    clip: bool = static(default=False)

    @property
    def entries(self) -> int:
        """The work of one member, for the schedule."""
        return Batch(self.job.mdp).member_size() * self.size

    @property
    def workspace(self) -> int:
        """Roughly the bytes that one member needs."""
        inverse = min(self.job.mdp.num_states, MOST_INVERTED_STATES) ** 2
        return self.job.mdp.dtype.itemsize * (8 * self.entries + 4 * inverse)

    def backup(self, differentiable: bool = False) -> tuple[Backup, jax.Array]:
        """One member's backup, and whether its input is invalid."""
        job = self.job
        member = Member(job.mdp, differentiable=differentiable)
        rule = job.choice.rule(member)
        is_invalid = input_status(job, rule, undiscounted=False) == np.int32(Status.INVALID)
        return Backup(job.mdp, member, rule, self.per_action), is_invalid

    def support(self, backup: Backup) -> tuple[jax.Array, jax.Array]:
        """One member's atoms, and whether they are invalid."""
        return screened(covering_atoms(backup, self.size) if self.atoms is None else self.atoms)


class Findings(NamedTuple):
    """What a message or a derivative needs, even where the solution is NaN. The first four are a solver's `Report`."""

    status: Any
    bound: Any
    tol: Any
    floor: Any
    lifetime: Any
    has_bad_atoms: Any = False
    real_clipping: Any = 0
    most_clipped: Any = 0


def _answer(request: Request, last: Progress, findings: Findings, **floats: jax.Array) -> tuple[Any, jax.Array]:
    """The fields of a solution, with NaN in its `floats` if it failed, and the findings as one array."""
    converged = (last.status == np.int32(Status.CONVERGED)) & (findings.real_clipping == 0)
    is_shown = converged if request.job.throw else last.status < np.int32(Status.INVALID)
    floats |= {"error_bound": last.bound, "tol": last.tol}
    fields: dict[str, Any] = {name: jnp.where(is_shown, field, jnp.nan) for name, field in floats.items()}
    fields |= {"converged": converged, "iterations": last.iterations, "minimize": request.job.mdp.minimize}
    return fields, jnp.stack([jnp.asarray(each).astype(last.bound.dtype) for each in findings])


def _iterated(
    request: Request, method: CategoricalMethod | QuantileMethod, is_invalid: jax.Array, has_bad_atoms: Any = False
) -> tuple[Progress, Findings]:
    status = first_status(
        (is_invalid, Status.INVALID),
        (method.lifetime == jnp.inf, Status.UNDISCOUNTED),
        (has_bad_atoms, Status.OVERFLOW),
    )
    last = iterate(method, status, request.job.tol, request.job.max_iterations)
    floor = method.lifetime * last.sweep.noise
    return last, Findings(last.status, last.bound, last.tol, floor, method.lifetime, has_bad_atoms)


def categorical_member(request: Request) -> tuple[CategoricalSolution, jax.Array]:
    """One member's solution and findings. Atoms that were given are left out."""
    backup, is_invalid = request.backup()
    atoms, has_bad_atoms = request.support(backup)
    method = CategoricalMethod(CategoricalOperator(backup, atoms))
    last, findings = _iterated(request, method, is_invalid, has_bad_atoms)
    projection, clipping, most_clipped = method.errors(last.sweep.table, last.bound)
    if request.atoms is not None and not request.clip:
        span = atoms[-1] - atoms[0]
        # Under a loose `tol`, so much may be left over from the first table.
        harmless = jnp.maximum(_REAL_CLIPPING * span, 0 if request.job.tol is None else 2 * jnp.sqrt(span) * last.tol)
        is_real = (last.status == np.int32(Status.CONVERGED)) & (clipping > harmless)
        findings = findings._replace(real_clipping=jnp.where(is_real, clipping, 0), most_clipped=most_clipped)
    floats = {"probabilities": last.sweep.table.reshape(*backup.shape, -1), "atoms": atoms}
    fields, packed = _answer(request, last, findings, **floats, projection_error=projection, clipping_error=clipping)
    fields |= {} if request.atoms is None else {"atoms": None}
    return CategoricalSolution(**fields, inner_axes=len(backup.shape)), packed


def quantile_member(request: Request) -> tuple[QuantileSolution, jax.Array]:
    """One member's solution and findings."""
    backup, is_invalid = request.backup()
    method = QuantileMethod(QuantileOperator(backup), request.size)
    last, findings = _iterated(request, method, is_invalid)
    floats = {
        "quantiles": backup.with_forbidden(last.sweep.table),
        "projection_error": method.projection_error(last.sweep),
    }
    fields, packed = _answer(request, last, findings, **floats)
    return QuantileSolution(**fields), packed


@pytree
class Solved:
    """A request that may be differentiated, with the flat `table`, chosen `atoms` and `findings` of its solution."""

    request: Request
    table: jax.Array = array(rank=1)
    atoms: jax.Array | None = array(rank=1)
    findings: jax.Array = array(rank=1)

    def prepared(self) -> tuple[Backup, jax.Array, jax.Array, jax.Array]:
        """The backup, a finite table, whether the member failed, and its lifetime."""
        backup, failed = self.request.backup(differentiable=True)[0], jnp.isnan(self.table[0])
        table = jnp.where(jnp.isfinite(self.table), self.table, 0).reshape(backup.count, -1)
        return backup, table, failed, jnp.where(failed, 1, Findings(*self.findings).lifetime)


@jax.custom_jvp
def _moving_as(value: jax.Array, formula: jax.Array) -> jax.Array:
    """`value`, with the derivative of a `formula` for it that is not run otherwise."""
    return value


_moving_as.defjvps(None, lambda tangent, *_: tangent)


def differentiable_categorical(solved: Solved) -> dict[str, jax.Array]:
    """The fields of one member's solution that have a derivative."""
    backup, table, failed, lifetime = solved.prepared()
    atoms = solved.request.support(backup)[0]
    operator = CategoricalOperator(backup, atoms)
    # Normalising takes the total mass, which does not contract, out of the Jacobian.
    table = with_derivative(lambda table: operator(normalized(table)), table, lifetime, failed)
    fields = {} if solved.atoms is None else {"atoms": nan_where(failed, _moving_as(solved.atoms, atoms))}
    return fields | {"probabilities": nan_where(failed, table.reshape(*backup.shape, -1))}


def differentiable_quantile(solved: Solved) -> dict[str, jax.Array]:
    """The fields of one member's solution that have a derivative."""
    backup, table, failed, lifetime = solved.prepared()
    table = with_derivative(QuantileOperator(backup).select(table).apply, table, lifetime, failed)
    return {"quantiles": nan_where(failed, backup.with_forbidden(table))}
