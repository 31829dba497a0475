"""How long a solve may take, and how many sweeps make a stage of it."""

from bellman_jax.core.processes import to_host
from bellman_jax.core.pytrees import Batch
from bellman_jax.core.split import has_split_states
from bellman_jax.models.functions.table import FunctionTable
from bellman_jax.models.mdp import MDP
from bellman_jax.models.tables import RaggedTable
from bellman_jax.solvers.iteration.job import Job
from bellman_jax.solvers.iteration.methods import EXACT_METHODS

# What a sweep costs beyond its entries is counted in entries too.
_ENTRIES_PER_SECOND = 1 << 29
_SWEEP_OVERHEAD, _SPLIT_SWEEP_OVERHEAD = 1 << 8, 1 << 20
# Exact solves keep a solve to about this many sweeps. Without them it can take this many for each 1/(1-γ).
_SWEEPS_WITH_EXACT_SOLVES = 1 << 9
_SWEEPS_PER_HORIZON = 20

_STAGE_SECONDS = 0.5
_MOST_SWEEPS = 1 << 23  # float32 counts them.
# Each stage reads the model anew, which costs about two sweeps. So slow sweeps get longer stages.
_LEAST_SWEEPS, _ENOUGH_SWEEPS, _LONG_STAGE_SECONDS = 4, 64, 10.0


def sweep_entries(mdp: MDP) -> int:
    """The outcomes that a sweep of one member reads."""
    table, (states, actions) = mdp.table, mdp.reward.shape[-2:]
    if isinstance(table, RaggedTable):
        return Batch(table).member_size() // 2
    if not isinstance(table, FunctionTable):
        return states * actions * table.width
    actions = table.dynamics.actions.size if table.is_outline else actions
    return states * actions * (max(table.dynamics.width, 1) if table.stored is None else table.stored.width)


def _has_exact_solves(job: Job) -> bool:
    """Whether a factorisation may end a slow solve. An operator has no matrix."""
    table = job.mdp.table
    return job.method in EXACT_METHODS and not (isinstance(table, FunctionTable) and table.has_whole_chains)


def sweeps_per_second(mdp: MDP) -> float:
    """A first guess at the speed of one member's sweeps."""
    overhead = _SPLIT_SWEEP_OVERHEAD if has_split_states(mdp.reward) else _SWEEP_OVERHEAD
    return _ENTRIES_PER_SECOND / (sweep_entries(mdp) + overhead)


def is_brief(job: Job) -> bool:
    """Whether each member of a concrete job will take about a second at most."""
    sweeps: float = _SWEEPS_WITH_EXACT_SOLVES
    if not _has_exact_solves(job):
        sweeps = _SWEEPS_PER_HORIZON / max(1 - float(to_host(job.mdp.discount).max()), 1e-9)
        if job.max_iterations is not None and job.method == "value_iteration":
            sweeps = min(sweeps, float(to_host(job.max_iterations).max()))
    return sweeps < sweeps_per_second(job.mdp)


def sweeps_at(speed: float, read_per_running: float = 1.0) -> float:
    """The length of a stage, at so many sweeps a second. Members that have ended are read anew too."""
    least = max(min(speed * _LONG_STAGE_SECONDS, _ENOUGH_SWEEPS * read_per_running), _LEAST_SWEEPS)
    return min(max(speed * _STAGE_SECONDS, least), _MOST_SWEEPS)
