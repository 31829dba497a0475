"""Settings that shorten a run of the command, and that only a process of its own may change."""

import contextlib
import gc
import sys
from collections.abc import Iterator


class _WithoutPandas:
    """PyArrow imports pandas if it can, only to ask whether its arguments come from there."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("the command does not use pandas", name=name)


@contextlib.contextmanager
def short_lived() -> Iterator[None]:
    """Spares the work that a process which ends after this block does not need."""
    sys.meta_path.insert(0, _WithoutPandas())
    # Each full collection would walk all that was imported, and leaving Python makes several.
    gc.freeze()
    try:
        yield
    finally:
        gc.freeze()
