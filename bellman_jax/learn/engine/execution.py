"""Runs a task on each member of a batch, so that a member with invalid input never looks like an answer."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from bellman_jax.core.derivatives import moving, nan_where, push
from bellman_jax.core.inputs import common_batch
from bellman_jax.core.lookup import tuned_for_cpu
from bellman_jax.core.pytrees import Batch, Shape, is_concrete
from bellman_jax.core.schedule import over_batch, vectorized
from bellman_jax.learn.engine.packing import Function
from bellman_jax.learn.engine.settings import Number, parts_of
from bellman_jax.models.faults import first, member_prefix
from bellman_jax.models.mdp import MDP
from bellman_jax.models.member import Faults, has_fault
from bellman_jax.models.names import naming

# The name of a fault whose message comes from the `Explained` part of the task.
SEE_EXPLAIN = "see explain"


class Explained(abc.ABC):
    """A part of a task that words its own fault."""

    @abc.abstractmethod
    def explain(self) -> str:
        """What is wrong with one concrete member."""


class Task(Protocol):
    """A pytree from `core.pytrees` that can compute one member's result."""

    def compute(self) -> tuple[Any, Faults]:
        """The result and the faults. A fault's name is its message, with `{}` for each axis of its place."""


def execute(task: Task) -> Any:
    """The results of all members. An invalid one raises ValueError, or under a trace holds NaN and -1."""
    _check_batches(task)
    if _closes_over_tracers(task):
        result, invalid = _differentiable_members(task)
    else:
        member = _member_of(_kinds(task))
        result, invalid = over_batch(member, task) if is_concrete(task) else _members(member, task)
    if is_concrete(invalid) and np.any(invalid):
        index = first(invalid)
        member = Batch(jax.lax.stop_gradient(task)).member(index)
        message, place = next((message, place) for message, place in _faults(member) if np.any(place))
        if message == SEE_EXPLAIN:
            message = parts_of(member, Explained)[0].explain()
        with naming(next((part.names for part in parts_of(member, MDP)), None)):
            raise ValueError(member_prefix(index) + message.format(*first(place)))
    return result


def _computed(task: Task) -> tuple[Any, Faults]:
    result, faults = task.compute()
    ranges = {message: place for number in parts_of(task, Number) for message, place in number.faults().items()}
    return result, ranges | faults


def _faults(task: Task) -> list[tuple[str, jax.Array]]:
    """One member's faults in their own order, which puts causes before their effects. `jit` would sort a dict."""
    messages: list[str] = []

    def places(task: Task) -> list[jax.Array]:
        faults = _computed(task)[1]
        messages.extend(faults)
        return list(faults.values())

    found = jax.jit(places)(task)
    return list(zip(messages, found, strict=True))


def _member(task: Task, differentiable: bool = False) -> tuple[Any, jax.Array]:
    with tuned_for_cpu(not differentiable):
        result, faults = _computed(task)
    invalid = has_fault(faults) if faults else jnp.asarray(False)

    def spoiled(leaf: jax.Array) -> jax.Array:
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            return nan_where(invalid, leaf)
        return jnp.where(invalid, -1, leaf) if jnp.issubdtype(leaf.dtype, jnp.signedinteger) else leaf

    return jax.tree.map(lambda leaf: spoiled(jnp.asarray(leaf)), result), invalid


def _kinds(task: Task) -> tuple[type, ...]:
    kinds: list[type] = []
    jax.tree.leaves(task, lambda node: bool(dataclasses.is_dataclass(node) and kinds.append(type(node))))  # type: ignore[func-returns-value]
    return tuple(kinds)


@functools.cache
def _member_of(kinds: tuple[type, ...]) -> Callable[..., Any]:
    """A copy of `_member` for tasks made of these classes.

    The cache of `jit` in JAX 0.10 can mistake one dataclass for another with the same fields, and would
    then run SARSA for Expected SARSA. It does tell static functions apart.
    """
    return functools.partial(_member)


def _differentiable_members(task: Task) -> tuple[Any, jax.Array]:
    return vectorized(functools.partial(_member, differentiable=True), task)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _members(member: Callable[..., Any], task: Task) -> tuple[Any, jax.Array]:
    return over_batch(member, task)


@functools.partial(jax.jit, static_argnums=0)
def _pushed(member: Callable[..., Any], task: Task, tangents: Task) -> Any:
    return push(_differentiable_members, task, tangents)


_members.defjvp(lambda member, primals, tangents: _pushed(member, *primals, *moving(tangents)), symbolic_zeros=True)


def _closes_over_tracers(task: Task) -> bool:
    """Whether a user's function holds a traced value, as `optax.adam(rate)` does under `vmap`.

    The schedule cannot see such a value, so the task is then left to JAX's own rules.
    """
    if not parts_of(task, Function):
        return False
    current = get_opaque_trace_state()
    with jax.core.eval_context():
        if current == get_opaque_trace_state():
            return False
    return not is_concrete(jax.make_jaxpr(_differentiable_members)(task).consts)


def _check_batches(task: Task) -> None:
    batch = Batch(task)
    try:
        np.broadcast_shapes(*set(batch.leaf_shapes))
    except ValueError:
        named = {id(number.value): number.name for number in parts_of(task, Number)}
        names: dict[Shape, str] = {}
        for (path, leaf), shape in zip(jax.tree.leaves_with_path(task), batch.leaf_shapes, strict=True):
            fields = [key.name for key in path if getattr(key, "name", "table") not in ("table", "leaves")]
            names.setdefault(shape, "the model" if "world" in fields else named.get(id(leaf), fields[-1]))
        common_batch({name: shape for shape, name in names.items()})
        raise
