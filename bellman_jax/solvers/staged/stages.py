"""Runs a long solve as a series of short compiled stages, between which Python can stop, report and save."""

import dataclasses
import functools
import math
import os
import time
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.background import interruptibly
from bellman_jax.core.inputs import ArrayLike
from bellman_jax.core.processes import from_first_process, spans_processes, to_host
from bellman_jax.core.pytrees import Batch, array, is_concrete, pytree, static
from bellman_jax.core.schedule import can_run_now, over_batch
from bellman_jax.solvers.iteration.equation import Equation
from bellman_jax.solvers.iteration.job import Job
from bellman_jax.solvers.iteration.loop import Iterate, Loop, Status, is_running
from bellman_jax.solvers.staged.checkpoints import Checkpoints
from bellman_jax.solvers.staged.pacing import is_brief, sweep_entries, sweeps_at, sweeps_per_second
from bellman_jax.solvers.staged.progress import Bar

Result = TypeVar("Result")
Folder = str | os.PathLike[str] | None
Begin = Callable[[Job], tuple[Equation, Loop, Iterate]]
End = Callable[[Job, Equation, Iterate], Any]
# A stage has at most this many times the sweeps of the last.
_GROWTH = 8


@pytree
class _Bookmark:
    """What a loop needs to go on, by rank. Zeros stand for the start."""

    scalars: tuple[jax.Array, ...] = array(rank=0)
    vectors: tuple[jax.Array, ...] = array(rank=1)


_KEPT = ("iterations", "least_radius", "idle", "h", "memory", "guard")


def _kept(state: Iterate) -> tuple[list[jax.Array], Any]:
    return jax.tree.flatten([getattr(state, name) for name in _KEPT])


def _bookmark(state: Iterate) -> _Bookmark:
    """A loop that has ended is marked before its last sweep, which then gives the same results again."""
    has_ended = ~is_running(state)
    state = state._replace(
        iterations=jnp.maximum(state.iterations - has_ended.astype(np.int32), 0),
        least_radius=jnp.where(has_ended & (state.idle == 0), jnp.inf, state.least_radius),
        idle=jnp.maximum(state.idle - has_ended.astype(np.int32), 0),
    )
    return _Bookmark(*(tuple(leaf for leaf in _kept(state)[0] if leaf.ndim == rank) for rank in (0, 1)))


def _resumed(start: Iterate, bookmark: _Bookmark) -> Iterate:
    (leaves, structure), by_rank = _kept(start), (iter(bookmark.scalars), iter(bookmark.vectors))
    is_fresh = bookmark.scalars[0] == 0
    fields = structure.unflatten([jnp.where(is_fresh, leaf, next(by_rank[leaf.ndim])) for leaf in leaves])
    return start._replace(**dict(zip(_KEPT, fields, strict=True)))


@pytree
class _Stage:
    """A job to go on with, for about as much work as so many full `sweeps`."""

    job: Job
    begin: Begin = static()
    end: End = static()
    bookmark: _Bookmark | None = None
    sweeps: Any = array(rank=0, default=None)

    @property
    def workspace(self) -> int:
        return self.job.workspace

    @property
    def lanes(self) -> int:
        return self.job.lanes

    @property
    def entries(self) -> int:
        return max(sweep_entries(self.job.mdp), Batch(self.job).member_size())


def _blank(stage: _Stage) -> _Bookmark:
    return jax.tree.map(jnp.zeros_like, _bookmark(stage.begin(stage.job)[2]))


def _advance(stage: _Stage) -> tuple[Any, _Bookmark, jax.Array]:
    """One member's result if it has ended, its bookmark, and its status, bound, tolerance and iterations."""
    assert stage.bookmark is not None
    equation, loop, start = stage.begin(stage.job)
    last = loop.run_for(_resumed(start, stage.bookmark), stage.sweeps)
    parts = (last.status, last.certificate.bound, last.certificate.tol, last.iterations)
    glance = jnp.stack([part.astype(last.h.dtype) for part in parts])
    return stage.end(stage.job, equation, last), _bookmark(last), glance


