"""Times every public feature through each way of calling it, in float64."""

import argparse
import functools
import importlib
import pkgutil
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import features
from benchmarks.features import WAYS, Case
from benchmarks.report import duration
from benchmarks.stopwatch import best_seconds


def _total(result: Any) -> jax.Array:
    floats = (leaf for leaf in jax.tree.leaves(result) if jnp.issubdtype(leaf.dtype, jnp.floating))
    return sum(jnp.square(leaf).sum() for leaf in floats)


def _calls(case: Case) -> dict[str, Callable[[], Any]]:
    arrays = case.arrays()
    built = case.build(arrays)
    transformed = {
        "direct": case.call,
        "jit": jax.jit(case.call),
        "vmap": jax.jit(jax.vmap(case.call)),
        "grad": jax.jit(jax.grad(lambda argument: _total(case.call(argument)), allow_int=True)),
    }
    calls = {way: functools.partial(function, built) for way, function in transformed.items()}
    return calls | {"NumPy": lambda: case.call(case.build(arrays))}


def figures(case: Case, ways: list[str], repeat_for: float) -> list[str]:
    """The first direct call's time, and the best time of each way."""
    calls, began = _calls(case), time.perf_counter()
    jax.block_until_ready(calls["direct"]())
    line = [duration(time.perf_counter() - began)]
    for way in ways:
        if way in case.ways:
            jax.block_until_ready(calls[way]())
        line.append(duration(best_seconds(calls[way], repeat_for)) if way in case.ways else "")
    return line


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features", description=__doc__)
    parser.add_argument("words", nargs="*", help="time only the cases whose group, feature or input holds one of these")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--seconds", type=float, default=0.2, help="how long to repeat each call")
    arguments = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    header = ["feature", "input", "first call", *arguments.ways]
    print(f"| {' | '.join(header)} |\n|" + " --- |" * len(header))
    for group in (module.name for module in pkgutil.iter_modules(features.__path__) if module.name != "__main__"):
        for case in importlib.import_module(f"benchmarks.features.{group}").CASES:
            if not arguments.words or any(word in f"{group} {case.name} {case.size}" for word in arguments.words):
                line = [case.name, case.size, *figures(case, arguments.ways, arguments.seconds)]
                print(f"| {' | '.join(line)} |", flush=True)
                jax.clear_caches()


if __name__ == "__main__":
    main()
