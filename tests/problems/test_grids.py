import numpy as np
import pytest
from reference import densify

import bellman_jax as bj

MAP = """
    S # G
    . . .
"""


def test_walls_are_walked_around():
    mdp = bj.problems.grid_world(MAP, 0.5)
    np.testing.assert_allclose(bj.solve(mdp).value, [0.125, 0, 0, 0.25, 0.5, 1], atol=1e-9)
    np.testing.assert_array_equal(mdp.start, np.eye(6)[0])


def test_a_move_slips_to_both_sides():
    mdp = bj.problems.grid_world(MAP, slip=0.2)
    up_from_bottom_middle = densify(mdp.next_state, mdp.probability)[4, 0]
    np.testing.assert_allclose(up_from_bottom_middle, [0, 0, 0, 0.1, 0.8, 0.1])


@pytest.mark.parametrize(("layout", "message"), [("", "empty"), ("..\n.", "row 1 .* 1 cells"), (".x", "symbol 'x'")])
def test_a_bad_map_is_named(layout, message):
    with pytest.raises(ValueError, match=message):
        bj.problems.grid_world(layout)
