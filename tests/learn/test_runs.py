"""Batches, curves, continued runs and JAX's transforms."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from learning_cases import KEYS, A, S, assert_same, model, policy

import bellman_jax as bj
from bellman_jax import learn
from bellman_jax.core import schedule
from bellman_jax.learn.engine import execution

MDP = model()


def member(tree, index):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], tree)


@pytest.mark.parametrize(
    "learner",
    [
        learn.q_learning,
        functools.partial(learn.expected_sarsa, epsilon=learn.ByVisits(power=0.2)),
        functools.partial(learn.soft_q_learning, temperature=0.3, reward_noise=1.0),
    ],
)
def test_the_same_key_gives_the_same_run_alone_or_in_a_batch(learner):
    mdp, keys = model(dtype=np.float32), jax.random.split(jax.random.key(1), 70)
    batch = learner(keys, mdp, 2000)
    for index in (0, 33, 69):
        assert_same(learner(keys[index], mdp, 2000), member(batch, index))
    assert len(np.unique(batch.q, axis=0)) == 70


@pytest.mark.usefixtures("unoptimized")
def test_keys_models_and_hyperparameters_broadcast():
    discounts, rates = np.array([0.5, 0.9])[:, None, None], np.array([0.1, 0.2, 0.4])[:, None]
    batch = learn.q_learning(KEYS, MDP.replace(discount=discounts), 200, rates, 0.3)
    assert batch.q.shape == (2, 3, 8, S, A)
    assert_same(learn.q_learning(KEYS[5], MDP.replace(discount=0.9), 200, 0.4, 0.3), member(batch, (1, 2, 5)))


def test_jit_vmap_sharding_and_the_gpu_schedule_agree(monkeypatch):
    def run(key, mdp, rate):
        return learn.q_learning(key, mdp, 200, rate, 0.3).q

    rates = np.linspace(0.1, 0.8, 8)
    expected = run(KEYS, MDP, rates)
    assert_same(jax.jit(jax.vmap(run, (0, None, 0)))(KEYS, MDP, rates), expected)
    split = NamedSharding(Mesh(np.array(jax.devices()), ("runs",)), PartitionSpec("runs"))
    sharded = run(jax.device_put(KEYS, split), MDP, rates)
    assert len(sharded.devices()) == 4
    assert_same(sharded, expected)
    monkeypatch.setattr(execution, "over_batch", jax.jit(schedule.side_by_side, static_argnums=0))
    assert_same(run(KEYS, MDP, rates), expected)


@pytest.mark.usefixtures("unoptimized")
def test_vmap_reaches_into_a_schedule():
    def run(first):
        return learn.q_learning(0, MDP, 200, optax.constant_schedule(first), 0.3).q

    np.testing.assert_allclose(jax.vmap(run)(jnp.array([0.1, 0.4]))[1], learn.q_learning(0, MDP, 200, 0.4, 0.3).q)


@pytest.mark.usefixtures("unoptimized")
def test_gradients_follow_the_sampled_path():
    def total(rate, scale):
        mdp = MDP.replace(reward=scale * jnp.nan_to_num(MDP.reward))
        return learn.q_learning(KEYS[:2], mdp, 200, rate, behavior=policy(0)).value.sum()

    value, gradient = jax.jit(total), jax.jit(jax.grad(total, (0, 1)))(0.1, 1.0)
    slopes = [(value(0.1 + a, 1.0 + b) - value(0.1 - a, 1.0 - b)) / 2e-6 for a, b in ((1e-6, 0), (0, 1e-6))]
    np.testing.assert_allclose(gradient, slopes, rtol=1e-5)


@pytest.mark.usefixtures("unoptimized")
def test_new_values_do_not_recompile():
    traces = []

    def measure(run):
        traces.append(None)
        return run.value

    def run(seed):
        rate = learn.ByVisits(1 / seed, 0.5 + seed / 10)
        learn.q_learning(seed, model(seed, seed / 10), 50, rate, seed / 10, max_episode_steps=seed, measure=measure)
        return len(traces)

    assert run(2) == run(3) > 0


@pytest.mark.parametrize(
    "learner",
    [
        functools.partial(learn.sarsa, epsilon=optax.linear_schedule(1, 0, 300)),
        functools.partial(learn.n_step_td, n=4),
    ],
)
@pytest.mark.usefixtures("unoptimized")
def test_a_continued_run_is_the_uninterrupted_one(learner):
    run = functools.partial(learner, KEYS, MDP, max_episode_steps=3, record_every=50)
    whole, rest = run(steps=300), run(steps=150, state=run(steps=150).state)
    assert_same((rest.value, rest.state), (whole.value, whole.state))
    assert_same(rest.curves, member(whole.curves, np.s_[:, 3:]))


@pytest.mark.usefixtures("unoptimized")
def test_curves_and_episodes_hold_what_happened():
    mdp = bj.problems.cycle([1, 2, 4], 0.5).replace(start=[1, 0, 0], minimize=True)
    options = {"reference": [9, 9, 9], "measure": lambda run: {"first": run.value[0]}, "record_episodes": 3}
    run = learn.td(0, mdp, None, 7, 1.0, max_episode_steps=3, record_every=2, **options)
    expected = learn.Curves(
        step=np.array([2, 4, 6, 7]),
        reward=np.array([1.5, 2.5, 3, 1]),
        episodes=np.array([0, 1, 1, 0]),
        episode_return=np.array([np.nan, 7, 7, np.nan]),
        discounted_return=np.array([np.nan, 3, 3, np.nan]),
        error=np.array([9, 7, 7, 5.875]),
        measure={"first": np.array([1, 2, 2, 3.125])},
    )
    assert_same(run.curves, expected)
    assert_same(run.episodes, learn.Episodes(np.array([7, 7, np.nan]), np.array([3, 3, np.nan]), np.array([3, 3, 0])))


@pytest.mark.usefixtures("unoptimized")
def test_the_error_curve_skips_forbidden_actions():
    exact = bj.solve(MDP).q
    run = learn.q_learning(KEYS, MDP, 20_000, epsilon=1.0, reference=exact, record_every=1000)
    np.testing.assert_array_equal(run.curves.error[:, -1], np.nanmax(jnp.abs(run.q - exact[None]), (1, 2)))
    assert run.curves.error[:, -1].mean() < run.curves.error[:, 0].mean() / 2


@pytest.mark.usefixtures("unoptimized")
def test_memory_grows_neither_with_the_steps_nor_with_a_shared_table():
    mdp = bj.problems.random_dense(0, 200, 4)
    rewards = mdp.replace(reward=np.zeros((64, 200, 4)))
    run = jax.jit(lambda mdp: learn.q_learning(0, mdp, 10**9, 0.1, record_every=10**8).q)
    assert run.lower(rewards).compile().memory_analysis().temp_size_in_bytes < 6 * mdp.transitions.nbytes


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads the program of a CPU")
@pytest.mark.usefixtures("unoptimized")
def test_a_step_copies_no_table():
    mdp = bj.MDP.sparse(np.zeros((1001, 3, 1), int), np.ones((1001, 3, 1)), np.zeros((1001, 3)), 0.9)
    run = jax.jit(lambda keys, mdp: learn.sarsa(keys, mdp, 10, epsilon=learn.ByVisits()).q)
    for keys in (KEYS[0], KEYS[:3]):
        blocks = run.lower(keys, mdp).compile().as_text().split("\n\n")
        loops = [block for block in blocks if re.match(r"%\S*region", block)]
        assert any(re.search(r"\[(3003|9009)\]", block) for block in loops)
        assert not re.findall(r"\[(?:3003|9009|3,3003)\]\S* copy\(", "".join(loops))


def test_a_run_whose_every_input_is_a_constant_compiles():
    def run():
        return learn.simulate(0, bj.problems.corridor(), action=[0, 1, 1, 0], steps=1).next_state

    assert_same(jax.jit(run)(), run())


def test_a_members_wild_state_does_not_reach_its_neighbours_table():
    @jax.jit
    def run(shift):
        next_state = MDP.next_state[None] + shift[:, None, None, None]
        return learn.q_learning(
            0,
            MDP.replace(
                next_state=next_state, terminal=None, reward=jnp.ones((S, A)), probability=jnp.full((S, A, 3), 1 / 3)
            ),
            200,
            0.4,
            0.3,
        ).q

    wild, tame = run(np.int32([S, 0, -S])), run(np.int32([0, 0, 0]))
    assert np.isnan(wild[::2]).all()
    assert_same(wild[1], tame[1])


@pytest.mark.usefixtures("unoptimized")
def test_an_invalid_member_is_nan_and_leaves_the_others_alone():
    @jax.jit
    def run(scale, rate):
        mdp = MDP.replace(probability=MDP.probability[None] * scale[:, None, None, None])
        return learn.q_learning(0, mdp, 200, rate, 0.3)

    runs = run(np.array([1, 1.5, 1]), np.array([0.4, 0.4, -1]))
    assert np.isnan(runs.q[1:]).all()
    assert np.isnan(runs.policy[1:]).all()
    assert (runs.action[1:] == -1).all()
    assert_same(member(runs, 0), learn.q_learning(0, MDP, 200, 0.4, 0.3))
    with pytest.raises(ValueError, match="batch member 1: state comes from a run that failed"):
        learn.q_learning(0, MDP, 200, 0.4, 0.3, state=runs.state)
