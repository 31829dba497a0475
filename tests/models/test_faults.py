import jax
import numpy as np
import pytest

import bellman_jax as bj

P = np.random.default_rng(0).dirichlet(np.ones(3), (3, 2))
R = np.ones((3, 2))
NEXT = np.broadcast_to(np.arange(3), P.shape)


def changed(array, index, entry):
    array = np.array(array, type(entry) if isinstance(entry, float) else None)
    array[index] = entry
    return array


DENSE = {
    "state 1, action 0: the reward is nan": {"reward": changed(R, (1, 0), np.nan)},
    "state 2, action 1: the reward is inf": {"reward": changed(R, (2, 1), np.inf)},
    "state 2, action 1: the cost is -inf": {"reward": changed(R, (2, 1), -np.inf), "minimize": True},
    "state 1 has no allowed action": {"reward": changed(R, 1, -np.inf)},
    "state 2 has no allowed action": {"mask": changed(R > 0, 2, False)},
    "state 0, action 1: .* negative: -0.5 for next state 2": {"transitions": changed(P, (0, 1), [1, 0.5, -0.5])},
    "state 0, action 1: .* not finite: nan": {"transitions": changed(P, (0, 1, 0), np.nan)},
    "state 2, action 0: .* sum to 1.0001, not 1": {"transitions": changed(P, (2, 0), [0.5, 0.5, 1e-4])},
    "state 2, action 0: .* sum to 0, not 1. Forbid": {"transitions": changed(P, (2, 0), 0)},
    r"\[A, S, S\], pass transitions.swapaxes\(-3, -2\)": {"transitions": P.swapaxes(0, 1)},
    r"columns sum to 1.*swapaxes\(-1, -3\)": {"transitions": P.swapaxes(0, 2)},
    r"discount must lie in \[0, 1\]; got 1.5": {"discount": 1.5},
    r"batch member 1: discount must lie in \[0, 1\]; got -0.1": {"discount": [0.5, -0.1]},
    "discount must lie.*nan": {"discount": np.nan},
    "batch member 1: state 0, action 1: the reward is nan": {"reward": changed([R, R], (1, 0, 1), np.nan)},
    "reward has an empty axis": {"reward": np.ones((0, 3, 2))},
    r"reward must have shape \[..., S, A\] with S = 3, A = 2; got \(2, 3\)": {"reward": R.T},
    "reward is not a rectangular array": {"reward": [[1, 2], [3]]},
    r"batch axes do not broadcast: reward \(2,\), discount \(3,\)": {"reward": [R, R], "discount": [0.1, 0.2, 0.3]},
    "terminal must hold True or False": {"terminal": [0, 0, 2]},
    "start has probabilities that sum to 2": {"start": [1, 1, 0]},
    "state 1, action 1: outcome_reward is nan for outcome 2": {"outcome_reward": changed(P, (1, 1, 2), np.nan)},
}


@pytest.mark.parametrize("message", DENSE)
def test_bad_input_is_named(message):
    with pytest.raises(ValueError, match=message):
        bj.MDP.dense(**{"transitions": P, "reward": R, "discount": 0.9} | DENSE[message])


@pytest.mark.parametrize("successor", [3, -1, 1.5, np.nan, 2**32 + 1])
def test_a_bad_successor_is_named(successor):
    with pytest.raises(ValueError, match=f"state 1, action 0: next_state {successor} is out of range or not a whole"):
        bj.MDP.sparse(changed(NEXT, (1, 0, 2), successor), P, R, 0.9)


@pytest.mark.parametrize("arguments", [{"reward": "one"}, {"reward": R * 1j}, {"reward": None}, {"terminals": [0]}])
def test_input_of_the_wrong_type_is_refused(arguments):
    with pytest.raises(TypeError, match=next(iter(arguments))):
        bj.MDP.dense(**{"transitions": P, "reward": R} | arguments)


def test_a_reward_too_large_for_float32_does_not_pass_for_a_forbidden_action(float32_default):
    with pytest.raises(ValueError, match=r"the reward -1e\+300 does not fit in float32"):
        bj.MDP.dense(P, changed(R, (0, 0), -1e300), 0.9)


def test_concrete_input_is_checked_inside_jit():
    with pytest.raises(ValueError, match="sum to 2"):
        jax.jit(lambda: bj.MDP.dense(2 * P, R, 0.9))()


def test_a_fault_in_a_large_table_is_found():
    table = np.full((400, 2, 400), 1 / 400)
    table[399, 1, :2] += [-0.1, 0.1]
    with pytest.raises(ValueError, match=r"state 399, action 1: .* negative"):
        bj.MDP.dense(table, np.ones((400, 2)), 0.9)
