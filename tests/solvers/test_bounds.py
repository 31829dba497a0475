"""The bound against exact rational answers."""

import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import STRUCTURES, random_case, true_error

import bellman_jax as bj

cases = st.builds(
    dict,
    rng=st.integers(0, 2**32).map(np.random.default_rng),
    structure=st.sampled_from(STRUCTURES),
    discount=st.sampled_from([0, 0.3, 0.9, 0.99, 0.999, 0.9999, 0.999999]),
    scale=st.sampled_from([1e-9, 1e-3, 1, 1e4, 1e9]),
    offset=st.sampled_from([0, 0, -1e3, 1e3]),
)


def check(case, solution, policy=None, **soft):
    error, largest = true_error(case, solution, policy, **soft)
    assert error <= float(solution.error_bound)
    assert solution.converged == (solution.error_bound <= solution.tol)
    return largest


@pytest.mark.parametrize("x64", [True, False])
@pytest.mark.parametrize(
    ("method", "dense", "plain", "minimize"),
    [
        ("auto", False, False, False),
        ("auto", True, True, False),
        ("policy_iteration", True, False, True),
        ("modified_policy_iteration", False, True, True),
        ("value_iteration", False, False, False),
    ],
)
@settings(max_examples=80)
@given(cases, st.sampled_from([1, 2, 5, 50_000, 50_000]))
def test_the_bound_of_solve_is_true_and_tight(x64, method, dense, plain, minimize, drawn, limit):
    case = dataclasses.replace(random_case(**drawn, dense=dense, plain=plain), minimize=minimize)
    with jax.enable_x64(x64):
        solution = bj.solve(case.model(dense, plain), method=method, max_iterations=limit, throw=False)
        largest = check(case, solution)
        if limit > 5 and case.discount <= 0.999:
            assert solution.converged
            assert not x64 or solution.error_bound <= 1e-8 * largest + 1e-300


@pytest.mark.parametrize("x64", [True, False])
@pytest.mark.parametrize("dense", [True, False])
@settings(max_examples=80)
@given(cases)
def test_the_bound_of_evaluate_is_true(x64, dense, drawn):
    case = random_case(**drawn, dense=dense)
    policy = drawn["rng"].exponential(size=case.mask.shape) ** 4 * case.mask
    policy /= policy.sum(1, keepdims=True)
    with jax.enable_x64(x64):
        solution = bj.evaluate(case.model(dense), policy, throw=False)
        check(case, solution, policy)
        assert solution.converged or case.discount > 0.999


@settings(max_examples=40)
@given(cases, st.sampled_from([0, 1, 1e30]))
def test_any_warm_start_leads_to_the_answer(drawn, size):
    case = random_case(**drawn)
    solution = bj.solve(case.model(), initial_value=size * drawn["rng"].normal(size=6))
    check(case, solution)
    assert (
        bj.solve(case.model(), tol=100 * solution.tol / (1 - case.discount), initial_value=solution.value).iterations
        == 1
    )


@pytest.mark.parametrize("x64", [True, False])
@pytest.mark.parametrize(
    ("dense", "has_prior", "has_policy"), [(False, False, False), (True, True, False), (False, True, True)]
)
@settings(max_examples=60)
@given(cases, st.sampled_from([1e-6, 1e-3, 0.1, 1, 1e3, 1e6]), st.sampled_from([1, 3, 50_000, 50_000]))
def test_soft_bounds_are_true_and_tight(x64, dense, has_prior, has_policy, drawn, temperature, limit):
    case = dataclasses.replace(random_case(**drawn, dense=dense), minimize=dense)
    rng = drawn["rng"]
    prior = rng.exponential(size=case.mask.shape) ** 8 * (rng.random(case.mask.shape) < 0.7)
    prior[np.arange(6), case.mask.argmax(1)] += 1e-3
    policy = rng.random(prior.shape) * (prior > 0) * case.mask
    soft = {"temperature": temperature, "prior": prior / prior.sum(1, keepdims=True) if has_prior else None}
    if has_policy:
        soft["policy"] = policy / policy.sum(1, keepdims=True)
    with jax.enable_x64(x64):
        solution = (bj.evaluate if has_policy else bj.solve)(
            case.model(dense), max_iterations=limit, throw=False, **soft
        )
        largest = check(case, solution, **soft)
        if limit > 3 and case.discount <= 0.999:
            assert solution.converged
            assert not x64 or has_policy or solution.error_bound <= 1e-8 * largest + 1e-300
