"""What every picture needs: Matplotlib, imported late, and users' names kept as plain text."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

# Matplotlib's own types, which cannot be named without importing it.
Axes = Any
Figure = Any
Names = Sequence[str] | None

PLAIN = {"parse_math": False, "usetex": False}
MOST_NAMES = 40
_LONGEST_NAME = 32


def subplots(rows: int = 1, columns: int = 1, layout: str = "constrained", **options: Any) -> tuple[Figure, Any]:
    """A new pyplot figure and its axes."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError('plots need Matplotlib: pip install "bellman-jax[plot]"') from error
    return pyplot.subplots(rows, columns, layout=layout, **options)


def axes_or_new(ax: Axes, size: tuple[float, float] = (7, 4)) -> Axes:
    """`ax`, or the axes of a new figure."""
    return subplots(layout="compressed", figsize=size)[1] if ax is None else ax


def label(name: Any, longest: int = _LONGEST_NAME) -> str:
    """`name` on one line. A long one loses its middle, since names often differ only at their ends."""
    text = "".join(letter if letter.isprintable() else " " for letter in str(name))
    return text if len(text) <= longest else f"{text[: longest // 2]}…{text[1 - longest // 2 :]}"


def name_ticks(axis: Any, count: int, names: Names, most: int = MOST_NAMES) -> None:
    """Marks places 0 to `count - 1` along `axis` with up to `most` of their `names`, or else with whole numbers."""
    from matplotlib.ticker import MaxNLocator

    if names is None:
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
        axis.set_major_formatter("{x:,.0f}")
        return
    places = range(0, count, -(-count // most))
    texts = [label(names[place]) for place in places]
    is_crowded = axis.axis_name == "x" and len(texts) * (2 + max(map(len, texts))) > 80
    axis.set_ticks(places, texts, rotation=90 * is_crowded, **PLAIN)


def add_legend(ax: Axes, named: Sequence[tuple[Any, Any]]) -> None:
    """A legend of what `ax` has labelled already, and of the `named` artists."""
    for artist, name in named:
        artist.set_label(label(name, 2 * _LONGEST_NAME))
    if not named:
        return
    ours = [artist for artist, _ in named]
    handles = [handle for handle in ax.get_legend_handles_labels()[0] if handle not in ours] + ours
    # Matplotlib drops a label that starts with an underscore, so the texts are set afterwards.
    legend = ax.legend(handles, ["name"] * len(handles))
    for text, handle in zip(legend.get_texts(), handles, strict=True):
        text.set(text=handle.get_label(), **(PLAIN if handle in ours else {}))


def by_name(given: Any) -> Mapping[Any, Any]:
    """A mapping as it is, and anything else as one entry with no name."""
    return given if isinstance(given, Mapping) else {None: given}


def on_host(array: Any) -> np.ndarray:
    """`array` as NumPy floats."""
    return np.asarray(array, float)


def run_starts(count: int, most: int) -> np.ndarray:
    """Where each of at most `most` nearly equal runs of `range(count)` starts."""
    runs = min(count, most)
    return np.arange(runs) * count // runs


def finite_range(values: np.ndarray) -> tuple[float, float]:
    """Distinct limits for a colour scale that covers the finite `values`."""
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    margin = 0.0 if high - low > 1e-12 * abs(high) else 0.1 * abs(high) or 1.0
    return low - margin, high + margin


def heat_map(ax: Axes, values: np.ndarray, title: str, **options: Any) -> Any:
    """An image of `values` with its colour bar. Infinities get the colours of the bar's pointed ends."""
    from matplotlib import colormaps

    low, high = finite_range(values)
    colors = colormaps[options.pop("cmap", "viridis")].with_extremes(under="tab:pink", over="tab:red", bad="0.85")
    shown = np.clip(values, low - (high - low), high + (high - low))
    image = ax.imshow(shown, cmap=colors, vmin=low, vmax=high, interpolation="nearest", **options)
    below, above = bool(np.isneginf(values).any()), bool(np.isposinf(values).any())
    ends = ["pink: −∞"] * below + ["red: +∞"] * above
    extend = ("neither", "min", "max", "both")[below + 2 * above]
    ax.figure.colorbar(image, ax=ax, extend=extend, label=f"{title} ({', '.join(ends)})" if ends else title)
    return image
