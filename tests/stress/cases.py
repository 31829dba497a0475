"""Draws valid models that are hard to solve, and the other arguments of a solver."""

import dataclasses

import numpy as np
from reference import BANDS, STRUCTURES, Case, random_case

DISCOUNTS = (0, 0.3, 0.9, 0.95, 0.99, 0.999, 0.9999, 0.99999, 0.999999)
_TABLE = ("next_state", "probability", "outcome_reward", "done")
_LUMPED_STATES = 6


@dataclasses.dataclass
class Question:
    """A model, and what a solver may be given with it. Rewards are of about the size `scale`.

    If the model was `expanded`, `small` is the question that it repeats. If it changes with time, `times` holds a
    question for each step.
    """

    case: Case
    structure: str
    scale: float
    policy: np.ndarray
    prior: np.ndarray
    temperature: float
    last_value: np.ndarray
    flagged: np.ndarray
    small: "Question | None" = None
    times: "list[Question] | None" = None


def draw(rng, trial, count):
    """Questions for one batch. Where the form has one table for a batch, they differ in their other fields."""
    criterion, form = trial.criterion, trial.form
    # The true values of a large model with no discount are those of a small one that it repeats.
    states = _LUMPED_STATES if criterion.undiscounted and trial.states > 8 else trial.states
    questions = []
    for _ in range(count):
        first = questions[0] if questions and form.shares_table else None
        question = _question(rng, trial, states, first)
        if trial.changes_with_time:
            first = question if form.shares_table else None
            times = [_question(rng, trial, states, first, question.scale) for _ in range(trial.horizon)]
            question = dataclasses.replace(question, times=times)
        questions.append(question)
    if states == trial.states:
        return questions
    seeds = rng.integers(2**32, size=count)
    seeds = seeds[:1].repeat(count) if form.shares_table else seeds
    return [_expanded(np.random.default_rng(seed), own, trial) for seed, own in zip(seeds, questions, strict=True)]


def _question(rng, trial, states, first, scale=None):
    criterion, form, actions = trial.criterion, trial.form, trial.actions
    structure = str(rng.choice([*STRUCTURES, *BANDS])) if first is None else first.structure
    structure = "deterministic" if (structure, states) == ("periodic", 2) else structure
    if scale is None:
        scale = 10.0 ** rng.choice([-20, -9, -3, 0, 0, 0, 3, 9]) if first is None else first.scale
    offset = 0 if criterion.is_total else rng.choice([0, 0, 0, 0, -1e3, 1e6, 1e9])
    discount = 1 if criterion.undiscounted else rng.choice(DISCOUNTS + (1,) * 3 * criterion.is_finite)
    case = random_case(rng, structure, discount, scale, offset, states=states, actions=actions, dense=form.is_dense)
    if first is None:
        _harden_table(rng, case, form)
    _harden_rewards(rng, case, scale, criterion)
    if first is not None:
        for name in _TABLE:
            setattr(case, name, getattr(first.case, name))
    if criterion.at_once:
        rows = case.mask.reshape(states, -1, trial.opponent_actions)
        case.mask = (rows[:, :, -1:] | ~rows[:, :, -1:].any(1, keepdims=True)) & (
            rows[:, :1] | ~rows[:, :1].any(2, keepdims=True)
        )
        case.mask = case.mask.reshape(states, actions)
    case.minimize = trial.minimize
    form.restrict(case)

    def distribution():
        weight = rng.random((states, actions)) * (rng.random((states, actions)) < rng.choice([0, 0.5, 1]))
        chosen = np.eye(actions)[(case.mask * (1 + rng.random((states, actions)))).argmax(1)]
        weight = weight * case.mask * (not form.is_lean) + chosen
        return weight / weight.sum(1, keepdims=True)

    policy = distribution()
    prior = rng.random() * policy + distribution()
    floats = {
        "policy": policy,
        "prior": prior / prior.sum(1, keepdims=True),
        "temperature": scale * 10.0 ** rng.choice([-6, -2, -1, 0, 0, 2, 6]),
        "last_value": scale * rng.choice([0, 1, 1e6]) * rng.normal(size=states),
    }
    # A table in float64 is cast by the library, which must count that. A function sees only what is cast already.
    if trial.dtype == "float32" and not form.takes_float64:
        for name in ("probability", "reward", "outcome_reward"):
            setattr(case, name, getattr(case, name).astype(np.float32).astype(float))
    return Question(case, structure, scale, **floats, flagged=rng.random(states) < (0.5 if criterion.is_game else 0.25))


def _harden_table(rng, case, form):
    weight = case.probability
    mass = weight.sum(-1, keepdims=True)
    if rng.random() < 0.1:  # Rare outcomes.
        weight = weight * np.where(rng.random(weight.shape) < 0.4, 10.0 ** -rng.integers(3, 8), 1)
    kept = form.row_lengths(*weight.shape)
    weight = weight * (np.argsort(np.argsort(-weight, -1), -1) < kept)
    case.probability = weight / weight.sum(-1, keepdims=True) * (1 + 0.9 * (mass - 1))


def _harden_rewards(rng, case, scale, criterion):
    shape, sign = case.reward.shape, 1
    if criterion.is_total:  # Most signs and zeros are those of a problem that has finite values.
        sign = 1 if criterion.name == "reach_cost" else rng.choice([-1, -1, 0, 1])
        case.reward = scale * (sign * rng.exponential(size=shape) if sign else rng.normal(-1, 1, shape))
        case.reward *= rng.random(shape) < rng.choice([0.2, 0.6, 1])
        case.outcome_reward = sign * np.abs(case.outcome_reward) * (rng.random() < 0.5)
    kind = rng.random()
    if kind < 0.15:  # Huge penalties, or prizes.
        size = 10.0 ** rng.choice([4, 8, 12] if criterion.undiscounted else [4, 8, 12, 20])
        size = min(size, 1e21 / scale)  # Any more, and a bound could overflow float32.
        side = (sign or -1) if criterion.is_total else rng.choice([-1, 1])
        case.reward = np.where(rng.random(shape) < 0.2, side * size * scale, case.reward)
    elif kind < 0.3:  # Two actions tie, or all but tie.
        for name in _TABLE:
            table = np.array(getattr(case, name))
            table[:, -1] = table[:, 0]
            setattr(case, name, table)
        case.reward[:, -1] = case.reward[:, 0] * (1 + rng.choice([0, 1e-15, 1e-7]))
    elif kind < 0.33:  # All actions tie.
        case.reward, case.outcome_reward = np.full(shape, case.reward.flat[0]), 0 * case.outcome_reward


def _expanded(rng, question, trial):
    """A model whose state i acts as state `i % 6` of the question's, and leads to random copies of its successors."""
    small, own = question.case, np.arange(trial.states) % _LUMPED_STATES
    case = dataclasses.replace(
        small, **{name: getattr(small, name)[own] for name in (*_TABLE, "reward", "mask", "terminal")}
    )
    copies = trial.states // _LUMPED_STATES
    case.next_state = case.next_state + _LUMPED_STATES * rng.integers(copies, size=case.next_state.shape)
    if trial.form.is_dense:
        for name in _TABLE[1:]:
            table = np.zeros((*case.reward.shape, trial.states), getattr(case, name).dtype)
            np.put_along_axis(table, case.next_state, getattr(case, name), -1)
            setattr(case, name, table)
        case.next_state = np.broadcast_to(np.arange(trial.states), case.probability.shape)
    by_state = {name: getattr(question, name)[own] for name in ("policy", "prior", "last_value", "flagged")}
    return dataclasses.replace(question, case=case, small=question, **by_state)
