"""Teaching a vocabulary to convert units. A checkpoint's own code has no pint, so it keeps the factors."""

from collections.abc import Iterable

from ..data import PreparedDataset
from ..data.aggregates import MIN_PATIENTS
from ..data.units import factors_between
from ..models.ehr_vocabulary import Conversion, EhrVocabulary


def learn_units(vocabulary: EhrVocabulary, units: Iterable[tuple[str, str, int]]) -> None:
    """Add a conversion for each unit that `vocabulary` does not know for its test, where there is a safe one.

    Args:
        vocabulary: It is changed in place.
        units: Each a code, a unit as it is written, and the number of training patients who have both.
    """
    for code, unit, patients in units:
        code = vocabulary.read_as(code)
        if not unit or vocabulary.known_unit(code, unit) is not None:
            continue
        key, earlier = vocabulary.unit_key(code, unit), vocabulary.conversion(code, unit)
        is_shared = patients >= (vocabulary.min_patients or MIN_PATIENTS) or bool(earlier and earlier.is_shared)
        for known in vocabulary.units_of(code):
            if factors := factors_between(key, vocabulary.unit_key(code, known)):
                vocabulary.conversions.setdefault(code, {})[key] = Conversion(known, *factors, is_shared)
                break


def learn_source_units(vocabulary: EhrVocabulary, dataset: PreparedDataset) -> None:
    """Let `vocabulary` read raw rows in the units that the source of `dataset` had before they were converted."""
    tests = dataset.mixed_units.items()
    had = ((code, unit, how) for code, test in tests for unit, how in test.get("converted", {}).items())
    learn_units(vocabulary, ((code, unit, how["training_patients"]) for code, unit, how in had))
