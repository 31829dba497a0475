import numpy as np
import pytest
from reference import dense_values, densify

import bellman_jax as bj


def test_two_states_contract_at_the_discount():
    watched = bj.iterates(bj.problems.two_states(), 30)
    np.testing.assert_allclose(watched.value[:4], [(0, 0), (1, 2), (1.9, 3.8), (3.42, 5.42)])
    error = np.abs(np.asarray(watched.value) - [18, 20]).max(1)
    np.testing.assert_allclose(error, 20 * 0.9 ** np.arange(31))
    assert (error <= watched.error_bound).all()
    assert (watched.error_bound <= 1.001 * error).all()


@pytest.mark.parametrize("method", ["value_iteration", "policy_iteration"])
def test_each_bound_is_true_in_a_batch_of_costs(method):
    mdp = bj.problems.garnet(0, 12, 3, 2, 0.9, batch_shape=2).replace(minimize=True)
    watched = bj.iterates(mdp, 10, method, initial_value=np.arange(12))
    for member in range(2):
        table = densify(mdp.next_state[member], mdp.probability[member])
        error = np.abs(np.asarray(watched.value[member]) + dense_values(table, -np.asarray(mdp.reward[member]), 0.9))
        assert (error.max(1) <= watched.error_bound[member] + 1e-13).all()
    assert (watched.error_bound[:, -1] < (1e-10 if method == "policy_iteration" else watched.error_bound[:, 0])).all()


def test_iterates_of_a_policy():
    watched = bj.iterates(bj.problems.two_states(), 2, action=[0, 0])
    np.testing.assert_allclose(watched.value, [(0, 0), (1, 0), (1.9, 0.9)])
    with pytest.raises(ValueError, match="state 1: the action is out of range"):
        bj.iterates(bj.problems.two_states(), 2, action=[0, 2])
