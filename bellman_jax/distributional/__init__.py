"""Whole return distributions: exactly from a model, and from samples."""

from bellman_jax.distributional.backups.covering import support
from bellman_jax.distributional.backups.operators import (
    categorical_bellman,
    categorical_bellman_q,
    quantile_bellman,
    quantile_bellman_q,
)
from bellman_jax.distributional.distributions import (
    Categorical,
    Discrete,
    Distribution,
    Quantiles,
    cramer,
    discrete,
    wasserstein,
)
from bellman_jax.distributional.learners.deep import DistributionNetworkRun, c51, qr_dqn
from bellman_jax.distributional.learners.losses import categorical_loss, quantile_loss
from bellman_jax.distributional.learners.tabular import (
    DistributionControlRun,
    DistributionPredictionRun,
    categorical_q_learning,
    categorical_td,
    quantile_q_learning,
    quantile_td,
)
from bellman_jax.distributional.projection import project
from bellman_jax.distributional.solutions import CategoricalSolution, QuantileSolution
from bellman_jax.distributional.solvers.solve import categorical, quantile

__all__ = [
    "Categorical",
    "CategoricalSolution",
    "Discrete",
    "Distribution",
    "DistributionControlRun",
    "DistributionNetworkRun",
    "DistributionPredictionRun",
    "QuantileSolution",
    "Quantiles",
    "c51",
    "categorical",
    "categorical_bellman",
    "categorical_bellman_q",
    "categorical_loss",
    "categorical_q_learning",
    "categorical_td",
    "cramer",
    "discrete",
    "project",
    "qr_dqn",
    "quantile",
    "quantile_bellman",
    "quantile_bellman_q",
    "quantile_loss",
    "quantile_q_learning",
    "quantile_td",
    "support",
    "wasserstein",
]
