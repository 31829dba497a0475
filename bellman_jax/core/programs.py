"""Compiled programs that any thread can call."""

import functools
from typing import Any

import jax


class Program:
    """A jitted function, compiled for some arguments under the settings of this thread, which others do not share.

    Attributes:
        shapes: those of its results.
    """

    def __init__(self, function: Any, *arguments: Any) -> None:
        compiled = function.lower(*arguments).compile()
        self._kept = _kept(compiled.runtime_executable(), compiled.in_tree, compiled.out_tree)
        self._compiled = self._kept.setdefault("compiled", compiled)
        self._x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
        self.shapes = compiled.out_info

    def __call__(self, *arguments: Any) -> Any:
        """The results for the arguments that are not static."""
        with jax.enable_x64(self._x64):
            return self._compiled(*arguments)

    @property
    def bytes(self) -> int:
        """The size of its results and workspace."""
        if "bytes" not in self._kept:
            memory = self._compiled.memory_analysis()
            self._kept["bytes"] = memory.output_size_in_bytes + memory.temp_size_in_bytes
        return self._kept["bytes"]


@functools.lru_cache(maxsize=16)
def _kept(executable: Any, *structures: Any) -> dict[str, Any]:
    """What is slow to get again. A `Compiled` object's first call takes a millisecond, and its memory figures ten."""
    return {}
