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


def _markdown(header: tuple[str, ...], lines: list[tuple[str, ...]]) -> str:
    padded = [header, ("---",) * len(header), *(line + ("",) * (len(header) - len(line)) for line in lines)]
    return "\n".join(f"| {' | '.join(line)} |" for line in padded)


def tables(results: list[Result]) -> str:
    """A summary, and every contender's figures."""
    summary, details = [], []
    for result in results:
        if not result.comparisons:
            summary.append((result.row, "no comparison"))
        for comparison in result.comparisons:
            wall, speedup = result.entries[0].wall, comparison.speedup
            target = f"{comparison.target:g}×, {'met' if speedup >= comparison.target else 'missed'}"
            peer = f"{comparison.peer}, {duration(wall * speedup)}"
            summary.append((result.row, duration(wall), peer, f"{speedup:.1f}×", target))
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
    return (
        _markdown(("row", "bellman_jax", "peer", "speed-up", "target"), summary) + "\n\n" + _markdown(columns, details)
    )


def plot(results: list[Result], path: Path) -> None:
    """One panel of wall times for each row."""
    from matplotlib.figure import Figure

    heights = [len(result.entries) + 2 for result in results]
    figure = Figure(figsize=(8, 0.25 * sum(heights) + 0.5), layout="constrained")
    for axes, result in zip(
        figure.subplots(len(results), squeeze=False, height_ratios=heights)[:, 0], results, strict=True
    ):
        entries = result.entries[::-1]
        walls = [entry.wall for entry in entries if entry.wall] or [1]
        left = min(walls) / 2
        colors = ["#1f6feb" if entry.is_ours else "#9aa4af" for entry in entries]
        bars = axes.barh(
            [entry.contender for entry in entries],
            [(entry.wall or left) - left for entry in entries],
            left=left,
            color=colors,
        )
        labels = [entry.problem.partition(":")[0] if entry.problem else duration(entry.wall) for entry in entries]
        axes.bar_label(bars, labels, padding=3, fontsize=8)
        axes.set(xscale="log", xlim=(left, 4 * max(walls)))
        axes.set_title(result.row, loc="left", fontweight="bold", fontsize=10)
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("wall time in seconds (shorter is better)", fontsize=9)
    figure.savefig(path, dpi=110)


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
