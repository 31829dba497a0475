"""What a model's cycles mean for its total reward: which are free, and which make values infinite."""

from typing import NamedTuple

import jax
import numpy as np

from bellman_jax.core.pytrees import array, pytree
from bellman_jax.solvers.undiscounted.graph import Graph

# The action of a state that must first move within its set.
LOST = -2


@pytree
class Components:
    """Sets of states in which a policy can stay for ever. Without a choice of actions, A is 1.

    Attributes:
        distance: [S] each state less the first state of its set; 0 outside every set.
        inside: [S, A] flags of the actions that stay in their state's set.
    """

    distance: jax.Array = array(rank=1)
    inside: jax.Array = array(rank=2)

    @property
    def root(self) -> jax.Array:
        """The first state of each state's set, for one member."""
        return jax.lax.iota(np.int32, len(self.distance)) - self.distance

    @staticmethod
    def like(pairs: jax.Array) -> "Components":
        """The shapes of the components of [..., S, A] pairs."""
        return Components(jax.ShapeDtypeStruct(pairs.shape[:-1], np.int32), jax.ShapeDtypeStruct(pairs.shape, bool))  # type: ignore[arg-type]


@pytree
class Cycles:
    """The result of `classify`.

    Attributes:
        free: the sets whose `inside` actions all pay 0.
        mixed: the sets that hold both gains and losses, so that only their mean reward can tell.
        infinite: [S] 1 or -1 where the value is infinite, and else 0.
        action: [S] actions that attain an infinite value.
        is_undefined: [S] flags of the states that can gain infinitely only at the risk of losing infinitely.
    """

    free: Components
    mixed: Components
    infinite: jax.Array = array(rank=1)
    action: jax.Array = array(rank=1)
    is_undefined: jax.Array = array(rank=1)

    @staticmethod
    def like(pairs: jax.Array) -> "Cycles":
        """The shapes of the result for [..., S, A] pairs."""
        sets = Components.like(pairs)
        return Cycles(sets, sets, sets.distance, sets.distance, jax.ShapeDtypeStruct(pairs.shape[:-1], bool))  # type: ignore[arg-type]


class _Sets(NamedTuple):
    root: np.ndarray
    inside: np.ndarray

    def where(self, graph: Graph, states: np.ndarray) -> "_Sets":
        return _Sets(np.where(states, self.root, np.arange(len(states))), self.inside & graph.spread(states))

    def holding(self, states: np.ndarray) -> np.ndarray:
        """The states whose set holds one of `states`."""
        return (np.bincount(self.root[states], minlength=len(states)) > 0)[self.root]

    def components(self) -> Components:
        return Components(np.arange(len(self.root)) - self.root, self.inside)  # type: ignore[arg-type]


def end_components(graph: Graph, keep: np.ndarray) -> Components:
    """All of a graph's largest sets in which a policy can stay for ever."""
    return _Sets(*graph.end_components(keep)).components()


def classify(
    graph: Graph, keep: np.ndarray, sign: np.ndarray, misses: np.ndarray, growing: np.ndarray, never: int
) -> Cycles:
    """Analyses the total reward, which is maximised.

    Args:
        graph: the moves.
        keep: the pairs that can be taken.
        sign: each pair's reward, as -1, 0 or 1.
        misses: the pairs that may end an episode in a way that counts as never ending.
        growing: for each state of a mixed set whose mean reward is positive, an action that earns it; else -1.
        never: what never ending is worth on a free cycle: 0, or the sign of an infinity.
    """
    nothing = _Sets(np.arange(graph.num_states), np.zeros_like(keep))
    free = mixed = nothing
    if never > 0:
        earning = graph.end_components(keep)[1] | (keep & misses)
        source, action = graph.has(earning), graph.by_state(earning).argmax(1)
    else:
        keep = keep & ~misses
        free = _Sets(*graph.end_components(keep & (sign == 0)))
        source, action = growing >= 0, np.maximum(growing, 0)
        if (keep & (sign > 0) & ~graph.ends).any():
            lossless = _Sets(*graph.end_components(keep & (sign >= 0)))
            earning = lossless.inside & (sign > 0)
            is_endless = lossless.holding(graph.has(earning)) & ~source
            action = np.where(is_endless, _heading_for(graph, lossless.inside, earning), action)
            source |= is_endless
            mixed = _Sets(*graph.end_components(keep))
            mixed = mixed.where(graph, mixed.holding(graph.has(mixed.inside & (sign > 0))) & ~mixed.holding(source))

    safe, safe_pairs = graph.surely_reaching(keep, source | (graph.has(free.inside) & (never == 0)))
    gains = graph.reaching(safe_pairs, source)
    if (on_the_way := gains & ~source).any():
        action = np.where(on_the_way, graph.toward(safe_pairs, source), action)
    infinite = gains.astype(np.int32) - ~safe
    action = np.where(gains, action, graph.by_state(keep | misses).argmax(1))
    is_undefined = graph.reaching(keep, source) & ~gains & (never == 0)
    return Cycles(free.where(graph, infinite == 0).components(), mixed.components(), infinite, action, is_undefined)  # type: ignore[arg-type]


def _heading_for(graph: Graph, inside: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Actions that take a `chosen` pair where there is one, and elsewhere lead there by `inside` pairs."""
    action = graph.by_state(chosen).argmax(1)
    return np.where(graph.has(chosen), action, graph.toward(inside, graph.has(chosen))) if chosen.any() else action


def heading_for_exits(graph: Graph, inside: np.ndarray, action: np.ndarray) -> np.ndarray:
    """Steps by `inside` pairs toward a state of the same set whose `action` is not `LOST`."""
    return graph.toward(inside, graph.has(inside) & (action != LOST))
