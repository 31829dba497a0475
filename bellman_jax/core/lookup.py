"""Reads and writes single entries of a member's tables, in the forms that a CPU runs fastest.

Under `vmap`, JAX pairs each index with its member's number, and XLA then handles one pair at a
time. Inside `tuned_for_cpu`, the members' tables are laid end to end, and one vector indexes them.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from bellman_jax.core.reductions import SHORT_AXIS, columns, take

_is_tuned = contextvars.ContextVar("is_tuned", default=False)


@contextlib.contextmanager
def tuned_for_cpu(is_wanted: bool) -> Iterator[None]:
    """Lets what is traced inside use forms that have no derivative, on a machine with only a CPU."""
    token = _is_tuned.set(is_wanted and jax.default_backend() == "cpu")
    try:
        yield
    finally:
        _is_tuned.reset(token)


def is_tuned() -> bool:
    """Whether this is being traced inside `tuned_for_cpu`."""
    return _is_tuned.get()


def needs_hints() -> bool:
    """Whether this is traced for JAX 0.10's CPU compiler, which must be told what later ones do by themselves."""
    return jax.__version_info__ < (0, 11) and is_tuned()


@jax.jit
def _identity(array: jax.Array) -> jax.Array:
    return lax.max(array, array)


def barrier(array: jax.Array) -> jax.Array:
    """`array`, worked out once and in a pass of its own. JAX 0.10 fuses through `lax.optimization_barrier`."""
    if needs_hints():
        return set_xla_metadata(_identity(array), inlineable="false")
    return lax.optimization_barrier(array)


def _end_to_end(count: int, is_mapped: bool, index: jax.Array, length: int) -> jax.Array:
    """Each of `count` members' `index`, among all their tables of that `length`."""
    index = index if is_mapped else lax.broadcast(index, (count,))
    index = index if count * length < 2**31 else index.astype(np.int64)
    return index + length * lax.broadcasted_iota(index.dtype, index.shape, 0)


@jax.custom_batching.custom_vmap
def _read(table: jax.Array, index: jax.Array) -> jax.Array:
    return take(table, index)


@_read.def_vmap
def _read_all(count: int, is_mapped: list[bool], table: jax.Array, index: jax.Array) -> tuple[jax.Array, bool]:
    if is_mapped[0]:
        table, index = lax.collapse(table, 0, 2), _end_to_end(count, is_mapped[1], index, table.shape[1])
    return take(table, index), True


def _plain_write(table: jax.Array, value: jax.Array, index: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice(table, value.ravel(), (index,), allow_negative_indices=False)


@jax.custom_batching.custom_vmap
def _write(table: jax.Array, values: jax.Array, indices: jax.Array) -> jax.Array:
    """Writes runs of `values` [..., N] into a flat table. JAX 0.10 cannot compile a scatter into a loop."""
    if not indices.ndim:
        return _plain_write(table, values, indices)
    runs = (values.reshape(indices.size, -1), indices.ravel())
    return lax.scan(lambda table, run: (_plain_write(table, *run), None), table, runs)[0]


@_write.def_vmap
def _write_all(
    count: int, is_mapped: list[bool], table: jax.Array, values: jax.Array, indices: jax.Array
) -> tuple[jax.Array, bool]:
    table = table if is_mapped[0] else lax.broadcast(table, (count,))
    values, length = values if is_mapped[1] else lax.broadcast(values, (count,)), table.shape[1]
    # An invalid member's index may be anything, and must not reach its neighbour's table.
    indices = _end_to_end(count, is_mapped[2], jnp.clip(indices, 0, length - values.shape[-1]), length)
    return _write(table.ravel(), values, indices).reshape(table.shape), True


def _position(table: jax.Array, index: tuple[jax.Array, ...]) -> jax.Array:
    position = index[0]
    for length, part in zip(table.shape[1 : len(index)], index[1:], strict=True):
        position = position * length + part
    return position


def row(table: jax.Array, index: jax.Array) -> jax.Array:
    """`table[index]`, for an index that is in range wherever the result is used."""
    return (_read if is_tuned() else take)(table, index)


def entry(table: jax.Array, *index: jax.Array) -> jax.Array:
    """As `row`, with an index for every axis."""
    return row(table.ravel(), _position(table, index))


def with_entry(table: jax.Array, value: jax.Array, *index: jax.Array) -> jax.Array:
    """`table` with `value` at one `index`, which may leave out the last axes.

    What is read from the table for any other use must pass a `barrier` on its way to `value`. XLA may
    otherwise read it again after the write, from a copy of the whole table.
    """
    if jnp.issubdtype(table.dtype, jax.dtypes.prng_key):
        return table.at[index].set(value)
    write, position = _write if is_tuned() else _plain_write, _position(table, index) * value.size
    return write(table.ravel(), barrier(value.ravel()), position).reshape(table.shape)


def counted(
    visits: jax.Array | None, *index: jax.Array, by: jax.Array | int = 1
) -> tuple[jax.Array | None, jax.Array | None]:
    """The table of `visits` after more to `index`, and that entry. Both are None if nothing is counted."""
    if visits is None:
        return None, None
    count = barrier(entry(visits, *index) + jnp.asarray(by, visits.dtype))
    return with_entry(visits, count, *index), count


def apart(function: Callable[[jax.Array], jax.Array], argument: jax.Array) -> jax.Array:
    """`function(argument)` in a pass of its own. Fused with a look-up, XLA would not vectorise it."""
    return barrier(function(barrier(argument)))


def strips(array: jax.Array, fill: float) -> list[jax.Array]:
    """A long vector, padded with `fill` and cut into at most `SHORT_AXIS` vectors of one length."""
    length = max(SHORT_AXIS, -(-len(array) // SHORT_AXIS))
    array = lax.pad(array, np.array(fill, array.dtype), [(0, -len(array) % length, 0)])
    return [array[start : start + length] for start in range(0, len(array), length)]


def _folded(combine: Callable[[jax.Array, jax.Array], jax.Array], fill: float, array: jax.Array) -> jax.Array:
    """Reduces a vector without a library call, which would break up a step and round differently in a batch."""
    while len(array) > SHORT_AXIS:
        array = barrier(functools.reduce(combine, strips(array, fill)))
    return functools.reduce(combine, columns(array))


def top(vector: jax.Array) -> jax.Array:
    """The largest entry."""
    return _folded(lax.max, False if vector.dtype == bool else -np.inf, vector)


def total(vector: jax.Array) -> jax.Array:
    """The sum of the entries."""
    return _folded(lax.add, 0, vector)
