"""One figure for a whole solution, whatever its size."""

from typing import Any

import numpy as np

from bellman_jax.plot.canvas import (
    MOST_NAMES,
    Axes,
    Figure,
    Names,
    add_legend,
    heat_map,
    name_ticks,
    on_host,
    run_starts,
    subplots,
)
from bellman_jax.solvers.solution import FiniteSolution, Solution
from bellman_jax.solvers.undiscounted.average_solution import AverageSolution

# Beyond these, neighbours share a mark, so that the cost of drawing does not grow with the model.
_MOST_COLUMNS = 500
_MOST_ROWS = 120


def solution(solution: Solution | FiniteSolution | AverageSolution) -> Figure:
    """A Matplotlib figure of one solution's values and policy by state, under their names if it has any.

    An average-reward solution shows its gain and bias. A finite-horizon one shows its first values, then values and
    actions by time. Infinite values are triangles at the edge. In a large model, neighbouring states share a column,
    which shows their range of values and their mean policy.
    """
    if not isinstance(solution, Solution | FiniteSolution | AverageSolution):
        raise TypeError(f"expected a Solution, FiniteSolution or AverageSolution; got {type(solution).__name__}")
    if batch := np.shape(solution.error_bound):
        raise ValueError(
            f"this is a batch of shape {batch}; plot one member, such as jax.tree.map(lambda x: x[0], solution)"
        )
    state_names, action_names = solution.state_names, solution.action_names
    if isinstance(solution, AverageSolution):
        curves = {"gain": on_host(solution.gain), "bias": on_host(solution.bias)}
    elif isinstance(solution, FiniteSolution):
        curves = {"value at time 0": np.asarray(solution.value)[0].astype(float)}
    else:
        curves = {"value": on_host(solution.value)}
    action = np.asarray(solution.action)
    num_states = action.shape[-1]
    num_actions = _count_actions(solution)

    maps = 0 if action.size == 0 else action.ndim
    rows = len(curves) + maps
    figure, panels = subplots(rows, sharex=True, squeeze=False, figsize=(9, 1.4 + 2.4 * rows))
    panels = panels[:, 0]
    for ax, (title, values) in zip(panels, curves.items(), strict=False):
        _by_state(ax, values, title)
    if maps == 1:
        _policy(panels[-1], action, solution.mixed_policy, num_actions, action_names)
    elif maps == 2:
        _by_time(panels[1], panels[2], solution, num_actions, action_names)
    panels[-1].set(xlabel="state", xlim=(-0.5, num_states - 0.5))
    name_ticks(panels[-1].xaxis, num_states, state_names)
    verdict = "" if solution.converged else "not converged: "
    panels[0].set_title(f"{verdict}error bound {float(solution.error_bound):.2g}", loc="right", fontsize="small")
    return figure


def _count_actions(solution: Any) -> int:
    if isinstance(solution, FiniteSolution):
        return solution.num_actions
    if solution.advantage is not None:
        return solution.advantage.shape[-1]
    # A lean solution knows only the actions that it takes.
    return len(solution.action_names or ()) or int(np.max(solution.action, initial=0)) + 1


def _by_state(ax: Axes, values: np.ndarray, title: str) -> None:
    count = len(values)
    finite = np.where(np.isfinite(values), values, np.nan)
    starts = run_starts(count, _MOST_COLUMNS)
    middles = (starts + np.append(starts[1:], count) - 1) / 2
    if count <= MOST_NAMES:
        ax.bar(middles, finite)
    elif count <= _MOST_COLUMNS:
        ax.plot(middles, finite, ".")
    else:
        low, high = np.fmin.reduceat(finite, starts), np.fmax.reduceat(finite, starts)
        ax.vlines(middles, low, high, linewidth=1.5, capstyle="projecting")
        ax.plot(np.tile(middles, 2), np.append(low, high), ".", markersize=2)
    named = []
    for infinity, height, marker, name in ((np.inf, 0.96, "^", "+∞"), (-np.inf, 0.04, "v", "−∞")):
        if (places := middles[np.logical_or.reduceat(values == infinity, starts)]).size:
            edge = np.full(places.size, height)
            (marks,) = ax.plot(places, edge, marker, color="tab:red", transform=ax.get_xaxis_transform())
            named.append((marks, name))
            ax.use_sticky_edges = False
            ax.margins(y=0.12)
    add_legend(ax, named)
    ax.set_ylabel(title)


def _policy(ax: Axes, action: np.ndarray, mixed: Any, num_actions: int, names: Names) -> None:
    """The probability of each action, averaged over the states that share a column."""
    num_states = len(action)
    columns, rows = run_starts(num_states, _MOST_COLUMNS), run_starts(num_actions, _MOST_ROWS)
    if mixed is None:
        (state,) = np.nonzero(action >= 0)
        edges = np.append(columns, num_states), np.append(rows, num_actions)
        weights = np.histogram2d(state, action[state], edges)[0]
    else:
        weights = np.add.reduceat(np.add.reduceat(np.asarray(mixed), columns, axis=0, dtype=float), rows, axis=1)
    share = weights.T / np.diff(columns, append=num_states)
    extent = (-0.5, num_states - 0.5, -0.5, num_actions - 0.5)
    image = ax.imshow(
        share, cmap="Blues", vmin=0, aspect="auto", origin="lower", extent=extent, interpolation="nearest"
    )
    if mixed is not None or num_states > _MOST_COLUMNS:
        ax.figure.colorbar(image, ax=ax, label="probability" if mixed is not None else "share of states")
    ax.set_ylabel("action")
    name_ticks(ax.yaxis, num_actions, names, most=12)


def _by_time(value_ax: Axes, action_ax: Axes, solution: Any, num_actions: int, names: Names) -> None:
    from matplotlib import colormaps

    horizon, num_states = solution.action.shape
    shown = np.ix_(run_starts(horizon, _MOST_ROWS), run_starts(num_states, _MOST_COLUMNS))
    layout = {"aspect": "auto", "origin": "lower", "extent": (-0.5, num_states - 0.5, -0.5, horizon - 0.5)}
    heat_map(value_ax, np.asarray(solution.value)[shown].astype(float), "value", **layout)
    mixed = solution.mixed_policy
    action = np.asarray(solution.action)[shown]
    action = np.ma.masked_where(action < 0, action if mixed is None else np.asarray(mixed)[shown].argmax(-1))
    colors = colormaps["tab10"] if num_actions <= 10 else colormaps["turbo"].resampled(min(num_actions, 256))
    top = max(num_actions, 10) - 0.5
    image = action_ax.imshow(action, cmap=colors, vmin=-0.5, vmax=top, interpolation="nearest", **layout)
    bar = action_ax.figure.colorbar(image, ax=action_ax, label="action" if mixed is None else "likeliest action")
    name_ticks(bar.ax.yaxis, num_actions, names, most=12)
    bar.ax.set_ylim(-0.5, num_actions - 0.5)
    for ax in (value_ax, action_ax):
        ax.set_ylabel("time")
        name_ticks(ax.yaxis, horizon, None)
