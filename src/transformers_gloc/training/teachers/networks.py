"""Networks as teachers. They learn all tasks at once, on mixtures of two records with their labels mixed alike."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import logit
from torch import nn
from torch.nn import functional

from ..examples.bank import Batch, Mixtures, PositionBank
from .cohort import Cohort, TaskCases

#: A time to event has a hazard in each of these intervals, in horizons. The first `TO_HORIZON` end at the horizon.
INTERVALS, TO_HORIZON = np.array([0, 0.2, 0.4, 0.7, 1, 1.5, 2, 3]), 4
POSITION_DROPOUT, MIXED_SHARE = 0.1, 0.5


class NetworkTargets:
    """The outputs of a teaching network: one for each task or, for a time to event, for each interval.

    Attributes:
        targets, weights: `(records, outputs)`. The weight is 0 where nothing is known.
        outputs: The outputs of each task from which its score is read.
        repeats: How often each record is drawn in a pass.
    """

    def __init__(self, cohort: Cohort):
        targets: list[np.ndarray] = []
        weights: list[np.ndarray] = []
        self.cohort, self.outputs = cohort, []
        self.fold_of, self.repeats = np.zeros((2, cohort.size), np.int64)
        for task in cohort.tasks:
            start = sum(each.shape[1] for each in targets)
            self.outputs.append(slice(start, start + (TO_HORIZON if task.horizon_hours else 1)))
            self.fold_of[task.records] = task.folds
            np.maximum.at(self.repeats, task.records, task.repeats)
            for columns, own in zip((targets, weights), _targets(task), strict=True):
                columns.append(np.zeros((cohort.size, own.shape[1]), np.float32))
                columns[-1][task.records] = own
        self.targets, self.weights = np.hstack(targets), np.hstack(weights)
        drawn = self.weights * self.repeats[:, None]
        self.priors = torch.tensor(logit(((self.targets * drawn).sum(0) + 0.5) / (drawn.sum(0) + 1)))

    def collate(self, mixtures: Mixtures) -> dict[str, torch.Tensor]:
        bank, records = self.cohort.bank, mixtures.pairs.T % self.cohort.size
        weights = self.weights[records] * np.stack([1 - mixtures.swapped, mixtures.swapped])[..., None]
        targets = (weights * self.targets[records]).sum(0) / np.maximum(weights.sum(0), 1e-9)
        inputs = bank.tensors(bank.mix(replace(mixtures, dropout=POSITION_DROPOUT)))
        return inputs | {"labels": torch.tensor(targets), "weights": torch.tensor(weights.sum(0))}


def _targets(task: TaskCases) -> tuple[np.ndarray, np.ndarray]:
    if not task.horizon_hours:
        return np.nan_to_num(task.labels)[:, None], ~np.isnan(task.labels)[:, None]
    times, is_observed = (each[:, None] for each in task.follow_up)
    followed = ((times - INTERVALS[:-1]) / np.diff(INTERVALS)).clip(0, 1)
    reached = (times > INTERVALS[:-1]) | (INTERVALS[:-1] == 0)
    return is_observed & (times <= INTERVALS[1:]), np.where(is_observed, reached, followed)


class NetworkForTeaching(nn.Module):
    """The weighted cross-entropy of a network's outputs, which start from their prior log-odds.

    A batch is read in `parts` of like length, which spares a transformer most of the padding.
    """

    accepts_loss_kwargs = False
    priors: torch.Tensor

    def __init__(self, network: nn.Module, priors: torch.Tensor, parts: int = 1):
        super().__init__()
        self.network, self.parts = network, parts
        self.register_buffer("priors", priors.float())

    def forward(self, labels: torch.Tensor, weights: torch.Tensor, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        lengths, order = inputs["ehr_attention_mask"].sum(1).sort()
        outputs = [
            self.network(**{name: tensor[rows, : own[-1]] for name, tensor in inputs.items()})
            for rows, own in zip(order.chunk(self.parts), lengths.chunk(self.parts), strict=True)
        ]
        logits = torch.cat(outputs).float() + self.priors
        return {"loss": functional.binary_cross_entropy_with_logits(logits, labels[order], weights[order])}


@dataclass
class NetworkTeacher:
    """The mean of each fold's `networks`, which run under autocast with `bf16`."""

    name: str
    share: float
    targets: NetworkTargets
    bf16: bool
    networks: list[list[NetworkForTeaching]]

    def scores(self, task: int, fold: int, batch: Batch) -> np.ndarray:
        """The log-odds of a label, or of the event by the horizon."""
        with torch.autocast(self.networks[fold][0].priors.device.type, torch.bfloat16, enabled=self.bf16):
            outputs = [run_network(each.network, self.targets.cohort.bank, batch) for each in self.networks[fold]]
        logits = (np.mean(outputs, axis=0) + self.targets.priors.numpy())[:, self.targets.outputs[task]]
        return np.log(np.expm1(np.logaddexp(0, logits.clip(-20, 10)).sum(1)))


def run_network(network: nn.Module, bank: PositionBank, batch: Batch) -> np.ndarray:
    """`(records, outputs)` of a network that takes the `ehr_*` tensors."""
    return bank.read(network.eval(), batch, next(network.parameters()).device).float().numpy()
