"""The classes that a node implies. They are counted, as a few epochs of training show a rare node too seldom."""

import numpy as np
import torch
from scipy.special import logit
from sklearn.preprocessing import MultiLabelBinarizer

from ...models import HBertForPhenotyping, HBertProcessor
from .phenotypes import Phenotypes
from .visits import Visits

#: So many patients drawn at random would all be in the class less often than this.
MAX_CHANCE = 1e-5


def add_implied_classes(
    model: HBertForPhenotyping, processor: HBertProcessor, visits: Visits, phenotypes: Phenotypes, min_patients: int
) -> None:
    """Give `model` each pair of a node and a class that all the node's training patients, at least so many, are in."""
    paths = MultiLabelBinarizer(classes=range(model.config.vocab_size), sparse_output=True)
    of_code = paths.fit_transform(processor.token_ids(visits.read_as(code)) for code in visits.codes)
    nodes = visits.of_training_people(visits.of_patients @ visits.has_code @ of_code)
    both = (nodes.T @ visits.of_training_people(phenotypes.members)).tocoo()
    count, share = both.data, phenotypes.training_share[both.col]
    is_implied = (count == nodes.sum(axis=0)[both.row]) & (count >= min_patients) & (share**count < MAX_CHANCE)
    log_odds = logit((count + share) / (count + 1)).astype(np.float32)
    model.set_implied_classes(*(torch.from_numpy(part[is_implied]) for part in (both.row, both.col, log_odds)))
