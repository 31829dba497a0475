import jax
import numpy as np
import pytest
from distributional_cases import hats
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.test_util import check_grads

from bellman_jax.distributional import project

EVEN = np.linspace(-10, 10, 51)
UNEVEN = np.sinh(np.linspace(-3, 3, 51))


@settings(max_examples=40)
@given(st.integers(0, 2**31), st.sampled_from([0, 1e-12, 1e-6, 1e-2, 30]), st.floats(0.1, 30))
def test_it_is_the_hat_projection_and_keeps_the_mass_and_the_clipped_mean(seed, unevenness, spread):
    rng = np.random.default_rng(seed)
    atoms = np.cumsum(1 + unevenness * rng.random(51) ** 4)
    values, weights = rng.normal(atoms.mean(), spread * atoms.std() / 10, (3, 20)), rng.dirichlet(np.ones(20), 3)
    result = np.asarray(project(values, weights, atoms))
    np.testing.assert_allclose(result, [hats(*row, atoms) for row in zip(values, weights, strict=True)], atol=1e-13)
    np.testing.assert_allclose(result.sum(-1), 1, atol=1e-14)
    np.testing.assert_allclose(result @ atoms, (weights * values.clip(atoms[0], atoms[-1])).sum(-1), rtol=1e-13)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("atoms", [EVEN, UNEVEN, EVEN / 100 + 1000], ids=["even", "uneven", "far from 0"])
def test_a_target_on_an_atom_or_outside_the_support_keeps_its_mass(atoms, dtype):
    atoms = atoms.astype(dtype)
    values = np.concatenate([atoms, [-np.inf, -1e30, 1e30, np.inf]]).astype(dtype)[:, None]
    result = project(values, np.ones(1, dtype), atoms)
    assert result.dtype == dtype
    np.testing.assert_array_equal(result, np.eye(51)[[*range(51), 0, 0, 50, 50]])


def test_it_agrees_with_rlax(default_promotion):
    rlax = pytest.importorskip("rlax")
    rng = np.random.default_rng(0)
    values, weights = rng.normal(0, 8, (3, 20)), rng.dirichlet(np.ones(20), 3)
    for atoms in (EVEN, UNEVEN):
        expected = jax.jit(jax.vmap(rlax.categorical_l2_project, (0, 0, None)))(values, weights, atoms)
        np.testing.assert_allclose(project(values, weights, atoms), expected, atol=1e-13)


def test_batches_broadcast_and_a_failure_stays_in_its_own_row():
    rng = np.random.default_rng(0)
    values, weights = rng.normal(0, 8, (3, 20)), rng.dirichlet(np.ones(20))
    values[1, 3] = np.nan
    atoms = np.stack([EVEN, UNEVEN, EVEN[::-1]])
    result = np.asarray(jax.jit(project)(values, weights, atoms[:, None]))
    assert np.isnan(result[2]).all()
    assert np.isnan(result[:, 1]).any(-1).all()
    for grid, row in [(0, 0), (0, 2), (1, 0), (1, 2)]:
        np.testing.assert_allclose(result[grid, row], hats(values[row], weights, atoms[grid]), atol=1e-14)


def test_derivatives_match_differences_and_hold_on_atoms_and_at_infinity():
    rng = np.random.default_rng(0)
    check_grads(jax.jit(project), (rng.normal(0, 8, 20), rng.dirichlet(np.ones(20)), UNEVEN), 1, eps=1e-7)
    slope = jax.jit(jax.grad(lambda values: project(values, np.ones(5), EVEN) @ EVEN))
    np.testing.assert_allclose(slope(np.array([-10, EVEN[7], 10, 11, np.inf])), [1, 1, 1, 0, 0], atol=1e-12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0.0], [1.0], [0, 2, 1]), "strictly increasing in float64; atom 1 is 2.0"),
        (([0.0], [1.0], [0, np.inf]), "finite"),
        (([0.0], [1.0], 51), "at least two"),
        (([0.0, 1.0], [1.0], [0, 1]), r"both have shape \[..., N\]"),
        ((np.zeros((2, 1)), np.ones((3, 1)), [0, 1]), "do not broadcast"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        project(*arguments)
