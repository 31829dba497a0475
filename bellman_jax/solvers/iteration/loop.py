"""The fixed-point loop: sweep, certify, stop or correct."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.loops import when, while_loop
from bellman_jax.solvers.iteration.certificate import Certificate, Certifier
from bellman_jax.solvers.iteration.equation import Equation
from bellman_jax.solvers.iteration.methods import EXACT_METHODS, Memory, correct, finish_exactly
from bellman_jax.solvers.iteration.safeguard import Guard, first_guard

# Roughly what an exact solve costs, in full sweeps.
_EXACT_SOLVE_SWEEPS = 128


class Status(enum.IntEnum):
    """Why a loop ended. From INVALID on, there is no estimate."""

    CONVERGED = 0
    RUNNING = 1
    OUT_OF_ITERATIONS = 2
    OUT_OF_PRECISION = 3
    UNPROVED = 4
    SEVERAL_GAINS = 5
    INVALID = 6
    UNDISCOUNTED = 7
    OVERFLOW = 8


class Iterate(NamedTuple):
    """Centred values `h`, the sweep of them, and what it proves. `play` is the rule's; a game has a `guard`."""

    h: jax.Array
    gains: jax.Array
    residual: jax.Array
    certificate: Certificate
    status: jax.Array
    iterations: jax.Array
    least_radius: jax.Array
    idle: jax.Array
    memory: Memory
    play: Any
    guard: Guard | None


def first_status(*cases: tuple[jax.Array, Status | jax.Array]) -> jax.Array:
    """The status of the first case that holds, or else RUNNING."""
    status = jnp.asarray(Status.RUNNING, np.int32)
    for holds, value in reversed(cases):
        status = jnp.where(holds, jnp.asarray(value, np.int32), status)
    return status


def default_max_iterations(complement: jax.Array) -> jax.Array:
    """Twice what value iteration can need to reach the rounding floor, and 1,000 more."""
    needed = (-np.log(np.finfo(complement.dtype).eps).item() - jnp.log(complement)) / complement
    return jnp.minimum(1000 + 2 * needed, 2**30).astype(np.int32)


def undiscounted_iterations(method: str, num_states: int) -> int:
    """The default limit where no discount says how many sweeps can be needed."""
    return min(4 * num_states + (1_000_000 if method == "value_iteration" else 2_000), 2**30)


def is_running(state: Iterate) -> jax.Array:
    """Whether the loop goes on."""
    return state.status == np.int32(Status.RUNNING)


