"""Turns the report of a failed solve into an exception."""

from typing import Any

import jax
import numpy as np

from bellman_jax.core.processes import to_host
from bellman_jax.core.pytrees import Batch, is_concrete
from bellman_jax.models.faults import FLOAT64_ADVICE, first, member_prefix
from bellman_jax.operators.choice import describe_choice_fault
from bellman_jax.solvers.iteration.job import Job, Report
from bellman_jax.solvers.iteration.loop import Status

UNDISCOUNTED = (
    "the discount is 1, which needs `solve` or `evaluate` on a model that was built with a concrete discount of 1 "
    "for its whole batch; otherwise pass a discount below 1"
)


class ConvergenceError(RuntimeError):
    """A solver could not certify the tolerance."""


def raise_for_failure(job: Any, reports: jax.Array, iterations: jax.Array, describe: Any = None) -> None:
    """Raises for the first member that failed, unless the reports are being traced. `describe` names bad input."""
    if not is_concrete(reports):
        return
    rows = to_host(reports)
    status = rows[..., 0]
    if not np.count_nonzero(status):
        return
    hopeless = status >= Status.INVALID
    if not (job.throw or hopeless.any()):
        return
    failed = hopeless if hopeless.any() else status > 0
    index = first(failed)
    prefix, report = member_prefix(index), Report(*rows[index].tolist())
    suffix = f" ({failed.sum()} of {failed.size} members failed)" if failed.sum() > 1 else ""
    if report.status == Status.UNDISCOUNTED:
        raise ValueError(prefix + UNDISCOUNTED + suffix)
    if report.status == Status.INVALID:
        member = Batch(jax.lax.stop_gradient(job)).member(index)
        raise ValueError(prefix + (describe or _describe_input)(member) + suffix)
    raise ConvergenceError(prefix + _describe_failure(job, report, int(to_host(iterations)[index])) + suffix)


def _describe_input(job: Job) -> str:
    if (fault := describe_choice_fault(job.mdp, job.choice)) is not None:
        return fault
    if job.tol is not None and not job.tol >= 0:
        return f"tol must be at least 0; got {job.tol}"
    if job.max_iterations is not None and job.max_iterations < 1:
        return "max_iterations must be a whole number, at least 1"
    value = to_host(job.initial_value)
    ignored = False if job.mdp.terminal is None else to_host(job.mdp.terminal)
    (state,) = first(~(np.isfinite(value) | ignored))
    return f"initial_value must be finite; got {value[state]} for state {state}"


def _describe_failure(job: Job, report: Report, iterations: int) -> str:
    dtype = job.mdp.dtype
    is_single = dtype == np.float32
    if report.status == Status.OVERFLOW:
        return f"the values overflow {dtype}; scale the rewards down" + (f", or {FLOAT64_ADVICE}" if is_single else "")
    cure = FLOAT64_ADVICE if is_single else "lower the discount; float64 is the widest type"
    if report.status == Status.UNPROVED:
        if job.choice.temperature is not None:
            cure = f"mark absorbing states as terminal, where no entropy is earned, or {cure}"
        return f"no bound on the total reward holds: it is infinite, or episodes are too long for {dtype}; {cure}"
    if report.status == Status.SEVERAL_GAINS:
        return f"no one gain could be certified for all states: they may differ by {2 * report.bound:.3g}"
    reached = (
        f"did not converge: after {iterations} iterations the error bound is {report.bound:.3g}, "
        f"above tol = {report.tol:.3g}"
    )
    if report.status == Status.OUT_OF_ITERATIONS:
        other_method = "" if job.method == "auto" else ', use method="auto"'
        return f"{reached}. Raise max_iterations{other_method}, or pass throw=False for the estimate so far"
    return f"{reached}. Rounding in {dtype} alone allows an error of {report.floor:.3g}. Raise tol, or {cure}"
