import contextlib

import jax
import numpy as np
import pytest

import bellman_jax as bj


@contextlib.contextmanager
def counting_compilations():
    events = []

    def listen(event, *_, **__):
        events.extend([event] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def test_vmap_agrees_with_the_batched_call():
    mdp = bj.problems.garnet(0, 8, 2, 2, 0.95, batch_shape=(2, 3))
    expected = bj.solve(mdp)
    for solve in (jax.vmap(bj.solve), jax.jit(jax.vmap(jax.vmap(bj.solve)))):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-12), solve(mdp), expected)


def test_a_shared_table_supplies_its_in_axes():
    mdp = bj.problems.two_states([0.5, 0.75, 0.9])
    np.testing.assert_allclose(jax.vmap(bj.solve, in_axes=(mdp.in_axes,))(mdp).value[:, 1], [4, 8, 20])


def test_vmap_over_policies_of_a_batch_of_models():
    mdp = bj.problems.two_states([0.5, 0.75, 0.9])
    value = jax.vmap(lambda action: bj.evaluate(mdp, action=action).value)(np.array([[0, 0], [1, 1]]))
    np.testing.assert_allclose(value[..., 0], [[2, 4, 10], [2, 6, 18]])


def test_new_values_do_not_recompile():
    def solve(seed, discount, tol):
        rng = np.random.default_rng(seed)
        mdp = bj.MDP.dense(rng.dirichlet(np.ones(7), (7, 2)), rng.random((7, 2)), discount)
        return bj.solve(mdp, tol, max_iterations=100 + seed).q

    with counting_compilations() as first:
        solve(0, 0.9, 1e-6)
    with counting_compilations() as later:
        solve(1, 0.5, 1)
    assert first
    assert not later


@pytest.mark.parametrize("states", [20, 300])
def test_every_float32_product_asks_for_full_precision(states):
    """A GPU would otherwise round to 10 bits, which no CPU result shows."""

    def work(dense, sparse):
        by_value = jax.grad(lambda value: bj.bellman(dense, value).sum())(dense.reward[..., 0])
        return bj.solve(dense), bj.solve(sparse), by_value

    options = {"batch_shape": 2, "dtype": np.float32}
    models = bj.problems.random_dense(0, states, 2, **options), bj.problems.garnet(0, states, 2, 2, **options)
    text = jax.jit(work).trace(*models).lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST, HIGHEST" in line for line in products)
