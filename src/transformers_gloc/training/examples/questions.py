"""Questions that label themselves: at some moment of a stay, will a test be low, or high, in the hours that follow?"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from ...models.ehr_positions import MIDDLE_LEVEL, qualifiers
from ...models.ehr_questions import DIRECTIONS, fill_template, tests_called
from ...models.ehr_vocabulary import EhrVocabulary
from ..settings import Questions
from .cutting import Moment
from .store import Case, CaseStore

#: These cases count together as one task. No real task's name has a space.
QUESTIONS_TASK = "later values"


def ask_about(
    moments: Iterable[Moment], store: CaseStore, vocabulary: EhrVocabulary, settings: Questions
) -> Iterator[Case]:
    """Questions on tests that were measured within the horizon. One value of that level makes the answer Yes."""
    random, is_askable = np.random.default_rng(0), np.zeros(vocabulary.num_concepts, bool)
    barred = {test for name in settings.never_about for test in tests_called(name, vocabulary.tests)}
    test_of = {concept: test for test in vocabulary.tests.keys() - barred for concept in vocabulary.tests[test]}
    is_askable[list(test_of)] = True
    for case, whole_stay, hours_left in moments:
        events = store.events(whole_stay)
        events = events[is_askable[events.concept] & (events.hours < hours_left)]
        levels = qualifiers(events, vocabulary) - MIDDLE_LEVEL
        for horizon in random.choice([h for h in settings.horizons if h <= hours_left], settings.per_moment).tolist():
            is_within = events.hours >= hours_left - horizon
            if not is_within.any():
                continue
            test = test_of[random.choice(np.unique(events.concept[is_within]))]
            word, direction = list(DIRECTIONS.items())[random.integers(len(DIRECTIONS))]
            seen = levels[is_within & np.isin(events.concept, vocabulary.tests[test])]
            template = settings.templates[random.integers(len(settings.templates))]
            question = fill_template(template, test, word, horizon)
            label = bool((seen * direction > 0).any())
            yield replace(case, task=QUESTIONS_TASK, label=label, question=question, test=test, direction=direction)


def fixed_phrases(templates: Iterable[str]) -> list[str]:
    """The words around the test and the horizon. A tokenizer trained on the spot keeps them whole, and so apart."""
    wordings = (template.replace("{direction}", direction) for template in templates for direction in DIRECTIONS)
    return list(dict.fromkeys(part for text in wordings for part in re.split(r" ?{test}|{horizon}", text) if part))
