"""A seeded slice of `python -m stress`, checks of that command's own judgement, and what it has found."""

import collections
import dataclasses
from decimal import Decimal
from fractions import Fraction

import jax
import numpy as np
import pytest
import reference
from stress import oracle
from stress.cases import draw
from stress.criteria import CRITERIA, Criterion, truth
from stress.forms import FORMS, Form, simultaneous_game
from stress.trials import FAULTS, Trial, plan, run, verdict

import bellman_jax as bj
from bellman_jax.core.callbacks import call_on_host

SLICE = (
    Trial(Criterion("discounted"), Form("function", "lean"), "float32", "policy_iteration", minimize=True),
    Trial(Criterion("discounted", "soft"), Form("pairs"), actions=2, has_prior=True),
    Trial(Criterion("discounted", "at once"), Form("sparse"), states=4, actions=4, opponent_actions=2),
    Trial(Criterion("finite", "in turn"), Form("decision"), "float32", horizon=3, changes_with_time=True),
    Trial(Criterion("average"), Form("operator", "lean"), method="value_iteration"),
    Trial(Criterion("reach_probability"), Form("dense"), "float32", "value_iteration", actions=2),
)


@pytest.mark.parametrize("trial", SLICE, ids=lambda trial: f"{trial.criterion.name} {trial.form.name}")
def test_no_false_bound_and_no_nan(trial):
    results = list(run(trial, 200, 0))
    assert [(name, remark) for name, _, remark in results if name in FAULTS] == []
    assert collections.Counter(name for name, _, _ in results)["converged"] >= 100


def test_the_plan_has_every_criterion_form_and_dtype():
    trials, counts = zip(*plan(0, 100_000), strict=True)
    assert sum(counts) == 100_000
    assert {trial.criterion for trial in trials} == set(CRITERIA)
    assert {(trial.form, trial.dtype) for trial in trials} >= {(form, "float64") for form in FORMS[:2]}
    assert {trial.form for trial in trials} == set(FORMS)


@pytest.mark.parametrize("name", ["discounted", "average"])
def test_the_true_values_are_those_of_exact_fractions(name):
    trial = Trial(Criterion(name), Form("sparse"), states=4, minimize=True)
    for question in draw(np.random.default_rng(0), trial, 10):
        with oracle.digits(name == "average"):
            value, _, _, margin = truth(trial, question, np.zeros(4), 0.0)
        case = question.case if name == "discounted" else dataclasses.replace(question.case, discount=None)
        exact = reference.values(case)[0] * (1 if name == "discounted" else 1 - reference.ALMOST_ONE)
        assert max(abs(Fraction(own) - true) for own, true in zip(value, exact, strict=True)) < 1e-20 * question.scale
        assert margin < Decimal(1e-20 * question.scale)


@pytest.mark.parametrize("criterion", CRITERIA, ids=str)
def test_an_error_just_past_the_bound_is_caught(criterion):
    trial = Trial(criterion, Form("dense"), states=3, actions=4, opponent_actions=2, keep="values")
    (question,) = draw(np.random.default_rng(1), trial, 1)
    with oracle.digits(criterion.undiscounted):
        value = truth(trial, question, np.zeros(3), 0.0)[0].astype(float)
        assert np.isfinite(value).any()
        bound = 1e-6 * (np.abs(value[np.isfinite(value)]).max() + question.scale)
        names = [
            verdict(trial, question, value + share * bound, None, np.zeros(3), bound, bound, True, 1)[0]
            for share in (0.99, 1.01, np.nan)
        ]
    assert names == ["converged", "false bound", "NaN"]


@pytest.mark.parametrize("criterion", [criterion for criterion in CRITERIA if not criterion.is_given], ids=str)
def test_a_poor_policy_is_caught(criterion):
    trial = Trial(criterion, Form("sparse"), states=6, actions=4, opponent_actions=2, horizon=2)
    names = set()
    with oracle.digits(criterion.undiscounted):
        for question in draw(np.random.default_rng(2), trial, 12):
            value = truth(trial, question, np.zeros(6), 0.0)[0].astype(float)
            bound = 1e-9 * (np.abs(value[np.isfinite(value)]).max(initial=0) + question.scale)
            weights = question.policy.reshape(6, 2, 2).sum(2) if criterion.at_once else None
            policy = np.eye(4)[question.policy.argmax(1)] if weights is None else weights
            policy = {"finite": np.stack([policy] * 2), "matrix": policy[-1]}.get(criterion.name, policy)
            names.add(verdict(trial, question, value, None, np.zeros(6), bound, bound, True, 1, policy)[0])
    assert "poor policy" in names
    assert names <= {"poor policy", "converged", "undecided"}


def test_games_with_a_discount_near_1_do_not_cycle():
    rng = np.random.default_rng(0)
    cases = [reference.random_case(rng, "deterministic", 0.999999, states=4, actions=4) for _ in range(100)]
    for case in cases:
        case.mask[:], case.terminal[:], case.done[:] = True, False, False
    # Batches of the slice's shape, which is compiled already.
    for _ in range(30):
        for case in cases:
            case.next_state, case.reward = rng.integers(4, size=(4, 4, 3)), rng.normal(size=(4, 4))
            case.next_state[:2] = np.arange(2)[:, None, None]
        assert bj.solve(simultaneous_game(cases, False, 2), max_iterations=5000, throw=False).converged.all()


def test_an_unproved_probability_has_a_tolerance():
    rows = np.array([[[1, 1e-9, 1e-9]], [[0, 1, 0]], [[0, 0, 1]]], np.float32)
    model = bj.MDP.dense(rows, np.zeros((3, 1), np.float32))
    solution = bj.reach_probability(model, [0, 1, 0], method="value_iteration", max_iterations=5, throw=False)
    assert solution.error_bound == np.inf
    assert np.isfinite(solution.tol)


def test_no_cost_is_minus_zero():
    free = bj.MDP.dense(np.full((2, 2, 2), 0.5), np.zeros((2, 2)), 0.5, minimize=True)
    for solution in (bj.solve(free, method="value_iteration"), bj.solve_finite(free, 2, keep="all")):
        assert not any(np.signbit(part).any() for part in (solution.value, solution.q, solution.advantage))
    assert not np.signbit(bj.bellman(free, np.zeros(2))).any()


def test_a_total_reward_of_0_is_proved_however_long_episodes_are():
    rows = np.array([[[1, 1e-9, 1e-9]], [[0, 1, 0]], [[0, 0, 1]]], np.float32)
    model = bj.MDP.dense(rows, np.zeros((3, 1), np.float32))
    solution = bj.reach_probability(model, [0, 0, 0], method="value_iteration", max_iterations=5, throw=False)
    assert solution.converged
    assert solution.value.tolist() == [0, 0, 0]


def test_a_host_call_keeps_float64_that_one_thread_has_enabled():
    def on_host(array):
        return np.asarray(array) + 1e-12

    jax.config.update("jax_enable_x64", False)
    try:
        with jax.enable_x64(True):
            # Enough work that the program runs on a thread of its own.
            call = jax.jit(lambda rows: call_on_host(on_host, rows[0], (rows @ rows)[0]))
            assert all(np.asarray(call(np.eye(300)))[0] == 1 + 1e-12 for _ in range(5))
    finally:
        jax.config.update("jax_enable_x64", True)
