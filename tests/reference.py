"""Answers that share no code with the library: policy iteration in exact rational arithmetic."""

import dataclasses
import decimal
from fractions import Fraction

import numpy as np

import bellman_jax as bj

ALMOST_ONE = 1 - Fraction(1, 2**150)

exact = np.vectorize(lambda number: Fraction(float(number)), otypes=[object])


@dataclasses.dataclass
class Case:
    """A small model as plain arrays, in sparse form."""

    next_state: np.ndarray
    probability: np.ndarray
    reward: np.ndarray
    discount: float
    mask: np.ndarray
    terminal: np.ndarray
    outcome_reward: np.ndarray
    done: np.ndarray
    minimize: bool = False

    def model(self, dense=False, plain=False):
        """A dense model needs a case whose k-th outcome is state k. A plain one leaves the options out."""
        names = ("minimize",) if plain else ("mask", "terminal", "outcome_reward", "done", "minimize")
        table = (self.probability,) if dense else (self.next_state, self.probability)
        build = bj.MDP.dense if dense else bj.MDP.sparse
        return build(*table, self.reward, self.discount, **{name: getattr(self, name) for name in names})


def solve_linear(matrix, rhs):
    rows = np.column_stack([matrix, rhs])
    for k in range(len(rhs)):
        rows[k] = rows[k] / rows[k, k]
        for other in range(len(rhs)):
            if other != k and rows[other, k]:
                rows[other] = rows[other] - rows[other, k] * rows[k]
    return rows[:, -1]


def tables(case):
    """Exact continuing transitions [S, A, S] and expected rewards [S, A]."""
    states, actions, _ = case.next_state.shape
    transitions, reward = exact(np.zeros((states, actions, states))), exact(np.zeros((states, actions)))
    for s, a in zip(*np.nonzero(case.mask & ~case.terminal[:, None]), strict=True):
        row = exact(case.probability[s, a])
        row = row / row.sum()
        reward[s, a] = Fraction(float(case.reward[s, a])) + row.dot(exact(case.outcome_reward[s, a]))
        for successor, weight, done in zip(case.next_state[s, a], row, case.done[s, a], strict=True):
            transitions[s, a, successor] += 0 if done else weight
    return transitions, reward


def values(case, policy=None):
    """The exact values and action values, optimal or under `policy`."""
    transitions, reward = tables(case)
    states, actions = reward.shape
    # A discount of None is so close to 1 that it gives total and average rewards to every digit of a float.
    discount = ALMOST_ONE if case.discount is None else Fraction(float(case.discount))
    sign = -1 if case.minimize else 1
    allowed = case.mask | case.terminal[:, None]

    def evaluate(weights):
        weights = exact(weights)
        weights = weights / weights.sum(1, keepdims=True)
        chain = (weights[..., None] * transitions).sum(1)
        value = solve_linear(exact(np.eye(states)) - discount * chain, (weights * reward).sum(1))
        return value, reward + discount * transitions.dot(value)

    if policy is not None:
        return evaluate(policy)
    action = allowed.argmax(1)
    while True:
        value, q = evaluate(np.eye(actions)[action])
        better = [
            max(np.flatnonzero(allowed[s]), key=lambda a, s=s: (sign * q[s, a], a == action[s])) for s in range(states)
        ]
        if list(action) == better:
            return value, q
        action = np.array(better)


def soft_values(case, temperature, prior=None, policy=None):
    """The soft values and action values to 40 digits, optimal by Newton's method or under `policy`."""
    with decimal.localcontext(prec=70, Emin=decimal.MIN_EMIN):
        precise = np.vectorize(lambda ratio: decimal.Decimal(ratio.numerator) / ratio.denominator, otypes=[object])
        transitions, reward = map(precise, tables(case))
        discount, temperature = decimal.Decimal(float(case.discount)), decimal.Decimal(float(temperature))
        sign, live = -1 if case.minimize else 1, ~case.terminal
        log = np.vectorize(lambda number: number.ln() if number else number, otypes=[object])

        def normalized(rows):
            return rows / rows.sum(1, keepdims=True)

        weight = precise(exact(case.mask)) if prior is None else normalized(precise(exact(prior * case.mask)))
        current, value = normalized(weight if policy is None else precise(exact(policy))), None
        while True:
            earned = (current * (sign * reward - temperature * (log(current) - log(weight)))).sum(1) * live
            chain = (current[..., None] * transitions).sum(1)
            last, value = value, solve_linear(np.eye(len(chain), dtype=int) - discount * chain, earned)
            q = sign * reward + discount * transitions.dot(value)
            if policy is not None or (last is not None and max(abs(value - last)) <= max(abs(value)) / 10**40):
                return (np.vectorize(Fraction, otypes=[object])(sign * part) for part in (value, q))
            top = np.where(weight > 0, q, q.min()).max(1, keepdims=True)
            current = normalized(weight * np.exp(np.where(weight > 0, q - top, 0) / temperature))


