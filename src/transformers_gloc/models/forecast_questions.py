"""A question's exact form, resolved to one target of a checkpoint, or refused with the reason."""

import re
from collections import defaultdict
from functools import cached_property, lru_cache

import numpy as np

from .ehr_questions import MAX_LISTED, OTHER_SPECIMENS
from .ehr_records import RecordError
from .ehr_spelling import canonical_code, canonical_unit
from .ehr_tasks import TaskSpec
from .ehr_vocabulary import EhrVocabulary
from .forecast_targets import (
    GRID_SIZE,
    HORIZONS,
    MILESTONES,
    OUTCOME,
    TEST,
    USUAL_STRIDE,
    Forecast,
    ForecastTargets,
    Target,
)
from .question_parsing import NotUnderstoodError, Question, word_horizon
from .question_words import name_words, words_in

_HAPPENS = {
    "death": "Will this patient die",
    "discharge": "Will this patient be discharged",
    "admission": "Will this patient have a new admission",
    "drug": "Will this patient be given {}",
    "condition": "Will {} be recorded",
    OUTCOME: "Will {} happen",
}


def at_horizons(risks: np.ndarray, hours: np.ndarray) -> np.ndarray:
    """Each row of `(rows, horizons)` at its own `hours`, with a constant hazard of 0 or more between two horizons."""
    hazards = -np.log1p(-np.minimum(np.maximum.accumulate(risks.astype(np.float64), axis=1), 1 - 1e-7))
    steps = np.diff(hazards, prepend=0)
    edges = np.array([0, *HORIZONS[: risks.shape[1]]])
    return -np.expm1(-(steps * ((hours[:, None] - edges[:-1]) / np.diff(edges)).clip(0, 1)).sum(1)).clip(max=-1e-9)


