import dataclasses
import io
import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.quiver import Quiver

import bellman_jax as bj
from bellman_jax.learn import Curves
from bellman_jax.models.names import Names

PROOF = {"error_bound": np.array(1e-7), "tol": np.array(1e-6), "converged": np.array(True), "iterations": np.array(3)}
# Matplotlib would hide the first, set the second as a formula, and fail on the third.
NAMES = ("_hidden", "$5 or $6", r"$\bad{$")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def solution(value, action, num_actions=4, names=None, mixed=None):
    advantage = np.broadcast_to(0.0, (len(value), num_actions))
    fields = {"mixed_policy": mixed, "mixed_log_policy": None, "names": names}
    return bj.Solution(np.asarray(value, float), advantage, np.asarray(action), **fields, **PROOF)


def finite(value, action, names=None):
    fields = {"mixed_policy": None, "mixed_log_policy": None, "num_actions": 3, "names": names}
    return bj.FiniteSolution(np.asarray(value, float), None, np.asarray(action, int), **fields, **PROOF)


def drawn(figure):
    """The figure as SVG, in which plain text stands whole and a formula does not."""
    with plt.rc_context({"svg.fonttype": "none"}):
        figure.savefig(text := io.StringIO(), format="svg")
    return text.getvalue()


def arrows(ax):
    """The direction of each cell's arrows, as steps (rows, columns)."""
    (quiver,) = (artist for artist in ax.collections if isinstance(artist, Quiver))
    parts = zip(quiver.Y.round(), quiver.X.round(), np.sign(quiver.V), np.sign(quiver.U), strict=True)
    return {((row, column), (down, right)) for row, column, down, right in parts}


def test_a_solution_shows_its_values_infinities_actions_and_names():
    figure = bj.plot.solution(solution([2, np.inf, -np.inf], [1, 2, 0], 3, Names.of(NAMES, NAMES, (3, 3))))
    values, policy = figure.axes
    assert values.patches[0].get_height() == 2
    assert {line.get_label(): line.get_xdata().tolist() for line in values.lines} == {"+∞": [1], "−∞": [2]}
    assert policy.images[0].get_array().argmax(0).tolist() == [1, 2, 0]
    assert [drawn(figure).count(f">{name}<") for name in NAMES] == [2, 2, 2]


def test_a_million_states_keep_their_extremes_in_a_few_marks():
    value = np.zeros(10**6)
    value[[123_456, 999_999]] = 7, -3
    values, policy, _ = bj.plot.solution(solution(value, np.arange(10**6) % 200, 200)).axes
    marks = values.lines[0].get_ydata()
    assert (marks.min(), marks.max(), len(marks)) == (-3, 7, 1000)
    np.testing.assert_allclose(policy.images[0].get_array().sum(0), 1)


def test_a_finite_horizon_shows_actions_by_time_and_average_reward_its_gain():
    action = [[0, 1, 2], [2, 2, 1]]
    figure = bj.plot.solution(finite(np.eye(3), action, Names.of(None, NAMES, (3, 3))))
    assert figure.axes[2].images[0].get_array().tolist() == action
    assert all(f">{name}<" in drawn(figure) for name in NAMES[2:])
    assert len(bj.plot.solution(finite([[1.0]], np.zeros((0, 1)))).axes) == 1

    average = bj.AverageSolution(
        np.full(2, 3.0), np.arange(2.0), np.zeros((2, 2)), np.zeros(2, int), **PROOF, mixed_policy=None
    )
    gain, bias, _ = bj.plot.solution(average).axes
    assert [[bar.get_height() for bar in ax.patches] for ax in (gain, bias)] == [[3, 3], [0, 1]]


def test_a_lean_solution_is_drawn_from_its_actions():
    lean = dataclasses.replace(solution([0, 1], [1, 2]), advantage=None)
    assert bj.plot.solution(lean).axes[1].images[0].get_array().argmax(0).tolist() == [1, 2]
    assert arrows(bj.plot.grid(lean, (1, 2))) == {((0, 0), (0, 1)), ((0, 1), (1, 0))}


def test_a_failed_solution_says_so():
    failed = dataclasses.replace(solution([np.nan], [-1]), converged=np.array(False))
    assert "not converged" in drawn(bj.plot.solution(failed))


def test_arrows_point_where_the_models_actions_lead_and_skip_walls_and_exits():
    layout = ["...", "#.G"]
    next_state = np.asarray(bj.problems.grid_world(layout).next_state)[..., 0]
    action = np.array([1, 2, 3, 0, 0, 0])
    ax = bj.plot.grid(np.arange(6), layout, action=action)
    cells = {state: np.array(divmod(state, 3)) for state in range(6)}
    assert arrows(ax) == {(tuple(cells[s]), tuple(cells[next_state[s, action[s]]] - cells[s])) for s in (0, 1, 2, 4)}
    assert ax.images[0].get_array().tolist() == [[0, 1, 2], [None, 4, 5]]
    assert ax.yaxis_inverted()


@pytest.mark.parametrize(
    ("name", "options", "state"), [("FrozenLake-v1", {"is_slippery": False}, 9), ("CliffWalking-v1", {}, 14)]
)
def test_arrows_point_where_gymnasiums_actions_lead(name, options, state):
    env = pytest.importorskip("gymnasium").make(name, **options)
    count = env.observation_space.n
    for action in range(4):
        ax = bj.plot.grid(np.zeros(count), env, action=np.where(np.arange(count) == state, action, -1))
        width = ax.images[0].get_array().shape[1]
        here, there = divmod(state, width), divmod(env.unwrapped.P[state][action][0][1], width)
        assert arrows(ax) == {(here, tuple(np.subtract(there, here)))}