def true_error(case, solution, policy=None, temperature=None, prior=None):
    """The largest error of a value or an allowed action value, and the largest value."""
    value, q = values(case, policy) if temperature is None else soft_values(case, temperature, prior, policy)
    allowed = case.mask | case.terminal[:, None]
    errors = [
        *abs(exact(np.asarray(solution.value)) - value),
        *abs(exact(np.asarray(solution.q)[allowed]) - q[allowed]),
    ]
    return max(errors), float(max(abs(value)))


STRUCTURES = ("random", "periodic", "multichain", "absorbing", "deterministic", "sticky")
# More structures, by the moves of each state. A renewal's first move leads to state 0.
BANDS = {"queue": (-1, 0, 1), "renewal": (-(10**9), 1, 2)}


def random_case(rng, structure, discount, scale=1.0, offset=0.0, *, states=6, actions=3, dense=False, plain=False):
    """A model of the given structure. Unless plain, each option is used in about half of the cases."""
    state = np.arange(states)[:, None, None]
    width = states if dense else 3
    shape = (states, actions, width)
    next_state = np.broadcast_to(np.arange(states), shape) if dense else rng.integers(states, size=shape)
    weight = rng.exponential(size=shape)
    if structure in BANDS:
        targets = np.clip(state + np.array(BANDS[structure]), 0, states - 1)
        next_state = next_state if dense else np.broadcast_to(targets, shape)
        weight = weight * (next_state[..., None] == targets[..., None, :]).any(-1)
    home = {"periodic": (state + 1) % states, "multichain": state}.get(structure, state)
    possible = {
        "periodic": next_state % 3 == (state + 1) % 3,
        "multichain": (next_state % 2 == state % 2) | (state == 0),
        "absorbing": (state >= 2) | (next_state == state),
        "deterministic": weight == weight.max(-1, keepdims=True),
    }.get(structure, np.ones(shape, bool))
    if not dense:
        next_state = np.where(possible.any(-1, keepdims=True), next_state, home)
        possible = possible | ~possible.any(-1, keepdims=True)
    weight = weight * possible
    if structure == "sticky":
        weight = np.where(next_state == state, 1e4 * weight, weight)

    def sometimes(array):
        return array * (not plain and rng.random() < 0.5)

    mask = ~sometimes(rng.random((states, actions)) < 0.3)
    mask[np.arange(states), rng.integers(actions, size=states)] = True
    reward = rng.integers(3, size=(states, actions)) if rng.random() < 0.3 else rng.normal(size=(states, actions))
    return Case(
        next_state,
        weight / weight.sum(-1, keepdims=True) * (1 + sometimes(rng.uniform(-9e-6, 9e-6, (states, actions, 1)))),
        scale * (reward + offset),
        discount,
        mask,
        sometimes(rng.random(states) < 0.2),
        sometimes(scale * rng.normal(size=shape)),
        sometimes(rng.random(shape) < 0.1),
    )


def dense_values(transitions, reward, discount):
    """Float64 policy iteration, for models too large for fractions."""
    state, action = np.arange(len(reward)), reward.argmax(1)
    while True:
        value = np.linalg.solve(np.eye(len(reward)) - discount * transitions[state, action], reward[state, action])
        q = reward + discount * transitions @ value
        is_better = q.max(1) > q[state, action] + 1e-13 * np.abs(value).max()
        if not is_better.any():
            return value
        action = np.where(is_better, q.argmax(1), action)


def densify(next_state, probability):
    states, actions, _ = np.shape(next_state)
    table = np.zeros((states, actions, states))
    np.add.at(
        table,
        (np.arange(states)[:, None, None], np.arange(actions)[None, :, None], np.asarray(next_state)),
        probability,
    )
    return table
