"""Control flow that stays cheap under `vmap` and well typed under `shard_map`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

State = TypeVar("State")


def while_loop(running: Callable[[State], jax.Array], step: Callable[[State], State], state: State) -> State:
    """`lax.while_loop`, whose first state may hold constants even inside `shard_map`.

    There a carry must vary over the same devices before and after a step. It is given the devices
    of the loop's condition, by a select that XLA removes.
    """
    if not jax.sharding.get_abstract_mesh().empty:
        state = varying(state, running(state))
    return lax.while_loop(running, step, state)


def varying(state: State, anchor: jax.Array) -> State:
    """`state`, typed to vary over the same devices as the flag `anchor`."""
    if jax.sharding.get_abstract_mesh().empty:
        return state
    return jax.tree.map(lambda leaf: jnp.where(anchor, leaf, leaf), state)


def when(condition: jax.Array, change: Callable[..., State], state: State, *inputs: Any) -> State:
    """`change(state, *inputs)` if `condition` holds, else `state`.

    Under `vmap`, `lax.cond` always runs the branch and copies shared tables for each member.
    A loop of at most one step runs only if some member needs it, and copies nothing.
    XLA may move work on what `change` closes over out of that loop, but not work on `inputs`.
    """

    def once(carry: tuple[jax.Array, State]) -> tuple[jax.Array, State]:
        _, held = lax.optimization_barrier((carry[0], inputs))
        return carry[0] & False, change(carry[1], *held)

    return while_loop(lambda carry: carry[0], once, (condition, state))[1]