class Loop:
    """The iteration of one equation by one method."""

    def __init__(self, certifier: Certifier, method: str, max_iterations: jax.Array | None) -> None:
        self._equation = equation = certifier.equation
        self._method, self._certify = method, certifier
        self._limit = default_max_iterations(equation.member.complement) if max_iterations is None else max_iterations
        # News needs up to S sweeps to cross the model, and value iteration 1/(1-γ) to show progress.
        self._patience: int | jax.Array = 100 + 2 * len(equation.reward)
        if method == "value_iteration":
            self._patience += jnp.minimum(1 / equation.member.complement, 2**30).astype(np.int32)

    def before(self, h: jax.Array, status: jax.Array) -> Iterate:
        """The state before the first sweep."""
        zero, count = jnp.zeros((), h.dtype), jnp.zeros((), np.int32)
        certificate = Certificate(*[zero] * len(Certificate._fields))
        gains = jnp.zeros_like(self._equation.reward)
        play = jax.tree.map(jnp.zeros_like, jax.eval_shape(self._equation.rule.play, gains))
        guard = None if self._method == "value_iteration" else first_guard(play, h.dtype)
        progress = (status, count, zero + jnp.inf, count, Memory.empty(h))
        return Iterate(h, gains, jnp.zeros_like(h), certificate, *progress, play, guard)

    def run(self, state: Iterate) -> Iterate:
        """The state in which the loop ends."""

        # XLA can compile a loop without library calls to one native function, so exact solves stay outside it.
        def sweeps(state: Iterate) -> Iterate:
            return while_loop(lambda state: is_running(state) & ~state.memory.is_due, self.sweep, state)

        if self._method not in EXACT_METHODS:
            return sweeps(state)
        return while_loop(is_running, lambda state: sweeps(self.finish(state)), state)

    def _guarded(self, guard: Guard | None, play: Any) -> Equation:
        return self._equation.given(play) if guard is None else guard.guarded(self._equation, play)

    def run_for(self, state: Iterate, sweeps: jax.Array) -> Iterate:
        """As `run`, but pauses before a sweep once it has done about as much work as so many full `sweeps`."""
        Carry = tuple[Iterate, jax.Array]

        def goes_on(carry: Carry) -> jax.Array:
            return is_running(carry[0]) & (carry[1] > 0)

        def sweep(carry: Carry) -> Carry:
            state = self.sweep(carry[0])
            of_chain = (state.memory.spent - carry[0].memory.spent) / self._equation.member.sweep_cost
            return state, carry[1] - jnp.maximum(of_chain, 1).astype(sweeps.dtype)

        def until_due(carry: Carry) -> Carry:
            return while_loop(lambda carry: goes_on(carry) & ~carry[0].memory.is_due, sweep, carry)

        def from_due(carry: Carry) -> Carry:
            state, left = carry
            return until_due((self.finish(state), jnp.where(state.memory.is_due, left - _EXACT_SOLVE_SWEEPS, left)))

        if self._method not in EXACT_METHODS:
            return until_due((state, sweeps))[0]
        return while_loop(lambda carry: goes_on(carry) | carry[0].memory.is_due, from_due, (state, sweeps))[0]

    def finish(self, state: Iterate) -> Iterate:
        """Completes the last correction by an exact solve, if that is due."""

        def exactly(carry: tuple[jax.Array, Memory], gains: jax.Array) -> tuple[jax.Array, Memory]:
            equation = self._guarded(state.guard, state.play)
            correction, memory = finish_exactly(equation, gains, state.certificate, carry[1], state.iterations)
            return self._equation.corrected(carry[0], correction), memory

        if self._method not in EXACT_METHODS:
            return state
        h, memory = when(state.memory.is_due, exactly, (state.h, state.memory), state.gains)
        return state._replace(h=h, memory=memory)

    def sweep(self, state: Iterate) -> Iterate:
        """One full sweep, and the correction that follows unless the loop ends."""
        equation = self._equation
        gains, play = equation.sweep(state.h)
        residual = equation.rule.given(play).value(gains)
        proof = self._certify.given(play)(state.h, gains, residual)
        iterations = state.iterations + 1

        # Only a residual that magnified rounding could explain counts as idle. Others may grow for a while.
        is_faint = proof.radius * equation.member.complement <= 4 * proof.noise
        is_idle = is_faint & (proof.radius >= state.least_radius)
        idle = jnp.where(is_idle, state.idle + 1, 0)
        is_at_floor = equation.member.discount * proof.radius <= proof.noise
        # Far from the solution, a discounted bound can overflow although the values will not.
        is_far = (equation.member.complement > 0) & ~is_at_floor & (proof.radius + proof.spread < jnp.inf)
        status = first_status(
            (~(proof.bound < jnp.inf) & ~is_far, Status.OVERFLOW),
            ((proof.bound <= proof.tol) & (proof.bound < jnp.inf), Status.CONVERGED),
            (is_at_floor & ((proof.floor >= proof.tol) | (idle > 8)), Status.OUT_OF_PRECISION),
            (idle > self._patience, Status.OUT_OF_PRECISION),
            (iterations >= self._limit, Status.OUT_OF_ITERATIONS),
        )

        rhs, aim, guard = residual - proof.center, proof, state.guard
        if guard is not None:
            swept = state._replace(gains=gains, residual=residual, certificate=proof, play=play)
            guard, rhs, aim = guard.after(equation, swept)
        equation = self._guarded(guard, play)

        def advance(carry: tuple[jax.Array, Memory], gains: jax.Array) -> tuple[jax.Array, Memory]:
            correction, memory = correct(self._method, equation, gains, rhs, aim, carry[1])
            return equation.corrected(carry[0], correction), memory

        h, memory = when(status == np.int32(Status.RUNNING), advance, (state.h, state.memory), gains)
        least_radius = jnp.where(is_idle, state.least_radius, proof.radius)
        return Iterate(h, gains, residual, proof, status, iterations, least_radius, idle, memory, play, guard)
