import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.extend.random import threefry_2x32
from learning_cases import model

import bellman_jax as bj
from bellman_jax.learn.agents.policies import pick
from bellman_jax.learn.engine.noise import Noise, threefry
from bellman_jax.models.outcomes import list_outcomes, locate, sampler, thresholds

EVEN_BITS = np.linspace(0, 2**32 - 1, 20_000).astype(np.uint32)


def test_generator_is_threefry():
    key, counter = np.uint32([7, 2**32 - 1]), np.uint32([5, 2**31])
    np.testing.assert_array_equal(threefry(tuple(key), tuple(counter)), threefry_2x32(key, counter))


def test_draws_have_their_distributions():
    @jax.jit
    def draws():
        noise, shape = Noise((jnp.uint32(1), jnp.uint32(2)), jnp.int32(3)), (20_000,)
        gammas = noise.gamma(jnp.broadcast_to(jnp.float32([[1], [3.5], [1e6]]), (3, *shape)))
        return noise.uniform(np.float64, shape), noise.normal(np.float64, shape), *gammas

    laws = [scipy.stats.uniform, scipy.stats.norm, *(scipy.stats.gamma(shape) for shape in (1, 3.5, 1e6))]
    for sample, law in zip(draws(), laws, strict=True):
        assert scipy.stats.kstest(np.asarray(sample, float), law.cdf).pvalue > 1e-3


def test_the_draw_after_a_coin_is_uniform_on_either_side():
    def draws(time):
        noise = Noise((jnp.uint32(1), jnp.uint32(2)), time)
        return noise.coin(jnp.asarray(0.01)), noise.uniform(np.float64)

    heads, uniform = jax.device_get(jax.jit(jax.vmap(draws))(np.arange(10**6, dtype=np.int32)))
    assert heads.mean() == pytest.approx(0.01, rel=0.04)
    assert min(scipy.stats.kstest(uniform[side], "uniform").pvalue for side in (heads, ~heads)) > 1e-3


@jax.jit
def _both_draws(weights):
    times, key = jnp.arange(len(EVEN_BITS), dtype=np.int32), (jnp.uint32(1), jnp.uint32(2))
    return locate(thresholds(weights), EVEN_BITS, len(weights)), jax.vmap(lambda time: pick(weights, Noise(key, time)))(
        times
    )


@settings(max_examples=60)
@given(st.sampled_from([1, 4, 11, 300]), st.integers(0, 1000), st.floats(-20, 20))
def test_draws_are_in_proportion_and_never_impossible(width, seed, log_scale):
    rng = np.random.default_rng(seed)
    weights = rng.exponential(size=width) ** 4 * (rng.random(width) < 0.6)
    weights[rng.integers(width)] = 1
    for drawn, slack in zip(_both_draws(np.float32(weights * 10**log_scale)), (2e-4, 0.015), strict=True):
        shares = np.bincount(drawn, minlength=width) / len(drawn)
        np.testing.assert_allclose(shares, weights / weights.sum(), atol=slack)
        assert not shares[weights == 0].any()


def test_a_long_row_spreads_its_rounding():
    widths = np.diff(np.asarray(jax.jit(thresholds)(np.ones(1_000_000)), np.int64), prepend=0)
    np.testing.assert_allclose(widths / 2**31, 1e-6, rtol=1e-3)


def _ragged():
    rng = np.random.default_rng(0)
    table = np.zeros((60, 30))
    table[np.arange(60), rng.integers(30, size=60)] = 1
    table[7], table[20, :9] = rng.random(30), 1
    table /= table.sum(1, keepdims=True)
    options = {"outcome_reward": rng.normal(size=table.shape), "done": rng.random(table.shape) < 0.2}
    mdp = bj.MDP.from_pairs(*divmod(np.arange(60), 2), scipy.sparse.csr_array(table), np.ones(60), 0.9, **options)
    assert "ragged" in repr(mdp)
    return mdp


@pytest.mark.parametrize("build", [model, _ragged, lambda: bj.problems.random_dense(0, 20, 2)])
def test_listing_and_sampling_agree_with_the_backup(build):
    mdp = build()
    value = np.random.default_rng(1).normal(size=mdp.num_states)
    q = np.asarray(bj.q_values(mdp, value))
    is_used = np.isfinite(q) & (q != 0)
    listed, mass = np.zeros((2, *q.shape))
    for rows in jax.device_get(jax.jit(list_outcomes)(mdp)):
        targets = rows.reward + float(mdp.discount) * np.where(rows.ends, 0, value[rows.next_state])
        np.add.at(listed, (rows.state, rows.action), (rows.probability * targets).sum(1))
        np.add.at(mass, (rows.state, rows.action), rows.probability.sum(1))
    np.testing.assert_allclose(mass, is_used, atol=1e-12)
    np.testing.assert_allclose(listed[is_used], q[is_used], atol=1e-12)

    pair, bits = np.broadcast_arrays(np.arange(q.size, dtype=np.int32)[:, None], EVEN_BITS)
    state, reward, done = jax.device_get(
        jax.jit(lambda table, *draws: table.draw(*draws))(sampler(mdp.table), pair, bits)
    )
    value = value if mdp.terminal is None else np.where(mdp.terminal, 0, value)
    targets = (
        float(mdp.discount) * value[state] if done is None else reward + float(mdp.discount) * ~done * value[state]
    )
    np.testing.assert_allclose((mdp.reward + targets.mean(1).reshape(q.shape))[is_used], q[is_used], atol=2e-3)
