"""The loop that takes either operator to its fixed point, and the derivative of that point."""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bellman_jax.core.loops import when, while_loop
from bellman_jax.core.reductions import magnitude, unit_roundoff
from bellman_jax.solvers.iteration.certificate import SIZE_SHARE, USELESS_SHARE
from bellman_jax.solvers.iteration.loop import Status, default_max_iterations, first_status

# The bound on rounding is for the worst case. By default the loop goes on this far below it, while that helps.
_SHARE_OF_NOISE = 1 / 64


class Sweep(NamedTuple):
    """A `table`, its backup `image`, and the distance between them.

    `noise` bounds the rounding in that `residual`. `size` is the scale of distances. `memo` is the method's own.
    """

    table: jax.Array
    image: jax.Array
    residual: jax.Array
    noise: jax.Array
    size: jax.Array
    memo: Any = None


class Method(abc.ABC):
    """How one operator is iterated. A table lies within `lifetime` times its residual of the fixed point."""

    lifetime: jax.Array
    # So many leaps in a row may fail to halve the residual before the loop goes back to walking.
    tries: int

    @abc.abstractmethod
    def first_table(self) -> jax.Array:
        """Where to start."""

    @abc.abstractmethod
    def sweep(self, table: jax.Array) -> Sweep:
        """One backup, measured."""

    @abc.abstractmethod
    def walk(self, sweep: Sweep, most: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A table that is sure to be nearer, and how many more backups it took, which is at `most` so many."""

    @abc.abstractmethod
    def leap(self, sweep: Sweep, goal: jax.Array, memory: Any) -> tuple[jax.Array, Any]:
        """A table that may be much nearer, or not at all, and the memory. `goal` is the residual to aim at."""

    @abc.abstractmethod
    def blank_memory(self) -> Any:
        """What leaps remember before the first."""


class _Plan(NamedTuple):
    """When to leap: after `wait` more walks. `misses` leaps have failed to halve the residual `mark`."""

    wait: jax.Array
    patience: jax.Array
    misses: jax.Array
    mark: jax.Array

    def after(self, residual: jax.Array, tries: jax.Array) -> "_Plan":
        is_miss = (self.wait == 0) & ~(residual < self.mark / 2)
        misses = jnp.where(is_miss, self.misses + 1, 0)
        gives_up = misses >= tries
        patience = jnp.where(gives_up, self.patience + self.patience // 2 + tries, self.patience)
        wait = jnp.where(gives_up, patience, jnp.maximum(self.wait - 1, 0))
        return _Plan(wait, patience, jnp.where(gives_up, 0, misses), jnp.where(is_miss, self.mark, residual))


class Progress(NamedTuple):
    """The best `sweep` so far and what it proves, and the `latest`, from which the next step starts."""

    sweep: Sweep
    status: jax.Array
    bound: jax.Array
    tol: jax.Array
    goal: jax.Array
    iterations: jax.Array
    latest: Sweep
    plan: _Plan
    memory: Any


def _either(condition: jax.Array, chosen: Sweep, other: Sweep) -> Sweep:
    return jax.tree.map(functools.partial(jnp.where, condition), chosen, other)


def iterate(method: Method, status: jax.Array, tol: jax.Array | None, max_iterations: jax.Array | None) -> Progress:
    """Leaps to the fixed point. Where leaps fail, ever longer walks from the best table make sure of progress."""
    table = method.first_table()
    lifetime = method.lifetime * (1 + 16 * unit_roundoff(table.dtype))
    limit = default_max_iterations(1 / lifetime) if max_iterations is None else max_iterations

    def step(old: Progress) -> Progress:
        is_leap, most = old.plan.wait == 0, limit - old.iterations - 1
        is_walk = ~is_leap & (old.iterations > 0)
        table, walked = when(is_walk, lambda _, last: method.walk(last, most), (old.latest.table, 0 * most), old.latest)
        table, memory = when(
            is_leap, lambda at, last: method.leap(last, old.goal, at[1]), (table, old.memory), old.latest
        )
        new = method.sweep(table)
        is_better = new.residual < old.sweep.residual
        best = _either(is_better | ~is_leap, new, old.sweep)
        is_faint = best.residual <= best.noise
        plan = old.plan.after(new.residual, jnp.where(is_faint, 1, np.int32(method.tries)))

        floor = lifetime * best.noise
        bound, iterations = lifetime * best.residual + floor, old.iterations + walked + 1
        aim = SIZE_SHARE * best.size if tol is None else tol
        wanted = jnp.maximum(aim, jnp.minimum(2 * floor, USELESS_SHARE * best.size)) if tol is None else tol
        goal = jnp.maximum((aim - floor) / lifetime, _SHARE_OF_NOISE * best.noise)
        is_stalled, is_spent = is_walk & is_faint & ~is_better, iterations >= limit
        is_at_floor = is_stalled | (best.residual <= _SHARE_OF_NOISE * best.noise)
        status = first_status(
            (~(bound < jnp.inf), Status.OVERFLOW),
            ((bound <= wanted) & ((bound <= aim) | is_at_floor | is_spent), Status.CONVERGED),
            (is_stalled | (is_at_floor & (floor >= wanted)), Status.OUT_OF_PRECISION),
            (is_spent, Status.OUT_OF_ITERATIONS),
        )
        latest = _either((plan.wait == 0) & (new.residual < jnp.inf), new, best)
        return Progress(best, status, bound, wanted, goal, iterations, latest, plan, memory)

    zero, count = jnp.zeros((), table.dtype), jnp.int32(0)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(method.sweep, table))._replace(table=table)
    start = Progress(
        blank, status, zero, zero, zero, count, blank, _Plan(count + 2, count, count, zero), method.blank_memory()
    )
    return while_loop(lambda progress: progress.status == np.int32(Status.RUNNING), step, start)


def with_derivative(
    operator: Callable[[jax.Array], jax.Array], table: jax.Array, lifetime: jax.Array, failed: jax.Array
) -> jax.Array:
    """`table`, a fixed point of `operator`, with its derivative by all that the operator closes over.

    The operator's Jacobian must contract as fast as `lifetime` says.
    """
    share = jnp.maximum(SIZE_SHARE / lifetime, unit_roundoff(table.dtype)) / 8
    limit = jnp.where(failed, 0, default_max_iterations(1 / lifetime))

    def by_series(system: Callable[[jax.Array], jax.Array], rhs: jax.Array) -> jax.Array:
        def is_large(state: tuple[jax.Array, ...]) -> jax.Array:
            return magnitude(state[1]) > share * magnitude(state[0])

        def add_term(state: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array, jax.Array]:
            total, term, count = state
            term = term - system(term)
            return total + term, term, count + 1

        last = while_loop(lambda state: is_large(state) & (state[2] < limit), add_term, (rhs, rhs, jnp.int32(0)))
        return jnp.where(is_large(last), jnp.nan, last[0])

    def solve(system: Callable[[jax.Array], jax.Array], rhs: jax.Array) -> jax.Array:
        return lax.custom_linear_solve(system, rhs, by_series, by_series)

    return lax.custom_root(lambda table: table - operator(table), table, lambda _, table: table, solve)
