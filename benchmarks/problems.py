"""The models that are timed, made with NumPy. Member i is the same whatever the count."""

import dataclasses
from collections.abc import Callable

import numpy as np
import scipy.sparse

from bellman_jax.problems.grids import grid_moves


@dataclasses.dataclass(frozen=True)
class Problem:
    """A batch with one leading axis. A dense one has no `next_state`."""

    next_state: np.ndarray | None
    probability: np.ndarray
    reward: np.ndarray
    discount: float

    def __len__(self) -> int:
        return len(self.reward)

    def pair_matrix(self, member: int) -> scipy.sparse.csr_matrix:
        """One member's sparse [S * A, S] transitions."""
        assert self.next_state is not None
        states, actions, width = self.next_state.shape[1:]
        rows = np.repeat(np.arange(states * actions), width)
        entries = (self.probability[member].ravel(), (rows, self.next_state[member].ravel()))
        return scipy.sparse.csr_matrix(entries, shape=(states * actions, states))

    def table(self, member: int) -> np.ndarray:
        """One member's dense [S, A, S] transitions."""
        if self.next_state is None:
            return self.probability[member]
        return self.pair_matrix(member).toarray().reshape(*self.reward.shape[1:], -1)


def _stacked(count: int, member: Callable[[np.random.Generator], tuple[np.ndarray, ...]]) -> list[np.ndarray]:
    fields = [np.empty((count, *field.shape), field.dtype) for field in member(np.random.default_rng(0))]
    for index in range(count):
        for field, part in zip(fields, member(np.random.default_rng(index)), strict=True):
            field[index] = part
    return fields


def dense(count: int, states: int, actions: int, discount: float) -> Problem:
    """Flat Dirichlet rows and uniform rewards."""
    table, reward = _stacked(
        count, lambda rng: (rng.dirichlet(np.ones(states), (states, actions)), rng.random((states, actions)))
    )
    return Problem(None, table, reward, discount)


def garnet(count: int, states: int, actions: int, successors: int, discount: float) -> Problem:
    """Uniformly drawn successors with flat Dirichlet probabilities, and uniform rewards."""

    def member(rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        next_state = rng.integers(states, size=(states, actions, successors), dtype=np.int32)
        return next_state, rng.dirichlet(np.ones(successors), (states, actions)), rng.random((states, actions))

    return Problem(*_stacked(count, member), discount)


def ring(count: int, states: int, actions: int, discount: float) -> Problem:
    """Action a moves 2a + 1 or 2a + 3 states round a ring, so an even ring has period 2."""
    next_state = (np.arange(states)[:, None, None] + 2 * np.arange(actions)[:, None] + [1, 3]) % states

    def member(rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        return next_state.astype(np.int32), rng.dirichlet((1, 1), (states, actions)), rng.random((states, actions))

    return Problem(*_stacked(count, member), discount)


def queue(count: int, states: int, actions: int, discount: float) -> Problem:
    """A queue near its capacity, in which faster service costs more and each waiting customer costs a little."""
    length, speed = np.arange(states)[:, None], np.linspace(0.2, 0.5, actions)
    next_state = np.broadcast_to(np.clip(length[..., None] + [-1, 0, 1], 0, states - 1), (states, actions, 3))

    def member(rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        arrival = np.full(actions, rng.uniform(0.3, 0.45))
        probability = np.broadcast_to(np.stack([speed, 1 - speed - arrival, arrival], -1), next_state.shape)
        return next_state.astype(np.int32), probability, -length / states - rng.uniform(0.1, 1) * speed**2

    return Problem(*_stacked(count, member), discount)


def replacement(count: int, states: int, discount: float) -> Problem:
    """An engine whose upkeep grows with its mileage, until it is replaced."""
    mileage = np.stack([np.arange(states), np.zeros(states, int)], 1)
    next_state = np.minimum(mileage[..., None] + np.arange(3), states - 1).astype(np.int32)

    def member(rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        cost = 0.25 * mileage / states + [0, rng.uniform(8, 12)]
        return next_state, np.broadcast_to([0.35, 0.6, 0.05], next_state.shape), -cost

    return Problem(*_stacked(count, member), discount)


def savings(count: int, states: int, actions: int, discount: float) -> Problem:
    """A household picks its next wealth from `actions` levels, and has `states / actions` levels of sticky income."""
    incomes, wealth = states // actions, np.linspace(0, 20, actions)
    next_state = np.broadcast_to(
        np.arange(states, dtype=np.int32).reshape(actions, incomes), (states, actions, incomes)
    )
    change = np.tile(0.9 * np.eye(incomes) + 0.1 / incomes, (actions, 1))
    income = np.linspace(0.5, 1.5, incomes + 2)[1:-1]

    def member(rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        spent = (rng.uniform(1.02, 1.04) * wealth[:, None] + income).reshape(-1, 1) - wealth
        utility = np.log(spent, out=np.full_like(spent, -np.inf), where=spent > 0)
        return next_state, np.broadcast_to(change[:, None], next_state.shape), utility

    return Problem(*_stacked(count, member), discount)


def stock(count: int, states: int, actions: int, discount: float) -> Problem:
    """A shop with a fixed cost for each order, and geometric demand for up to 39 items."""
    held, order, demand = np.ogrid[:states, :actions, :40]
    next_state = np.minimum(np.maximum(held - demand, 0) + order, states - 1).astype(np.int32)

    def member(rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        weight = rng.uniform(0.8, 0.9) ** demand
        profit = (np.minimum(held, demand) * weight).sum(-1) / weight.sum()
        cost = 0.2 * order + 2 * (order > 0) + 0.005 * held
        return next_state, np.broadcast_to(weight / weight.sum(), next_state.shape), profit - cost[..., 0]

    return Problem(*_stacked(count, member), discount)


def maze(count: int, side: int, discount: float) -> Problem:
    """Slippery grids with uniform cell costs and a free absorbing corner. Each has its own copy of the table."""
    next_state, probability = grid_moves(np.zeros((side, side), bool), slip=0.2)
    next_state[-1] = side * side - 1

    def member(rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        cost = np.append(rng.random(side * side - 1), 0)
        return next_state.astype(np.int32), probability, -cost[:, None].repeat(4, axis=1)

    return Problem(*_stacked(count, member), discount)


@dataclasses.dataclass(frozen=True)
class Hendrix:
    """One of Hendrix's two-product cases, whatever the count."""

    count: int
    shelf_life: int
    max_orders: tuple[int, int]
