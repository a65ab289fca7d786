"""Numbers that are written with commas or with separators between the thousands."""

import re
from collections.abc import Iterable

AMBIGUOUS = "may hold a decimal or a thousands comma, or a sign; write it as -1234.5 is written"
_IGNORED = str.maketrans({"\N{MINUS SIGN}": "-"} | dict.fromkeys("' \xa0\u202f\u2019%\""))
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}([,.])\d{3}")
_DECIMAL_COMMA = re.compile(
    r"[-+]?(?:\d++|\d{1,3}(?:\.\d{3})++),\d++(?:[eE][-+]?\d+)?|[-+]?\d{1,3}(?:\.\d{3}){2,}+"
)
_DECIMAL_POINT = re.compile(r"[-+]?\d{1,3}(?:,\d{3})++(?:\.\d+)?|[-+]?\d++\.\d++(?:[eE][-+]?\d+)?")
_MARKED = re.compile(f"{_DECIMAL_COMMA.pattern}|{_DECIMAL_POINT.pattern}")


class AmbiguousNumberError(Exception):
    """Such as `1,234`, with nothing to show what the comma means."""


def decimal_mark(cells: Iterable[str]) -> str:
    """The comma or the point, if the cells that can be read in only one way all use it."""
    plain = [cell.translate(_IGNORED) for cell in cells]
    sure = [cell for cell in plain if not _EITHER.fullmatch(cell)]
    marks = {"," if _DECIMAL_COMMA.fullmatch(cell) else "." for cell in sure if _MARKED.fullmatch(cell)}
    return marks.pop() if len(marks) == 1 else ""


def decimal(text: str, mark: str = "", *, whole: bool = False) -> float | None:
    """The number in the text, if any. `mark` is the file's decimal mark, and `whole` says it is a count."""
    plain = text.translate(_IGNORED).removeprefix("tensor(").removesuffix(")")
    if either := _EITHER.fullmatch(plain):
        is_comma = either[1] == ","
        if whole and either[1] != mark and (is_comma or mark):
            plain = plain.replace(either[1], "")
        elif is_comma != (mark == ","):
            raise AmbiguousNumberError(text)
        plain = plain.replace(",", ".")
    elif _DECIMAL_COMMA.fullmatch(plain):
        plain = plain.replace(".", "").replace(",", ".")
    elif _DECIMAL_POINT.fullmatch(plain):
        plain = plain.replace(",", "")
    try:
        return float(plain)
    except ValueError:
        return None
