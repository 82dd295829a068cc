"""Conversions between units that are safe whatever the test. pint gives the factors."""

from functools import cache
from typing import Any, NamedTuple

#: pint's names for the base units in the keys of `canonical_unit`. Left out are `%`, and `u`, which is both U and IU.
_BASES = {
    **{"g": "gram", "lb": "pound", "oz": "ounce", "m": "meter", "in": "inch", "l": "liter"},
    **{"mol": "mole", "eq": "equivalent", "osm": "osmole", "kat": "katal"},
    **{"cel": "degC", "degf": "degF", "pa": "pascal", "mhg": "meter_Hg", "mwater": "meter_H2O"},
    **{"s": "second", "min": "minute", "h": "hour", "d": "day", "wk": "week", "mo": "month", "yr": "year"},
}


class Factors(NamedTuple):
    """A number in one unit is `number * scale + offset` in another."""

    scale: float
    offset: float


@cache
def factors_between(source: str, target: str) -> Factors | None:
    """How to convert between two keys of `canonical_unit`, or None if that is not safe.

    Only a single quantity, or one per volume, is converted. Rates, doses per weight, ratios and percentages are not.
    Nor is a mass converted to moles, or moles to equivalents, which would take the substance.

    Example:
        >>> factors_between("10^1 g/l", "g/l"), factors_between("10^-2 g/l", "10^-3 mol/l")
        (Factors(scale=10.0, offset=0.0), None)
    """
    if (given := _parse(source)) is None or (wanted := _parse(target)) is None:
        return None
    one, zero = (_registry().Quantity(number, given[1]) for number in (1.0, 0.0))
    if not one.is_compatible_with(wanted[1]):
        return None
    offset = zero.m_as(wanted[1])
    scale = (one.m_as(wanted[1]) - offset) * 10.0 ** (given[0] - wanted[0])
    return Factors(float(f"{scale:.12g}"), float(f"{offset:.12g}"))


def _parse(key: str) -> tuple[int, str] | None:
    """A key's power of ten, and the rest as pint writes it."""
    above, *below = key.split("/")
    bases = [base for base in above.split() if base != "1"]
    power = bases.pop(0).removeprefix("10^") if bases and bases[0].startswith("10^") else "0"
    if below not in ([], ["l"]) or len(bases) > 1 or bases == below or not set(bases) <= _BASES.keys():
        return None
    is_temperature = bases in (["cel"], ["degf"])
    if not power.removeprefix("-").isdecimal() or abs(int(power)) > 30 or is_temperature and (below or power != "0"):
        return None
    return int(power), (_BASES[bases[0]] if bases else "1") + "/liter" * len(below)


@cache
def _registry() -> Any:
    import pint  # It takes half a second to load, and most sources have no need of it.

    registry: Any = pint.UnitRegistry()
    registry.define("equivalent = [equivalents]")
    registry.define("osmole = [osmoles]")
    return registry
