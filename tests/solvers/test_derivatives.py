import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from reference import densify, random_case

import bellman_jax as bj
from bellman_jax.solvers.linear import refinement
from bellman_jax.solvers.linear.system import Approximation, System


def finite(array):
    return jnp.where(jnp.isfinite(array), array, 0)


def problem(kind, dense, minimize):
    """Every float input, and all outputs as a function of them."""
    rng = np.random.default_rng(3)
    case = random_case(rng, "random", 0.9, dense=dense, plain=True)
    mask, shape = np.arange(18).reshape(6, 3) % 5 > 0, case.probability.shape
    options = {"mask": mask, "minimize": minimize, "normalize": True}
    if minimize:
        options |= {"terminal": np.arange(6) == 2, "done": rng.random(shape) < 0.2}
    inputs = {"table": case.probability + 0.05, "reward": rng.normal(size=(6, 3)), "discount": 0.9}
    inputs |= {
        "earned": rng.normal(size=shape),
        "temperature": 0.7,
        "prior": rng.random((6, 3)),
        "policy": rng.random((6, 3)),
    }

    def outputs(x):
        table = (x["table"],) if dense else (case.next_state, x["table"])
        build = bj.MDP.dense if dense else bj.MDP.sparse
        mdp = build(*table, x["reward"], x["discount"], outcome_reward=x["earned"], **options)
        rule = {name: jax.nn.softmax(x[name], where=mask) for name in ("prior", "policy") if name in kind}
        rule |= {"temperature": x["temperature"]} if "soft" in kind else {}
        solution = (bj.evaluate if "policy" in kind else bj.solve)(mdp, tol=1e-11, **rule)
        return jnp.column_stack([solution.value, finite(solution.q), solution.policy, finite(solution.log_policy)])

    return jax.tree.map(jnp.asarray, inputs), outputs


def directions(inputs):
    """One for each input."""
    rng = np.random.default_rng(0)
    for moved in inputs:
        yield {name: jnp.asarray(rng.normal(size=leaf.shape) * (name == moved)) for name, leaf in inputs.items()}


def central_difference(function, inputs, direction, step=1e-5):
    ahead, behind = (function(jax.tree.map(lambda x, d, s=s: x + s * d, inputs, direction)) for s in (step, -step))
    return jax.tree.map(lambda a, b: (a - b) / (2 * step), ahead, behind)


def inner(left, right):
    return sum(jax.tree.leaves(jax.tree.map(lambda a, b: float(np.vdot(a, b)), left, right)))


KINDS = [
    ("hard", True, False),
    ("hard", False, True),
    ("soft", False, False),
    ("soft prior", True, True),
    ("policy", True, True),
    ("soft prior policy", False, False),
]


