import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.interpolate import RegularGridInterpolator

from bellman_jax.continuous import Grid

LINE = (0.0, 1.0, 3.0)


@settings(max_examples=20)
@given(st.sampled_from([(14,), (4, 2, 3)]), st.integers(0, 2**31))
def test_interpolation_agrees_with_scipy_on_uneven_grids(shape, seed):
    rng = np.random.default_rng(seed)
    axes = [rng.normal() + rng.uniform(0.01, 2, size).cumsum() for size in shape]
    grid, table = Grid(*axes), rng.normal(size=shape)
    points = 3 * rng.normal(1, size=(6, 5, len(shape)))
    inside = points.clip([axis[0] for axis in axes], [axis[-1] for axis in axes])
    np.testing.assert_allclose(grid.interpolate(table.ravel(), points), RegularGridInterpolator(axes, table)(inside))
    nearest = RegularGridInterpolator(axes, table, "nearest")(inside)
    np.testing.assert_array_equal(table.ravel()[np.asarray(grid.nearest(points))], nearest)

    state, weight = map(np.asarray, grid.corners(points))
    assert (weight >= 0).all()
    np.testing.assert_allclose(weight.sum(-1), 1)
    np.testing.assert_allclose((weight[..., None] * np.asarray(grid.points)[state]).sum(-2), inside)


def test_the_points_axes_replace_the_states_axis():
    q = np.arange(24.0).reshape(4, 3, 2)
    np.testing.assert_allclose(Grid(LINE).interpolate(q, [[2.0], [0.0]], axis=-2), q[:, [1, 0]] + [[1], [0]])


def test_an_infinity_reaches_only_the_points_that_weigh_it():
    found = Grid(LINE).interpolate([-np.inf, 2, 4], [[0.5], [1.0], [3.0], [np.nan]])
    np.testing.assert_array_equal(found, [-np.inf, 2, 4, np.nan])
    assert Grid(LINE).nearest([np.nan]) == -1


def test_the_slope_is_whole_on_the_edge_and_zero_beyond_it():
    slope = jax.jit(jax.vmap(jax.grad(lambda x, grid: grid.interpolate([0, 2, 3], x)), (0, None)))
    np.testing.assert_allclose(slope(np.array([[-1.0], [0], [2], [3], [4]]), Grid(LINE))[:, 0], [0, 2, 0.5, 0.5, 0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Grid([0, 1], [0, 2, 2]), "axis 1 must be finite and increasing in float64; node 2 is 2.0, after 2.0"),
        (lambda: Grid([0, np.inf]), "node 1 is inf"),
        (lambda: Grid([1]), "at least two"),
        (lambda: Grid([LINE, LINE]), r"as in Grid\(x, y\)"),
        (lambda: Grid(*[np.arange(2000)] * 3), "8,000,000,000 states"),
        (lambda: Grid(LINE).corners([0.5, 1.5]), "with D = 1"),
        (lambda: Grid(LINE).interpolate([1, 2], [0.5]), "each of the 3 states"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
