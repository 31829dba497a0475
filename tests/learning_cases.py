"""One small model with every option, shared by the tests of learners so that they share compiled programs."""

import jax
import numpy as np

import bellman_jax as bj

S, A, K = 5, 3, 3
KEYS = jax.random.split(jax.random.key(0), 8)


def model(seed=0, discount=0.7, minimize=False, dtype=np.float64):
    """State 4 is terminal, and two actions are forbidden. What should be ignored is NaN."""
    rng = np.random.default_rng(seed)
    mask = np.ones((S, A), bool)
    mask[0, 0] = mask[2, 1] = False
    terminal = np.arange(S) == 4
    ignored = ~mask | terminal[:, None]
    probability = np.where(ignored[..., None], np.nan, rng.dirichlet(np.full(K, 3), (S, A)))
    return bj.MDP.sparse(
        rng.integers(S, size=(S, A, K)),
        probability.astype(dtype),
        np.where(ignored, np.nan, rng.normal(size=(S, A))).astype(dtype),
        discount,
        outcome_reward=0.3 * rng.normal(size=(S, A, K)).astype(dtype),
        done=rng.random((S, A, K)) < 0.1,
        mask=mask,
        terminal=terminal,
        minimize=minimize,
    )


def policy(seed):
    """Random probabilities on the actions that `model` allows."""
    weights = np.random.default_rng(seed).uniform(0.2, 1, (S, A)) * np.asarray(model().mask)
    return weights / weights.sum(1, keepdims=True)


def rows(log):
    """An unbatched log as tuples of state, action, reward, next state, done and truncated."""
    fields = (log.state, log.action, log.reward, log.next_state, log.done, log.truncated)
    return list(zip(*(np.asarray(field).tolist() for field in fields), strict=True))


def assert_same(left, right):
    """Two pytrees are equal to the last bit."""
    jax.tree.map(np.testing.assert_array_equal, left, right)
