"""Each learner, run on a log, against rlax or against the textbook's loop in NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from learning_cases import A, S, model, policy, rows

from bellman_jax import MDP, learn

pytestmark = pytest.mark.usefixtures("unoptimized")

RATE, DISCOUNT, STEPS = 0.1, 0.7, 300
RNG = np.random.default_rng(0)
FIRST_Q = RNG.normal(size=(S, A)) * (np.arange(S) < 4)[:, None]
FEATURES = RNG.normal(size=(S, 2)) * (np.arange(S) < 4)[:, None]


@functools.cache
def log():
    return learn.simulate(0, model(), policy(0), STEPS, max_episode_steps=6)


@pytest.fixture
def rlax(default_promotion):
    return pytest.importorskip("rlax")


def episodes():
    """The log's episodes, each as its rows. The last is cut off by the log's end."""
    stops = np.flatnonzero(np.asarray(log().done | log().truncated)[:-1]) + 1
    return [rows(log())[start:stop] for start, stop in zip([0, *stops], [*stops, STEPS], strict=True)]


def replayed_q(error):
    q = np.where(model().mask, FIRST_Q, -1e9)
    for row, (state, action, reward, next_state, done, _) in enumerate(rows(log())):
        q[state, action] += RATE * error(row, q[state], action, reward, DISCOUNT * (not done), q[next_state])
    return np.where(log().mask, q, -np.inf)[:4]


def test_q_learning(rlax):
    error = jax.jit(rlax.q_learning)
    expected = replayed_q(lambda row, *step: error(*step))
    np.testing.assert_allclose(learn.q_learning(0, log(), None, RATE, initial_q=FIRST_Q).q[:4], expected)


def test_sarsa(rlax):
    error, actions = jax.jit(rlax.sarsa), np.asarray(log().action)
    is_cut = np.append(log().truncated[:-1], True)
    # After a cut the log has no next action, and a greedy learner takes its best.
    expected = replayed_q(lambda row, *step: error(*step, step[-1].argmax() if is_cut[row] else actions[row + 1]))
    np.testing.assert_allclose(learn.sarsa(0, log(), None, RATE, 0.0, initial_q=FIRST_Q).q[:4], expected)


def test_expected_sarsa(rlax):
    def error(row, *step):
        allowed = step[-1] > -1e8
        return expected_sarsa(*step, 0.3 * allowed / allowed.sum() + 0.7 * np.eye(A)[step[-1].argmax()])

    expected_sarsa = jax.jit(rlax.expected_sarsa)
    np.testing.assert_allclose(
        learn.expected_sarsa(0, log(), None, RATE, 0.3, initial_q=FIRST_Q).q[:4], replayed_q(error)
    )


def test_soft_q_learning():
    def error(row, q, action, reward, discount, next_q):
        return reward + discount * 0.5 * np.logaddexp.reduce(next_q / 0.5) - q[action]

    run = learn.soft_q_learning(0, log(), None, RATE, temperature=0.5, initial_q=FIRST_Q)
    np.testing.assert_allclose(run.q[:4], replayed_q(error))


def test_double_q_learning(rlax):
    """The coin is not known, so follow whichever table explains each step's change."""
    error = jax.jit(rlax.double_q_learning)
    run = learn.double_q_learning(0, log(), None, 0.6, initial_q=FIRST_Q, record_every=1, measure=lambda run: run.q)
    candidates = [np.stack([np.where(model().mask, FIRST_Q, -1e9)] * 2)]
    for (state, action, reward, next_state, done, _), mean in zip(
        rows(log())[:25], np.asarray(run.curves.measure), strict=False
    ):
        earlier, candidates = candidates, []
        for tables in earlier:
            for own in (0, 1):
                step = (tables[own, state], action, reward, DISCOUNT * (not done))
                moved = tables.copy()
                moved[own, state, action] += 0.6 * error(*step, tables[1 - own, next_state], tables[own, next_state])
                if np.isclose(moved[:, state, action].mean(), mean[state, action], rtol=1e-12, atol=0):
                    candidates.append(moved)
        assert candidates
    assert all(np.abs(tables[0] - tables[1]).max() > 0.1 for tables in candidates)


def test_td_and_its_errors(rlax):
    error, value = jax.jit(rlax.td_learning), FIRST_Q[:, 0].copy()
    steps = [
        (state, reward, DISCOUNT * (not done), next_state) for state, _, reward, next_state, done, _ in rows(log())
    ]
    errors = [error(value[state], reward, discount, value[after]) for state, reward, discount, after in steps]
    np.testing.assert_allclose(learn.td_errors(log(), value), errors)
    run = learn.td(0, log(), learning_rate=RATE, initial_value=value)
    for state, reward, discount, after in steps:
        value[state] += RATE * error(value[state], reward, discount, value[after])
    np.testing.assert_allclose(run.value, value)


