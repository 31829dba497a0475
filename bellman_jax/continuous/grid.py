"""A rectilinear grid, and multilinear interpolation on it."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from bellman_jax.core.inputs import ArrayLike, as_array, batch_axes, float_dtype, to_device
from bellman_jax.core.pytrees import Shape, is_concrete
from bellman_jax.core.reductions import row_sum, take
from bellman_jax.models.faults import first


@jax.tree_util.register_pytree_node_class
class Grid:
    """All combinations of the nodes along D axes: an immutable pytree. They are states, numbered row-major.

    A point is always D coordinates along its last axis, also where D is 1.

    >>> import bellman_jax as bj
    >>> grid = bj.continuous.Grid([0, 1, 3], [0, 10])
    >>> grid.num_states, float(grid.interpolate(grid.points.sum(1), [2, 5]))
    (6, 7.0)

    Args:
        *axes: for each dimension, two or more increasing coordinates. They need not be evenly spaced.
    """

    def __init__(self, *axes: ArrayLike) -> None:
        if not axes:
            raise TypeError("a grid needs at least one axis")
        with jax.ensure_compile_time_eval():
            arrays = [as_array(f"axis {number}", axis) for number, axis in enumerate(axes)]
            dtype = float_dtype(*arrays)
            self._axes = tuple(to_device(array, dtype) for array in arrays)
        for number, axis in enumerate(self._axes):
            _check_axis(number, axis)
        if self.num_states >= 2**31:
            raise ValueError(f"a grid of shape {self.shape} has {self.num_states:,} states; the limit is 2**31 - 1")

    def tree_flatten(self) -> tuple[tuple[jax.Array, ...], None]:
        return self._axes, None

    @classmethod
    def tree_unflatten(cls, _: None, axes: Any) -> "Grid":
        grid = object.__new__(cls)
        grid._axes = tuple(axes)
        return grid

    def __repr__(self) -> str:
        return f"Grid({' × '.join(str(np.size(axis)) for axis in self._axes)})"

    @property
    def axes(self) -> tuple[jax.Array, ...]:
        """The nodes along each dimension."""
        return self._axes

    @property
    def shape(self) -> Shape:
        """The number of nodes along each dimension. `value.reshape(grid.shape)` lays values out on the grid."""
        return tuple(len(axis) for axis in self._axes)

    @property
    def ndim(self) -> int:
        """D."""
        return len(self._axes)

    @property
    def num_states(self) -> int:
        """S."""
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The float type of the nodes, and of the models that are built on them."""
        return self._axes[0].dtype

    @property
    def strides(self) -> Shape:
        """How far apart the numbers of neighbouring states are, along each dimension."""
        return tuple(math.prod(self.shape[dimension + 1 :]) for dimension in range(self.ndim))

    @property
    def points(self) -> jax.Array:
        """The [S, D] coordinates of the states."""
        return _points(self)

    def corners(self, point: ArrayLike) -> tuple[jax.Array, jax.Array]:
        """The states [..., 2^D] at the corners of the cell around each `point` [..., D], and their weights.

        The weights are a distribution whose mean is the point, so they can serve as transition probabilities.
        A point outside the grid counts as the nearest one on it, and NaN gets weights of NaN.

        >>> import bellman_jax as bj
        >>> [part.tolist() for part in bj.continuous.Grid([0, 1, 3]).corners([1.5])]
        [[1, 2], [0.75, 0.25]]
        """
        return _corners(self, self._as_point(point))

    def nearest(self, point: ArrayLike) -> jax.Array:
        """The [...] state that is nearest to each `point` [..., D], or -1 for NaN."""
        return _nearest(self, self._as_point(point))

    def interpolate(self, table: ArrayLike, point: ArrayLike, axis: int = -1) -> jax.Array:
        """Reads `table`, whose `axis` runs over the states, at each `point` [..., D]. Its axes replace that one.

        So values [S] at points [N, D] give [N], a batch [B, S] gives [B, N], and `q` with `axis=-2` gives [N, A].
        An infinite entry affects only the points that give it some weight.
        """
        table = as_array("table", table)
        axis = normalize_axis_index(axis, table.ndim)
        if table.shape[axis] != self.num_states:
            raise ValueError(
                f"axis {axis} of the table must have an entry for each of the {self.num_states} states; "
                f"its shape is {table.shape}"
            )
        return _interpolate(self, table, self._as_point(point), axis)

    def _as_point(self, given: ArrayLike) -> ArrayLike:
        point = as_array("point", given)
        batch_axes("point", point, D=self.ndim)
        return point


