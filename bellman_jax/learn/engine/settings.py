"""Hyperparameters: numbers that batch and know their range, and rates that change during a run."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.inputs import ArrayLike, as_array, to_device
from bellman_jax.core.lookup import apart
from bellman_jax.core.pytrees import array, is_concrete, pytree, static
from bellman_jax.learn.engine.packing import Function, as_function
from bellman_jax.models.faults import first, member_prefix
from bellman_jax.models.member import Faults


def _is_finite(value: Any) -> Any:
    return (jnp if isinstance(value, jax.Array) else np).isfinite(value)


# Each range by the words that a message uses for it. NaN lies in none.
FRACTION, POSITIVE, NOT_NEGATIVE = "lie in [0, 1]", "be positive and finite", "be finite and at least 0"
FINITE, ABOVE_ZERO = "be finite", "be positive"
_RANGES: dict[str, Callable[[Any], Any]] = {
    FRACTION: lambda value: (value >= 0) & (value <= 1),
    POSITIVE: lambda value: (value > 0) & _is_finite(value),
    NOT_NEGATIVE: lambda value: (value >= 0) & _is_finite(value),
    FINITE: _is_finite,
    ABOVE_ZERO: lambda value: value > 0,
}
MOST_STEPS = 2**31 - 1


@pytree
class Number:
    """One number for each member, with the range that it must lie in."""

    value: jax.Array = array(rank=0)
    name: str = static()
    must: str = static()

    def faults(self) -> Faults:
        """Whether one member's number is out of range."""
        return {f"{self.name} must {self.must}": ~_RANGES[self.must](self.value)}


def number(name: str, given: ArrayLike, dtype: Any, must: str) -> Number:
    """A user's number, or batch of them. Concrete values are checked at once."""
    values = as_array(name, given)
    if values.size == 0:
        raise ValueError(f"{name} has an empty axis: its shape is {values.shape}")
    if is_concrete(values) and (outside := ~_RANGES[must](np.asarray(values))).any():
        index = first(outside)
        raise ValueError(f"{member_prefix(index)}{name} must {must}; got {np.asarray(values)[index]}")
    return Number(to_device(values, dtype), name, must)


def count(name: str, given: ArrayLike, must: str = ABOVE_ZERO) -> Number:
    """A user's number of steps, or batch of them, that may be traced."""
    values = as_array(name, given)
    if is_concrete(values):
        values = np.minimum(np.asarray(values, float), MOST_STEPS)
        if (broken := values != np.floor(values)).any():
            raise ValueError(f"{name} must be a whole number; got {values[first(broken)]}")
    return number(name, values, np.int32, must)


def size(name: str, given: Any, least: int = 1) -> int:
    """A whole number that sets a shape or the length of a loop."""
    if not is_concrete(given):
        raise TypeError(f"{name} sets a shape, so it cannot be traced; pass a Python int, static under jit")
    try:
        result = operator.index(int(given) if isinstance(given, float) and given.is_integer() else given)
    except TypeError:
        raise TypeError(f"{name} must be one whole number; got {given!r}") from None
    if not least <= result <= MOST_STEPS:
        raise ValueError(f"{name} must be from {least} to {MOST_STEPS}; got {result}")
    return result


def check_options(options: Mapping[str, Any], known: Any) -> None:
    """Raises TypeError for a keyword that the TypedDict `known` lacks."""
    if unknown := sorted(options.keys() - known.__optional_keys__):
        raise TypeError(f"unknown option {unknown[0]}; the options are {', '.join(sorted(known.__optional_keys__))}")


class ByVisits(NamedTuple):
    """A rate of `max(scale / n**power, floor)` at the n-th visit. Each field may be a batch.

    A step size counts the visits to the entry that it changes, and ε or a softmax temperature those
    to the state. Step sizes converge for a `power` in (0.5, 1]. A power of 1 gives sample means, but
    is very slow where targets bootstrap.
    """

    scale: ArrayLike = 1.0
    power: ArrayLike = 0.7
    floor: ArrayLike = 0.0


DEFAULT_STEP_SIZE, SAMPLE_MEAN = ByVisits(), ByVisits(power=1.0)

# A constant or a batch of them, a function of the step such as an optax schedule, or `ByVisits`.
RateLike = Any


@pytree
class Rate:
    """A step size, ε or temperature. Exactly one of its three forms is set."""

    constant: Number | None
    schedule: Function | None
    by_visits: tuple[Number, Number, Number] | None
    name: str = static()
    must: str = static()
    dtype: np.dtype = static()

    def at(self, time: jax.Array, visits: jax.Array | None = None) -> jax.Array:
        """The rate at step `time`, for entries with so many `visits`, this one included."""
        if self.constant is not None:
            return self.constant.value
        if self.schedule is not None:
            # Schedules mix the step with floats.
            with jax.numpy_dtype_promotion("standard"):
                value = jnp.asarray(self.schedule(time)).astype(self.dtype)
            if value.shape:
                raise ValueError(f"the {self.name} schedule must give one number; got shape {value.shape}. Use vmap")
            return value
        assert self.by_visits is not None
        assert visits is not None
        scale, power, floor = (part.value for part in self.by_visits)
        share = apart(lambda visits: jnp.exp(-power * jnp.log(jnp.maximum(visits, 1).astype(self.dtype))), visits)
        return jnp.maximum(scale * share, floor)

    def faults(self, first_step: jax.Array, last_step: jax.Array) -> Faults:
        """Whether a schedule is out of range at either end of a run."""
        if self.schedule is None:
            return {}
        is_valid = _RANGES[self.must](self.at(first_step)) & _RANGES[self.must](self.at(last_step))
        return {f"the values of the {self.name} schedule must {self.must}": ~is_valid}


def rate(name: str, given: RateLike, dtype: np.dtype, must: str = FRACTION, *, has_visits: bool = True) -> Rate:
    """The `Rate` that a user's argument stands for."""
    if given is ByVisits:
        given = ByVisits()
    if isinstance(given, ByVisits):
        if not has_visits:
            raise TypeError(f"{name} cannot go by visits here, where none are counted; pass a constant or a schedule")
        parts = (
            number(f"the scale of {name}", given.scale, dtype, must),
            number(f"the power of {name}", given.power, dtype, NOT_NEGATIVE),
            number(f"the floor of {name}", given.floor, dtype, FRACTION if must == FRACTION else NOT_NEGATIVE),
        )
        return Rate(None, None, parts, name, must, dtype)
    if callable(given):
        return Rate(None, as_function(name, given), None, name, must, dtype)
    return Rate(number(name, given, dtype, must), None, None, name, must, dtype)


def parts_of(tree: Any, kind: type) -> list[Any]:
    """The nodes of `tree` that are of the given `kind`."""
    return [node for node in jax.tree.leaves(tree, lambda node: isinstance(node, kind)) if isinstance(node, kind)]
