"""A model and a choice of actions, some of whose fields change with time."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from bellman_jax.core.inputs import common_batch
from bellman_jax.core.pytrees import Batch, boxed, core_ranks, pytree, static
from bellman_jax.models.mdp import MDP
from bellman_jax.operators.choice import Choice


@pytree
class Timeline:
    """The leaves of `(mdp, choice)`. One that `varies` has time as its first own axis, which no schedule splits."""

    fields: tuple[Any, ...]
    varies: tuple[bool, ...] = static()
    structure: Any = static()

    @staticmethod
    def of(mdp: MDP, choice: Choice, horizon: int, time_axis: int | None, by_time: bool) -> "Timeline":
        """Takes time from one of the broadcast batch axes. If `by_time`, the policy's last one is time instead."""
        whole = Batch((mdp, choice))
        timed = [by_time and (leaf is choice.policy or leaf is choice.action) for leaf in jax.tree.leaves(choice)]
        timed = [False] * (len(whole.leaves) - len(timed)) + timed
        shared = [shape for shape, has_own in zip(whole.leaf_shapes, timed, strict=True) if not has_own]
        back = None if time_axis is None else _from_end(time_axis, _broadcast(shared), horizon)

        fields, varies = [], []
        for leaf, shape, rank, has_own in zip(
            whole.leaves, whole.leaf_shapes, core_ranks(whole.structure), timed, strict=True
        ):
            if has_own and shape[-1:] != (horizon,):
                raise ValueError(
                    f"with by_time=True the policy needs an axis of {horizon} times before S; got {leaf.shape}"
                )
            axis = len(shape) - 1 if has_own else -1 if back is None else len(shape) - back
            is_timed = axis >= 0 and shape[axis] == horizon
            if axis >= 0 and not (is_timed and axis == len(shape) - 1):
                leaf = jnp.moveaxis(leaf, axis, len(shape) - 1) if is_timed else leaf.squeeze(axis)
            fields.append(boxed(rank + is_timed)(leaf))
            varies.append(is_timed)
        return Timeline(tuple(fields), tuple(varies), whole.structure)

    def at(self, time: Any) -> tuple[MDP, Choice]:
        """One member's model and choice at `time`."""
        return self.structure.unflatten(
            lax.dynamic_index_in_dim(field.entries, time, keepdims=False, allow_negative_indices=False)
            if varies
            else field.entries
            for field, varies in zip(self.fields, self.varies, strict=True)
        )


def _broadcast(shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    return common_batch({f"argument {number}": shape for number, shape in enumerate(dict.fromkeys(shapes))})


def _from_end(time_axis: int, batch: tuple[int, ...], horizon: int) -> int:
    """The place of the time axis among the batch axes, counted from 1 at their end."""
    if not -len(batch) <= operator.index(time_axis) < len(batch):
        raise ValueError(f"time_axis = {time_axis} must be one of the batch axes, whose shape is {batch}")
    if batch[time_axis] != horizon:
        raise ValueError(
            f"the time axis must have one entry for each of the {horizon} steps; "
            f"axis {time_axis} of the batch shape {batch} has {batch[time_axis]}"
        )
    return len(batch) - time_axis % len(batch)
