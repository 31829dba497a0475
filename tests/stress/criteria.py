"""What is asked of the library, and the true answer to the same question."""

import dataclasses
from decimal import Decimal
from typing import NamedTuple

import numpy as np

import bellman_jax as bj
from stress import oracle
from stress.forms import simultaneous_game, stacked

# These two can need millions of sweeps. Stopping them early also tests the bound far from the solution.
SWEEP_LIMITS = {"value_iteration": 3000, "modified_policy_iteration": 40}
_GAME_SWEEPS = 100_000
# In units of a question's scale: what the true values may miss by, a cost of each step that makes never arriving
# infinite, and the least value that stands for infinity.
_ACCURACY, _STEP_COST, _INFINITE = Decimal("1e-25"), Decimal("1e-75"), Decimal("1e60")


@dataclasses.dataclass(frozen=True)
class Criterion:
    """`name` is the kind of sum, and `rule` says how actions are chosen."""

    name: str
    rule: str = "best"

    is_total = property(lambda self: self.name in ("total", "reach_probability", "reach_cost"))
    undiscounted = property(lambda self: self.is_total or self.name == "average")
    is_finite = property(lambda self: self.name in ("finite", "matrix"))
    is_soft = property(lambda self: "soft" in self.rule)
    is_given = property(lambda self: "given" in self.rule)
    at_once = property(lambda self: self.rule == "at once")
    is_game = property(lambda self: self.rule in ("in turn", "at once"))

    def suits(self, form):
        """Whether the manual offers this criterion for the form."""
        if self.at_once:
            return form.constructor == "dense" or (form.constructor == "sparse" and self.name != "matrix")
        if form.is_lean:
            return self.rule in ("best", "given") and not self.is_total
        return form.has_graph or not self.is_total or self.name == "total"


class Held(NamedTuple):
    """One player's probabilities [..., S, A], by time if the horizon is finite."""

    strategy: np.ndarray
    is_opponents: bool = False


CRITERIA = (
    *(Criterion("discounted", rule) for rule in ("best", "given", "soft", "soft given", "in turn", "at once")),
    *(Criterion("finite", rule) for rule in ("best", "given", "soft", "in turn", "at once")),
    *(Criterion(name, rule) for name in ("total", "average") for rule in ("best", "given")),
    Criterion("reach_probability"),
    Criterion("reach_cost"),
    Criterion("matrix", "at once"),
)


def ask(trial, questions):
    """The library's solution of a batch."""
    criterion = trial.criterion
    cases = [
        stacked([own.case for own in question.times]) if question.times else question.case for question in questions
    ]

    def gathered(name):
        return np.array([[getattr(own, name) for own in _times(question)] for question in questions])[
            :, slice(None) if trial.changes_with_time else 0
        ]

    if criterion.at_once:
        model = simultaneous_game(cases, trial.form.is_dense, trial.opponent_actions)
    else:
        model = trial.form.build(cases, trial.dtype)
    if criterion.rule == "in turn":
        model = bj.MarkovGame.turn_based(model, gathered("flagged"))
    options = {"throw": False}
    if criterion.is_given:
        policy = gathered("policy")
        options |= {"action": policy.argmax(-1)} if trial.form.is_lean else {"policy": policy}
    if criterion.is_soft:
        options |= {"temperature": gathered("temperature"), "prior": gathered("prior") if trial.has_prior else None}
    if criterion.name == "matrix":
        masks = {"mask": model.mask[:, -1], "opponent_mask": model.opponent_mask[:, -1]}
        return bj.solve_matrix_game(_payoffs(trial, questions), **masks, **options)
    if criterion.name == "finite":
        last, time_axis = [question.last_value for question in questions], 1 if trial.changes_with_time else None
        return bj.solve_finite(model, trial.horizon, np.array(last), time_axis, keep=trial.keep, **options)
    options["method"] = trial.method
    if trial.has_tol:  # Loose ones, at which a solve ends far above rounding.
        scale = 1 if criterion.name == "reach_probability" else gathered("scale")
        options["tol"] = scale * 10.0 ** (1 - np.arange(len(questions)) % 6)
    options["max_iterations"] = SWEEP_LIMITS.get(trial.method, _GAME_SWEEPS if criterion.is_game else None)
    if criterion.name.startswith("reach"):
        return getattr(bj, criterion.name)(model, gathered("flagged"), least=trial.minimize, **options)
    solver = bj.solve_average if criterion.name == "average" else bj.evaluate if criterion.is_given else bj.solve
    return solver(model, **options)


def _times(question):
    return question.times or [question]


def _payoffs(trial, questions):
    """The rewards of each question's last state, as matrices."""
    rewards = np.array([question.case.reward[-1] for question in questions])
    return rewards.reshape(len(questions), -1, trial.opponent_actions)


