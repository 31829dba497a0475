"""Learners, logs and linear values. Each learner runs one agent, a batch of them, and one agent on a large model."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bellman_jax import learn
from benchmarks.contenders.ours import model
from benchmarks.features import Case, on_models
from benchmarks.problems import garnet

STEPS = 5000
_WAYS = ("NumPy", "direct", "jit")


def on_agents(name: str, call: Callable[[Any], Any], large: int = 20_000) -> Iterator[Case]:
    """A learner alone, in a batch of models, and alone on a model with so many states."""
    for members, states in ((1, 30), (100, 30), (1, large)):
        arrays = functools.partial(garnet, members, states, 5, 4, 0.95)
        yield Case(name, f"{members}×S={states:,}", arrays, model, call, _WAYS + ("vmap",) * (members > 1))


def features(size: int, count: int = 8) -> np.ndarray:
    """So many random features for each of `size` states."""
    return np.random.default_rng(0).normal(size=(size, count)) / count


def network(*shape: int) -> dict[str, Any]:
    """The `apply` and `params` of a network with 32 hidden units, for up to 30 states."""
    return {"apply": _apply, "params": (features(30, 32), features(32, int(np.prod(shape))).reshape(32, *shape))}


def _apply(params: Any, state: jax.Array) -> jax.Array:
    return jnp.tensordot(jax.nn.relu(params[0][state]), params[1], 1)


def _uniform(mdp: Any) -> np.ndarray:
    return np.full((mdp.num_states, mdp.num_actions), 1 / mdp.num_actions)


def _with_features(learner: Callable[..., Any], mdp: Any) -> jax.Array:
    return learner(0, mdp, features(mdp.num_states), steps=STEPS).weights


def _on_logs(name: str, call: Callable[[learn.Log], Any]) -> Iterator[Case]:
    def rows(count: int) -> tuple[np.ndarray, ...]:
        rng = np.random.default_rng(0)
        path = np.cumsum(rng.integers(-2, 3, count + 1)) % 300
        return path[:-1], rng.integers(5, size=count), rng.normal(size=count), path[1:]

    def log(rows: tuple[np.ndarray, ...]) -> learn.Log:
        return learn.Log(*rows, 0.95, num_states=300, num_actions=5)

    for count in (1000, 500_000):
        yield Case(name, f"T={count:,}", functools.partial(rows, count), log, call, _WAYS)


def _on_bandits(learner: Callable[..., learn.BanditRun]) -> Iterator[Case]:
    for shape in ((10,), (100, 10), (500,)):
        arrays = functools.partial(np.random.default_rng(0).random, shape)
        size = f"{'×'.join(map(str, shape))} arms"
        yield Case(
            learner.__name__, size, arrays, learn.Bandit.bernoulli, lambda arms: learner(0, arms, STEPS).regret, _WAYS
        )


def _exactly(name: str, call: Callable[[Any, np.ndarray, np.ndarray], Any]) -> Iterator[Case]:
    return on_models(name, lambda mdp: call(mdp, features(mdp.num_states), _uniform(mdp)), ("grad",), scale=0.4)


_LEARNERS: dict[str, Callable[[Any], Any]] = {
    "q_learning": lambda mdp: learn.q_learning(0, mdp, STEPS).q,
    "sarsa, with curves": lambda mdp: learn.sarsa(0, mdp, STEPS, max_episode_steps=50, record_every=10).curves.reward,
    "synchronous_q_learning, 50 steps": lambda mdp: learn.synchronous_q_learning(0, mdp, 50).q,
    "n_step_td": lambda mdp: learn.n_step_td(0, mdp, steps=STEPS, n=8).value,
    "td_lambda": lambda mdp: learn.td_lambda(0, mdp, steps=STEPS, trace_decay=0.8).value,
    "monte_carlo": lambda mdp: learn.monte_carlo(0, mdp, steps=STEPS, max_episode_steps=50).value,
    "gradient_td": functools.partial(_with_features, learn.gradient_td),
    "simulate": lambda mdp: learn.simulate(0, mdp, steps=STEPS).reward,
}
_NETWORKS: dict[str, Callable[[Any], Any]] = {
    "dqn, 1,000 steps": lambda mdp: learn.dqn(0, mdp, **network(5), steps=1000).q,
    "soft_actor_critic, 1,000 steps": lambda mdp: (
        learn.soft_actor_critic(0, mdp, **network(5), steps=1000, temperature=0.1).q
    ),
}

CASES = (
    *(case for name, call in _LEARNERS.items() for case in on_agents(name, call)),
    *(next(on_agents(name, call)) for name, call in _NETWORKS.items()),
    *_on_bandits(learn.ucb_bandit),
    *_on_bandits(learn.thompson_bandit),
    *_on_logs("returns", learn.returns),
    *_on_logs("td_errors", lambda log: learn.td_errors(log, np.ones(300))),
    *_on_logs("estimate_mdp", lambda log: learn.estimate_mdp(log, 5).reward),
    *_on_logs("lstd", lambda log: learn.lstd(log, features(300))),
    *_on_logs("q_learning on a log", lambda log: learn.q_learning(0, log).q),
    *_exactly("td_fixed_point", learn.td_fixed_point),
    *_exactly("expected_td, 200 steps", lambda *given: learn.expected_td(*given, steps=200).weights),
)