def _check_axis(number: int, axis: jax.Array) -> None:
    if axis.ndim != 1 or len(axis) < 2:
        raise ValueError(
            f"axis {number} must be a list of at least two coordinates, as in Grid(x, y); its shape is {axis.shape}"
        )
    if not is_concrete(axis):
        return
    nodes = np.asarray(axis)
    if (wrong := ~(np.isfinite(nodes) & np.append(True, nodes[1:] > nodes[:-1]))).any():
        (node,) = first(wrong)
        after = f", after {nodes[node - 1]}" if node else ""
        raise ValueError(
            f"axis {number} must be finite and increasing in {axis.dtype}; node {node} is {nodes[node]}{after}"
        )


@jax.jit
def _points(grid: Grid) -> jax.Array:
    # Or, under jit, XLA computes whole tables from a constant grid while it compiles, and slowly.
    axes = jax.lax.optimization_barrier(grid.axes)
    return jnp.stack(jnp.meshgrid(*axes, indexing="ij"), -1).reshape(-1, grid.ndim)


def _cell(axis: jax.Array, x: jax.Array) -> jax.Array:
    """The last cell that begins at or below each `x`, or else the first. `jnp.searchsorted` is several times slower."""
    strides, count = [], len(axis) - 1
    while count > 1:
        strides.append(count // 2)
        count -= count // 2

    def halve(cell: jax.Array, stride: jax.Array) -> tuple[jax.Array, None]:
        return jnp.where(take(axis, cell + stride) <= x, cell + stride, cell), None

    return jax.lax.scan(halve, jnp.zeros_like(x, np.int32), jnp.asarray(strides, np.int32))[0]


def _locate(axis: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The cell of each `x`, and how far through it that lies."""
    x = x.astype(axis.dtype)
    cell = _cell(axis, jax.lax.stop_gradient(x))
    # Unlike `clip`, this keeps the whole derivative on the grid's edge.
    x = jnp.where(x < axis[0], axis[0], jnp.where(x > axis[-1], axis[-1], x))
    low, high = take(axis[:-1], cell), take(axis[1:], cell)
    share = (x - low) / (high - low)
    # A GPU's division is approximate. A share must not pass 1, and a node must weigh exactly 1.
    excess = jnp.where((share > 1) | (x == high), share - 1, 0)
    return cell, share - jax.lax.stop_gradient(excess)


@jax.jit
def _corners(grid: Grid, point: jax.Array) -> tuple[jax.Array, jax.Array]:
    states: list[Any] = [0]
    weights: list[Any] = [1]
    for dimension, (axis, stride) in enumerate(zip(grid.axes, grid.strides, strict=True)):
        cell, share = _locate(axis, point[..., dimension])
        states = [state + stride * node for state in states for node in (cell, cell + 1)]
        weights = [weight * part for weight in weights for part in (1 - share, share)]
    return jnp.stack(states, -1), jnp.stack(weights, -1)


@jax.jit
def _nearest(grid: Grid, point: jax.Array) -> jax.Array:
    state: Any = 0
    for dimension, (axis, stride) in enumerate(zip(grid.axes, grid.strides, strict=True)):
        cell, share = _locate(axis, point[..., dimension])
        state += stride * jnp.where(share > 0.5, cell + 1, cell)
    return jnp.where(jnp.isnan(point).any(-1), -1, state)


@functools.partial(jax.jit, static_argnames="axis")
def _interpolate(grid: Grid, table: jax.Array, point: jax.Array, axis: int) -> jax.Array:
    state, weight = _corners(grid, point)
    dtype = float_dtype(weight, table) if table.dtype.kind == "f" else grid.dtype
    entries = jnp.take(table, state, axis, mode="clip").astype(dtype)
    weight = weight.astype(dtype).reshape((1,) * axis + weight.shape + (1,) * (table.ndim - axis - 1))
    # Kept apart so that an infinity reaches neither the corners of no weight nor derivatives.
    is_finite = jnp.isfinite(entries)
    infinite = jnp.where(~is_finite & (weight > 0), jax.lax.stop_gradient(entries), 0)
    return row_sum(jnp.moveaxis(weight * jnp.where(is_finite, entries, 0) + infinite, axis + state.ndim - 1, -1))
