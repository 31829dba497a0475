"""Plans which models are solved in which way, and judges the solutions."""

import dataclasses
import itertools
import re
from decimal import Decimal

import jax
import numpy as np

from stress import oracle
from stress.cases import draw
from stress.criteria import CRITERIA, SWEEP_LIMITS, Criterion, Held, ask, truth
from stress.forms import FORMS, Form

# A bound that is true; the same above `tol`; the same at a limit of sweeps that was set here; a total reward that
# the library says is not defined; and a true value that is not known closely enough to judge the bound.
SOUND = ("converged", "unconverged", "stopped", "undefined", "undecided")
FAULTS = ("false bound", "poor policy", "NaN", "raised")
_METHODS = ("auto", "policy_iteration", "auto", "value_iteration", "modified_policy_iteration")
# A large model counts as this many small ones in the share of a trial.
_LARGE_WEIGHT = 10


@dataclasses.dataclass(frozen=True)
class Trial:
    """Everything that one compiled program fixes."""

    criterion: Criterion
    form: Form
    dtype: str = "float64"
    method: str = "auto"
    states: int = 6
    actions: int = 3
    opponent_actions: int = 1
    minimize: bool = False
    has_prior: bool = False
    horizon: int = 5
    keep: str = "all"
    changes_with_time: bool = False
    has_tol: bool = False

    def __str__(self):
        how = f"{self.horizon} steps" if self.criterion.is_finite else self.method.replace("_iteration", "")
        how += ", varied" * self.changes_with_time + ", tol" * self.has_tol
        return (
            f"{self.criterion.name + ', ' + self.criterion.rule:24} {self.form.name:17} {self.dtype} "
            f"{how:21} {self.states:3}×{self.actions:<2}"
        )


def plan(seed, count):
    """Trials, each with its number of models. Every criterion meets every form, and the seed draws the rest."""
    rng = np.random.default_rng(seed)
    trials = []
    for number, (criterion, form) in enumerate(itertools.product(CRITERIA, FORMS)):
        is_table = form.constructor in ("dense", "sparse")
        is_main = criterion.rule in ("best", "at once")
        if not criterion.suits(form):
            continue
        dtypes = rng.permutation(["float64", "float32"]).tolist()
        if is_table:
            trials += [_drawn(rng, criterion, form, dtype, False) for dtype in dtypes[: 1 + is_main]]
            if criterion.name != "matrix" and (number + seed) % 2:
                trials.append(_drawn(rng, criterion, form, dtypes[1], True))
        elif criterion.rule == "best" or rng.random() < 0.25:
            trials.append(_drawn(rng, criterion, form, dtypes[0], rng.random() < 0.15))
        if criterion.name == "finite" and not form.is_lean and ((is_table and is_main) or rng.random() < 0.2):
            trial = _drawn(rng, criterion, form, dtypes[1], False)
            trials.append(dataclasses.replace(trial, horizon=min(max(trial.horizon, 3), 10), changes_with_time=True))
    shares = np.cumsum([0] + [1 / _LARGE_WEIGHT if trial.states > 8 or trial.actions > 9 else 1 for trial in trials])
    return list(zip(trials, np.diff(np.round(count * shares / shares[-1])).astype(int).tolist(), strict=True))


def _drawn(rng, criterion, form, dtype, is_large):
    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    is_costly = criterion.is_soft or criterion.at_once
    sizes = (one_of(72, 300) if not is_costly else 72) if is_large else one_of(2, 3, 4, 6, 6, 8)
    actions, opponent_actions = one_of((4, 2), (6, 3), (9, 3), (8, 2)) if criterion.at_once else (one_of(2, 3, 5), 1)
    if not (is_large or is_costly) and rng.random() < 0.1:  # Reductions along a long axis take another form.
        actions = one_of(17, 35)
    return Trial(
        criterion,
        form,
        dtype,
        one_of(*_METHODS),
        max(sizes, 6) if form.constructor == "pairs" else sizes,
        actions,
        opponent_actions,
        one_of(False, True),
        one_of(False, True),
        one_of(1, 3) if is_costly or is_large else one_of(2, 10, 40),
        one_of("all", "values", "values", "first") if not form.is_lean else one_of("values", "first"),
        has_tol=not criterion.is_finite and one_of(False, False, True),
    )


def run(trial, count, seed):
    """Yields the verdict on each of `count` models, with its question and a remark."""
    rng = np.random.default_rng(seed)
    size = min(count, 25 if trial.form.shares_table or trial.states > 8 else 100)
    for first in range(0, count, max(size, 1)):
        # The last batch is as large as the others, so that it is not compiled apart.
        yield from judged(trial, draw(rng, trial, size))[: count - first]


