"""Keeps names from becoming formulas in a spreadsheet."""

import re

# As in a spreadsheet, this marks the rest of a cell as text to be taken as it stands.
TEXT_MARK = "'"

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")


def as_text(name: str) -> str:
    """`name` as a cell that a spreadsheet does not take for a formula."""
    return TEXT_MARK + name if _FORMULA.match(name) else name
