"""Runs a row's contenders and checks their answers against ours."""

import dataclasses
import sys

import jax
import numpy as np

from benchmarks.contenders import Contender
from benchmarks.measure import Timing, measure
from benchmarks.rows import FASTEST, Row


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
class Comparison:
    """A peer's time over ours, and the target for that."""

    peer: str
    speedup: float
    target: float


@dataclasses.dataclass(frozen=True)
class Result:
    """One row, with a comparison for each target whose peer ran and agrees."""

    row: str
    count: int
    entries: list[Entry]
    comparisons: list[Comparison]


def run_row(row: Row, scale: float, seconds: float, thin: bool) -> Result:
    """Times `scale` times the row's members, repeating each contender for about `seconds`."""
    count = max(min(row.count, 2), round(row.count * scale))
    entries, reference = [], None
    for contender in row.contenders:
        print(f"{row.name}: {contender.name}", file=sys.stderr)
        is_whole = not thin or (contender.side_by_side and jax.default_backend() != "cpu")
        timings = measure(row, contender, count if is_whole else -(-count // contender.thinning), seconds)
        if isinstance(timings, str):
            entries.append(Entry(contender.name, contender.is_ours, timings))
            continue
        reference = timings[0].answer if reference is None else reference
        entries.append(best_entry(row, contender, timings, reference, count))
    return Result(row.name, count, entries, compare(row, entries))


def compare(row: Row, entries: list[Entry]) -> list[Comparison]:
    """The first entry against the peer of each target."""
    ours, comparisons = entries[0], []
    agreeing = [entry for entry in entries if not (entry.is_ours or entry.problem or ours.problem)]
    for name, target in row.targets.items():
        if peers := [entry for entry in agreeing if name in (FASTEST, entry.contender)]:
            peer = min(peers, key=lambda entry: entry.wall)
            comparisons.append(Comparison(peer.contender, peer.wall / ours.wall, target))
    return comparisons


def best_entry(row: Row, contender: Contender, timings: list[Timing], reference: np.ndarray, count: int) -> Entry:
    """The fastest of `timings` whose answer agrees with `reference`, or else the fastest, marked."""
    entries = []
    for timing in timings:
        shared = min(timing.members, len(reference))
        difference = row.difference(timing.answer[:shared], reference[:shared])
        problem = None if difference <= row.tolerance else "answers differ"
        times = (timing.wall * count / timing.members, timing.cpu * count / timing.members, timing.first_call)
        figures = (timing.variant, timing.members, *times, timing.peak_bytes, difference)
        entries.append(Entry(contender.name, contender.is_ours, problem, *figures))
    return min(entries, key=lambda entry: (entry.problem is not None, entry.wall))
