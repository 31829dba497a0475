"""Values as colours, and a policy as arrows, on a grid of cells."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from bellman_jax.core.inputs import ArrayLike
from bellman_jax.plot.canvas import PLAIN, Axes, axes_or_new, heat_map, name_ticks, on_host
from bellman_jax.problems.grids import MOVES, read_map
from bellman_jax.solvers.solution import FiniteSolution

_DIRECTIONS = dict(zip(("up", "right", "down", "left"), map(tuple, MOVES), strict=True))
_STEPS = (
    _DIRECTIONS | dict(zip(("north", "east", "south", "west"), _DIRECTIONS.values(), strict=True)) | {"stay": (0, 0)}
)
_FROZEN_LAKE = ("left", "down", "right", "up")
_MOST_NUMBERS, _MOST_ARROWS = 14, 40  # Along the longer side.


def grid(
    solution: Any,
    layout: Any,
    *,
    policy: ArrayLike = None,
    action: ArrayLike = None,
    moves: Sequence[Any] | None = None,
    exits: str = "GH",
    ax: Axes = None,
) -> Axes:
    """Colours each cell by its value, and draws the policy as arrows whose lengths are probabilities.

    Cell (row, column) is state `row * width + column`, and row 0 is on top.

    Args:
        solution: a solution, a learner's run, or [S] values. A finite horizon shows time 0; average reward, the bias.
        layout: `(height, width)`, a map as `grid_world` takes it, or Gymnasium's FrozenLake or CliffWalking.
        policy: [S, A] probabilities to draw, instead of the solution's.
        action: [S] actions to draw, instead of the solution's.
        moves: for each action "up", "right", "down", "left", "stay", or a step (rows, columns). By default those of
            the environment, or the actions' names, or else the order of `grid_world`: up, right, down, left.
        exits: the map's symbols that end an episode. They, and walls, get no arrow.
        ax: the axes to draw on; new ones by default.

    Returns:
        The axes.
    """
    if policy is not None and action is not None:
        raise TypeError("pass policy= or action=, not both")
    value, own_policy = _value_and_policy(solution)
    cells, own_moves, unvisited = _read_layout(layout)
    if value.shape not in ((cells.size,), cells.shape):
        raise ValueError(f"a grid of shape {cells.shape} needs the {cells.size} values of one model; got {value.shape}")
    value = np.where(np.isin(cells, ["#", *unvisited]), np.nan, value.reshape(cells.shape))

    names = [str(name).lower() for name in getattr(solution, "action_names", None) or ()]
    if moves is None:
        moves = own_moves or (names if names and set(names) <= _STEPS.keys() else tuple(_DIRECTIONS))
    steps = _as_steps(moves)
    if policy is None and action is None and own_policy is None and not isinstance(solution, FiniteSolution):
        action = getattr(solution, "action", None)  # A lean solution has no table of its policy.
    if action is not None:
        action = np.asarray(action)
        if action.shape != (cells.size,) or action.max() >= len(steps):
            raise ValueError(f"action must hold {cells.size} numbers below {len(steps)}, one for each cell")
        policy = action[:, None] == np.arange(len(steps))
    policy = own_policy if policy is None else on_host(policy)
    if policy is not None and policy.shape != (cells.size, len(steps)):
        raise ValueError(
            f"the policy has shape {policy.shape}, for {cells.size} cells and {len(steps)} moves; "
            "say where each action leads with moves="
        )

    height, width = cells.shape
    inches = min(0.75, 9 / width, 7 / height)
    ax = axes_or_new(ax, (max(width * inches, 2) + 1.6, max(height * inches, 1.6) + 0.6))
    image = heat_map(ax, value, "bias" if hasattr(solution, "bias") else "value")
    # Whichever of black and white stands out from each cell.
    is_light = image.to_rgba(image.get_array())[..., :3] @ (0.3, 0.59, 0.11) > 0.5
    ink = np.where(is_light, "black", "white")
    _write_in_cells(ax, cells, value, ink)
    if policy is not None:
        acts = ~np.isin(cells, ["#", *exits, *unvisited])
        _draw_arrows(ax, policy.reshape(height, width, -1) * acts[..., None], steps, ink)
    name_ticks(ax.xaxis, width, None)
    name_ticks(ax.yaxis, height, None)
    return ax


def _value_and_policy(solution: Any) -> tuple[np.ndarray, np.ndarray | None]:
    if not hasattr(solution, "value") and not hasattr(solution, "bias"):
        return on_host(solution), None
    value = np.asarray(solution.bias if hasattr(solution, "bias") else solution.value)
    if isinstance(solution, FiniteSolution) and value.ndim == 2:
        start = jax.tree.map(lambda leaf: leaf[:1] if leaf.ndim else leaf, solution)
        return on_host(value[0]), on_host(start.policy[0]) if len(value) > 1 else None
    policy = getattr(solution, "policy", None)
    if value.ndim != 1:
        raise ValueError(f"plot one member of a batch; these values have shape {value.shape}")
    return on_host(value), None if policy is None else on_host(policy)


def _read_layout(layout: Any) -> tuple[np.ndarray, Sequence[str], str]:
    """The symbol of each cell, and an environment's moves and the symbols on which it never stands."""
    if hasattr(layout, "unwrapped"):
        env = layout.unwrapped
        if hasattr(env, "nrow"):
            return env.desc.astype(str), _FROZEN_LAKE, ""
        if not hasattr(env, "_cliff"):
            raise TypeError(f"{type(env).__name__} is not a known grid; pass (height, width) and moves=")
        cells = np.where(env._cliff, "C", ".")
        cells.flat[env.start_state_index], cells[-1, -1] = "S", "G"
        return cells, tuple(_DIRECTIONS), "C"
    if len(layout) == 2 and all(isinstance(side, int | np.integer) for side in layout):
        return np.broadcast_to(".", layout), (), ""
    if not all(isinstance(row, str) for row in layout):
        raise TypeError(f"layout must be (height, width), rows of text, or a Gymnasium environment; got {layout!r}")
    return read_map(layout, set("".join(layout))), (), ""


