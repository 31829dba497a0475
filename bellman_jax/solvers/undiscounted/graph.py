"""Which moves are possible, and what follows from that alone. This runs on the host, with SciPy.

A graph may hold many members side by side. Its states are numbered through, and pair `s·A + a` is
action a of state s. Every `keep` is a flag for each pair.
"""

import functools
from typing import Any

import numpy as np


class Graph:
    """`moves` is a CSR array [pairs, states] of positive probabilities. `ends` flags pairs that may end an episode."""

    def __init__(self, moves: Any, ends: np.ndarray) -> None:
        self.moves, self.ends = moves, ends
        self.num_states = moves.shape[1]
        self.num_actions = len(ends) // self.num_states

    def has(self, keep: np.ndarray) -> np.ndarray:
        """The states with a kept pair."""
        return self.by_state(keep).any(1)

    def by_state(self, pairs: np.ndarray) -> np.ndarray:
        """An array over pairs as [states, actions]."""
        return pairs.reshape(self.num_states, self.num_actions)

    def spread(self, states: np.ndarray) -> np.ndarray:
        """An array over states, repeated for each of their pairs."""
        return np.repeat(states, self.num_actions)

    def may_enter(self, states: np.ndarray) -> np.ndarray:
        """The pairs that may lead to one of `states`."""
        return self.moves @ states.astype(self.moves.dtype) > 0

    def reaching(self, keep: np.ndarray, goal: np.ndarray) -> np.ndarray:
        """The states from which kept pairs can lead to `goal`, itself included."""
        import scipy.sparse

        if goal.all() or not goal.any():
            return goal.copy()
        back, size = self._between_states(keep).T.tocsr(), self.num_states + 1
        indices = np.append(back.indices, np.flatnonzero(goal).astype(back.indices.dtype))
        from_goal = scipy.sparse.csr_array(
            (np.ones(len(indices)), indices, np.append(back.indptr, len(indices))), (size, size)
        )
        reached = np.zeros(size, bool)
        reached[scipy.sparse.csgraph.breadth_first_order(from_goal, size - 1, return_predecessors=False)] = True
        return reached[:-1]

    def surely_reaching(self, keep: np.ndarray, goal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The states from which kept pairs can surely lead to `goal` or an end, and the pairs that keep it so."""
        while True:
            safe = self.reaching(keep, goal | self.has(keep & self.ends))
            if safe.all() or not (risky := keep & self.may_enter(~safe)).any():
                return safe, keep & self.spread(safe)
            keep = self._without_dead_ends(keep & ~risky, goal)

    def end_components(self, keep: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The largest sets in which kept pairs can stay for ever, and visit every state.

        Returns the first state of each state's set, or the state itself, and the pairs that stay inside.
        """
        from scipy.sparse.csgraph import connected_components

        keep, label = keep & ~self.ends, np.arange(self.num_states)
        while keep.any():
            keep = self._without_dead_ends(keep, np.zeros(self.num_states, bool))
            label = connected_components(self._between_states(keep), connection="strong")[1]
            if not (leaving := keep & self._any_move(label[self.moves.indices] != label[self._sources])).any():
                break
            keep = keep & ~leaving
        state = np.arange(self.num_states)
        first = np.full(self.num_states, self.num_states)
        np.minimum.at(first, label, state)
        return np.where(self.has(keep), first[label], state), keep

    def toward(self, keep: np.ndarray, goal: np.ndarray) -> np.ndarray:
        """For each state that can reach `goal` by kept pairs, an action of a policy that does."""
        from scipy.sparse.csgraph import dijkstra

        distance = dijkstra(self._between_states(keep).T, indices=np.flatnonzero(goal), unweighted=True, min_only=True)
        distance = np.minimum(distance, self.num_states)
        is_closer = keep & self._any_move(distance[self.moves.indices] < distance[self._sources])
        # Any such action arrives in the end, but one that mostly leads away may take exponentially long.
        return self.by_state(np.where(is_closer, self.moves @ distance, np.inf)).argmin(1)

    @functools.cached_property
    def _sources(self) -> np.ndarray:
        """The state that each move leaves."""
        counts = np.diff(self.moves.indptr[:: self.num_actions])
        return np.repeat(np.arange(self.num_states, dtype=self.moves.indices.dtype), counts)

    @functools.cached_property
    def _arrivals(self) -> Any:
        return self.moves.T.tocsr()

    @functools.cached_property
    def _goes_elsewhere(self) -> np.ndarray:
        return self.ends | self._any_move(self.moves.indices != self._sources)

    def _any_move(self, flags: np.ndarray) -> np.ndarray:
        """The pairs with a flagged move."""
        starts = self.moves.indptr
        return np.logical_or.reduceat(np.append(flags, False), starts[:-1]) & (starts[1:] > starts[:-1])

    def _between_states(self, keep: np.ndarray) -> Any:
        rows = self.moves[np.flatnonzero(keep)]
        starts = rows.indptr[np.append(0, np.cumsum(keep)[self.num_actions - 1 :: self.num_actions])]
        graph = type(rows)((rows.data, rows.indices, starts), (self.num_states,) * 2)
        graph.sum_duplicates()  # SciPy's strong components need that.
        return graph

    def _without_dead_ends(self, keep: np.ndarray, spared: np.ndarray) -> np.ndarray:
        """Drops the pairs that may enter a state with no way out, until none does, in linear time."""
        is_way_out = keep & self._goes_elsewhere
        ways = self.by_state(is_way_out).sum(1) + spared
        dead = np.flatnonzero(ways == 0)
        while len(dead):
            starts, counts = self._arrivals.indptr[dead], self._arrivals.indptr[dead + 1] - self._arrivals.indptr[dead]
            pairs = self._arrivals.indices[
                np.repeat(starts + counts - counts.cumsum(), counts) + np.arange(counts.sum())
            ]
            pairs = np.unique(pairs[is_way_out[pairs]])
            is_way_out[pairs] = False
            states = pairs // self.num_actions
            np.subtract.at(ways, states, 1)
            dead = states[ways[states] == 0]
        return is_way_out | (keep & ~self._goes_elsewhere)