@pytest.mark.parametrize("rule", ["n-step", "lambda", "v-trace", "every-visit"])
def test_multi_step_rules_follow_their_forward_views(rlax, rule):
    """At a tiny step size the values move by that size times the sum of the forward view's errors."""
    value, tiny, whole = FIRST_Q[:, 0], 1e-8, log()
    ratio = (policy(1) / np.where(policy(0) > 0, policy(0), 1))[whole.state, whole.action]
    cut = np.append(whole.truncated[:-1], True) & ~np.asarray(whole.done)
    # To rlax a cut is an end whose reward holds the bootstrap.
    reward = np.asarray(whole.reward) + DISCOUNT * cut * value[whole.next_state]
    before, step = value[whole.state], (reward, DISCOUNT * ~(cut | np.asarray(whole.done)), value[whole.next_state])
    if rule == "n-step":
        learner = functools.partial(learn.n_step_td, n=3)
        errors = (rlax.n_step_bootstrapped_returns(*step, 3) - before).at[-2:].set(0)
    elif rule == "lambda":
        learner, errors = functools.partial(learn.td_lambda, trace_decay=0.6), rlax.td_lambda(before, *step, 0.6)
    elif rule == "v-trace":
        learner = functools.partial(learn.off_policy_td, policy=policy(1), behavior=policy(0), cap=1.0, trace_decay=0.6)
        errors = rlax.vtrace(before, step[2], step[0], step[1], ratio, 0.6)
    else:
        learner, errors = (
            functools.partial(learn.monte_carlo, first_visit=False),
            rlax.discounted_returns(*step) - before,
        )
    run = learner(0, whole, learning_rate=tiny, initial_value=value)
    np.testing.assert_allclose((run.value - value) / tiny, np.bincount(whole.state, errors, S), atol=1e-3)


def test_first_visit_monte_carlo_is_the_mean_of_first_returns():
    whole = log()
    ended = learn.Log(
        whole.state, whole.action, whole.reward, whole.next_state, DISCOUNT, num_states=S, num_actions=A,
        done=np.append((whole.done | whole.truncated)[:-1], True),
    )  # fmt: skip
    returns = [[] for _ in range(4)]
    for episode in episodes():
        states, _, rewards, *_ = zip(*episode, strict=True)
        for state in set(states):
            returns[state].append(np.polynomial.polynomial.polyval(DISCOUNT, rewards[states.index(state) :]))
    np.testing.assert_allclose(learn.monte_carlo(0, ended).value[:4], [np.mean(each) for each in returns])


def test_replacing_traces():
    value = np.zeros(S)
    for episode in episodes():
        trace = np.zeros(S)
        for state, _, reward, next_state, done, _ in episode:
            trace *= DISCOUNT * 0.9
            trace[state] = 1
            value += RATE * (reward + DISCOUNT * (not done) * value[next_state] - value[state]) * trace
    np.testing.assert_allclose(
        learn.td_lambda(0, log(), None, None, RATE, trace_decay=0.9, replacing=True).value, value
    )


@pytest.mark.parametrize("rule", ["semi_gradient_td", "gradient_td", "emphatic_td", "lstd"])
def test_linear_rules(rule):
    decay, interest, target, behavior = 0.4, np.linspace(0.5, 1, S), policy(1), policy(0)
    weights, second, matrix, vector = np.zeros(2), np.zeros(2), np.zeros((2, 2)), np.zeros(2)
    for episode in episodes():
        trace, follow_on, ratio = np.zeros(2), 0, 0
        for index, (state, action, reward, next_state, done, _) in enumerate(episode):
            here, there = FEATURES[state], DISCOUNT * (not done) * FEATURES[next_state]
            follow_on = ratio * DISCOUNT * follow_on + interest[state]
            emphasis = decay * interest[state] + (1 - decay) * follow_on if rule == "emphatic_td" else 1
            ratio = target[state, action] / behavior[state, action]
            trace = ratio * (DISCOUNT * decay * trace + emphasis * here)
            change = (reward + (there - here) @ weights) * trace
            if rule == "gradient_td":
                next_decay = decay * (index < len(episode) - 1)
                weights = weights - 0.02 * (1 - next_decay) * (trace @ second) * there
                second = second + 0.05 * (change - (second @ here) * here)
            weights = weights + 0.02 * change
            matrix, vector = matrix + np.outer(trace, here - there), vector + reward * trace
    options = {"behavior": behavior, "trace_decay": decay}
    if rule == "lstd":
        expected = np.linalg.solve(matrix / STEPS + 0.1 * np.eye(2), vector / STEPS)
        np.testing.assert_allclose(learn.lstd(log(), FEATURES, target, ridge=0.1, **options), expected)
        return
    options |= {"gradient_td": {"correction_rate": 0.05}, "emphatic_td": {"interest": interest}}.get(rule, {})
    np.testing.assert_allclose(getattr(learn, rule)(0, log(), FEATURES, target, None, 0.02, **options).weights, weights)


def test_exploration_breaks_ties_evenly_and_keeps_to_its_probabilities():
    """With no learning, the mean reward of a one-state model shows how often each action is taken."""
    mdp = MDP.dense(np.ones((1, 4, 1)), np.eye(4)[:, None], 0.5, mask=[[True, True, True, False]])
    q, options = [[1.0, 0, 1, 5]], {"record_every": 30_000, "steps": 30_000, "learning_rate": 0.0}
    greedy = learn.q_learning(0, mdp, epsilon=0.3, initial_q=q, **options)
    np.testing.assert_allclose(greedy.curves.reward[:, 0], [0.45, 0.1, 0.45, 0], atol=0.01)
    soft = learn.q_learning(0, mdp, softmax=2.0, initial_q=q, **options)
    np.testing.assert_allclose(soft.curves.reward[:, 0], jax.nn.softmax(jnp.array([0.5, 0, 0.5, -np.inf])), atol=0.01)
