"""Every public feature, on small and large input, through each way of calling it."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.contenders.ours import model
from benchmarks.problems import dense, garnet

WAYS = ("NumPy", "direct", "jit", "vmap", "grad")


@dataclasses.dataclass(frozen=True)
class Case:
    """One feature on one input.

    Attributes:
        name: what the table calls the feature.
        size: what it calls the input.
        arrays: makes the input with NumPy. This is never timed.
        build: turns that into the feature's argument. Only the way "NumPy" times this.
        call: the feature, which gives arrays.
        ways: those of `WAYS` that apply. "vmap" maps the first axis of each leaf.
    """

    name: str
    size: str
    arrays: Callable[[], Any]
    build: Callable[[Any], Any]
    call: Callable[[Any], Any]
    ways: tuple[str, ...] = WAYS


def on_models(
    name: str,
    call: Callable[[Any], Any],
    without: tuple[str, ...] = (),
    discount: float = 0.95,
    scale: float = 1,
    build: Callable[[Any], Any] = model,
) -> Iterator[Case]:
    """A feature of a model, on a small one, a dense batch and a large sparse one. `scale` resizes the last two."""
    members, states = round(500 * scale), round(50_000 * scale)
    for size, arrays in {
        "dense S=12": lambda: dense(1, 12, 4, discount),
        f"dense {members:,}×S=40": lambda: dense(members, 40, 4, discount),
        f"sparse S={states:,}": lambda: garnet(1, states, 4, 3, discount),
    }.items():
        ways = tuple(way for way in WAYS if way not in without and (way != "vmap" or "×" in size))
        yield Case(name, size, arrays, build, call, ways)
