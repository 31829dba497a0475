"""Runs learners in random configurations, with and without the forms that are tuned for a CPU, and compares them.

On JAX 0.10 those forms carry marks on which XLA can abort, so the trials run in child processes.
"""

import argparse
import contextlib
import dataclasses
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax

import bellman_jax as bj
from bellman_jax.core import lookup

_TRIALS_IN_A_PROCESS = 20
_SECONDS_FOR_A_TRIAL = 60
CONTROL = ("q_learning", "double_q_learning", "sarsa", "expected_sarsa", "soft_q_learning")
PREDICTION = ("td", "n_step_td", "td_lambda", "monte_carlo", "off_policy_td")
LINEAR = ("semi_gradient_td", "gradient_td", "emphatic_td")
BANDITS = ("epsilon_greedy_bandit", "ucb_bandit", "thompson_bandit")
DISTRIBUTIONAL = ("categorical_td", "quantile_td", "categorical_q_learning", "quantile_q_learning")
MODEL_ONLY = ("synchronous_q_learning", "simulate", "expected_td")
CHOICES = {
    "learner": (*CONTROL, *PREDICTION, *LINEAR, *BANDITS, *DISTRIBUTIONAL, *MODEL_ONLY, "dqn"),
    "source": ("sparse", "dense", "every option", "environment", "log"),
    "states": (1, 2, 5, 17, 70),
    "actions": (1, 2, 3, 20),
    "outcomes": (1, 3, 9),
    "dtype": ("float32", "float64"),
    "members": (0, 0, 1, 3, 70),
    "way": ("direct", "jit", "closed over", "vmap"),
    "rate": ("constant", "visits", "schedule"),
    "steps": (1, 2, 7, 40),
    "record_every": (None, None, 1, 3),
    "limit": (None, 1, 5),
    "goes_on": (False, True),
}
Trial = dataclasses.make_dataclass("Trial", CHOICES, frozen=True)


def draw(rng):
    return Trial(*(options[rng.integers(len(options))] for options in CHOICES.values()))


def _source(trial, rng):
    shape, dtype = (trial.states, trial.actions, trial.outcomes), np.dtype(trial.dtype)
    reward, next_state = rng.normal(size=shape[:2]).astype(dtype), rng.integers(trial.states, size=shape)
    if trial.learner in BANDITS:
        means = rng.random(trial.actions).astype(dtype)
        return bj.learn.Bandit.bernoulli(means) if trial.outcomes == 1 else bj.learn.Bandit.gaussian(means)
    if trial.source == "dense":
        return bj.MDP.dense(rng.dirichlet(np.ones(trial.states), shape[:2]).astype(dtype), reward, 0.9)
    sizes = {"num_states": trial.states, "num_actions": trial.actions}
    if trial.source == "environment" and trial.learner not in MODEL_ONLY:

        def step(key, state, action):
            after = jnp.asarray(next_state)[state, action, jax.random.randint(key, (), 0, trial.outcomes)]
            return after, jnp.asarray(reward)[state, action], after == 1

        return bj.learn.Environment(lambda key: 0, step, discount=dtype.type(0.9), **sizes)
    if trial.source == "log" and trial.learner not in MODEL_ONLY:
        path, count = rng.integers(trial.states, size=trial.outcomes + 1), trial.outcomes
        action, paid = rng.integers(trial.actions, size=count), rng.normal(size=count).astype(dtype)
        return bj.learn.Log(path[:-1], action, paid, path[1:], 0.9, done=rng.random(count) < 0.2, **sizes)
    options = {}
    if trial.source == "every option":
        options = {
            "outcome_reward": rng.normal(size=shape).astype(dtype),
            "done": rng.random(shape) < 0.1,
            "mask": np.ones(shape[:2], bool),
            "terminal": np.arange(trial.states) == 1,
            "minimize": True,
        }
    return bj.MDP.sparse(next_state, rng.dirichlet(np.ones(shape[2]), shape[:2]).astype(dtype), reward, 0.9, **options)


