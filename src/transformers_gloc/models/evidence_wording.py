"""Measured effects in words: a bullet for each cited finding, and the reasoning. No text here is generated."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .ehr_positions import EARLIER
from .ehr_records import Record
from .ehr_vocabulary import NUM_QUANTILES, STATISTICS
from .evidence_effects import MIN_EFFECT, Effects
from .response_format import NO, YES

LAST, LEAST, GREATEST, COUNT = map(STATISTICS.index, ("last", "least", "greatest", "count"))
#: The statistics that tell how high the values were.
LEVELS = [n for n, name in enumerate(STATISTICS) if name in ("last", "first", "least", "greatest") or "mean" in name]
#: Another statistic is named if its rank is this far from the latest value's, and it has this share of the effect.
RANK_GAP, STATISTIC_SHARE = 0.3, 0.3
#: A threshold lies within this many log-odds of the usual probability.
THRESHOLD_LEEWAY = 0.5
#: UCUM codes that people write otherwise. Brackets, as in mm[Hg], are dropped too, as are words for no unit.
UNITS_READ_AS = {"Cel": "°C", "[degF]": "°F", "1": "", "fraction": "", "ratio": "", "pH": "", "[pH]": ""}
SPANS = (("year", 24 * 365.25), ("month", 24 * 30.44), ("day", 24), ("hour", 1), ("minute", 1 / 60))


@dataclass
class Bullet:
    """`phrase` names the finding within a sentence. `value`, `unit` and `time` are those of its latest event."""

    text: str
    phrase: str
    value: float | None = None
    unit: str | None = None
    time: str | None = None


def explain(
    measured: Effects,
    record: Record,
    threshold: float,
    cited: Sequence[str | None] | None = None,
    is_usual_exact: bool = True,
) -> dict[str, Any]:
    """The `reasoning` and `evidence` of an answer.

    Args:
        measured: The case and its effects, in calibrated log-odds.
        record: The rows from which numbers are copied.
        threshold: The probability from which the answer is Yes.
        cited: Measured findings, in place of those that deserve a bullet.
        is_usual_exact: False if the case's `usual` is only known to lie near the usual probability.
    """
    case, effects = measured.case, measured.effects
    names = measured.cited() if cited is None else [name for name in effects if name in cited]
    case.described.update({name: _describe(measured, name, record) for name in names if name not in case.described})
    bullets = {name: case.described[name] for name in names}
    evidence = [
        {
            "text": bullet.text,
            "finding": name,
            "events": case.positions.record_rows(case.findings[name]),
            "probability_without": sigmoid(case.log_odds - effects[name]),
            "effect": effects[name],
            "value": bullet.value,
            "unit": bullet.unit,
            "time": bullet.time,
        }
        for name, bullet in bullets.items()
    ]
    uses = Counter(bullet.phrase for bullet in bullets.values())
    phrases = {b.phrase if uses[b.phrase] == 1 else _in_sentence(name): effects[name] for name, b in bullets.items()}
    probability = sigmoid(case.log_odds)
    is_yes, is_raised = probability >= threshold, probability >= (case.usual or threshold)
    compared = _against_usual(probability, case.usual, is_usual_exact)
    sentences = [
        f"The probability is {percent(probability, threshold)}{compared}.",
        *_causes(phrases, is_raised, cited is None),
        f"The threshold is {percent(threshold, probability)}, so the answer is {YES if is_yes else NO}.",
    ]
    return {"reasoning": " ".join(sentences), "evidence": evidence}


def sigmoid(log_odds: float) -> float:
    return 0.5 + 0.5 * math.tanh(log_odds / 2)


def percent(share: float, other: float | None = None) -> str:
    """Never rounded to a certainty, and with the digits that tell it from `other`.

    >>> percent(0.416), percent(0.0312), percent(0.141, 0.144), percent(0.00001)
    ('42%', '3.1%', '14.1%', 'under 0.1%')
    """
    if not 0.001 <= share <= 0.999:
        return "under 0.1%" if share < 0.5 else "over 99.9%"
    digits = 0 if 0.1 <= share < 0.99 else 1
    while other not in (None, share) and digits < 3 and f"{share:.{digits}%}" == f"{other:.{digits}%}":
        digits += 1
    return f"{share:.{digits}%}"


def _against_usual(probability: float, usual: float | None, is_exact: bool) -> str:
    if usual is None:
        return ""
    if not is_exact:
        low, high = (sigmoid(math.log(usual / (1 - usual)) + sign * THRESHOLD_LEEWAY) for sign in (-1, 1))
        return (
            f", {'higher than' if probability > high else 'lower than' if probability < low else 'not far from'} usual"
        )
    ratio, the_usual = probability / usual, f"the usual {percent(usual)}"
    if ratio >= 1.5:
        return f", {ratio:.{int(ratio < 10)}f} times {the_usual}"
    if abs(probability - usual) <= 0.1 * min(usual, 1 - usual):
        return f", close to {the_usual}"
    return f", {'above' if ratio > 1 else 'well below' if ratio < 0.5 else 'below'} {the_usual}"


def _causes(effects: dict[str, float], is_raised: bool, is_complete: bool) -> list[str]:
    """What raises and what lowers the probability, the prevailing side first. `effects` come strongest first."""
    sentences = []
    for sign in (1, -1) if is_raised else (-1, 1):
        if side := [phrase for phrase, effect in effects.items() if effect * sign >= MIN_EFFECT]:
            causes = f"most by {side[0]}, then by {_listed(side[1:])}" if len(side) > 2 else f"by {_listed(side)}"
            sentences.append(f"It is {'raised' if sign > 0 else 'lowered'} {causes}.")
    if not sentences:
        sentences.append(f"No {'single' if is_complete else 'cited'} finding stands out.")
    if idle := [phrase for phrase, effect in effects.items() if abs(effect) < MIN_EFFECT]:
        sentences.append(f"It hardly depends on {_listed(idle)}.")
    return sentences


def _listed(phrases: list[str]) -> str:
    separator = "; " if any(", " in phrase for phrase in phrases) else ", "
    return " and ".join(filter(None, [separator.join(phrases[:-1]), phrases[-1]]))


def _describe(measured: Effects, finding: str, record: Record) -> Bullet:
    case, vocabulary = measured.case, measured.case.processor.vocabulary
    position, concept = case.findings[finding][0], case.concept(finding)
    events = case.events[case.positions.starts[position] : case.positions.stops[position]]
    rows, hours, name = events.row.tolist(), events.hours.tolist(), vocabulary.findings[concept]
    is_earlier, quantiles = finding.endswith(EARLIER), vocabulary.quantiles[concept]
    if case.is_age(finding):
        years = int(events.value[-1])
        text = "; ".join(
            filter(None, [f"{name} {years}", _rank(events.value[-1], quantiles[LAST], "older", "younger")])
        )
        return Bullet(text.replace(" than in ", " than "), f"the age of {years}", years, "years")

    number, earlier = record.numeric_value[rows[-1]], "earlier " * is_earlier
    time = None if math.isnan(hours[-1]) else record.time[rows[-1]].item().isoformat() + "+00:00" * any(record.zones)
    fields = None if np.isnan(number) else float(str(number)), record.unit[rows[-1]] or None, time
    when = _when(hours[-1], is_earlier)
    if not vocabulary.is_numeric[concept]:
        count = len(case.positions.record_rows(case.findings[finding]))
        text = finding.removesuffix(EARLIER) + (when if count == 1 else f", recorded {count} times")
        text += when.replace("(", "(last ", 1) if count > 1 and hours[-1] >= 1 else ""
        return Bullet(text, earlier + _in_sentence(_as_noun(name)), *fields)

    latest, spoken = _result(record, rows[-1]), earlier + _in_sentence(name)
    text, statistic = f"{name} {latest}{when}", _main_statistic(measured, finding, events.value)
    if statistic == COUNT:
        times, rank = (
            "once" if len(rows) == 1 else f"{len(rows)} times",
            _rank(len(rows), quantiles[COUNT], "more often", "less often"),
        )
        text += f"; what matters is how often it was measured: {', '.join(filter(None, [times, rank]))}"
        return Bullet(text, f"how often {spoken} was measured", *fields)
    if statistic != LAST:
        word, at = ("lowest", events.value.argmin()) if statistic == LEAST else ("highest", events.value.argmax())
        extreme, rank = _result(record, rows[at]), _rank(events.value[at], quantiles[statistic])
        text += f"; what matters is the {word} value: {', '.join(filter(None, [extreme + _when(hours[at]), rank]))}"
        return Bullet(text, f"the {word} {spoken} of {extreme}", *fields)
    if len(rows) > 1 and (span := hours[0] - hours[-1]) > 0:
        conversions = {vocabulary.conversion(record.code[row], record.unit[row]) for row in (rows[0], rows[-1])}
        with_unit = len(conversions) > 1
        first, change = _result(record, rows[0], with_unit), events.value[-1] - events.value[0]
        if change and first != _result(record, rows[-1], with_unit):
            text += f", {'up' if change > 0 else 'down'} from {first} over {_span(span)}"
        elif np.ptp(events.value) == 0:
            text += f", unchanged over {_span(span)}"
    has_range = vocabulary.scales[concept] == "range"
    standing = [f"{('within', 'above', 'below')[events.side[-1]]} the reference range"] * bool(has_range)
    standing.append(_rank(events.value[-1], quantiles[LAST], only_if_far=has_range))
    text = "; ".join(filter(None, [text, ", ".join(filter(None, standing))]))
    return Bullet(text, f"the {spoken} of {latest}", *fields)


def _main_statistic(measured: Effects, finding: str, values: np.ndarray) -> int:
    """Whether the effect comes mainly from the latest value, the lowest, the highest or the count, by the gradient."""
    if measured.by_statistic is None:
        return LAST
    position, effect = measured.case.findings[finding][0], measured.effects[finding]
    ranks = measured.case.positions.inputs["ehr_values"][position].tolist()
    parts = (measured.by_statistic[position] * math.copysign(1, effect)).tolist()
    shares = {LAST: 0.0, LEAST: 0.0, GREATEST: 0.0, COUNT: parts[COUNT] * (abs(ranks[COUNT]) >= RANK_GAP)}
    for statistic in (each for each in LEVELS if each < len(ranks)):
        gap = ranks[statistic] - ranks[LAST]
        side = statistic if statistic in (LEAST, GREATEST) else LEAST if gap < 0 else GREATEST
        differs = abs(gap) >= RANK_GAP and values[-1] != (values.min() if side == LEAST else values.max())
        shares[side if differs else LAST] += parts[statistic]
    main = max(shares, key=shares.__getitem__)
    return main if shares[main] >= STATISTIC_SHARE * max(abs(effect), MIN_EFFECT) else LAST


def _result(record: Record, row: int, with_unit: bool = True) -> str:
    """A row's number and unit as the record has them. Only a number of over six digits is rounded."""
    if re.match("[<>≤≥]", text := record.text_value[row]):
        number = re.sub(r"(?<=\d)[^\d.,].*", "", text)
    elif len((number := np.format_float_positional(record.numeric_value[row], trim="-")).strip("-0.")) > 7:
        digits = max(4, len(number.lstrip("-").partition(".")[0]))
        number = np.format_float_positional(record.numeric_value[row], digits, fractional=False, trim="-")
    unit = UNITS_READ_AS.get(record.unit[row], re.sub(r"^\{.*\}$|[][]", "", record.unit[row])) if with_unit else ""
    unit = re.sub(r"^10[*^]", "×10^", unit)
    return f"{number}{'' if unit in ('', '%') else ' '}{unit}"