def test_names_of_directions_set_the_arrows_and_a_mixed_policy_has_several():
    names = Names.of(None, ["Left", "South"], (2, 2))
    ax = bj.plot.grid(solution([0, 1], [0, 0], 2, names, mixed=np.array([[0.5, 0.5], [1, 0]])), (1, 2))
    assert arrows(ax) == {((0, 0), (0, -1)), ((0, 0), (1, 0)), ((0, 1), (0, -1))}
    ax = bj.plot.grid(finite([[1, 2], [0, 0]], [[0, 2]]), (1, 2), moves=[(1, 1), "up", "stay"])
    assert (arrows(ax), ax.images[0].get_array().tolist()) == ({((0, 0), (1, 1))}, [[1, 2]])


def test_convergence_shows_the_error_its_bound_and_the_power_of_the_discount():
    error = 20 * 0.9 ** np.arange(6)
    iterates = bj.Iterates(np.array([18, 20]) - np.outer(error, [0.5, 1]), 2 * error)
    ax = bj.plot.convergence({NAMES[0]: iterates}, 0.9, exact=[18, 20])
    np.testing.assert_allclose([ax.lines[place].get_ydata() for place in (0, 1, -1)], [error, 2 * error, error])
    assert (ax.get_yscale(), ax.get_legend().get_texts()[0].get_text()) == ("log", NAMES[0])


def test_learning_curves_show_the_median_and_band_without_nan():
    seeds = np.random.default_rng(0).normal(size=(30, 4))
    seeds[:, 0], seeds[:5, 1] = np.nan, np.nan
    curves = Curves(np.broadcast_to([10, 20, 30, 40], seeds.shape), reward=0 * seeds, episode_return=seeds)
    ax = bj.plot.learning_curves(dict.fromkeys(NAMES, curves), band=0.5)
    low, middle, high = np.nanpercentile(seeds[:, 1:], [25, 50, 75], axis=0)
    np.testing.assert_allclose(ax.lines[0].get_xydata().T, [[20, 30, 40], middle])
    np.testing.assert_allclose(np.unique(ax.collections[0].get_paths()[0].vertices[:, 1]), np.sort([*low, *high]))
    picture = drawn(ax.figure)
    assert all(f">{name}<" in picture for name in NAMES)


def test_a_long_band_has_few_corners_and_keeps_a_spike():
    seeds = np.zeros((2, 100_000))
    seeds[1, 54_321] = 7
    corners = bj.plot.learning_curves(seeds, band=1).collections[0].get_paths()[0].vertices
    assert len(corners) < 10_000
    assert (corners[:, 0].min(), corners[:, 0].max()) == (1, 100_000)
    peak = corners[corners[:, 1] == 7, 0]
    assert 54_200 < peak.min() <= 54_322 <= peak.max() < 54_450


def test_seeds_that_diverged_count():
    assert bj.plot.learning_curves([[1, 1], [2, np.inf], [3, np.inf]]).lines[0].get_ydata().tolist() == [2, np.inf]


def test_a_distribution_keeps_its_mass_and_marks_its_mean():
    returns = bj.distributional.Discrete(np.array([0.0, 1, 2]), np.array([0.5, 0.125, 0.375]), minimize=True)
    ax = bj.plot.distribution(returns)
    assert ax.patches[0].get_data().values.tolist() == [0.5, 0.125, 0.375]
    assert (ax.lines[0].get_xdata()[0], ax.get_xlabel()) == (0.875, "cost")
    assert bj.plot.distribution(returns, cumulative=True).patches[0].get_data().values.tolist() == [0, 0.5, 0.625, 1]


def test_only_the_optimal_backups_take_a_maximum():
    panels = bj.plot.backup_diagrams().axes
    assert ["max" in [text.get_text() for text in ax.texts] for ax in panels] == [False, False, True, True]
    assert [ax.get_title()[:2] for ax in panels] == ["$v", "$q", "$v", "$q"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bj.plot.solution(dataclasses.replace(solution([0], [0]), error_bound=np.ones(5))), "one member"),
        (lambda: bj.plot.grid(np.zeros(5), (2, 3)), "needs the 6 values"),
        (lambda: bj.plot.grid(np.zeros(2), (1, 2), policy=np.eye(2)), "say where each action leads"),
        (lambda: bj.plot.grid(np.zeros(2), (1, 2), moves=["upward"]), "each move must be"),
        (lambda: bj.plot.learning_curves(bj.learn.PredictionRun(np.zeros(2))), "record_every"),
        (lambda: bj.plot.learning_curves(Curves(np.arange(2)), "error"), "curves.error does not hold"),
        (lambda: bj.plot.distribution(bj.distributional.Discrete(np.eye(2), np.eye(2))), "index it"),
        (lambda: bj.plot.backup_diagram("v"), "kind must be"),
    ],
)
def test_bad_input_is_named_and_leaves_no_figure(call, message):
    with pytest.raises(ValueError, match=message):
        call()
    assert not plt.get_fignums()


def test_the_package_imports_without_matplotlib_and_a_plot_names_the_extra():
    script = "import sys; sys.modules['matplotlib'] = None; import bellman_jax as bj; bj.plot.backup_diagrams()"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.stderr.splitlines()[-1] == 'ImportError: plots need Matplotlib: pip install "bellman-jax[plot]"'
