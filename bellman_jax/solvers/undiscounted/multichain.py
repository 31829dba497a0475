"""Average reward where the gain differs between states."""

import jax.numpy as jnp
import numpy as np

from bellman_jax.core.reductions import magnitude, unit_roundoff
from bellman_jax.models.member import Member
from bellman_jax.solvers.iteration.certificate import SIZE_SHARE, USELESS_SHARE
from bellman_jax.solvers.iteration.loop import Status, first_status
from bellman_jax.solvers.undiscounted.average_solution import AverageOutcome, read_off_average
from bellman_jax.solvers.undiscounted.bracket import Collapsed, bracket
from bellman_jax.solvers.undiscounted.gains import GainCertifier, GainEquation, SetJob, gains_of_sets, settle


def with_several_gains(request: SetJob) -> AverageOutcome:
    """Finds each closed set's gain, then the best ways to the sets, then relative values among those ways."""
    job, sets = request.job, request.sets
    whole, own = Member(job.mdp), gains_of_sets(request)
    is_linear, in_set = job.choice.rule(whole).is_linear, sets.inside.any(1)
    roundoff = unit_roundoff(own.gain.dtype)
    running = jnp.where(request.needed, np.int32(Status.RUNNING), np.int32(Status.INVALID))

    # What a state adds to its own set's gain is a total reward, of which staying is a free cycle.
    reward = jnp.where(whole.allowed, jnp.where(sets.inside, 0, whole.expect(own.gain) - own.gain[:, None]), -jnp.inf)
    member = whole.changed(reward=reward, **{"terminal": in_set} if is_linear else {"stops": sets.inside})
    member.reward_error = None
    rule = job.choice.rule(member) if is_linear else Collapsed(member, sets.root)
    size = magnitude(own.gain)
    reward_error = (2 * whole.roundings + 8) * roundoff * size
    ways = bracket(rule, "auto", jnp.zeros_like(own.gain), None, running, jnp.zeros_like(size), reward_error)
    gain = own.gain + ways.value
    bound = ways.bound + own.bound.max() + 2 * roundoff * size

    keeps_gain = sets.inside | (ways.gains >= -4 * ways.noise)
    rule = job.choice.rule(
        whole.changed(reward=jnp.where(keeps_gain | is_linear, whole.reward - gain[:, None], -jnp.inf))
    )
    last = settle(GainCertifier(GainEquation(rule), slack=4 * bound), "auto", own.bias, None, running)
    # Where every gain is 0, the bound still counts underflow.
    useless = USELESS_SHARE * size + float(np.finfo(size.dtype).tiny) ** 0.5
    attainable = jnp.minimum(2.5 * ways.floor, useless) + 4 * own.noise
    tol = jnp.maximum(SIZE_SHARE * size, attainable) if job.tol is None else job.tol
    is_settled = last.status == np.int32(Status.CONVERGED)
    status = first_status((is_settled & (bound <= tol), Status.CONVERGED), (request.needed, Status.OUT_OF_PRECISION))
    report = jnp.stack([status.astype(bound.dtype), jnp.where(is_settled, bound, jnp.inf), tol, bound])
    last = last._replace(iterations=own.iterations + ways.iterations + last.iterations)
    return read_off_average(job, rule, last, gain, report, False, whole.ends)
