"""Errors by sweep, and learners' records by step."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bellman_jax.core.inputs import ArrayLike
from bellman_jax.learn.runs import Curves, Run
from bellman_jax.plot.canvas import Axes, add_legend, axes_or_new, by_name, name_ticks, on_host, run_starts
from bellman_jax.solvers.iterates import Iterates

_BAND_RUNS = 1000
_RECORDS = {
    "error": "largest error",
    "regret": "regret",
    "episode_return": "return of an episode",
    "discounted_return": "discounted return of an episode",
    "reward": "reward of a step",
    "episodes": "episodes",
    "measure": "measure",
}


def convergence(
    iterates: Iterates | Mapping[str, Iterates], discount: ArrayLike = None, *, exact: Any = None, ax: Axes = None
) -> Axes:
    """The error bound after each sweep, on a log scale, against the contraction's promise of γ^k.

    Args:
        iterates: what `bj.iterates` returned, or several by name. A batch shows its worst member.
        discount: γ, or the model. It adds the line γ^k times the first error.
        exact: the solution, or its values. It adds the true errors, and the bounds become dotted.
        ax: the axes to draw on; new ones by default.

    Returns:
        The axes.
    """
    runs = by_name(iterates)
    if not runs or not all(isinstance(run, Iterates) for run in runs.values()):
        raise TypeError("expected what bj.iterates returns, or a dict of those by name")
    ax = axes_or_new(ax)
    named, drawn = [], []
    for name, run in runs.items():
        errors = bounds = _worst(on_host(run.error_bound))
        if exact is not None:
            truth = on_host(getattr(exact, "value", exact))
            errors = _worst(np.abs(on_host(run.value) - truth[..., None, :]).max(-1))
        (line,) = ax.plot(errors, marker="." if len(errors) <= 60 else None)
        named.append((line, name if name is not None else "bound" if exact is None else "error"))
        if exact is not None:
            ax.plot(bounds, ":", color=line.get_color())
        drawn.append(errors)
    if exact is not None:
        named.append((ax.plot([], ":", color="gray")[0], "bound"))
    if any((errors > 0).any() for errors in drawn):
        ax.set_yscale("log")
    sweeps = max(map(len, drawn))
    if discount is not None:
        rate = on_host(getattr(discount, "discount", discount)).max()
        promise = max(errors[0] for errors in drawn) * rate ** np.arange(sweeps)
        # Far under the rounding floor, the line would only squeeze the rest of the picture.
        floor = min(errors[errors > 0].min(initial=np.inf) for errors in drawn) / 10
        (line,) = ax.plot(np.where(promise >= floor, promise, np.nan), "k--", linewidth=1)
        named.append((line, f"γᵏ × the first, γ = {rate:.6g}"))
    ax.set(xlabel="sweep k", ylabel="error bound" if exact is None else "largest error")
    name_ticks(ax.xaxis, sweeps, None)
    add_legend(ax, named)
    return ax


def _worst(errors: np.ndarray) -> np.ndarray:
    return errors.reshape(-1, errors.shape[-1]).max(0)


def learning_curves(
    runs: Any,
    record: str | None = None,
    *,
    steps: ArrayLike = None,
    band: float = 0.8,
    center: str = "median",
    ax: Axes = None,
) -> Axes:
    """A line through the middle of many seeds' curves, and a band that holds most of them. NaN is left out.

    Args:
        runs: a learner's run, its `curves`, or [..., R] numbers; or several of those by name. Every batch axis counts
            as seeds, so give different settings different names.
        record: the field of `curves` to draw. By default the first that was recorded of `error`, `regret`,
            `episode_return` and `reward`.
        steps: [R] places along the horizontal axis. By default a run's steps, or 1 to R.
        band: the share of seeds inside the band; 0 for none.
        center: "median" or "mean".
        ax: the axes to draw on; new ones by default.

    Returns:
        The axes.
    """
    if not 0 <= band <= 1:
        raise ValueError(f"band must lie in [0, 1]; got {band}")
    if center not in ("median", "mean"):
        raise ValueError(f'center must be "median" or "mean"; got {center!r}')
    if record is not None and record not in _RECORDS:
        raise ValueError(f"record must be one of {', '.join(_RECORDS)}; got {record!r}")
    given = {name: run.curves if isinstance(run, Run) else run for name, run in by_name(runs).items()}
    if any(curves is None for curves in given.values()):
        raise ValueError("this run has no curves; pass record_every= to the learner")
    if record is None and (recorded := [curves for curves in given.values() if isinstance(curves, Curves)]):
        defaults = ("error", "regret", "episode_return", "reward")
        record = next((field for field in defaults if all(_has(curves, field) for curves in recorded)), "measure")
    tables = {name: _by_seed(curves, record, steps) for name, curves in given.items()}

    ax, named = axes_or_new(ax), []
    for name, (places, seeds) in tables.items():
        low, median, high = _quantiles(seeds, [(1 - band) / 2, 0.5, (1 + band) / 2])
        with np.errstate(invalid="ignore"):  # Seeds may have diverged both ways.
            middle = np.nanmean(seeds, 0) if center == "mean" else median
        (line,) = ax.plot(places, middle)
        if band and len(seeds) > 1:
            ax.fill_between(*_envelope(places, low, high), color=line.get_color(), alpha=0.2, linewidth=0)
        if name is not None:
            named.append((line, name))
    if ax.get_xscale() == "linear":
        ax.locator_params("x", nbins=5)  # Counts of steps are wide.
    ax.set(xlabel="step", ylabel=_RECORDS.get(record or "", ""))
    add_legend(ax, named)
    return ax


def _quantiles(seeds: np.ndarray, levels: list[float]) -> np.ndarray:
    """Each column's quantiles, without NaN. `np.nanquantile` loops in Python, and makes NaN of infinities."""
    ranked = np.sort(seeds, axis=0)
    rank = np.outer(levels, (~np.isnan(seeds)).sum(0) - 1)
    below, above = (np.take_along_axis(ranked, whole(rank).astype(int), 0) for whole in (np.floor, np.ceil))
    with np.errstate(invalid="ignore"):
        return np.where(below == above, below, below + rank % 1 * (above - below))


