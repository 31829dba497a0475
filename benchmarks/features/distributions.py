"""Return distributions: solvers, single backups, statistics and learners."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from bellman_jax import distributional as dist
from benchmarks.contenders.ours import model
from benchmarks.features import Case, on_models
from benchmarks.features.learning import STEPS, network, on_agents
from benchmarks.problems import queue, ring

SIZE = 51
_ATOMS = np.linspace(0, 20, SIZE)
_WAYS = ("NumPy", "direct", "jit")


def _categorical(mdp: Any) -> Any:
    return dist.categorical(mdp, num_atoms=SIZE).probabilities


def _quantile(mdp: Any) -> Any:
    return dist.quantile(mdp, SIZE).quantiles


def _table(mdp: Any) -> Any:
    return mdp.reward[..., :1] + jnp.asarray(_ATOMS)


def _on_slow_chains(name: str, call: Callable[[Any], Any]) -> Iterator[Case]:
    for chain in (ring, queue):
        yield Case(
            name, f"{chain.__name__} S=300, γ=0.999", functools.partial(chain, 1, 300, 2, 0.999), model, call, _WAYS
        )


def _on_samples(name: str, call: Callable[[Any], Any]) -> Iterator[Case]:
    for shape in ((200,), (2000, 200)):
        arrays = functools.partial(np.random.default_rng(0).normal, size=shape)
        yield Case(name, f"{'×'.join(map(str, shape))} samples", arrays, jnp.asarray, call, (*_WAYS, "grad"))


_LEARNERS: dict[str, Callable[[Any], Any]] = {
    "categorical_q_learning": lambda mdp: dist.categorical_q_learning(0, mdp, STEPS, atoms=_ATOMS).q,
    "quantile_td": lambda mdp: dist.quantile_td(0, mdp, steps=STEPS, num_quantiles=SIZE).value,
}
_NETWORKS: dict[str, Callable[[Any], Any]] = {
    "c51, 1,000 steps": lambda mdp: dist.c51(0, mdp, **network(5, SIZE), atoms=_ATOMS, steps=1000).q,
    "qr_dqn, 1,000 steps": lambda mdp: dist.qr_dqn(0, mdp, **network(5, SIZE), steps=1000).q,
}

CASES = (
    *on_models("categorical", _categorical, scale=0.04),
    *_on_slow_chains("categorical", _categorical),
    *on_models("quantile", _quantile, ("grad",), scale=0.01),
    *_on_slow_chains("quantile", _quantile),
    *on_models(
        "categorical_bellman", lambda mdp: dist.categorical_bellman(mdp, _table(mdp) * 0 + 1 / SIZE, _ATOMS), scale=0.1
    ),
    *on_models("quantile_bellman", lambda mdp: dist.quantile_bellman(mdp, _table(mdp)), scale=0.1),
    *_on_samples("discrete and cvar", lambda samples: dist.discrete(samples).cvar(0.1)),
    *_on_samples("wasserstein", lambda samples: dist.wasserstein(dist.discrete(samples), dist.discrete(_ATOMS))),
    *(case for name, call in _LEARNERS.items() for case in on_agents(name, call, large=2000)),
    *(next(on_agents(name, call)) for name, call in _NETWORKS.items()),
)
