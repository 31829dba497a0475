"""Discounted solves and single backups."""

import jax.numpy as jnp

import bellman_jax as bj
from benchmarks.features import on_models


def _value(mdp: bj.MDP) -> jnp.ndarray:
    return mdp.reward[..., 0]


def _uniform(mdp: bj.MDP) -> jnp.ndarray:
    return jnp.full((mdp.num_states, mdp.num_actions), 1 / mdp.num_actions)


CASES = (
    *on_models("solve", lambda mdp: bj.solve(mdp).value),
    *on_models("solve, q and policy", lambda mdp: ((solution := bj.solve(mdp)).q, solution.policy)),
    *on_models("solve, soft", lambda mdp: bj.solve(mdp, temperature=0.1).value),
    *on_models("evaluate", lambda mdp: bj.evaluate(mdp, _uniform(mdp)).value),
    *on_models("iterates", lambda mdp: bj.iterates(mdp, 20).value, ("grad",)),
    *on_models("q_values", lambda mdp: bj.q_values(mdp, _value(mdp))),
    *on_models("bellman", lambda mdp: bj.bellman(mdp, _value(mdp))),
    *on_models("bellman_q", lambda mdp: bj.bellman_q(mdp, mdp.reward)),
    *on_models("greedy_policy", lambda mdp: bj.greedy_policy(mdp, _value(mdp)), ("grad",)),
    *on_models("unroll", lambda mdp: bj.unroll(mdp, 20)),
    *on_models("shape_rewards", lambda mdp: bj.shape_rewards(mdp, _value(mdp)).reward),
)