def truth(trial, question, estimate, bound, held=None):
    """The true values and action values, flags of the allowed actions, and a bound on their own error.

    The library's `estimate` and `bound` only say where to start and how closely to look. If a player is
    `held` to a strategy, these are the values that it earns against the best reply.
    """
    criterion = trial.criterion
    if question.small is not None:
        value, q, allowed, error = truth(trial, question.small, None, bound)
        own = np.arange(len(question.flagged)) % len(value)
        return value[own], q[own], allowed[own], error
    case, scale = question.case, Decimal(1 if criterion.name == "reach_probability" else question.scale)
    if criterion.name == "matrix":
        rows = case.mask[-1].reshape(-1, trial.opponent_actions)
        payoff = oracle.precise(_payoffs(trial, [question])[0])
        subgame = payoff[np.ix_(rows.any(1), rows.any(0))]
        if held is None:
            value = (np.outer(*oracle.equilibrium(subgame)) * subgame).sum()
        else:
            weights = oracle.precise(held.strategy) / oracle.precise(held.strategy).sum()
            replies = (payoff @ weights)[rows.any(1)] if held.is_opponents else (weights @ payoff)[rows.any(0)]
            value = replies.max() if held.is_opponents else replies.min()
        return np.array([value]), payoff.reshape(1, -1), case.mask[-1:], _ACCURACY * scale
    if criterion.name.startswith("reach"):
        case = dataclasses.replace(case, terminal=case.terminal | question.flagged)
    sign = -1 if case.minimize else 1
    if criterion.name == "finite":
        times = _times(question)
        models = [oracle.Model(own.case) for own in times]
        for model in models:
            model.reward = sign * model.reward
        models, times = (each * (trial.horizon // len(times)) for each in (models, times))
        plays = [held and held._replace(strategy=held.strategy[time]) for time in range(trial.horizon)]
        rules = [_rule(trial, *arguments) for arguments in zip(times, models, plays, strict=True)]
        value, q = oracle.backward(models, rules, sign * oracle.precise(question.last_value))
        allowed = np.array([model.allowed & model.live[:, None] for model in models])
        return sign * value, sign * q, allowed, _ACCURACY * scale
    model = oracle.Model(case)
    inside = _restate(model, question, criterion, scale)
    model.reward = sign * model.reward
    rule, allowed = _rule(trial, question, model, held), model.allowed & model.live[:, None]
    if not criterion.undiscounted:
        accuracy = max(_ACCURACY * scale, min(Decimal(bound) / 10**14, scale))
        value, q, error = oracle.fixed_point(model, rule, sign * oracle.precise(estimate), accuracy)
        return sign * value, sign * q, allowed, error

    model.discount = 1 - oracle.VANISHING
    value, q, error = oracle.fixed_point(model, rule, oracle.precise(0 * model.live), _ACCURACY * scale)
    if criterion.name == "average":
        return sign * value * oracle.VANISHING, q, allowed & False, error + _ACCURACY * scale
    unbounded = np.frompyfunc(lambda part: part * Decimal("inf") if abs(part) > _INFINITE * scale else part, 1, 1)
    value, q = unbounded(value), unbounded(q)
    return sign * value + inside, sign * q, allowed, error + _ACCURACY * scale


def _restate(model, question, criterion, scale):
    """Makes reachability a total reward, and returns what the values of that lack."""
    target = question.flagged
    if criterion.name == "reach_probability":
        model.reward = model.mean(target[model.successor]) + Decimal(0)
        return target.astype(int)
    if criterion.name == "reach_cost":
        miss = scale / oracle.VANISHING
        model.reward = model.reward + _STEP_COST * scale * model.live[:, None]
        model.reward += miss * (model.total((model.continuing == 0) & ~target[model.successor]) > 0)
        model.reward += miss * (~model.live & ~target)[:, None]
    return 0


def _rule(trial, question, model, held):
    criterion = trial.criterion
    softness = (question.temperature, question.prior if trial.has_prior else None) if criterion.is_soft else ()
    if held is not None and criterion.at_once:
        return oracle.replying(model, *held)
    if held is not None and criterion.is_game:
        is_free = (question.flagged != held.is_opponents) | ~model.live
        return oracle.in_turn(model, question.flagged, is_free[:, None] | (held.strategy > 0))
    if held is not None:
        return oracle.following(model, held.strategy, *softness)
    if criterion.is_given:
        return oracle.following(model, question.policy, *softness)
    if criterion.is_soft:
        return oracle.soft(model, *softness)
    if criterion.at_once:
        return oracle.at_once(model, trial.opponent_actions)
    return oracle.in_turn(model, question.flagged & criterion.is_game)
