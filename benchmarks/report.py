"""Writes results as a Markdown table, as JSON and as a plot."""

import dataclasses
import json
import platform
from importlib import metadata
from pathlib import Path

import jax

from bellman_jax.core.host import num_cores
from benchmarks.compare import Result


def machine() -> dict[str, str]:
    """What the figures were measured on."""
    described = {"device": jax.devices()[0].device_kind, "cores": str(num_cores()), "python": platform.python_version()}
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    names = (
        "jax",
        "quantecon",
        "mdpsolver",
        "pymdptoolbox",
        "jaxdp",
        "mdpax",
        "optimistix",
        "jaxopt",
        "rlax",
        "numba",
        "stormpy",
    )
    return described | {name: installed[name] for name in names if name in installed}


def duration(seconds: float) -> str:
    """Three digits and a unit."""
    unit, size = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    return f"{float(f'{seconds / size:.3g}'):g} {unit}"


def _ratio(speedup: float) -> str:
    return f"{float(f'{speedup:.3g}'):,g}×"


def _markdown(header: tuple[str, ...], lines: list[tuple[str, ...]]) -> str:
    padded = [header, ("---",) * len(header), *(line + ("",) * (len(header) - len(line)) for line in lines)]
    return "\n".join(f"| {' | '.join(line)} |" for line in padded)


def tables(results: list[Result]) -> str:
    """A summary, and every contender's figures."""
    summary, details = [], []
    for result in results:
        ours = result.entries[0]
        jitted = next((entry.wall for entry in result.entries if entry.contender == "bellman_jax, jit"), None)
        times = [duration(seconds) if seconds else "" for seconds in (ours.wall, jitted, ours.first_call)]
        if not result.comparisons:
            summary.append((result.row, *times))
        for comparison in result.comparisons:
            wall, speedup = ours.wall, comparison.speedup
            target = f"{comparison.target:g}×, {'met' if speedup >= comparison.target else 'missed'}"
            peer = f"{comparison.peer}, {duration(wall * speedup)}"
            summary.append((result.row, *times, peer, _ratio(speedup), target))
        for entry in result.entries:
            if entry.wall is None:
                details.append((result.row, entry.contender, entry.problem))
                continue
            times = map(duration, (entry.wall, entry.cpu, entry.first_call))
            difference = f"{entry.difference:.0e}" + (f", {entry.problem}" if entry.problem else "")
            members = f"{entry.members} of {result.count}"
            details.append(
                (
                    result.row,
                    entry.contender,
                    entry.variant,
                    members,
                    *times,
                    f"{entry.peak_bytes / 1e6:.0f} MB",
                    difference,
                )
            )
    columns = ("row", "program", "method", "members timed", "wall", "CPU", "first call", "peak memory", "difference")
    heads = ("row", "ours", "under `jit`", "first call", "peer", "speed-up", "target")
    return f"{_markdown(heads, summary)}\n\n{_markdown(columns, details)}"


def plot(results: list[Result], path: Path) -> None:
    """Each comparison's speed-up beside its target. Losses point left."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import StrMethodFormatter

    shown = [(result.row, comparison) for result in results for comparison in result.comparisons][::-1]
    speedups, targets = ([getattr(comparison, name) for _, comparison in shown] for name in ("speedup", "target"))
    figure = Figure(figsize=(8, 0.26 * len(shown) + 1.2), layout="constrained")
    axes, places = figure.subplots(), range(len(shown))
    colors = ["#1f6feb" if speedup >= 1 else "#d1242f" for speedup in speedups]
    axes.barh(places, [speedup - 1 for speedup in speedups], left=1, height=0.7, color=colors)
    axes.scatter(targets, places, marker="|", s=130, color="black", zorder=3, label="target")
    for place, speedup, target in zip(places, speedups, targets, strict=True):
        axes.text(1.12 * max(speedup, target, 1), place, _ratio(speedup), va="center", fontsize=8)
    axes.set_yticks(places, [f"{row} ({comparison.peer})" for row, comparison in shown], fontsize=8)
    axes.set(xscale="log", xlim=(min([1, *speedups]) / 1.5, 2.5 * max([2, *speedups, *targets])))
    axes.set_xlabel("the peer's time over ours")
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}×"))
    axes.margins(y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right", frameon=False)
    figure.savefig(path, dpi=100)


def write(results: list[Result], folder: Path) -> str:
    """Writes all three forms into `folder`, and returns the tables."""
    folder.mkdir(parents=True, exist_ok=True)
    described = machine()
    text = ", ".join(f"{name} {value}" for name, value in described.items()) + f"\n\n{tables(results)}\n"
    (folder / "results.md").write_text(text, encoding="utf-8")
    record = {"machine": described, "results": [dataclasses.asdict(result) for result in results]}
    (folder / "results.json").write_text(json.dumps(record, indent=1), encoding="utf-8")
    plot(results, folder / "results.png")
    return text
