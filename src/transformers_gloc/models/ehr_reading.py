"""A record's rows as a vocabulary's concepts, with an account of what could not be read."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from .ehr_records import Record
from .ehr_spelling import ADMISSION, BIRTH, DEATH, DISCHARGE, milestone_of, sex_of
from .ehr_vocabulary import FIRST_CONCEPT_ID, EhrVocabulary, Fault

REASONS = {Fault.CODE: "unknown code", Fault.UNIT: "unknown unit", Fault.VALUE: "unknown value"}
REASONS[Fault.NO_VALUE] = "no value"
#: A test that came without a readable value in more than this share of its training findings may do so again.
USUALLY_BARE = 0.05


@dataclass
class Reading:
    """Each row of `record`, as `vocabulary` reads it.

    The methods take the indices of the rows to judge, so that nothing after a prediction time counts.

    Attributes:
        converted: `record` in the vocabulary's units. The model reads this, and evidence shows `record`.
        concept: `(rows,)`, the most specific concept, or `PAD_ID` for an unknown code.
        fault: `(rows,)`, the `Fault` of each row.
        is_milestone: `(rows,)` for each of `BIRTH`, `DEATH`, `ADMISSION` and `DISCHARGE`.
    """

    record: Record
    converted: Record
    vocabulary: EhrVocabulary
    concept: np.ndarray
    fault: np.ndarray
    is_milestone: dict[str, np.ndarray]

    @classmethod
    def of(cls, given: Record, vocabulary: EhrVocabulary) -> "Reading":
        """Look up each distinct spelling of an event once."""
        pairs = set(zip(given.code, given.unit, strict=True)) if vocabulary.conversions else ()
        conversions = {pair: (c.unit, c.scale, c.offset) for pair in pairs if (c := vocabulary.conversion(*pair))}
        record = given.converted(conversions) if conversions else given
        codes, code_of = _distinct(record.code)
        milestones = np.array([milestone_of(code) for code in codes], dtype=object)
        is_milestone = {kind: (milestones == kind)[code_of] for kind in (BIRTH, DEATH, ADMISSION, DISCHARGE)}
        # Only a code with a few listed values needs the number itself. A birth's number is the age, which comes later.
        is_listed = np.array([vocabulary.read_as(code) in vocabulary.few_valued_codes for code in codes])[code_of]
        numbers = np.where(is_milestone[BIRTH] & ~np.isnat(record.time), 0, record.numeric_value)
        keys = np.where(np.isnan(numbers), None, np.where(is_listed, numbers, 0)).tolist()  # type: ignore[call-overload]
        events, event_of = _distinct(zip(record.code, record.unit, record.text_value, keys, strict=True))
        found = np.array([number for event in events for number in _find(vocabulary, *event)], dtype=np.int32)
        return cls(given, record, vocabulary, found[::2][event_of], found[1::2][event_of], is_milestone)

    def __getitem__(self, rows: slice) -> "Reading":
        record = self.record[rows]
        converted = record if self.converted is self.record else self.converted[rows]
        is_milestone = {kind: flags[rows] for kind, flags in self.is_milestone.items()}
        return Reading(record, converted, self.vocabulary, self.concept[rows], self.fault[rows], is_milestone)

    def unread(self, rows: np.ndarray) -> list[dict[str, Any]]:
        """The `code`, `unit`, `reason` and `count` of what could not be used, the most frequent first."""
        counts = Counter(
            (self.record.code[row], self.record.unit[row], REASONS[self.fault[row]])
            for row in rows[self.fault[rows] != Fault.NONE].tolist()
            if self.fault[row] != Fault.NO_VALUE or self._needs_value(self.concept[row])
        )
        return [
            {"code": code, "unit": unit or None, "reason": reason, "count": times}
            for (code, unit, reason), times in sorted(counts.items(), key=lambda item: (-item[1], item[0]))
        ]

    def unknown_share(self, rows: np.ndarray) -> float:
        """The share of unknown codes among the distinct ones."""
        is_unknown = self.fault[rows] == Fault.CODE
        unknown = len({self.record.code[row] for row in rows[is_unknown].tolist()})
        return unknown and unknown / (unknown + len(self._codes(rows[~is_unknown])))

    def missed_tests(self, rows: np.ndarray) -> set[str]:
        """The known codes of the tests whose results the model may have missed.

        Those are tests with a result that it could not read, tests that have no result at all, and, if the record has
        numbers under an unknown code, the routine tests that the record seems to lack.
        """
        fault, vocabulary = self.fault[rows], self.vocabulary
        if not fault.any():
            return set()
        read = self._codes(rows[fault == Fault.NONE])
        missed = self._codes(rows[fault == Fault.UNIT])
        missed |= self._codes(rows[fault == Fault.VALUE], if_value_needed=True)
        missed |= self._codes(rows[fault == Fault.NO_VALUE], if_value_needed=True) - read
        if not np.isnan(self.record.numeric_value[rows[fault == Fault.CODE]]).all():
            missed |= vocabulary.routine_tests - read
        return missed

    def _codes(self, rows: np.ndarray, if_value_needed: bool = False) -> set[str]:
        concepts = (c for c in set(self.concept[rows].tolist()) if not if_value_needed or self._needs_value(c))
        return {self.vocabulary.concepts[concept - FIRST_CONCEPT_ID].code for concept in concepts}

    def _needs_value(self, bare: int) -> bool:
        """Whether the code of this bare concept nearly always had a readable value in training.

        An occasional test whose results are words does not count: like a rare code, a rare word is to be expected.
        """
        vocabulary = self.vocabulary
        concept = vocabulary.concepts[bare - FIRST_CONCEPT_ID]
        usual = USUALLY_BARE * vocabulary.code_frequencies[concept.code]
        is_relied_on = vocabulary.has_numbers(concept.code) or concept.code in vocabulary.routine_tests
        return is_relied_on and concept.type != "drug" and vocabulary.frequencies[bare] <= usual


def _distinct(items: Iterable[Any]) -> tuple[list[Any], np.ndarray]:
    """The distinct items, and each item's index among them."""
    indices: dict[Any, int] = defaultdict(count().__next__)
    index_of = np.fromiter(map(indices.__getitem__, items), np.intp)
    return list(indices), index_of


def _find(vocabulary: EhrVocabulary, code: str, unit: str, text: str, number: float | None) -> tuple[int, Fault]:
    found = vocabulary.find(code, unit, text, np.nan if number is None else number)
    if found[1] == Fault.CODE and text and (sex := sex_of(f"{code}//{text}")):  # The code SEX with the text F.
        return vocabulary.find(sex, "", "", np.nan)
    return found
