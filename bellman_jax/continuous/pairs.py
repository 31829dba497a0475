"""Users' functions, evaluated at every state of a grid and every action, and messages that say where they fail."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.continuous.grid import Grid
from bellman_jax.core.inputs import ArrayLike, as_array, as_flags, to_device
from bellman_jax.core.memory import require
from bellman_jax.core.pytrees import Shape, is_concrete
from bellman_jax.models.faults import first

Function = Callable[..., Any]


class Tables(NamedTuple):
    """Arguments of `MDP.sparse`, the [S, A] flags of the pairs that count, and where each kind of fault occurs."""

    fields: dict[str, Any]
    used: jax.Array
    faults: dict[str, jax.Array]


def as_choices(name: str, given: ArrayLike, dtype: np.dtype) -> jax.Array:
    """An array with a row for each action or shock. A whole number n stands for `range(n)`."""
    array = np.arange(given) if isinstance(given, int | np.integer) else as_array(name, given)
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"{name} must be an array with at least one row, or a count; its shape is {array.shape}")
    return jnp.asarray(array) if array.dtype.kind in "biu" else to_device(array, dtype)


def as_result(name: str, given: ArrayLike, dtype: Any, *shapes: Shape) -> jax.Array:
    """What a function returned for one state, in the first of the `shapes` that it has, up to axes of length 1."""
    array = jnp.asarray(as_flags(name, as_array(name, given)) if dtype is bool else as_array(name, given))
    for shape in (array.shape, *shapes):
        if shape in shapes and [n for n in shape if n != 1] == [n for n in array.shape if n != 1]:
            return array.astype(dtype).reshape(shape)
    raise ValueError(f"{name} must have shape {' or '.join(map(str, shapes))} for one state; got {array.shape}")


def unpacked(name: str, result: Any, *parts: str) -> Any:
    """`result`, once it is known to have the named `parts`."""
    if not isinstance(result, tuple | list) or len(result) != len(parts):
        raise TypeError(f"{name} must return ({', '.join(parts)})")
    return result


class Pairs:
    """The states of a grid, each with every action.

    Functions are mapped, and never jitted here: a compiled copy would miss a change in what they close over.
    """

    def __init__(self, grid: Grid, noun: str, actions: ArrayLike, params: Any) -> None:
        if not isinstance(grid, Grid):
            raise TypeError(f"grid must be a bj.continuous.Grid, such as Grid(x, y); got {type(grid).__name__}")
        self.grid, self.noun, self.params = grid, noun, params
        self.actions = as_choices(f"{noun}s", actions, grid.dtype)

    def map(self, function: Function) -> Any:
        """The [S, A, ...] results of `function(state, action)`."""
        return jax.vmap(jax.vmap(function, (None, 0)), (0, None))(self.grid.points, self.actions)

    def tabulate(self, function: Function, assemble: Callable[..., Tables], width: int) -> tuple[Any, Tables]:
        """The results of `map`, and the tables, with `width` outcomes in a row, that `assemble` makes of them."""
        count = self.grid.num_states * len(self.actions) * width
        # An outcome is a state and a probability, and twice as much again while it is made and checked.
        needed = 3 * count * (4 + self.grid.dtype.itemsize)
        require(needed, f"a table of {count:,} outcomes", f"use a coarser grid or fewer {self.noun}s")
        results = self.map(function)
        if not is_concrete(results):
            # A forbidden pair often has no finite derivative, such as that of log(0), and 0 times that is NaN.
            # So derivatives come from a second pass, in which a pair that counts stands in for it.
            frozen = jax.lax.stop_gradient(results)
            used = assemble(*frozen).used
            state, action = jnp.unravel_index(used.argmax(), used.shape)
            states = where(used, self.grid.points[:, None], self.grid.points[state][None, None])
            actions = where(used, self.actions[None], self.actions[action][None, None])
            results = jax.tree.map(
                functools.partial(where, used), jax.vmap(jax.vmap(function))(states, actions), frozen
            )
        return results, assemble(*results)

    def shapes(self, function: Function) -> Any:
        """The shapes of what `function(state, action)` returns."""
        state = jax.ShapeDtypeStruct((self.grid.ndim,), self.grid.dtype)
        return jax.eval_shape(function, state, jax.ShapeDtypeStruct(self.actions.shape[1:], self.actions.dtype))

    def by_state(self, name: str, function: Function | None, dtype: Any, only: Any = None) -> jax.Array | None:
        """The [S] results of `function(params, state)`, if there is one. It may be needed `only` in some states."""
        if function is None:
            return None
        points = self.grid.points
        points = points if only is None else where(only, points, points[only.argmax()][None])
        return jax.vmap(lambda state: as_result(name, function(self.params, state), dtype, ()))(points)

    def allowed(self, function: Function | None) -> jax.Array | None:
        """The [S, A] results of `function(params, state, action)`, if there is one."""
        if function is None:
            return None
        return self.map(lambda state, action: as_result("allowed", function(self.params, state, action), bool, ()))

    def refuse(self, faulty: jax.Array, cause: Callable[[Shape], str]) -> None:
        """Raises for the first of the flags [S] or [S, A, ...], unless they are being traced."""
        if is_concrete(faulty) and (flags := np.asarray(faulty)).any():
            index = first(flags)
            place = f"state {index[0]} at {in_words(self.grid.points[index[0]])}"
            if len(index) > 1:
                place += f", {self.noun} {index[1]} = {in_words(self.actions[index[1]])}"
            raise ValueError(f"{place}: {cause(index)}")


def where(flags: jax.Array, array: jax.Array, otherwise: ArrayLike) -> jax.Array:
    """`jnp.where` for `flags` that have only the first axes of `array`."""
    return jnp.where(jnp.expand_dims(flags, range(flags.ndim, array.ndim)), array, otherwise)


def in_words(array: jax.Array) -> str:
    """A few numbers, for a message."""
    numbers = [f"{number:.6g}" for number in np.asarray(jax.lax.stop_gradient(array)).ravel().tolist()]
    return numbers[0] if len(numbers) == 1 else f"({', '.join(numbers)})"


def stuck(used: jax.Array, terminal: jax.Array | None) -> jax.Array:
    """The [S] flags of the states that need an action and have none."""
    return ~used.any(-1) if terminal is None else ~used.any(-1) & ~terminal


def usable(reward: jax.Array, allowed: jax.Array | None, terminal: jax.Array | None, minimize: bool) -> jax.Array:
    """The [S, A] flags of the pairs that count. Whatever the others hold is ignored."""
    used = reward != (jnp.inf if minimize else -jnp.inf)
    used = used if allowed is None else used & allowed
    return used if terminal is None else used & ~terminal[:, None]
