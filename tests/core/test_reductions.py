import math

import jax
import numpy as np
import pytest

from bellman_jax.core.reductions import largest, row_max, row_sum, sum_roundings


@pytest.mark.parametrize("width", [1, 5, 16, 17, 130, 5000])
def test_a_float32_sum_is_within_its_stated_roundings(width):
    """Each small term is lost if it is added to the first on its own."""
    row = np.full(width, 2.0**-24, np.float32)
    row[0] = 1
    error = abs(float(jax.jit(row_sum)(row)) - math.fsum(row))
    assert error <= sum_roundings(width, row.dtype) * 2.0**-24 * math.fsum(row)
    assert sum_roundings(width, row.dtype) <= math.log2(width) + 2


def test_nan_reaches_the_largest():
    assert np.isnan(largest(np.array([1, np.nan, 3]))[0])


@pytest.mark.parametrize("dtype", [bool, np.int32, np.uint32, np.float32])
def test_a_long_row_has_its_own_maximum_in_each_type(dtype):
    rows = (np.eye(38, 37) * 3 - 5 * (np.dtype(dtype).kind in "if")).astype(dtype)
    np.testing.assert_array_equal(row_max(jax.numpy.asarray(rows)), rows.max(1))
