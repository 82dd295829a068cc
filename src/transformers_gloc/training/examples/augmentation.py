"""Random changes to a record, which give a training loop more examples than there are patients."""

import numpy as np

from ...models.ehr_events import Events
from ..settings import Augmentation


def augment(events: Events, augmentation: Augmentation, random: np.random.Generator) -> Events:
    """Drop events at a random rate, and whole concepts. A static fact only goes with its whole concept."""
    if not (augmentation.event_dropout or augmentation.position_dropout):
        return events
    is_kept = (random.random(len(events)) >= random.uniform(0, augmentation.event_dropout)) | np.isnan(events.hours)
    concepts, concept_of = np.unique(events.concept, return_inverse=True)
    is_kept &= (random.random(len(concepts)) >= augmentation.position_dropout)[concept_of]
    return events[is_kept] if is_kept.any() else events


def mix(events: Events, other: Events, random: np.random.Generator) -> Events:
    """A patient who does not exist: up to half of the concepts are as they are in the `other` record, or absent."""
    concepts, concept_of = np.unique(np.concatenate([events.concept, other.concept]), return_inverse=True)
    is_swapped = (random.random(len(concepts)) < random.uniform(0, 0.5))[concept_of]
    is_other = np.arange(len(is_swapped)) >= len(events)
    both = Events(*map(np.concatenate, zip(vars(events).values(), vars(other).values(), strict=True)))
    kept = np.flatnonzero(is_swapped == is_other)
    return both[kept[np.lexsort((both.concept[kept], both.stay[kept]))]] if len(kept) else events
