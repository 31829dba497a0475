"""Learning from samples: batches of agents on one scan, on a model, on your own functions or on a log."""

from bellman_jax.learn.data.estimation import estimate_mdp
from bellman_jax.learn.data.readings import returns, td_errors
from bellman_jax.learn.data.simulation import simulate
from bellman_jax.learn.engine.settings import ByVisits
from bellman_jax.learn.linear.expected import expected_td
from bellman_jax.learn.linear.least_squares import lstd
from bellman_jax.learn.linear.projection import contraction_modulus, projected_bellman, td_fixed_point
from bellman_jax.learn.linear.sampled import emphatic_td, gradient_td, semi_gradient_td
from bellman_jax.learn.networks.actor_critic import soft_actor_critic
from bellman_jax.learn.networks.deep_q import dqn
from bellman_jax.learn.runs import BanditRun, ControlRun, Curves, Episodes, LinearRun, NetworkRun, PredictionRun, State
from bellman_jax.learn.sources.environments import Environment
from bellman_jax.learn.sources.logs import Log
from bellman_jax.learn.tabular.bandits import Bandit, epsilon_greedy_bandit, thompson_bandit, ucb_bandit
from bellman_jax.learn.tabular.control import double_q_learning, expected_sarsa, q_learning, sarsa, soft_q_learning
from bellman_jax.learn.tabular.prediction import monte_carlo, n_step_td, off_policy_td, td, td_lambda
from bellman_jax.learn.tabular.synchronous import synchronous_q_learning

__all__ = [
    "Bandit",
    "BanditRun",
    "ByVisits",
    "ControlRun",
    "Curves",
    "Environment",
    "Episodes",
    "LinearRun",
    "Log",
    "NetworkRun",
    "PredictionRun",
    "State",
    "contraction_modulus",
    "double_q_learning",
    "dqn",
    "emphatic_td",
    "epsilon_greedy_bandit",
    "estimate_mdp",
    "expected_sarsa",
    "expected_td",
    "gradient_td",
    "lstd",
    "monte_carlo",
    "n_step_td",
    "off_policy_td",
    "projected_bellman",
    "q_learning",
    "returns",
    "sarsa",
    "semi_gradient_td",
    "simulate",
    "soft_actor_critic",
    "soft_q_learning",
    "synchronous_q_learning",
    "td",
    "td_errors",
    "td_fixed_point",
    "td_lambda",
    "thompson_bandit",
    "ucb_bandit",
]
