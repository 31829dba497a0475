"""Turns what users pass into JAX arrays of a known dtype and shape."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax.core.host import aligned_copy
from bellman_jax.core.pytrees import Shape, is_concrete

# A NumPy array, a JAX array, a nested list or a number.
ArrayLike = Any
AnyArray = jax.Array | np.ndarray


def as_array(name: str, given: ArrayLike) -> AnyArray:
    """`given` as an array of real numbers, not yet cast or moved."""
    if isinstance(given, jax.Array):
        result: AnyArray = given
    elif not is_concrete(given):
        result = jnp.asarray(given)
    else:
        try:
            result = np.asarray(given)
        except ValueError as error:
            raise ValueError(f"{name} is not a rectangular array: {error}") from None
    if not (result.dtype.kind in "biuf" or jnp.issubdtype(result.dtype, jnp.floating)):
        raise TypeError(f"{name} must be an array of real numbers; got {type(given).__name__} of {result.dtype}")
    return result


def float_dtype(*given: ArrayLike) -> np.dtype:
    """The dtype to compute in. Python numbers adapt; integers and half floats count as the default float."""
    default = jax.dtypes.canonicalize_dtype(np.float64)
    dtypes = []
    for item in given:
        if item is None or type(item) in (int, float) or getattr(item, "weak_type", False):
            continue
        is_single = getattr(item, "dtype", None) == np.float32
        dtypes.append(np.dtype(np.float32) if is_single else default)
    return np.result_type(*dtypes) if dtypes else default


def to_device(array: AnyArray, dtype: Any, shape: Shape | None = None) -> jax.Array:
    """`array`, cast and broadcast. Later writes to a NumPy input do not reach the result."""
    shape = array.shape if shape is None else shape
    if isinstance(array, jax.Array):
        if array.dtype != dtype or array.weak_type:
            array = array.astype(dtype)
        return array if array.shape == shape else jnp.broadcast_to(array, shape)
    return jax.device_put(_cast(np.asarray(array) if array.shape == shape else np.broadcast_to(array, shape), dtype))


def as_argument(array: AnyArray, dtype: Any) -> Any:
    """As `to_device`, for one call of a compiled program. That takes a NumPy scalar faster than a transfer."""
    return to_device(array, dtype) if array.ndim or isinstance(array, jax.Array) else _cast(np.asarray(array), dtype)


def _cast(array: np.ndarray, dtype: Any) -> np.ndarray:
    try:
        with np.errstate(over="raise"):
            return aligned_copy(array, dtype) if array.ndim else array.astype(dtype)
    except FloatingPointError:
        # An infinity would pass for a forbidden action. NaN is refused wherever it matters.
        too_large = np.isfinite(array) & (np.abs(array) > np.finfo(dtype).max)
        return _cast(np.where(too_large, np.nan, array), dtype)


def as_indices(array: AnyArray, count: int) -> AnyArray:
    """`array`, safe to cast to int32: what is not one of `range(count)` stays outside it."""
    if array.dtype.kind in "bi" and array.dtype.itemsize <= 4:
        return array
    if isinstance(array, np.ndarray) and array.dtype.kind == "i" and array.view(f"u{array.itemsize}").max() < count:
        return array
    xp: Any = jnp if isinstance(array, jax.Array) else np
    if array.dtype.kind in "iu":
        array = array.astype(float)
    return xp.where((array >= 0) & (array < count) & (array == xp.floor(array)), array, -1)


def as_flags(name: str, array: AnyArray) -> AnyArray:
    """`array`, once it is known to hold truth values, and not indices or weights."""
    if array.dtype != bool and is_concrete(array):
        values = np.asarray(array)
        if (other := (values != 0) & (values != 1)).any():
            raise ValueError(f"{name} must hold True or False for each entry; got {values[other][0]}")
    return array


def batch_axes(name: str, array: AnyArray, **sizes: int) -> Shape:
    """The batch shape of `array`, whose last axes must have the named `sizes`."""
    split = array.ndim - len(sizes)
    if split < 0 or array.shape[split:] != tuple(sizes.values()):
        where = ", ".join(f"{axis.rstrip('_')} = {size}" for axis, size in sizes.items() if not axis.endswith("_"))
        layout = ", ".join(axis.rstrip("_") for axis in sizes)
        raise ValueError(f"{name} must have shape [..., {layout}] with {where}; got {array.shape}")
    return array.shape[:split]


def common_batch(shapes: dict[str, Shape]) -> Shape:
    """The shape to which the named batch shapes broadcast."""
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items() if shape)
        raise ValueError(f"batch axes do not broadcast: {listed}") from None
