"""ε-greedy Q-learning in float32: ours through each way of calling it, our other one-step rules, and rlax.

The answer of each is its [members, S, A] action values, or a prediction's state values.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import bellman_jax as bj
from benchmarks.contenders import Run, Variants
from benchmarks.contenders.ours import model
from benchmarks.problems import Problem

STEPS, LEARNING_RATE, EPSILON = 10_000, 0.1, 0.1


def _keys(problem: Problem) -> jax.Array:
    return jax.random.split(jax.random.key(0), len(problem))


def _q_learning(keys: jax.Array, mdp: bj.MDP) -> jax.Array:
    return bj.learn.q_learning(keys, mdp, STEPS, LEARNING_RATE, EPSILON).q


def _learning(learner: Callable[[jax.Array, bj.MDP], jax.Array], problem: Problem) -> Variants:
    def prepare() -> Run:
        keys, mdp = _keys(problem), model(problem)
        return lambda: learner(keys, mdp).block_until_ready()

    return {"ε-greedy": prepare}


def _control(learner: Callable[..., bj.learn.ControlRun], **options: float) -> Callable[[Problem], Variants]:
    return functools.partial(_learning, lambda keys, mdp: learner(keys, mdp, STEPS, LEARNING_RATE, **options).q)


def _prediction(learner: Callable[..., bj.learn.PredictionRun], **options: object) -> Callable[[Problem], Variants]:
    def run(keys: jax.Array, mdp: bj.MDP) -> jax.Array:
        return learner(keys, mdp, np.tile([0.4, 0.3, 0.2, 0.1], (64, 1)), STEPS, LEARNING_RATE, **options).value

    return functools.partial(_learning, run)


direct = functools.partial(_learning, _q_learning)
under_jit = functools.partial(_learning, jax.jit(_q_learning))
under_jit_and_vmap = functools.partial(_learning, jax.jit(jax.vmap(_q_learning)))
double_q_learning = _control(bj.learn.double_q_learning, epsilon=EPSILON)
sarsa = _control(bj.learn.sarsa, epsilon=EPSILON)
expected_sarsa = _control(bj.learn.expected_sarsa, epsilon=EPSILON)
soft_q_learning = _control(bj.learn.soft_q_learning, temperature=0.1)
td = _prediction(bj.learn.td)
off_policy_td = _prediction(bj.learn.off_policy_td, behavior=np.full((64, 4), 0.25), cap=1.0)


def from_numpy(problem: Problem) -> Variants:
    def prepare() -> Run:
        keys, single = _keys(problem), in_float32(problem)
        return lambda: _q_learning(keys, model(single)).block_until_ready()

    return {"ε-greedy": prepare}


def in_float32(problem: Problem) -> Problem:
    """The problem with its tables cast, outside the timed call."""
    return dataclasses.replace(problem, probability=np.float32(problem.probability), reward=np.float32(problem.reward))


def rlax(problem: Problem) -> Variants:
    """rlax's TD error and ε-greedy policy under `vmap` and `scan`, with a key for each step."""
    import distrax
    import rlax

    def agent(key: jax.Array, next_state: jax.Array, cumulative: jax.Array, reward: jax.Array) -> jax.Array:
        def step(carry: tuple[jax.Array, jax.Array], key: jax.Array) -> tuple[tuple[jax.Array, jax.Array], None]:
            (q, state), (action_key, outcome_key) = carry, jax.random.split(key)
            action = distrax.EpsilonGreedy(q[state], EPSILON).sample(seed=action_key)
            outcome = jnp.sum(cumulative[state, action, :-1] <= jax.random.uniform(outcome_key))
            after = next_state[state, action, outcome]
            error = rlax.q_learning(q[state], action, reward[state, action], problem.discount, q[after])
            return (q.at[state, action].add(LEARNING_RATE * error), after), None

        start_key, key = jax.random.split(key)
        first = (jnp.zeros_like(reward), jax.random.randint(start_key, (), 0, len(reward)))
        return jax.lax.scan(step, first, jax.random.split(key, STEPS))[0][0]

    def prepare() -> Run:
        tables = map(jnp.asarray, (problem.next_state, problem.probability.cumsum(-1), problem.reward))
        run = functools.partial(jax.jit(jax.vmap(agent)), _keys(problem), *tables)
        return lambda: run().block_until_ready()

    return {"vmap of scan": prepare}
