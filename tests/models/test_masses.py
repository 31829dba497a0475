import gc

import jax
import numpy as np
import pytest

import bellman_jax as bj
from bellman_jax.models import masses

STATES = 150


def uniform(row_sum=1.0, **options):
    return bj.MDP.dense(np.full((STATES, 3, STATES), row_sum / STATES), np.ones((STATES, 3)), 0.5, **options)


def test_a_table_that_is_changed_as_a_pytree_is_checked_again():
    mdp = uniform(normalize=True)
    np.testing.assert_allclose(bj.solve(mdp).value, 2)
    np.testing.assert_allclose(bj.solve(jax.tree.map(lambda leaf: leaf * 1.5, mdp)).value, 1.5 / (1 - 0.75))
    with pytest.raises(ValueError, match="state 0, action 0: the row has a probability that is negative"):
        bj.solve(jax.tree.map(lambda leaf: -leaf if leaf.ndim == 3 else leaf, mdp))


def test_the_sums_are_kept_once_and_go_with_their_table():
    gc.collect()
    before, mdp = set(masses._masses), uniform(3.0, normalize=True)
    np.testing.assert_allclose(bj.bellman(mdp.replace(discount=0.25), np.full(STATES, 4)), 2)
    assert len(set(masses._masses) - before) == 1
    del mdp
    gc.collect()
    assert set(masses._masses) <= before


def test_known_sums_leave_derivatives_as_they_were():
    mdp = uniform(3.0, normalize=True)
    by_reward = jax.grad(lambda reward: bj.evaluate(mdp.replace(reward=reward), action=[0] * STATES).value[0])
    np.testing.assert_allclose(by_reward(mdp.reward)[:, 0], (np.arange(STATES) == 0) + 1 / STATES)
