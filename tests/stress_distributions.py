"""Solves generated awkward models for their return distributions, and fails on a bound below the true error."""

import argparse
import collections
import itertools
import sys
from typing import NamedTuple

import jax
import numpy as np
import scipy.sparse
import scipy.sparse.linalg

import bellman_jax as bj

ACTIONS, SIZE = 2, 8
DISCOUNTS = (0, 1e-3, 0.5, 0.9, 0.99, 0.999, 0.9999)
SOUND = ("converged", "true bound", "undecided")


class Trial(NamedTuple):
    """What fixes a compiled program. `targets` are the states under an "action" or a "policy", or all "pairs"."""

    solver: str
    dtype: str
    form: str
    targets: str
    states: int


class Outcomes(NamedTuple):
    """The [T, E] outcomes of each target, in extended precision. `factor` is the discount, or 0 at an end."""

    probability: np.ndarray
    reward: np.ndarray
    factor: np.ndarray
    following: np.ndarray


def _rows(rng, shape):
    """Probabilities that are even, exactly tied with a level, lopsided or certain."""
    weights = [
        rng.dirichlet(np.ones(shape[-1]), shape[:-1]),
        rng.multinomial(16, np.full(shape[-1], 1 / shape[-1]), shape[:-1]),
        10.0 ** rng.uniform(-9, 0, shape),
        np.eye(shape[-1])[rng.integers(shape[-1], size=shape[:-1])],
    ][rng.integers(4)]
    return weights / weights.sum(-1, keepdims=True)


def draw(rng, trial):
    """A model, the argument that gives its policy, and its outcomes."""
    states, dtype, is_sparse = trial.states, np.dtype(trial.dtype), trial.form == "sparse"
    shape = (states, ACTIONS, 3 if is_sparse else states)
    discount, scale = dtype.type(rng.choice(DISCOUNTS)), 10.0 ** rng.integers(-6, 7)
    probability = _rows(rng, shape).astype(dtype)
    reward = (scale * (np.round(rng.normal(size=shape[:2]), rng.choice([0, 9])) + rng.choice([0, 100]))).astype(dtype)
    next_state, extra, done = np.broadcast_to(np.arange(shape[2]), shape), np.zeros(shape), np.zeros(shape, bool)
    terminal, mask = np.zeros(states, bool), np.ones(shape[:2], bool)
    options = {"minimize": is_sparse}
    if trial.form != "endless":
        terminal, mask[:, 0] = rng.random(states) < rng.choice([0, 0.2]), rng.random(states) < 0.7
        options |= {"terminal": terminal, "mask": mask}
    if is_sparse:
        ring = (np.arange(states)[:, None, None] + rng.integers(1, 3, shape)) % states
        next_state = ring if rng.random() < 0.5 else rng.integers(states, size=shape)
        extra, done = (scale * rng.normal(size=shape)).astype(dtype), rng.random(shape) < rng.choice([0, 0.01, 0.3])
        mdp = bj.MDP.sparse(next_state, probability, reward, discount, outcome_reward=extra, done=done, **options)
    else:
        mdp = bj.MDP.dense(probability, reward, discount, **options)
    policy = (_rows(rng, shape[:2]) + 1e-3) * mask
    policy = (policy / policy.sum(-1, keepdims=True)).astype(dtype)
    rule = {"action": policy.argmax(-1)} if trial.targets == "action" else {"policy": policy}
    policy = np.eye(ACTIONS)[rule["action"]] if trial.targets == "action" else policy

    probability, policy = (rows / rows.sum(-1, keepdims=True) for rows in map(np.longdouble, (probability, policy)))
    is_over = terminal[:, None, None]
    paid = np.where(is_over, 0, np.longdouble(reward)[..., None] + extra)
    factor = np.where(is_over | done | terminal[next_state], 0, np.longdouble(discount))
    if trial.targets != "pairs":
        fields = (policy[..., None] * probability, paid, factor, next_state)
        return mdp, rule, Outcomes(*(field.reshape(states, -1) for field in fields)), np.ones(states, bool)
    pairs = ACTIONS * next_state[..., None] + np.arange(ACTIONS)
    fields = np.broadcast_arrays(probability[..., None] * policy[next_state], paid[..., None], factor[..., None], pairs)
    outcomes = Outcomes(*(field.reshape(states * ACTIONS, -1) for field in fields))
    return mdp, rule, outcomes, (mask | terminal[:, None]).ravel()


def _solved(rows, columns, entries, constant):
    """The fixed point of a sparse affine map, refined in extended precision."""
    matrix = scipy.sparse.csc_array((entries.ravel(), (rows.ravel(), columns.ravel())), shape=(constant.size,) * 2)
    factors = scipy.sparse.linalg.splu(scipy.sparse.eye_array(constant.size, format="csc") - matrix.astype(float))
    point = 0 * constant.ravel()
    for _ in range(3):
        point = point + factors.solve(np.float64(constant.ravel() + matrix @ point - point))
    return point.reshape(constant.shape)


def true_means(outcomes):
    probability, reward, factor, following = outcomes
    return _solved(np.indices(following.shape)[0], following, probability * factor, (probability * reward).sum(1))


