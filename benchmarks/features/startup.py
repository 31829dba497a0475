"""Whole processes: importing the package, and the command line."""

import subprocess
import sys
from typing import Any

from benchmarks.calls import on_host
from benchmarks.features import Case
from benchmarks.features.storing import saved


def _python(*arguments: Any) -> None:
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)


def _solving(suffix: str, states: int) -> Case:
    def arguments() -> tuple[Any, ...]:
        return "-m", "bellman_jax", "solve", saved(suffix, states), "--discount", "0.95"

    return on_host(f"bellman-jax solve {suffix}", f"{12 * states:,} transitions", _python, arguments)


CASES = (
    on_host("import jax", "", _python, lambda: ("-c", "import jax")),
    on_host("import bellman_jax", "", _python, lambda: ("-c", "import bellman_jax")),
    on_host("bellman-jax --help", "", _python, lambda: ("-m", "bellman_jax", "--help")),
    *(_solving(suffix, states) for states in (10, 200_000) for suffix in (".csv", ".npz")),
)