def _rank(
    value: float, quantiles: np.ndarray, higher: str = "higher", lower: str = "lower", only_if_far: bool = False
) -> str:
    """Where `value` stands among the training patients who have one, rounded down to a twentieth."""
    if np.isnan(quantiles[0]):
        return ""
    # Quantile n lies at the share (n + 0.5) / NUM_QUANTILES.
    below, above = ((np.count_nonzero(side) - 0.5) / NUM_QUANTILES for side in (quantiles < value, quantiles > value))
    if (share := math.floor(20 * max(below, above)) * 5) < 80 and only_if_far:
        return ""
    if share > 50:
        return f"{higher if below > above else lower} than in {share}% of patients"
    equal = math.floor(20 * (np.count_nonzero(quantiles == value) - 1) / NUM_QUANTILES) * 5
    return f"as in {equal}% of patients" if equal >= 25 else "near the median of patients"


def _when(hours: float, is_earlier: bool = False) -> str:
    parts = ([f"{_span(hours)} ago"] if hours >= 1 else []) + ["before the latest stay"] * is_earlier
    return f" ({', '.join(parts)})" if parts else ""


def _span(hours: float) -> str:
    """In the largest unit of which there are at least three or, below that, in hours or minutes."""
    unit, size = next((span for span in SPANS[:3] if hours >= 3 * span[1]), SPANS[3 if hours >= 1 else 4])
    count = max(1, round(hours / size))
    return f"{count} {unit}{'s' * (count > 1)}"


def _as_noun(name: str) -> str:
    """
    >>> _as_noun("Shock, unspecified"), _as_noun("Culture, positive"), _as_noun("Male")
    ('Shock', 'Culture (positive)', 'Male sex')
    >>> _as_noun("Needs a walking aid, yes")
    '"Needs a walking aid: yes"'
    """
    if answer := re.fullmatch(r"(.+), (yes|no|true|false)", name, re.IGNORECASE):  # Its name is often no noun.
        return f'"{answer[1]}: {answer[2]}"'
    name = re.sub(r", (unspecified|(site )?not specified)\b[^,]*", "", name)
    return f"{name} sex" if name.lower() in ("male", "female") else re.sub(r", (.+)", r" (\1)", name)


def _in_sentence(name: str) -> str:
    """Without its capital, unless it is an abbreviation or has other capitalised words, as proper names do."""
    return name[0].lower() + name[1:] if re.match(r"[A-Z][a-z]{2,}\b(?!'| [A-Z][a-z])", name) else name
