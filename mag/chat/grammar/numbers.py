"""Terminals for the numbers between two bounds.

llguidance's own bar every exponent, as in `1e-07`, and some plain numbers, such as 0.2 under a
maximum of 0.25.
"""

import math
from decimal import Decimal
from functools import lru_cache

from mag.chat.grammar.variants import Bound

_WHOLE = "(0|[1-9][0-9]*)"
_FRACTION = r"(\.[0-9]+)?"
_EXPONENTS = range(-324, 308)

_Limit = tuple[Decimal, bool]  # and whether it is excluded
_ZERO, _ONE, _TEN = (Decimal(0), False), (Decimal(1), False), (Decimal(10), True)


@lru_cache(maxsize=1024)
def terminal(kind: str, low: Bound, high: Bound) -> str | None:
    """For an `integer` or a `number`. `None` if there is none between the bounds."""
    if kind == "integer":
        if not math.isinf(low[0]):
            low = math.floor(low[0]) + 1 if low[1] else math.ceil(low[0]), False
        if not math.isinf(high[0]):
            high = math.ceil(high[0]) - 1 if high[1] else math.floor(high[0]), False
    if math.isinf(low[0]) and math.isinf(high[0]):
        rest = "" if kind == "integer" else f"{_FRACTION}([eE][+-]?[0-9]+)?"
        return f"/-?{_WHOLE}{rest}/"
    start, end = Decimal(str(low[0])), Decimal(str(high[0]))
    sides = (
        ("", max(_ZERO, (start, low[1])), (end, high[1])),
        (
            '"-" ',
            max((Decimal(0), True), (end.copy_negate(), high[1])),
            (start.copy_negate(), low[1]),
        ),
    )
    forms = []
    for sign, least, most in sides:
        if _any_between(least, most):
            digits = _WHOLE if kind == "integer" else _WHOLE + _FRACTION
            forms.append(sign + _between(digits, least, most))
            forms += [sign + one for one in _scientific(least, most)] if kind == "number" else []
    return " | ".join(forms) or None


def _any_between(least: _Limit, most: _Limit) -> bool:
    return least[0] < most[0] or (least == most and not least[1])


def _between(digits: str, least: _Limit, most: _Limit) -> str:
    limits = [f"/{digits}/", _above(least[0], or_equal=not least[1])]
    if most[0].is_finite():
        limits.append("~" + _above(most[0], or_equal=most[1]))
    return f"({' & '.join(limits)})"


def _above(number: Decimal, *, or_equal: bool) -> str:
    """Numbers without a sign that are greater: longer, or greater at the first digit to differ."""
    whole, _, fraction = f"{number.copy_abs():f}".partition(".")
    fraction = fraction.rstrip("0")
    forms = [f"[0-9]{{{len(whole) + 1},}}{_FRACTION}", rf"{whole}\.{fraction}0*[1-9][0-9]*"]
    for at, digit in enumerate(map(int, whole)):
        if digit < 9:
            forms.append(f"{whole[:at]}[{digit + 1}-9][0-9]{{{len(whole) - at - 1}}}{_FRACTION}")
    for at, digit in enumerate(map(int, fraction)):
        if digit < 9:
            forms.append(rf"{whole}\.{fraction[:at]}[{digit + 1}-9][0-9]*")
    if or_equal:
        forms.append(rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(\.0+)?")
    return f"/{'|'.join(forms)}/"


def _scientific(least: _Limit, most: _Limit) -> list[str]:
    """With one digit before the point, so that each exponent has its own range."""
    exponents: dict[tuple[_Limit, _Limit], list[int]] = {}  # by the mantissa's range
    for exponent in _EXPONENTS:
        first = max(_ONE, (least[0].scaleb(-exponent), least[1]))
        last = min(_TEN, (most[0].scaleb(-exponent), most[1]), key=lambda b: (b[0], not b[1]))
        if _any_between(first, last):
            exponents.setdefault((first, last), []).append(exponent)
    forms = []
    for (first, last), some in exponents.items():
        below = "|".join(str(-exponent) for exponent in some if exponent < 0)
        above = "|".join(str(exponent) for exponent in some if exponent >= 0)
        signed = (f"{sign}0?({texts})" for sign, texts in (("-", below), (r"\+?", above)) if texts)
        forms.append(f"{_between('[1-9]' + _FRACTION, first, last)} /[eE]({'|'.join(signed)})/")
    return forms