def refuse_if_traced(job: Job, progress: bool | None, checkpoint: Folder) -> None:
    """Only a solve that runs now can report and save."""
    if (progress or checkpoint is not None) and not (is_concrete(job) and can_run_now()):
        raise ValueError(
            f"{'progress' if checkpoint is None else 'checkpoint'}= needs a solve that is called directly, not under "
            "jit, vmap or grad. Solve directly first, and pass its values as initial_value= to the transformed call"
        )


class StagedSolve:
    """The stages of one concrete call of a solver. A second `run` goes on from where the first one ended."""

    def __init__(self, job: Job, progress: bool | None, checkpoint: Folder) -> None:
        self._is_shared = spans_processes(job)
        self._is_watched = bool(progress) or checkpoint is not None
        self._bar = Bar(False if self._is_shared and jax.process_index() else progress)
        self._checkpoints = None if checkpoint is None else Checkpoints(checkpoint, job)
        self._bookmark: _Bookmark | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def wait_for(self, compute: Callable[[], Result]) -> Result:
        """`compute()`, in one piece. It gives a solution, or an outcome that holds one."""
        if not can_run_now():
            return compute()
        result = interruptibly(compute, self._bar.draw)
        solution: Any = getattr(result, "solution", result)
        self._show(solution.error_bound, solution.tol, solution.iterations)
        return result

    def run(self, whole: Callable[[Job], Result], begin: Begin, end: End, job: Job) -> Result:
        """`whole` of each member, which is to `begin`, to run the loop and to `end`."""
        if not (self._is_watched or self._bookmark) and (is_brief(job) or not can_run_now()):
            return over_batch(whole, job)
        stage = _Stage(job, begin, end)
        if self._bookmark is None:
            self._bookmark = over_batch(_blank, stage)
            if self._checkpoints is not None:
                self._bookmark = self._checkpoints.restore(self._bookmark)
        speed = sweeps_per_second(job.mdp) / math.prod(Batch(job).shape)
        sweeps = 1.0 if self._is_watched else sweeps_at(speed)
        while True:
            started = time.monotonic()
            stage = dataclasses.replace(stage, bookmark=self._bookmark, sweeps=np.asarray(sweeps, np.float32))
            result, bookmark, glance = interruptibly(functools.partial(over_batch, _advance, stage), self._bar.draw)
            speed = sweeps / (time.monotonic() - started + 1e-6)
            self._bookmark = jax.tree.map(_laid_like, bookmark, self._bookmark)
            status, *proof = to_host(glance).T
            self._show(*proof)
            has_ended = not (running := np.count_nonzero(status == Status.RUNNING))
            sweeps = min(sweeps_at(speed, status.size / max(running, 1)), _GROWTH * sweeps)
            is_due = self._checkpoints is not None and (has_ended or self._checkpoints.is_due)
            if self._is_shared:  # Their clocks differ.
                sweeps, is_due = from_first_process(np.array([sweeps, is_due], np.float32)).tolist()
            if (status == Status.INVALID).any():
                return result
            if is_due and self._checkpoints is not None:
                self._checkpoints.save(self._bookmark)
            if has_ended:
                return result
            del result  # Or two would be in memory at once.

    def _show(self, bound: ArrayLike, tol: ArrayLike, iterations: ArrayLike) -> None:
        """Shows the member that is furthest from its tolerance."""
        bound, tol = np.ravel(bound).astype(float), np.ravel(tol).astype(float)
        with np.errstate(all="ignore"):
            worst = np.nan_to_num(bound / tol).argmax()
        self._bar.record(bound[worst], tol[worst], int(np.max(iterations)))


def _laid_like(array: jax.Array, like: jax.Array) -> jax.Array:
    """Another layout over devices would make the next stage compile again."""
    return array if array.sharding == like.sharding else jax.device_put(array, like.sharding)