def _options(trial, rng):
    name, dtype = trial.learner, np.dtype(trial.dtype)
    uniform = np.full((trial.states, trial.actions), 1 / trial.actions)
    features = (rng.normal(size=(trial.states, 2 * trial.outcomes)) / 4).astype(dtype)
    options = {
        "soft_q_learning": {"temperature": 0.5},
        "n_step_td": {"n": trial.outcomes},
        "td_lambda": {"trace_decay": 0.7},
        "monte_carlo": {"max_episode_steps": 4},
        "off_policy_td": {"policy": uniform, "behavior": uniform, "cap": 1.0},
        "expected_td": {"features": features, "policy": uniform},
        "dqn": {"apply": lambda table, state: table[state], "params": (0 * uniform).astype(dtype), "warmup": 2},
    }.get(name, {"features": features} if name in LINEAR else {})
    if name in DISTRIBUTIONAL:
        size = 2 * trial.outcomes
        options = {"atoms": np.linspace(-9, 9, size)} if name.startswith("categorical") else {"num_quantiles": size}
    if name not in ("simulate", *BANDITS[1:]):
        visits = 0.1 if name in (*LINEAR, "expected_td", "dqn") else bj.learn.ByVisits()
        rates = {"constant": 0.1, "visits": visits, "schedule": optax.linear_schedule(0.5, 0.1, 30)}
        options["learning_rate"] = rates[trial.rate]
    if name != "simulate":
        options["record_every"] = trial.record_every
    if trial.limit and name not in (*BANDITS, "synchronous_q_learning", "expected_td"):
        options |= {"max_episode_steps": trial.limit} | ({} if name == "simulate" else {"record_episodes": 3})
    return options


def _result(trial, source, options):
    learner = getattr(bj.distributional if trial.learner in DISTRIBUTIONAL else bj.learn, trial.learner)

    def learn(key, source):
        given = (source,) if trial.learner == "expected_td" else (key, source)
        run = learner(*given, steps=trial.steps, **options)
        if trial.goes_on and trial.learner != "simulate":
            return learner(*given, steps=trial.steps, state=run.state, **options)
        return run

    members = trial.members or (2 if trial.way == "vmap" else 0)
    key = jax.random.split(jax.random.key(0), members) if members else jax.random.key(0)
    ways = {
        "direct": learn,
        "jit": jax.jit(learn),
        "closed over": lambda *given: jax.jit(lambda: learn(*given))(),
        "vmap": jax.jit(jax.vmap(learn, (0, None))),
    }
    return [np.asarray(leaf, float) for leaf in jax.tree.leaves(ways[trial.way](key, source))]


def agreement(trial, rng):
    """The share of the results' numbers on which the two forms agree."""
    results = []
    with jax.enable_x64(trial.dtype == "float64"):
        source, options = _source(trial, rng), _options(trial, rng)
        for form in (contextlib.nullcontext(), mock.patch.object(lookup, "_is_tuned", mock.Mock(get=lambda: False))):
            with form:
                results.append(np.concatenate([leaf.ravel() for leaf in _result(trial, source, options)]))
            jax.clear_caches()
    return np.isclose(*results, rtol=1e-4, atol=1e-5, equal_nan=True).mean()


def _child(seed, numbers):
    for number in numbers:
        rng = np.random.default_rng((seed, number))
        print(number, trial := draw(rng), end=" ", flush=True)
        share = agreement(trial, rng)
        print("agrees" if share == 1 else f"differs in {1 - share:.2%}", flush=True)


def main():
    parser = argparse.ArgumentParser("python -m stress_learners", description=__doc__)
    parser.add_argument("--count", type=int, default=200, help="the number of trials (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", type=int, nargs="+", help="run the trials with these numbers, in this process")
    options = parser.parse_args()
    if options.only:
        return _child(options.seed, options.only)
    first = agreed = 0
    while first < options.count:
        numbers = range(first, min(first + _TRIALS_IN_A_PROCESS, options.count))
        command = [sys.executable, __file__, "--seed", str(options.seed), "--only", *map(str, numbers)]
        child = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS_FOR_A_TRIAL * len(numbers))
        lines = child.stdout.splitlines()
        print(*lines, sep="\n", flush=True)
        if child.returncode:
            print(f"stopped with status {child.returncode}:\n{child.stderr[-2000:]}", flush=True)
        first, agreed = first + max(len(lines), 1), agreed + sum(line.endswith("agrees") for line in lines)
    print(f"JAX {jax.__version__}: {agreed} of {options.count} trials agree")
    return int(agreed < options.count)


if __name__ == "__main__":
    sys.exit(main())