def true_cdfs(outcomes, atoms):
    """The CDFs of the categorical fixed point at all atoms but the last."""
    probability, reward, factor, following = outcomes
    points = reward[..., None] + factor[..., None] * atoms
    # How much of the mass at each atom [T, E, M] lands at or below each atom [M - 1].
    below = probability[..., None, None] * np.clip((atoms[1:] - points[..., None]) / np.diff(atoms), 0, 1)
    target, outcome, source, atom = np.indices((*following.shape, SIZE - 1, SIZE - 1))
    columns = (SIZE - 1) * following[target, outcome] + source
    return _solved((SIZE - 1) * target + atom, columns, -np.diff(below, axis=2), below[:, :, -1].sum(1))


def true_quantiles(outcomes, table, slack):
    """The quantile fixed point by Newton steps from `table`, and how far from it that can be."""
    probability, reward, factor, following = outcomes
    target, levels, found = np.arange(len(table))[:, None], np.arange(SIZE) + 0.5, []
    for _ in range(12):
        points = (reward[..., None] + factor[..., None] * table[following]).reshape(len(table), -1)
        order = points.argsort(1)
        running = probability[target, order // SIZE].cumsum(1) * (1 + slack)
        place = order[target, (running[:, None] < levels[:, None]).sum(-1)]
        found.append((table, np.abs(points[target, place] - table).max() / (1 - factor.max())))
        at = (target, place // SIZE)
        table = _solved(SIZE * target + np.arange(SIZE), SIZE * following[at] + place % SIZE, factor[at], reward[at])
    return min(found, key=lambda pair: pair[1])


def verdict(rng, trial):
    """Solves one model, perhaps too briefly, and says whether all that the answer claims is true."""
    mdp, rule, outcomes, is_used = draw(rng, trial)
    options = rule | {"per_action": trial.targets == "pairs", "throw": False}
    options["max_iterations"] = rng.choice([1, 4, 25, 10**6, 10**6, 10**6])
    means, doubt = true_means(outcomes), 0
    if trial.solver == "categorical":
        low, high = np.float64(means.min()), np.float64(means.max())
        width = rng.choice([0.1, 1, 30]) * (high - low + 0.01 * abs(high) + 1e-12)
        grid = np.linspace(-1, 1, SIZE) if rng.random() < 0.5 else np.sinh(np.linspace(-3, 3, SIZE)) / 10
        answer = bj.distributional.categorical(mdp, (low + high) / 2 + width * grid, clip=True, **options)
        atoms, table = np.longdouble(answer.atoms), np.longdouble(answer.probabilities).reshape(-1, SIZE)
        error = np.sqrt((table.cumsum(1)[:, :-1] - true_cdfs(outcomes, atoms)) ** 2 @ np.diff(atoms))
        # A mean moves by at most the Cramér distance times the root of the width, in the table and in its clipping.
        moved, lifetime = np.sqrt(np.ptp(atoms)) * float(answer.error_bound), 1 / (1 - outcomes.factor.max())
        rounding = 64 * np.finfo(trial.dtype).eps * (np.abs(atoms).max() + np.abs(outcomes.reward).max()) * lifetime
        mean, allowed = table @ atoms, float(answer.clipping_error) + moved * (1 + lifetime) + rounding
    else:
        answer = bj.distributional.quantile(mdp, SIZE, **options)
        table = np.where(is_used[:, None], np.longdouble(answer.quantiles).reshape(-1, SIZE), 0)
        exact, doubt = true_quantiles(outcomes, np.nan_to_num(table), 16 * np.finfo(trial.dtype).eps)
        error = np.abs(table - exact).max(1)
        mean, allowed = table.mean(1), float(answer.error_bound) + float(answer.projection_error)
    error, bound = error[is_used].max(), float(answer.error_bound)
    about = f"discount {mdp.discount:g}, error {error:.3g}, bound {bound:.3g}, {answer.iterations} iterations"
    if np.isnan(error + bound):
        return "NaN", about
    if np.abs(mean - means)[is_used].max() > allowed:
        return "false mean", about
    if error - doubt > bound:
        return "false bound", about
    if not answer.converged and options["max_iterations"] > 25 and trial.dtype == "float64":
        return "unfinished", about
    return "undecided" if error + doubt > bound else "converged" if answer.converged else "true bound", about


def plan():
    """Each solver, dtype, form and kind of target, on few or many states in turn."""
    kinds = (("categorical", "quantile"), ("float64", "float32"), ("sparse", "dense", "endless"))
    cells = itertools.product(*kinds, ("action", "policy", "pairs"))
    return [Trial(*cell, 3 if number % 4 == 1 else 11) for number, cell in enumerate(cells)]


def run(trial, count, seed):
    with jax.enable_x64(trial.dtype == "float64"):
        return [verdict(np.random.default_rng((*seed, number)), trial) for number in range(count)]


def main():
    parser = argparse.ArgumentParser("python -m stress_distributions", description=__doc__)
    parser.add_argument("--count", type=int, default=200, help="the models in each trial (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", type=int, nargs="+", help="run the trials with these numbers alone")
    options, totals = parser.parse_args(), collections.Counter()
    for number, trial in enumerate(plan()):
        if options.only and number not in options.only:
            continue
        results = run(trial, options.count, (options.seed, number))
        totals += (counts := collections.Counter(name for name, _ in results))
        print(number, *trial, dict(counts), flush=True)
        for member, (name, about) in enumerate(results):
            if name not in SOUND:
                print(f"    {name}: model {member}: {about}", flush=True)
        jax.clear_caches()
    print(f"all {totals.total():,} models: {dict(totals)}")
    return int(bool(totals.keys() - SOUND))


if __name__ == "__main__":
    sys.exit(main())
