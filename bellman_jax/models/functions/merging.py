"""Stores a step function's rows once, with the events that share a successor merged."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.host import aligned_empty, on_all_cores
from bellman_jax.core.programs import Program
from bellman_jax.core.pytrees import Batch, is_concrete
from bellman_jax.models.functions.steps import Steps
from bellman_jax.models.functions.survey import Request, Survey, survey, surveyor
from bellman_jax.models.functions.traced import INDEX


def tabulate(steps: Steps, most_width: int) -> Survey:
    """A survey that keeps the rows, if they can be held to `most_width` entries each."""
    if most_width < 1:
        return survey(Request(steps))
    if is_concrete(steps) and not Batch(steps).shape:
        with jax.core.eval_context():
            return _merged(_surveyed_block, steps, most_width, 0) or survey(Request(steps))
    # The probabilities are traced or differ between members. The successors may still be fixed.
    if (step := steps.step.fixed(0, INDEX, INDEX, INDEX)) is not None:
        fixed = dataclasses.replace(steps, step=step, allowed=None, terminal=None)
        with jax.core.eval_context():
            # Each event must be compared with each distinct successor, which pays only if there are few.
            pattern = _merged(_pattern_of_block, fixed, min(most_width, steps.width // 2, 64), -1)
        if pattern is not None:
            found = survey(Request(steps, True, pattern.next_state))
            return found._replace(next_state=jnp.maximum(jnp.asarray(pattern.next_state), 0))
    return survey(Request(steps, steps.width <= most_width))


@jax.jit
def _surveyed_block(steps: Steps, number: jax.Array) -> Survey:
    found = surveyor(Request(steps, True))(steps.block(number))
    probability = jnp.where(found.usable[..., None], jnp.asarray(found.probability), 0)
    return found._replace(next_state=jnp.maximum(jnp.asarray(found.next_state), 0), probability=probability)


@jax.jit
def _pattern_of_block(steps: Steps, number: jax.Array) -> Survey:
    block = steps.block(number)
    next_state = jnp.maximum(steps.steps(block.state, block.action)[0], 0)
    nothing: Any = None
    return Survey(nothing, nothing, next_state, jnp.ones(next_state.shape, np.float32))


def _summed(next_state: np.ndarray, probability: np.ndarray, num_states: int) -> Any:
    """The rows as a SciPy matrix in float64, with repeated entries added up and zeros left out."""
    import scipy.sparse  # Slow to import, and needed only here.

    starts = np.arange(0, next_state.size + 1, next_state.shape[-1], dtype=np.int32)
    entries = (probability.astype(np.float64, copy=False).ravel(), next_state.ravel(), starts)
    # A product needs no sort, but takes time for every state.
    is_by_product = num_states <= next_state.size
    rows = scipy.sparse.csr_array(entries, (len(starts) - 1, num_states), copy=not is_by_product)
    if is_by_product:
        return rows @ scipy.sparse.eye_array(num_states, format="csr")
    rows.sum_duplicates()
    rows.eliminate_zeros()
    return rows


def _merged(of_block: Any, steps: Steps, most_width: int, padding: int) -> Survey | None:
    """The blocks' surveys, joined and merged on the host, unless a row proves wider than `most_width`."""
    size, num_states = steps.block_size, steps.states.size
    program = Program(of_block, steps, np.int32(0))
    parts: list[Any] = [None] * math.ceil(num_states / size)
    widths = [1]

    def merge(task: int) -> None:
        if max(widths) > most_width:
            return
        number = (task // 2, len(parts) - 1 - task // 2)[task % 2]  # The widest rows often lie at one end.
        found = program(steps, np.int32(number))
        found = jax.tree.map(lambda leaf: np.asarray(leaf)[: num_states - number * size], found)
        rows = _summed(found.next_state, found.probability, steps.successors.size)
        parts[number] = found._replace(next_state=None, probability=None), rows
        widths.append(int(np.diff(rows.indptr).max()))

    on_all_cores(merge, len(parts))
    if (width := max(widths)) > most_width:
        return None
    shape = (num_states, steps.num_actions, width)
    next_state, probability = aligned_empty(shape, np.int32), aligned_empty(shape, steps.dtype)

    def pad(number: int) -> None:
        rows, own = parts[number][1], slice(number * size, (number + 1) * size)
        is_entry = (np.arange(width) < np.diff(rows.indptr)[:, None]).reshape(next_state[own].shape)
        next_state[own], probability[own] = padding, 0
        next_state[own][is_entry], probability[own][is_entry] = rows.indices, rows.data

    on_all_cores(pad, len(parts))
    joined = jax.tree.map(lambda *leaves: np.concatenate(leaves), *(part[0] for part in parts))
    return jax.device_put(joined._replace(next_state=next_state, probability=probability))