def _envelope(places: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, ...]:
    """A band of few corners that covers this one. Matplotlib simplifies a long line, but not a polygon."""
    if (count := len(places)) <= 4 * _BAND_RUNS:
        return places, low, high
    # The runs are narrow on a log scale too.
    starts = np.union1d(run_starts(count, _BAND_RUNS), np.geomspace(1, count - 1, _BAND_RUNS).astype(int))
    ends = np.stack([starts, np.append(starts[1:], count) - 1], 1).ravel()
    return places[ends], np.fmin.reduceat(low, starts).repeat(2), np.fmax.reduceat(high, starts).repeat(2)


def _has(curves: Curves, record: str) -> bool:
    return (field := getattr(curves, record)) is not None and not np.isnan(on_host(field)).all()


def _by_seed(curves: Any, record: str | None, steps: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The [R] steps and [seeds, R] numbers, without the steps at which no seed has one."""
    if isinstance(curves, Curves):
        field = getattr(curves, str(record))
        if getattr(field, "shape", None) != curves.step.shape:
            raise ValueError(f"curves.{record} does not hold one number for each record; it is {type(field).__name__}")
        steps = np.asarray(curves.step).reshape(-1, curves.step.shape[-1])[0] if steps is None else steps
        curves = field
    seeds = on_host(curves)
    if seeds.ndim == 0 or seeds.size == 0:
        raise ValueError(f"curves must have shape [..., R], and not be empty; got {seeds.shape}")
    seeds = seeds.reshape(-1, seeds.shape[-1])
    places = np.arange(1, seeds.shape[1] + 1) if steps is None else np.asarray(steps)
    if places.shape != seeds.shape[1:]:
        raise ValueError(f"steps must have one entry for each of the {seeds.shape[1]} records; got {places.shape}")
    known = ~np.isnan(seeds).all(0)
    return places[known], seeds[:, known]
