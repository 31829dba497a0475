import jax
import numpy as np
import pytest
import scipy.stats

from bellman_jax import problems


def test_dense_rows_are_flat_dirichlet_and_rewards_uniform():
    mdp = problems.random_dense(0, 5, 4, batch_shape=100)
    assert scipy.stats.kstest(np.ravel(mdp.transitions[..., 0]), scipy.stats.beta(1, 4).cdf).pvalue > 0.01
    assert scipy.stats.kstest(np.ravel(mdp.reward), "uniform").pvalue > 0.01


def test_garnet_successors_are_distinct_and_uniform():
    successors = np.sort(problems.garnet(0, 6, 4, 3, batch_shape=100).next_state).reshape(-1, 3)
    assert (np.diff(successors) > 0).all()
    counts = np.unique(successors, axis=0, return_counts=True)[1]
    assert len(counts) == 20
    assert scipy.stats.chisquare(counts).pvalue > 0.01


def test_a_member_depends_on_the_seed_and_not_on_the_batch():
    few, many = (
        problems.random_dense(jax.random.key(0), 5, 4, batch_shape=2),
        problems.random_dense(0, 5, 4, batch_shape=100),
    )
    np.testing.assert_allclose(few.transitions, many.transitions[:2], rtol=1e-6)
    assert not np.allclose(few.reward, problems.random_dense(1, 5, 4, batch_shape=2).reward)


def test_mazes_share_one_table():
    mdp = problems.random_maze(0, 3, 4, batch_shape=5)
    assert (mdp.batch_shape, mdp.probability.shape) == ((5,), (12, 4, 3))
    assert (mdp.reward[:, -1] == 0).all()


def test_impossible_sizes_are_refused():
    with pytest.raises(ValueError, match="exceeds num_states"):
        problems.garnet(0, 3, 2, 4)
    with pytest.raises(ValueError, match="at least 1"):
        problems.random_dense(0, 0, 2)
