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
