"""Compiled programs that any thread can call, and that know their size."""

import functools
from typing import Any

import jax

from bellman_jax.core.memory import require
from bellman_jax.core.processes import failing_together, spans_processes

# From this many entries on, asking how much memory a job needs and has costs next to nothing.
ENTRIES_WORTH_WEIGHING = 1 << 25
_WAY_OUT = "take fewer members, states or steps at a time, use float32, or split it with bellman_jax.scale"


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

    def require_room(self, inputs: list[Any], copies: int = 1, results: int = 0) -> None:
        """Raises unless each device of its `inputs` has room for its results and workspace, and more `results`."""
        if "bytes" not in self._kept:
            memory = self._compiled.memory_analysis()
            self._kept["bytes"] = memory.output_size_in_bytes + memory.temp_size_in_bytes
        places = (leaf.sharding.addressable_devices for leaf in inputs if isinstance(leaf, jax.Array))
        devices = max(places, key=len, default=jax.local_devices()[:1])
        needed = copies * self._kept["bytes"] + results
        with failing_together(spans_processes(inputs)):
            for device in devices:
                require(needed * (len(devices) if device.platform == "cpu" else 1), "this job", _WAY_OUT, device)


@functools.lru_cache(maxsize=16)
def _kept(executable: Any, *structures: Any) -> dict[str, Any]:
    """What is slow to get again. A `Compiled` object's first call takes a millisecond, and its memory figures ten."""
    return {}
