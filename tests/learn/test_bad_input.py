import jax
import numpy as np
import optax
import pytest
from learning_cases import KEYS, model, policy

import bellman_jax as bj
from bellman_jax import learn

pytestmark = pytest.mark.usefixtures("unoptimized")

MDP, CORRIDOR = model(), bj.problems.corridor()
RIGHT, LEFT = np.eye(2)[[1] * 4], np.eye(2)[[0] * 4]


def log(**changes):
    fields = {"state": [0, 1], "action": [0, 1], "reward": [0, 1], "next_state": [1, 0], "discount": 0.9}
    return learn.Log(**fields | {"num_states": 2, "num_actions": 2} | changes)


def environment(step, **changes):
    return learn.Environment(lambda key: 0, step, **{"num_actions": 2, "num_states": 3, "discount": 0.9} | changes)


def q_learning(source=CORRIDOR, steps=5, learning_rate=0.1, key=0, **options):
    return learn.q_learning(key, source, steps, learning_rate, **options)


CASES = {
    r"member 1: epsilon must lie in \[0, 1\]; got 2": lambda: q_learning(epsilon=[0.5, 2]),
    "learning_rate must lie in .* got nan": lambda: q_learning(learning_rate=np.nan),
    "the power of learning_rate": lambda: q_learning(learning_rate=learn.ByVisits(power=-1)),
    "values of the epsilon schedule": lambda: q_learning(epsilon=optax.linear_schedule(1, -1, 4)),
    "only one of": lambda: q_learning(epsilon=0.1, softmax=1),
    "softmax must be positive": lambda: q_learning(softmax=0),
    "steps must be from 1": lambda: q_learning(steps=0),
    "steps must be one whole number": lambda: q_learning(steps=2.5),
    "steps sets a shape": lambda: jax.jit(lambda steps: q_learning(steps=steps))(5),
    "pass steps=": lambda: q_learning(steps=None),
    "max_episode_steps must be a whole": lambda: q_learning(max_episode_steps=1.5),
    "unknown option alpha": lambda: q_learning(alpha=0.1),
    "key must be a JAX key": lambda: q_learning(key=[1, 2]),
    r"key \(8,\), learning_rate \(3,\)": lambda: q_learning(key=KEYS, learning_rate=[0.1] * 3),
    "expected an MDP, an Environment or a Log": lambda: q_learning(np.eye(2)),
    r"reference must have shape \[..., S, A\]": lambda: q_learning(reference=np.zeros(4)),
    "state 0, action 0: initial_q must be finite": lambda: q_learning(initial_q=np.inf),
    "reward_noise must be finite and at least 0": lambda: q_learning(reward_noise=-1),
    "state does not fit": lambda: learn.sarsa(0, CORRIDOR, 5, 0.1, state=q_learning().state),
    "the .state of an earlier run": lambda: q_learning(state=q_learning()),
    "discount must lie": lambda: q_learning(jax.jit(lambda bad: CORRIDOR.replace(discount=bad))(2.0)),
    "state 0: the probabilities of policy": lambda: learn.td(0, MDP, 2 * policy(0), 5),
    "state 0: policy takes action 0, which is forbidden": lambda: learn.td(0, MDP, np.full((5, 3), 1 / 3), 5),
    "state 1: the action must be": lambda: learn.simulate(0, CORRIDOR, action=[0, 2, 0, 0], steps=5),
    "state 0: behavior never takes action 1": lambda: learn.off_policy_td(0, CORRIDOR, RIGHT, 5, behavior=LEFT),
    "a log's actions are fixed": lambda: learn.td(0, log(), np.eye(2)),
    "pass max_episode_steps=": lambda: learn.monte_carlo(0, bj.problems.cycle(), steps=5),
    "needs an MDP": lambda: learn.synchronous_q_learning(0, log(), 5),
    "row 1 of the log: next_state must be a whole number from 0 to 1": lambda: log(next_state=[1, 2]),
    "row 0 of the log: action": lambda: log(action=[0.5, 1]),
    "row 1 of the log: the reward": lambda: log(reward=[0, np.inf]),
    r"action must have shape \[..., T\]": lambda: log(action=[0, 1, 0]),
    "needs numbered states": lambda: q_learning(log(num_states=None)),
    "a state outside 0 to 2": lambda: q_learning(environment(lambda key, state, action: (state + 1, 0, False))),
    "step must return": lambda: q_learning(environment(lambda key, state, action: (state, 0))),
    "use floats in both": lambda: q_learning(environment(lambda key, state, action: (0.5, 0, False))),
    r"features must have shape \[..., S, D\]": lambda: learn.semi_gradient_td(0, CORRIDOR, np.eye(3), steps=5),
    "cannot go by visits": lambda: learn.gradient_td(0, CORRIDOR, np.eye(4), None, 5, learn.ByVisits()),
    "pass the policy to evaluate": lambda: learn.contraction_modulus(CORRIDOR, np.eye(4)),
    "state 0: the policy has probabilities that sum to 2": lambda: learn.td_fixed_point(CORRIDOR, np.eye(4), 2 * LEFT),
    "arm 1: the probability": lambda: learn.Bandit.bernoulli([0.5, 1.5]),
    "one for each action": lambda: learn.dqn(0, CORRIDOR, lambda table, state: table, np.ones((4, 2)), steps=5),
    "already has its learning rate": lambda: learn.dqn(0, CORRIDOR, max, (), optax.sgd(1), steps=5, learning_rate=1),
}


@pytest.mark.parametrize("message", CASES)
def test_the_error_names_the_cause(message):
    with pytest.raises((ValueError, TypeError), match=message):
        CASES[message]()