class ForecastResolver:
    """Finds what a question is about. It never guesses among several targets."""

    def __init__(self, targets: ForecastTargets, vocabulary: EhrVocabulary):
        self.targets, self.vocabulary = targets, vocabulary
        self.resolve = lru_cache(maxsize=1 << 12)(self._resolve)

    @cached_property
    def whole_names(self) -> set[tuple[str, ...]]:
        return {tuple(words_in(target.name)) for target in self.targets.targets}

    @cached_property
    def _index(self) -> dict[str, set[int]]:
        """The targets that have each word in their name. A code, with or without its system, is listed as `=CODE`."""
        index = defaultdict(set)
        for number, target in enumerate(self.targets.targets):
            for word in name_words(target.name):
                index[word].add(number)
            if target.code and target.kind not in (*MILESTONES, OUTCOME):
                for code in (target.code, re.split("[/:]", target.code)[-1]):
                    index[f"={canonical_code(code)}"].add(number)
        return dict(index)

    @cached_property
    def _spelled_out(self) -> dict[tuple[str, ...], tuple[str, ...]]:
        """Initials that are no word of any name, such as "mcv", with the words that they stand for, if only one set."""
        found = defaultdict(set)
        for target in self.targets.targets:
            if len(words := name_words(re.split(r" in |[,(\[]", target.name)[0])) > 2:
                found["".join(word[0] for word in words)].add(words)
        return {(key,): min(names) for key, names in found.items() if len(names) == 1 and key not in self._index}

    def _resolve(self, question: Question) -> Forecast:
        if question.hours is None:
            raise NotUnderstoodError("It has no horizon, such as 'within 24 hours'")
        index = self._find(question)
        target, span = self.targets.targets[index], word_horizon(question.hours)
        if not target.num_horizons:
            raise RecordError(f"Too few training patients were seen to have {target.name} for it to have been learned.")
        if question.hours > (longest := HORIZONS[target.num_horizons - 1]) or question.hours < HORIZONS[0]:
            raise RecordError(
                f"The training data supports forecasts of {target.name} from 1 hour to {word_horizon(longest)} "
                f"ahead, and not {span}."
            )
        if question.in_hospital and not self.targets.in_stay and target.kind != "discharge":
            raise RecordError("This model's forecasts go on after discharge. Ask without limiting it to the stay.")
        in_stay = self.targets.in_stay and target.kind not in ("discharge", OUTCOME)
        ending, hours = f"{' in this stay' * in_stay} within {span}", np.array([question.hours])
        if target.kind != TEST:
            kind = "death" if name_words(target.name) == ("death",) else target.kind
            opening = _HAPPENS.get(kind, "Will this patient have {}").format(target.name.replace("_", " "))
            usual = -np.expm1(-self.targets.usual_events[index - self.targets.num_tests].cumsum())
            return Forecast(f"{opening}{ending}?", index, question.hours, usual=at_horizons(usual[None], hours)[0])
        limit, side = self._limit(question, target), int(question.direction > 0)
        below, within = (int(count[0]) for count in self.targets.places(np.array(target.concepts), np.array([limit])))
        place = (below, GRID_SIZE - within)[side] + (within - below) * question.is_inclusive
        if not 0 < place < GRID_SIZE:
            lowest, *_, highest = self.targets.quantiles(target.concepts[0])
            raise RecordError(
                f"A limit of {limit:g} is beyond the training data, where nearly all values of {target.name} lie "
                f"between {lowest:.4g} and {highest:.4g} {target.unit}".rstrip()
                + "."
            )
        shares = self.targets.usual_tests[index, :, side]
        usual = np.array([np.interp(place / USUAL_STRIDE, range(len(row)), row) for row in shares])
        passed = f"{'at or ' * question.is_inclusive}{('below', 'above')[side]} {limit:g} {target.unit}".rstrip()
        worded = f"Will {target.name} be {passed} at any time{ending}, if it is measured?"
        return Forecast(worded, index, question.hours, side, place, at_horizons(usual[None], hours)[0])

    def _limit(self, question: Question, target: Target) -> float:
        """The given limit, or else where the test's findings start to say low or high."""
        if question.limit is not None:
            return question.limit
        concept, side = target.concepts[0], int(question.direction > 0)
        bound = self.vocabulary.ranges[concept, side]
        return float(f"{self.vocabulary.edges[concept, 1 + side] if np.isnan(bound) else bound:.4g}")

    def _find(self, question: Question) -> int:
        targets, name = self.targets.targets, question.event
        words = name_words(name)
        words = ("admission",) if words == ("readmission",) else words
        words = self._spelled_out.get(words, words)
        by_code = self._index.get(f"={canonical_code(self.vocabulary.read_as(name))}", set())
        by_name = set.intersection(*(self._index.get(word, set()) for word in words)) if words else set()
        if not (found := by_code | by_name):
            raise NotUnderstoodError(f"The model knows no test, drug, procedure or diagnosis called {name!r}")
        # Part of a name must not leave out what reverses it, as "fever" does in "Absence of fever".
        is_whole = {i: i in by_code or set(name_words(targets[i].name)) == set(words) for i in found}
        found = {i for i in found if is_whole[i] or not _is_denied(name_words(targets[i].name), words)}
        if not (fitting := sorted(i for i in found if (targets[i].kind == TEST) == bool(question.direction))):
            if question.direction or not found:
                raise NotUnderstoodError(
                    f"The model knows no {'test' if question.direction else 'event'} called {name!r}"
                )
            raise RecordError(f"{name!r} is a test. Give the limit that it would go below or above.")
        named = [i for i in fitting if name_words(targets[i].name) == words and i not in by_code]
        fitting = named or [i for i in fitting if is_whole[i]] or fitting
        if words in {(kind,) for kind in MILESTONES}:
            own = [i for i in fitting if targets[i].kind in (*MILESTONES, OUTCOME)]
            return max(own or fitting, key=lambda i: targets[i].num_horizons)
        if question.direction and len({name_words(targets[i].name) for i in fitting}) == 1:
            # A test's bare name means the test in blood, so a lone match in another specimen is a guess too.
            if not by_code and OTHER_SPECIMENS & set(words_in(targets[fitting[0]].name)) - set(words_in(name)):
                raise RecordError(f"{name!r} names no specimen. Give its whole name: {targets[fitting[0]].name}")
            return self._in_unit(question, fitting)
        # A family stands for its members.
        every = {concept for i in fitting for concept in targets[i].concepts}
        if widest := [i for i in fitting if len(targets[i].concepts) == len(every)]:
            return max(widest, key=lambda i: (not targets[i].code, len(targets[i].code)))
        listed = sorted({f"{targets[i].name} ({targets[i].code or 'any form'})" for i in fitting})
        raise RecordError(
            f"{name!r} could be any of {len(listed)} {'tests' if question.direction else 'events'}. Give its whole "
            f"name or its code: {'; '.join(listed[:MAX_LISTED])}{'; ...' * (len(listed) > MAX_LISTED)}"
        )

    def _in_unit(self, question: Question, fitting: list[int]) -> int:
        """Of the targets of one test: the commonest in the given unit, or in the only unit that the limit can be in."""
        targets, first = self.targets.targets, self.targets.targets[fitting[0]]
        unit_of = {i: canonical_unit(targets[i].unit, f"{first.name} {first.code}") for i in fitting}
        units = " or ".join(sorted({targets[i].unit or "no unit" for i in fitting}))
        if question.unit:
            wanted = canonical_unit(re.sub("^degrees?$", "", question.unit), f"{first.name} {first.code}")
            if not (fitting := [i for i in fitting if wanted in ("", unit_of[i])]):
                raise RecordError(f"The model knows {first.name} in {units}, and not in {question.unit!r}.")
        if (limit := question.limit) is not None:
            grids = {i: self.targets.quantiles(targets[i].concepts[0]) for i in fitting}
            fitting = [i for i, grid in grids.items() if grid[0] <= limit <= grid[-1]] or fitting[:1]
            if len({unit_of[i] for i in fitting if targets[i].num_horizons}) > 1:
                raise RecordError(f"Give the unit of the limit, as in '{limit:g} {first.unit}': {units}.")
        shares = np.bincount(self.vocabulary.concept_of, self.vocabulary.frequencies)
        return max(fitting, key=lambda i: (targets[i].num_horizons > 0, shares[targets[i].concepts[0]]))


def task_meant(question: Question, tasks: dict[str, TaskSpec]) -> TaskSpec | None:
    """The task that a question with no horizon names, as "Will this patient die?" does `mortality`."""
    words = name_words(question.event.replace("prolonged", "long"))
    named = [name for name in tasks if name_words(name) == words]
    if question.in_hospital:
        named = [name for name in named if name in ("mortality", "long_stay")]
    return tasks[named[0]] if len(named) == 1 and question.hours is None and not question.direction else None


def _is_denied(name: tuple[str, ...], asked: tuple[str, ...]) -> bool:
    """Whether an asked word comes after one that denies it, or puts it in the past or on someone else."""
    denials = {"no", "non", "not", "without", "absence", "except", "history", "screening", "discontinued"} - set(asked)
    first = next((at for at, word in enumerate(name) if word in denials), len(name))
    return not set(asked) <= set(name[:first])