def _as_steps(moves: Sequence[Any]) -> np.ndarray:
    steps: list[Any] = [_STEPS.get(move) if isinstance(move, str) else move for move in moves]
    if not steps or any(np.shape(step) != (2,) for step in steps):
        raise ValueError(f"each move must be one of {', '.join(_STEPS)}, or a step (rows, columns); got {moves!r}")
    return on_host(steps)


def _write_in_cells(ax: Axes, cells: np.ndarray, value: np.ndarray, ink: np.ndarray) -> None:
    if max(cells.shape) > _MOST_ARROWS:
        return
    has_room = max(cells.shape) <= _MOST_NUMBERS
    for (row, column), symbol in np.ndenumerate(cells):
        style = {"color": ink[row, column], "fontsize": 8 if has_room else 6, **PLAIN}
        if symbol not in ".F#":
            ax.text(column - 0.45, row - 0.44, symbol, ha="left", va="top", fontweight="bold", **style)
        if has_room and not np.isnan(value[row, column]):
            number = value[row, column] + 0.0
            text = f"{number:.0f}" if 1e3 <= abs(number) < 1e6 else f"{number:.3g}"
            ax.text(column, row + 0.48, text, ha="center", va="bottom", **style)


def _draw_arrows(ax: Axes, policy: np.ndarray, steps: np.ndarray, ink: np.ndarray) -> None:
    stride = -(-max(ink.shape) // _MOST_ARROWS)
    row, column, action = np.nonzero(policy[::stride, ::stride] > 0.02)
    row, column = stride * row, stride * column
    chance, colors = policy[row, column, action], ink[row, column]
    length = np.linalg.norm(steps, axis=1)[action]
    moving = length > 0
    down, right = steps[action].T * chance * stride / np.where(moving, length, 1)
    # A sure move is centred on its cell. The moves of a mixed policy start there, and so have less room.
    is_mixed = bool((chance < 1).any())
    has_numbers = max(ink.shape) <= _MOST_NUMBERS
    reach = (0.36 if has_numbers else 0.45) if is_mixed else (0.45 if has_numbers else 0.75)
    row = row - 0.08 * has_numbers
    if moving.any():
        ax.quiver(
            column[moving],
            row[moving],
            reach * right[moving],
            reach * down[moving],
            color=colors[moving],
            pivot="tail" if is_mixed else "middle",
            angles="xy",
            scale_units="xy",
            scale=1,
            units="xy",
            width=(0.035 if is_mixed else reach / 10) * stride,
            headwidth=4,
            headlength=4,
            headaxislength=3.6,
        )
    if not moving.all():
        ax.scatter(column[~moving], row[~moving], 25 * chance[~moving], colors[~moving])
