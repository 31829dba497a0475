import numpy as np
import pytest

import bellman_jax as bj
from bellman_jax.testing import assert_contraction, assert_monotone

DISCOUNTS = [0.5, 0.9]
UNIFORM = np.full((5, 3), 1 / 3)


@pytest.mark.parametrize("policy", [None, UNIFORM])
@pytest.mark.parametrize(("backup", "shape"), [(bj.bellman, (2, 5)), (bj.bellman_q, (2, 5, 3))])
def test_the_four_backups_are_monotone_contractions_of_modulus_discount(backup, shape, policy):
    mdp = bj.problems.garnet(0, 5, 3, 2, DISCOUNTS)

    def operator(values):
        return backup(mdp, values, policy)

    assert_monotone(operator, np.zeros(shape))
    assert_contraction(operator, np.zeros(shape), DISCOUNTS)
    with pytest.raises(AssertionError, match=r"modulus 0.89 in batch member \(1,\)"):
        assert_contraction(operator, np.zeros(shape), [0.5, 0.89])


def test_a_small_negative_weight_is_found():
    weights = np.array([[0.9, -0.01], [0.0, 0.5]])
    assert_contraction(lambda x: weights @ x, np.zeros(2), 0.91)
    with pytest.raises(AssertionError, match=r"lowered output \(0,\)"):
        assert_monotone(lambda x: weights @ x, np.zeros(2))


def test_nan_is_no_pass():
    with pytest.raises(AssertionError, match="NaN"):
        assert_contraction(lambda x: x * np.nan, np.zeros(2), 0.5)
