"""A fixed log of transitions, and the source of experience that replays it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.inputs import (
    ArrayLike,
    as_array,
    as_flags,
    as_indices,
    batch_axes,
    common_batch,
    float_dtype,
    to_device,
)
from bellman_jax.core.lookup import row, top
from bellman_jax.core.pytrees import Shape, array, is_concrete, pytree, static
from bellman_jax.learn.engine.execution import execute
from bellman_jax.learn.engine.noise import Noise
from bellman_jax.learn.engine.packing import Packed, pack
from bellman_jax.learn.engine.settings import FRACTION, Number, number, size
from bellman_jax.learn.sources.worlds import Outcome, Place, World
from bellman_jax.models.member import Faults

_ARRAYS = ("state", "action", "reward", "next_state", "done", "truncated", "discount", "mask")
_STATICS = ("num_states", "num_actions", "minimize")


class Log:
    """T transitions in the order in which they happened, or a batch of such logs: an immutable pytree.

    An episode also counts as cut off wherever a row does not start at the last row's next state,
    and at the end of the log. So rows that were drawn independently are a valid log too.

    >>> import bellman_jax as bj
    >>> log = bj.learn.Log([0, 1], [1, 1], [0.0, 1.0], [1, 2], 0.5, done=[False, True], num_states=3, num_actions=2)
    >>> bj.learn.returns(log).tolist()
    [0.5, 1.0]

    Args:
        state: [..., T] whole numbers; or without `num_states`, any pytree of [..., T, *own] observations.
        action: [..., T].
        reward: [..., T].
        next_state: like `state`. Where an episode stops, it is the last state and not the restart.
        discount: [...].
        num_states: S, if states are numbered.
        num_actions: A.
        done: [..., T], True where the episode ended.
        truncated: [..., T], True where it was cut off.
        mask: [..., S, A], True where an action is allowed. A state with none is terminal.
        minimize: the rewards are costs.
    """

    state: Any
    action: jax.Array
    reward: jax.Array
    next_state: Any
    done: jax.Array
    truncated: jax.Array
    discount: jax.Array
    mask: jax.Array | None
    num_states: int | None
    num_actions: int
    minimize: bool

    def __init__(
        self,
        state: Any,
        action: ArrayLike,
        reward: ArrayLike,
        next_state: Any,
        discount: ArrayLike,
        *,
        num_actions: int,
        num_states: int | None = None,
        done: ArrayLike = False,
        truncated: ArrayLike = False,
        mask: ArrayLike = None,
        minimize: bool = False,
    ) -> None:
        num_actions = size("num_actions", num_actions)
        num_states = None if num_states is None else size("num_states", num_states)
        given = {"reward": reward, "action": action, "done": done, "truncated": truncated}
        if num_states is not None:
            given |= {"state": state, "next_state": next_state}
        rows = {name: as_array(name, field) for name, field in given.items()}
        if rows["reward"].ndim == 0 or rows["reward"].size == 0:
            raise ValueError(f"reward must have shape [..., T], with at least one row; got {rows['reward'].shape}")
        length, dtype = rows["reward"].shape[-1], float_dtype(rows["reward"])
        shapes = {name: batch_axes(name, field, T=length) for name, field in rows.items() if field.ndim}
        shape = (*common_batch(shapes), length)

        fields: dict[str, Any] = {"reward": to_device(rows["reward"], dtype, shape), "mask": None}
        for name in ("done", "truncated"):
            fields[name] = to_device(as_flags(name, rows[name]), bool, shape)
        for name, limit in (("action", num_actions), ("state", num_states), ("next_state", num_states)):
            if limit is not None:
                fields[name] = to_device(as_indices(rows[name], limit), np.int32, shape)
        if num_states is None:
            fields |= _observations(shape, state, next_state)
        if mask is not None:
            if num_states is None:
                raise TypeError("a mask needs numbered states; pass num_states=")
            mask = as_array("mask", mask)
            batch_axes("mask", mask, S=num_states, A=num_actions)
            fields["mask"] = to_device(as_flags("mask", mask), bool)
        discount = number("discount", discount, dtype, FRACTION).value
        fields["discount"] = to_device(discount, dtype, common_batch({"discount": discount.shape, "rows": shape[:-1]}))
        vars(self).update(fields, num_states=num_states, num_actions=num_actions, minimize=bool(minimize))
        if is_concrete(self):
            execute(_Check(log_world(self)))

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("a Log is immutable")

    def __len__(self) -> int:
        return self.reward.shape[-1]

    def __repr__(self) -> str:
        return f"Log(shape={np.shape(self.reward)}, num_states={self.num_states}, num_actions={self.num_actions})"


def unchecked_log(**fields: Any) -> Log:
    """A log of fields that already have their final form."""
    log = object.__new__(Log)
    vars(log).update(fields)
    return log


jax.tree_util.register_pytree_with_keys(
    Log,
    lambda log: (
        [(jax.tree_util.GetAttrKey(name), getattr(log, name)) for name in _ARRAYS],
        tuple(getattr(log, name) for name in _STATICS),
    ),
    lambda statics, arrays: unchecked_log(**dict(zip(_ARRAYS + _STATICS, (*arrays, *statics), strict=True))),
)


def _observations(shape: Shape, state: Any, next_state: Any) -> dict[str, Any]:
    fields = {}
    for name, given in (("state", state), ("next_state", next_state)):
        fields[name] = jax.tree.map(jnp.array, given, is_leaf=lambda node: isinstance(node, list))
        for leaf in jax.tree.leaves(fields[name]):
            if leaf.shape[: len(shape)] != shape:
                raise ValueError(f"the shape of {name} must begin with that of reward, {shape}; got {leaf.shape}")
    if jax.tree.map(jax.typeof, fields["state"]) != jax.tree.map(jax.typeof, fields["next_state"]):
        raise ValueError("state and next_state must have the same structure, shapes and dtypes")
    return fields


@pytree
class LogWorld(World):
    """Replays a log in order, and then again from its start. The hidden part of a place is the next row."""

    observations: Packed
    action: jax.Array = array(rank=1)
    reward: jax.Array = array(rank=1)
    done: jax.Array = array(rank=1)
    truncated: jax.Array = array(rank=1)
    mask: jax.Array | None = array(rank=2)
    given_discount: Number
    minimize: bool = static()
    num_states: int | None = static()
    num_actions: int = static()

    can_end = True

    @property
    def discount(self) -> jax.Array:  # type: ignore[override]
        return self.given_discount.value

    def _row(self, which: int, position: jax.Array) -> Any:
        """The state (0) or next state (1) of a row."""
        return jax.tree.map(lambda leaf: row(leaf, position), self.observations.unpack()[which])

    def _is_cut(self, position: jax.Array) -> jax.Array:
        last = len(self.reward) - 1
        reached, following = self._row(1, position), self._row(0, jnp.minimum(position + 1, last))
        is_cut = row(self.truncated, position) | (position == last)
        for left, right in zip(jax.tree.leaves(reached), jax.tree.leaves(following), strict=True):
            is_cut |= top((left != right).ravel())
        return is_cut & ~row(self.done, position)

    def cuts(self) -> jax.Array:
        """[T] flags of the rows after which an episode is cut off."""
        return jax.vmap(self._is_cut)(jnp.arange(len(self.reward), dtype=np.int32))

    def restart(self, place: Place | None, noise: Noise) -> Place:
        position = jnp.int32(0) if place is None else place.hidden
        return Place(self._row(0, position), position)

    def dictated(self, place: Place, action: jax.Array) -> jax.Array:
        return row(self.action, place.hidden)

    def step(self, place: Place, action: jax.Array, noise: Noise) -> Outcome:
        position = place.hidden
        following = Place(self._row(1, position), jnp.where(position < len(self.reward) - 1, position + 1, 0))
        return Outcome(following, row(self.reward, position), row(self.done, position), self._is_cut(position))

    def offered(self, state: Any) -> jax.Array | None:
        return None if self.mask is None else row(self.mask, state)

    def learnable(self) -> tuple[jax.Array, jax.Array]:
        """An action that the log never shows is forbidden, and a state that it never leaves is terminal."""
        seen = jnp.zeros((self.num_states, self.num_actions), bool)
        seen = self.at_terminals(False, seen.at[self.observations.unpack()[0], self.action].set(True))
        terminal = ~seen.any(-1)
        return seen.at[:, 0].max(terminal), terminal

    def faults(self) -> Faults:
        state, next_state = self.observations.unpack()
        indices = {"action": (self.action, self.num_actions)}
        if self.num_states is not None:
            indices |= {"state": (state, self.num_states), "next_state": (next_state, self.num_states)}
        faults = {
            f"row {{}} of the log: {name} must be a whole number from 0 to {limit - 1}": (index < 0) | (index >= limit)
            for name, (index, limit) in indices.items()
        }
        faults["row {} of the log: the reward is not finite"] = ~jnp.isfinite(self.reward)
        if self.mask is not None:
            faults["row {} of the log: the mask forbids its action"] = ~self.allowed_table()[state, self.action]
        return faults


@pytree
class _Check:
    world: LogWorld

    def compute(self) -> tuple[None, Faults]:
        return None, self.world.faults()


def log_world(log: Log) -> LogWorld:
    """The source that replays `log`."""
    if not isinstance(log, Log):
        raise TypeError(f"expected a Log, such as simulate(...) gives; got {type(log).__name__}")
    observations = pack((log.state, log.next_state), log.reward.ndim - 1)
    rows = (log.action, log.reward, log.done, log.truncated)
    discount = Number(log.discount, "discount", FRACTION)
    return LogWorld(observations, *rows, log.mask, discount, log.minimize, log.num_states, log.num_actions)