def judged(trial, questions):
    """The verdict on each member of one batch, with its question and a remark."""
    asked, verdicts = list(questions), {}
    while True:
        try:
            with jax.enable_x64(trial.dtype == "float64"):
                fields = _fields(trial, ask(trial, asked))
            break
        except Exception as error:
            refused = re.match(r"batch member (\d+)\W.*the total reward of state \d+ is not defined", str(error))
            if not refused or int(refused[1]) in verdicts:
                return [("raised", question, repr(error)) for question in questions]
            member = int(refused[1])
            case = questions[member].case
            earned = (case.reward + (case.probability * case.outcome_reward).sum(-1))[case.mask]
            verdicts[member] = "undefined" if earned.min() < 0 < earned.max() else "raised", str(error)
            # The others are solved beside a member that earns nothing.
            own = case.outcome_reward * (trial.form.constructor == "pairs")
            case = dataclasses.replace(case, reward=0 * case.reward, outcome_reward=own)
            asked[member] = dataclasses.replace(questions[member], case=case)
    with oracle.digits(trial.criterion.undiscounted):
        for member, question in enumerate(questions):
            if member not in verdicts:
                own = {name: None if field is None else field[member] for name, field in fields.items()}
                verdicts[member] = verdict(trial, question, **own)
    return [(verdicts[member][0], question, verdicts[member][1]) for member, question in enumerate(questions)]


def _fields(trial, solution):
    is_average = trial.criterion.name == "average"
    fields = {name: getattr(solution, name) for name in ("error_bound", "tol", "converged", "iterations", "action")}
    fields["value"] = solution.gain if is_average else solution.value
    fields["q"] = None if trial.form.is_lean else solution.advantage if is_average else solution.q
    if not trial.criterion.is_given and not (trial.criterion.name == "finite" and trial.keep == "first"):
        fields["policy"] = np.eye(trial.actions)[np.asarray(solution.action)] if trial.form.is_lean else solution.policy
        fields["opponent_policy"] = solution.opponent_policy if trial.criterion.is_game else None
    assert fields["value"].dtype == trial.dtype
    return jax.tree.map(np.asarray, fields)


def verdict(
    trial, question, value, q, action, error_bound, tol, converged, iterations, policy=None, opponent_policy=None
):
    """What one member's solution counts as, and a remark."""
    remark = f"bound {error_bound:.3g}, tol {tol:.3g}, {iterations} sweeps"
    if any(np.isnan(part).any() for part in (value, q, error_bound, tol) if part is not None) or (action < 0).any():
        return "NaN", remark
    if converged and not error_bound <= tol:
        return "false bound", remark
    if error_bound < np.inf:
        if not trial.criterion.is_total and not np.isfinite(value).all():
            return "false bound", remark
        true_value, true_q, allowed, margin = truth(trial, question, value, float(error_bound))
        if trial.criterion.name == "finite" and trial.keep == "first":
            true_value, true_q, allowed = true_value[0], true_q[0], allowed[0]
        error = _distance(value.reshape(true_value.shape), true_value)
        if q is not None:
            # An action that risks both infinities has no value of its own.
            allowed = allowed & (np.isfinite(true_value.astype(float))[:, None] if trial.criterion.is_total else True)
            error = max(error, _distance(q.reshape(true_q.shape)[allowed], true_q[allowed]))
        remark = f"error {float(error):.3g}, {remark}"
        if error - margin > Decimal(float(error_bound)):
            return "false bound", remark
        scale = 1 if trial.criterion.name == "reach_probability" else question.scale
        if error + margin > Decimal(float(error_bound)) and margin > Decimal(1e-20 * scale):
            return "undecided", remark
        # A large model's policy need not be one of the small model that it repeats.
        for held in (Held(policy), Held(opponent_policy, True)) if question.small is None else ():
            if held.strategy is not None:
                earned, *_, margin = truth(trial, question, value, float(error_bound), held)
                margin += _cost_of_rounded_policy(trial, question)
                if (miss := _distance(value.reshape(earned.shape), earned)) - margin > Decimal(float(error_bound)):
                    return "poor policy", f"it misses by {float(miss):.3g}; {remark}"
    if converged:
        return "converged", remark
    is_limited = not trial.criterion.is_finite and iterations >= SWEEP_LIMITS.get(trial.method, np.inf)
    return "stopped" if is_limited else "unconverged", remark


def _cost_of_rounded_policy(trial, question):
    """Probabilities in floats diverge from the Gibbs policy by their rounding squared, even where values are exact."""
    if not trial.criterion.is_soft or trial.criterion.undiscounted:
        return 0
    steps = trial.horizon if trial.criterion.is_finite else 1 / (1 - float(question.case.discount))
    return Decimal(question.temperature * float(np.finfo(trial.dtype).eps) ** 2 * steps)


def _distance(found, true):
    found = oracle.precise(found)
    differs = found != true
    return max(abs(found[differs] - true[differs]), default=0)
