"""True values in decimal arithmetic of 60 or 400 digits. This shares no code with the library.

Newton's method starts from a solver's answer, and its result is proved by its own residual. So a wrong answer
costs more steps, and cannot change the result. Everything is maximised here; callers turn the signs of costs.
"""

import decimal
from decimal import Decimal

import numpy as np
from reference import solve_linear

_convert = np.frompyfunc(Decimal, 1, 1)
_MOST_STEPS = 40
# This close to 1, a discount gives total and average rewards to every digit of a float.
VANISHING = Decimal("1e-150")


def precise(array):
    """Floats as decimals, with no rounding."""
    return _convert(np.asarray(array, float))


def digits(undiscounted):
    """The context to compute in."""
    return decimal.localcontext(prec=400 if undiscounted else 60, Emin=decimal.MIN_EMIN)


class Model:
    """A case as a list of its possible outcomes. A terminal state has the one action 0, which pays nothing."""

    def __init__(self, case):
        self.live = ~case.terminal
        used = case.mask & self.live[:, None]
        self.allowed = used | (case.terminal[:, None] & (np.arange(used.shape[1]) == 0))
        self.outcomes = np.nonzero((case.probability > 0) & used[..., None])
        self.successor = case.next_state[self.outcomes]
        weight = precise(case.probability[self.outcomes])
        self.weight = weight / self.total(weight)[self.outcomes[:2]]
        self.continuing = self.weight * ~case.done[self.outcomes]
        self.reward = precise(case.reward * used) + self.mean(precise(case.outcome_reward[self.outcomes]))
        self.discount = Decimal(float(case.discount))

    def total(self, entries):
        """The [S, A] sums of an entry for each outcome."""
        sums = np.zeros(self.allowed.shape, object)
        np.add.at(sums, self.outcomes[:2], entries)
        return sums

    def mean(self, entries):
        return self.total(self.weight * entries)

    def q(self, value):
        return self.reward + self.discount * self.total(self.continuing * value[self.successor])

    def correction(self, policy, residual):
        """Solves the policy's linear system. Where floats give ten digits of that, they do."""
        kind = float if 1 - self.discount > 1e-7 else object
        matrix = np.eye(len(residual), dtype=int).astype(kind)
        flow = self.discount * self.continuing * policy[self.outcomes[:2]]
        np.subtract.at(matrix, (self.outcomes[0], self.successor), flow.astype(kind))
        if kind is object:
            return solve_linear(matrix * Decimal(1), residual)
        size = max(abs(residual))
        return size * precise(np.linalg.solve(matrix, (residual / size).astype(float)))


def fixed_point(model, rule, first, accuracy):
    """Values, action values, and a bound on their error, which is `accuracy` or less unless Newton's method cycles."""
    value, best = first, None
    for _ in range(_MOST_STEPS):
        q = model.q(value)
        image, policy = rule(q)
        error = max(abs(image - value)) / (1 - model.discount)
        if best is None or error < best[2]:
            best = value, q, error
        if error <= accuracy:
            break
        value = value + model.correction(policy, image - value)
    return best


def backward(models, rules, last):
    """The values and action values at each time, from a model and a rule for each."""
    values, qs = [last * models[-1].live], []
    for model, rule in zip(models[::-1], rules[::-1], strict=True):
        qs.append(model.q(values[-1]))
        values.append(rule(qs[-1])[0])
    return np.array(values[::-1]), np.array(qs[::-1])


# A rule turns action values into the states' values, and the probabilities that earn them.


def in_turn(model, opponent_turn, allowed=True):
    """The best action for whoever moves. With no opponent, this is the hard maximum."""
    sign, choices = np.where(opponent_turn, -1, 1)[:, None], np.eye(model.allowed.shape[1], dtype=int)

    def rule(q):
        action = np.where(model.allowed & allowed, sign * q, Decimal("-inf")).argmax(1)
        return q[np.arange(len(q)), action], choices[action]

    return rule


def _normalized(rows):
    return rows / rows.sum(1, keepdims=True)


