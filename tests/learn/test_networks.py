import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from learning_cases import KEYS, A, S, assert_same, model, policy

import bellman_jax as bj
from bellman_jax import learn

GRID = "S... \n .#.H \n ...G"


def init(key):
    first, second = jax.random.split(key)
    return jax.random.normal(first, (12, 32)) / 2, jax.random.normal(second, (32, 4)) / 30, jnp.zeros(4)


def mlp(params, state):
    return jax.nn.relu(jax.nn.one_hot(state, 12) @ params[0]) @ params[1] + params[2]


def lookup(table, state):
    return table[state]


@pytest.mark.parametrize(
    "learner",
    [
        functools.partial(learn.dqn, epsilon=optax.linear_schedule(1, 0.1, 4000), double=True),
        functools.partial(learn.soft_actor_critic, temperature=0.03),
    ],
)
def test_networks_reach_a_near_optimal_policy_on_a_slippery_grid(float32_default, learner):
    mdp = bj.problems.grid_world(GRID, 0.9, slip=0.1, step_reward=-0.02, rewards={"H": -1})
    run = learner(KEYS[:2], mdp, mlp, init, optax.adam(2e-3), steps=6000, warmup=1500, max_episode_steps=30)
    best = bj.solve(mdp).value[0]
    assert (bj.evaluate(mdp, action=run.action).value[:, 0] > best - 0.03).all()
    assert (bj.evaluate(mdp, run.policy).value[:, 0] > best - 0.1).all()


SETTLING = {"learning_rate": optax.linear_schedule(0.03, 0, 15_000), "steps": 15_000, "capacity": 15_000}


@pytest.mark.parametrize("soft", [{}, {"temperature": 1.0, "prior": policy(2), "double": True}])
def test_dqn_on_a_table_finds_the_exact_values(soft):
    mdp = model(minimize=True)
    run = learn.dqn(0, mdp, lookup, np.zeros((S, A), np.float32), epsilon=1.0, **SETTLING, **soft)
    assert run.params.dtype == np.float32
    np.testing.assert_allclose(
        run.q, bj.solve(mdp, temperature=soft.get("temperature"), prior=soft.get("prior")).q, atol=0.15
    )


def test_the_actor_critic_on_a_table_finds_the_soft_optimum_at_its_tuned_temperature():
    mdp = model(minimize=True)
    run = learn.soft_actor_critic(0, mdp, lookup, np.zeros((S, A)), temperature=5, target_entropy=0.6, **SETTLING)
    exact = bj.solve(mdp, temperature=np.exp(run.params["log_temperature"]))
    np.testing.assert_allclose(run.policy, exact.policy, atol=0.04)
    np.testing.assert_allclose(run.value, exact.value, atol=0.1)
    visited = np.asarray(learn.simulate(0, mdp, run.policy, 5000).state)
    assert jax.scipy.special.entr(run.policy).sum(1)[visited].mean() == pytest.approx(0.6, abs=0.05)


@pytest.mark.usefixtures("unoptimized")
def test_double_targets_and_the_huber_loss_are_rlaxs(default_promotion):
    """Replay holds one step and SGD descends on it, while the target network follows every third update."""
    rlax = pytest.importorskip("rlax")
    rng = np.random.default_rng(0)
    states, rewards, table = rng.normal(size=(31, 2)), rng.normal(size=30), rng.normal(size=(2, A))
    actions, done = rng.integers(A, size=30), rng.random(30) < 0.2
    log = learn.Log(states[:-1], actions, rewards, states[1:], 0.9, done=done, num_actions=A)
    options = {"capacity": 1, "batch_size": 2, "warmup": 5, "train_every": 2, "target_every": 3, "target_rate": 0.5}
    run = learn.dqn(0, log, lambda table, state: state @ table, table, optax.sgd(0.5), double=True, huber=1, **options)

    @jax.jit
    @jax.grad
    def gradient(table, target, state, action, reward, discount, after):
        return rlax.huber_loss(
            rlax.double_q_learning(state @ table, action, reward, discount, after @ target, after @ table)
        )

    target = table
    for update, row in enumerate(range(5, 30, 2), 1):
        table = table - 0.5 * gradient(
            table, target, states[row], actions[row], rewards[row], 0.9 * ~done[row], states[row + 1]
        )
        target = (table + target) / 2 if update % 3 == 0 else target
    np.testing.assert_allclose(run.params, table)


@pytest.mark.usefixtures("unoptimized")
def test_a_network_run_batches_continues_and_takes_vmap_over_its_optimizer():
    run = functools.partial(learn.dqn, mdp=model(), apply=lookup, params=np.zeros((S, A)), warmup=10, capacity=64)
    batch = run(KEYS[:2], steps=200, learning_rate=[[0.01], [0.1]])
    half = functools.partial(run, KEYS[0], steps=100, learning_rate=0.1)
    assert_same(half(state=half().state), jax.tree.map(lambda leaf: leaf[1, 0], batch))
    mapped = jax.vmap(lambda rate: run(KEYS[0], optimizer=optax.adam(rate), steps=200).q)(jnp.array([0.01, 0.1]))
    np.testing.assert_allclose(mapped, batch.q[:, 0])
