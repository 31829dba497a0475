"""The progress bar of a long solve."""

import math
import sys
import time
from typing import Any

_SECONDS_UNTIL_SHOWN = 2.0


class Bar:
    """Shows the share of the digits that the bound has gained, of those between its first value and the tolerance.

    With `is_wanted=None`, it appears on a terminal once the solve has lasted a while, and vanishes after it.
    """

    def __init__(self, is_wanted: bool | None) -> None:
        self._is_wanted, self._started = is_wanted, time.time()
        self._share, self._text, self._first_bound = 0.0, "", 0.0
        self._shown: Any = None

    def record(self, bound: float, tol: float, iterations: int) -> None:
        """Takes note of the worst member's bound."""
        self._text = f", iteration {iterations:,}, bound {bound:.2e}, tol {tol:.2e}"
        if bound <= tol:
            self._share = 1.0
        elif tol > 0 and bound < math.inf:
            self._first_bound = max(self._first_bound, bound)
            self._share = math.log(self._first_bound / bound) / math.log(self._first_bound / tol)
        self.draw()

    def draw(self) -> None:
        """Brings the bar up to date, if it is due."""
        if self._shown is None:
            is_late = self._is_wanted is None and time.time() - self._started > _SECONDS_UNTIL_SHOWN
            if not (self._is_wanted or (is_late and sys.stderr and sys.stderr.isatty())):
                return
            from tqdm import tqdm

            layout = "solving {percentage:3.0f}%|{bar}| {elapsed}{desc}"
            self._shown = tqdm(total=1, bar_format=layout, leave=bool(self._is_wanted), dynamic_ncols=True)
            self._shown.start_t = self._started
        self._shown.n = self._share
        self._shown.set_description_str(self._text)

    def close(self) -> None:
        """Ends the bar's line."""
        if self._shown is not None:
            self._shown.close()