def _base(model, prior):
    """The weights of a soft problem's actions."""
    if prior is None:
        return precise(model.allowed)
    return _normalized(precise(np.where(model.live[:, None], prior, 1) * model.allowed))


def following(model, policy, temperature=None, prior=None):
    """A given policy, which pays for its divergence if there is a temperature."""
    policy, cost = _normalized(precise(np.where(model.live[:, None], policy, model.allowed))), 0
    if temperature is not None:
        ratio = np.where(policy > 0, policy, Decimal(1)) / np.where(policy > 0, _base(model, prior), Decimal(1))
        cost = Decimal(float(temperature)) * (policy * np.frompyfunc(Decimal.ln, 1, 1)(ratio)).sum(1)
    return lambda q: ((policy * q).sum(1) - cost, policy)


def soft(model, temperature, prior):
    """The log-sum-exp."""
    base, temperature = _base(model, prior), Decimal(float(temperature))

    def rule(q):
        top = np.where(base > 0, q, Decimal("-inf")).max(1)
        weight = base * np.exp(np.clip((q - top[:, None]) / temperature, Decimal(-200), Decimal(0)))
        return top + temperature * np.frompyfunc(Decimal.ln, 1, 1)(weight.sum(1)), _normalized(weight)

    return rule


def at_once(model, num_opponent_actions):
    """The equilibrium of each state's matrix game."""
    allowed = model.allowed.reshape(len(model.allowed), -1, num_opponent_actions)
    subgames = [np.ix_(pairs.any(1), pairs.any(0)) for pairs in allowed]

    def rule(q):
        policy = np.zeros(allowed.shape, object)
        for payoff, weights, subgame in zip(q.reshape(allowed.shape), policy, subgames, strict=True):
            weights[subgame] = np.outer(*equilibrium(payoff[subgame]))
        policy = policy.reshape(q.shape)
        return (policy * q).sum(1), policy

    return rule


def replying(model, strategy, is_opponents):
    """The best reply in each state's matrix game to one player's `strategy`."""
    shape = (len(strategy), -1, strategy.shape[1]) if is_opponents else (*strategy.shape, -1)

    def by_reply(array):
        return array.reshape(shape) if is_opponents else array.reshape(shape).swapaxes(1, 2)

    allowed, sign = by_reply(model.allowed), 1 if is_opponents else -1
    strategy = _normalized(precise(np.where(model.live[:, None], strategy, allowed.any(1))))

    def rule(q):
        earned = np.where(allowed.any(2), sign * (by_reply(q) * strategy[:, None]).sum(2), Decimal("-inf"))
        policy = np.zeros(q.shape, object)
        by_reply(policy)[np.arange(len(q)), earned.argmax(1)] = strategy
        return (policy * q).sum(1), policy

    return rule


def equilibrium(payoff):
    """Optimal strategies, by the simplex method in whole numbers, with Bland's rule against cycling."""
    rows, columns = payoff.shape
    least = payoff.min()
    unit = (payoff.max() - least or Decimal(1)).scaleb(-decimal.getcontext().prec)
    table = [
        [int((entry - least) / unit) + 1 for entry in row] + [int(other == number) for other in range(rows)] + [1]
        for number, row in enumerate(payoff)
    ]
    table.append([-1] * columns + [0] * (rows + 1))
    basis, divisor = list(range(columns, columns + rows)), 1
    while (entering := next((column for column, cost in enumerate(table[-1]) if cost < 0), None)) is not None:
        first, *others = sorted((row for row in range(rows) if table[row][entering] > 0), key=basis.__getitem__)
        for row in others:
            if table[row][-1] * table[first][entering] < table[first][-1] * table[row][entering]:
                first = row
        pivot = table[first]
        table = [
            row
            if row is pivot
            else [(own * pivot[entering] - row[entering] * by) // divisor for own, by in zip(row, pivot, strict=True)]
            for row in table
        ]
        basis[first], divisor = entering, pivot[entering]
    reply = [table[basis.index(column)][-1] if column in basis else 0 for column in range(columns)]
    return ([Decimal(weight) / table[-1][-1] for weight in weights] for weights in (table[-1][columns:-1], reply))
