"""Runs a row's contenders and checks their answers against ours."""

import dataclasses
import sys

import jax
import numpy as np

from benchmarks.contenders import ACCURACY
from benchmarks.measure import Timing, measure
from benchmarks.rows import Row


@dataclasses.dataclass(frozen=True)
class Entry:
    """A contender's fastest variant that agrees with ours. `wall` and `cpu` are scaled to the whole row."""

    contender: str
    is_ours: bool
    problem: str | None = None
    variant: str | None = None
    members: int | None = None
    wall: float | None = None
    cpu: float | None = None
    first_call: float | None = None
    peak_bytes: int | None = None
    difference: float | None = None


@dataclasses.dataclass(frozen=True)
class Result:
    """One row. `speedup` is the time of the fastest peer that agrees, over ours."""

    row: str
    count: int
    target: float | None
    entries: list[Entry]
    fastest_peer: str | None
    speedup: float | None


def run_row(row: Row, scale: float, seconds: float, thin: bool) -> Result:
    """Times `scale` times the row's members, repeating each contender for about `seconds`."""
    count = max(min(row.count, 2), round(row.count * scale))
    entries, reference = [], None
    for contender in row.contenders:
        print(f"{row.name}: {contender.name}", file=sys.stderr)
        # A GPU needs the whole batch to show a vmapped peer at its best.
        is_whole = not thin or (contender.variants.startswith("vmapped") and jax.default_backend() != "cpu")
        timings = measure(row, contender, count if is_whole else -(-count // contender.thinning), seconds)
        if isinstance(timings, str):
            entries.append(Entry(contender.name, contender.is_ours, timings))
            continue
        reference = timings[0].answer if reference is None else reference
        entries.append(best_entry(contender.name, contender.is_ours, timings, reference, count))
    peers = [entry for entry in entries if not entry.is_ours and entry.problem is None]
    if not peers or entries[0].problem is not None:
        return Result(row.name, count, row.target, entries, None, None)
    fastest = min(peers, key=lambda entry: entry.wall)
    return Result(row.name, count, row.target, entries, fastest.contender, fastest.wall / entries[0].wall)


def best_entry(name: str, is_ours: bool, timings: list[Timing], reference: np.ndarray, count: int) -> Entry:
    """The fastest of `timings` whose answer agrees with `reference`, or else the fastest, marked."""
    entries = []
    for timing in timings:
        difference = float(np.abs(timing.answer - reference[: timing.members]).max())
        problem = None if difference <= 2 * ACCURACY else "answers differ"
        times = (timing.wall * count / timing.members, timing.cpu * count / timing.members, timing.first_call)
        entries.append(
            Entry(name, is_ours, problem, timing.variant, timing.members, *times, timing.peak_bytes, difference)
        )
    return min(entries, key=lambda entry: (entry.problem is not None, entry.wall))