@pytest.mark.parametrize(("kind", "dense", "minimize"), KINDS)
def test_both_modes_agree_with_finite_differences(kind, dense, minimize):
    inputs, outputs = problem(kind, dense, minimize)
    weights = np.random.default_rng(1).normal(size=(6, 10))
    forward = jax.jit(lambda x, direction: jax.jvp(outputs, (x,), (direction,)))
    gradient = jax.jit(jax.grad(lambda x: (weights * outputs(x)).sum()))(inputs)
    for direction in directions(inputs):
        expected = central_difference(lambda x, direction=direction: forward(x, direction)[0], inputs, direction)
        np.testing.assert_allclose(forward(inputs, direction)[1], expected, rtol=1e-6, atol=1e-6)
        np.testing.assert_allclose(inner(gradient, direction), (weights * expected).sum(), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(("kind", "dense", "minimize"), [KINDS[0], KINDS[3], KINDS[5]])
def test_second_derivatives_agree_with_finite_differences(kind, dense, minimize):
    inputs, outputs = problem(kind, dense, minimize)
    weights = np.random.default_rng(1).normal(size=(6, 10))
    gradient = jax.grad(lambda x: (weights * outputs(x)).sum())
    forward = jax.jit(lambda x, direction: jax.jvp(gradient, (x,), (direction,)))
    for direction in directions(inputs):
        expected = central_difference(lambda x, direction=direction: forward(x, direction)[0], inputs, direction)
        for name, product in forward(inputs, direction)[1].items():
            np.testing.assert_allclose(product, expected[name], rtol=1e-5, atol=1e-5)


def test_putermans_closed_form_and_its_first_two_derivatives():
    def exact(discount):
        return (5 - 5.5 * discount) / ((1 - 0.5 * discount) * (1 - discount))

    def solved(discount):
        return bj.solve(bj.problems.puterman_two_states(discount)).value[0]

    np.testing.assert_allclose(jax.grad(solved)(0.95), jax.grad(exact)(0.95), rtol=1e-8)
    np.testing.assert_allclose(jax.grad(jax.grad(solved))(0.95), jax.grad(jax.grad(exact))(0.95), rtol=1e-8)


@pytest.mark.parametrize(
    ("states", "dtype", "rtol"),
    [(8, np.float64, 1e-8), (8, np.float32, 1e-3), (100, np.float64, 1e-8), (2000, np.float64, 1e-8)],
)
def test_a_deterministic_cycle_for_cotangents_of_any_size(states, dtype, rtol):
    discount, state = 0.999, np.arange(states)
    mdp = bj.MDP.sparse(
        np.roll(state, -1)[:, None, None], np.ones((states, 1, 1), dtype), np.cos(state, dtype=dtype)[:, None], discount
    )

    def first_value(reward):
        return bj.solve(mdp.replace(reward=reward)).value[0]

    sizes = np.array([1e-12, 1e-6, 1, 1e12], dtype)
    gradients = jax.jit(lambda reward: jax.vmap(jax.vjp(first_value, reward)[1])(sizes))(mdp.reward)[0]
    np.testing.assert_allclose(gradients[..., 0], sizes[:, None] * discount**state / (1 - discount**states), rtol=rtol)


def test_the_soft_gradient_by_rewards_is_the_occupancy_for_each_member_however_it_is_called():
    mdp = bj.problems.garnet(0, 7, 3, 2, 0.95, batch_shape=3)

    def first_value(reward, mdp):
        return bj.solve(mdp.replace(reward=reward), temperature=0.2).value[..., 0].sum()

    policy = np.asarray(bj.solve(mdp, temperature=0.2).policy)
    tables = np.stack([densify(*fields) for fields in zip(mdp.next_state, mdp.probability, strict=True)])
    visits = np.linalg.inv(np.eye(7) - 0.95 * np.einsum("bsa,bsat->bst", policy, tables))[:, 0]
    for gradient in (jax.grad(first_value), jax.jit(jax.vmap(jax.grad(first_value)))):
        np.testing.assert_allclose(gradient(mdp.reward, mdp), visits[..., None] * policy, atol=1e-7)


def test_a_tie_follows_the_reported_action():
    gradient = jax.grad(lambda reward: bj.solve(bj.MDP.dense(np.ones((1, 3, 1)), reward, 0.5)).value[0])
    np.testing.assert_allclose(gradient(np.array([[0.0, 1.0, 1.0]])), [[0, 2, 0]])


@pytest.mark.parametrize("temperature", [1e-6, 1.0, 1e6])
def test_masks_zero_priors_and_nan_in_ignored_rows_leave_gradients_finite_and_right(temperature):
    table = np.array([[[1.0], [1.0], [1.0], [np.nan]]])

    @jax.jit
    @jax.grad
    def gradient(x):
        mdp = bj.MDP.dense(x["table"], x["reward"], x["discount"])
        solution = bj.solve(mdp, temperature=x["temperature"], prior=x["prior"])
        return solution.value[0] + 0 * solution.log_policy[0, 0]

    inputs = {"table": table, "reward": np.array([[1, 1, 2, -np.inf]]), "discount": 0.5, "temperature": temperature}
    result = gradient(inputs | {"prior": np.array([[0.25, 0.75, 0, 0]])})
    assert all(np.isfinite(leaf).all() for leaf in result.values())
    np.testing.assert_allclose(result["reward"], [[0.5, 1.5, 0, 0]])
    np.testing.assert_allclose(result["discount"], 4)
    if temperature >= 1:
        np.testing.assert_allclose(result["prior"][0, 2], 2 * temperature * np.expm1(1 / temperature), rtol=1e-6)


@pytest.mark.parametrize("soft", [False, True])
def test_a_failed_member_adds_nan_only_if_its_cotangent_is_not_zero(soft):
    table = np.array([np.eye(2), np.eye(2)])
    factors, discounts = np.array([1, np.nan, 1, 1, 1e308]), np.array([0.9, 0.9, np.nan, 1, 0.9])

    @jax.jit
    def gradient(weights, factors, discounts):
        def values(shared):
            reward = jnp.broadcast_to(shared["reward"], (5, 2, 2)) + factors[:, None, None]
            mdp = bj.MDP.dense(shared["table"], reward, discounts + shared["shift"])
            return bj.solve(mdp, temperature=shared["temperature"] if soft else None).q[:, 0, 0]

        shared = {"table": table, "reward": np.eye(2), "shift": 0.0, "temperature": 1.0}
        return jax.vjp(values, shared)[1](weights)[0]

    healthy = gradient(np.eye(5)[0], np.ones(5), np.full(5, 0.9))
    assert healthy["reward"].sum() == pytest.approx(10)
    jax.tree.map(np.testing.assert_array_equal, gradient(np.eye(5)[0], factors, discounts), healthy)
    for member in range(1, 5):
        spoiled = gradient(np.eye(5)[member], factors, discounts)
        assert np.isnan(spoiled["reward"]).all()
        assert np.isnan(spoiled["shift"])


def test_a_linear_solve_that_fails_gives_nan(monkeypatch):
    def useless(system, rhs, target):
        return Approximation(rhs, rhs, system.norm(rhs))

    chain = bj.problems.cycle(np.zeros(8)).table.pick(np.zeros(8, np.int32), np.ones(8))
    arguments = System(chain, jnp.asarray(0.999), jnp.asarray(0.001), jnp.asarray(0.0)), jnp.eye(8)[0], 1
    assert refinement.solve_fully(*arguments)[0] == pytest.approx(1 / (1 - 0.999**8))
    monkeypatch.setattr(refinement, "solve_exactly", useless)
    assert np.isnan(refinement.solve_fully(*arguments)).all()


def test_a_large_sparse_model_differentiates_in_little_memory():
    mdp = bj.problems.garnet(0, 100_000, 2, 3, 0.95)

    def first_value(reward, mdp):
        return bj.solve(mdp.replace(reward=reward), temperature=0.5).value[0]

    compiled = jax.jit(jax.grad(first_value)).lower(mdp.reward, mdp).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2000 * mdp.num_states
    visits = np.asarray(compiled(mdp.reward, mdp))
    inflow = np.bincount(np.ravel(mdp.next_state), (visits[..., None] * np.asarray(mdp.probability)).ravel())
    np.testing.assert_allclose(visits.sum(1) - 0.95 * inflow, np.arange(100_000) == 0, atol=1e-9)


def test_a_model_with_a_long_row_differentiates():
    table = scipy.sparse.vstack([scipy.sparse.identity(40), np.full((1, 40), 1 / 40)])
    state, action = np.append(np.arange(40), 0), np.arange(41) // 40

    def first_value(reward):
        return bj.solve(bj.MDP.from_pairs(state, action, table, reward, 0.5)).value[0]

    np.testing.assert_allclose(jax.grad(first_value)(np.arange(41.0)), np.array([0] + [1] * 39 + [40]) / 39.5)
