"""Cases for features that JAX cannot transform."""

from collections.abc import Callable
from typing import Any

from benchmarks.features import Case


def on_host(name: str, size: str, call: Callable[..., Any], arguments: Callable[[], tuple[Any, ...]] = tuple) -> Case:
    """A feature that is only called directly, as `call(*arguments())`. Making the arguments is not timed."""
    return Case(name, size, arguments, lambda made: made, lambda made: call(*made), ("direct",))
