"""The programs that are timed. Each is imported only in the process that times it."""

import dataclasses
from collections.abc import Callable
from typing import Any

# The largest error that any answer may have.
ACCURACY = 1e-6

# The timed call. It returns one answer for each member.
Run = Callable[[], Any]
# Ways to run one problem, by name. Each does its untimed set-up when called.
Variants = dict[str, Callable[[], Run]]


@dataclasses.dataclass(frozen=True)
class Contender:
    """One program in one row.

    Attributes:
        name: what the table calls it.
        variants: "module:function" in this package. The function takes a problem and gives `Variants`.
        needs: the module without which it is missing.
        thinning: it solves one in so many members, and its time is scaled up.
        single_use: a run changes its state, so each run needs a new set-up.
        side_by_side: it needs the whole batch to be at its best on a GPU.
    """

    name: str
    variants: str
    needs: str = "jax"
    thinning: int = 1
    single_use: bool = False
    side_by_side: bool = False

    @property
    def is_ours(self) -> bool:
        """Whether it is this library."""
        return self.name.startswith("bellman_jax")
