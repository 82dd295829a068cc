"""H-BERT's two training loops. With the same settings, every system sees the same visits in the same order."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedModel, Trainer, TrainingArguments

from ...models import HBertForPhenotyping, HBertForPreTraining, HBertProcessor
from ...models.processing_hbert import MASK_ID, pad_rows
from ...progress import progress
from ..loop import fit, make_arguments
from ..sampling import Examples, count_steps, draw, examples_a_step
from ..settings import Loop
from .phenotypes import Phenotypes
from .settings import Pretraining
from .visits import Visits

Pairs = list[tuple[int, int]]
NODES_A_BATCH = 8192
BATCHES_SORTED_TOGETHER = 10


def mask_visit(
    codes: list[str], processor: HBertProcessor, share: float, random: np.random.Generator
) -> tuple[list[int], list[int]]:
    """The shown and the hidden ids, once that share of the codes, and at least one, is taken out.

    A hidden code takes with it the ancestors that no shown code brings.
    """
    hidden = max(1, int(share * len(codes) + random.random()))
    shown = processor.token_ids(codes[index] for index in random.permutation(len(codes))[hidden:])
    return [MASK_ID, *shown], sorted(set(processor.token_ids(codes)).difference(shown))


def pretrain(
    model: HBertForPreTraining, processor: HBertProcessor, visits: Visits, loop: Pretraining, folder: Path, seed: int
) -> None:
    def collate(pairs: Pairs) -> dict[str, torch.Tensor]:
        masked = [
            mask_visit(visits.codes_of(row), processor, loop.mask_share, np.random.default_rng(view))
            for row, view in pairs
        ]
        shown, hidden = zip(*masked, strict=True)
        return processor.pad(shown) | {"labels": pad_rows(hidden, -100)}

    _train(model, collate, visits, loop, folder, seed, "Masked codes")


def finetune(
    model: HBertForPhenotyping,
    processor: HBertProcessor,
    visits: Visits,
    phenotypes: Phenotypes,
    loop: Loop,
    folder: Path,
    seed: int,
) -> None:
    def collate(pairs: Pairs) -> dict[str, torch.Tensor]:
        rows = [row for row, _ in pairs]
        labels = torch.from_numpy(phenotypes.members[visits.patient[rows]].toarray())
        return processor.pad([processor.token_ids(visits.codes_of(row)) for row in rows]) | {"labels": labels}

    # Each class starts at its share of the training visits, so that no steps are spent on learning that.
    shares = phenotypes.members[visits.patient[visits.rows("train")]].mean(axis=0)
    with torch.no_grad():
        model.classifier.bias.copy_(torch.from_numpy(shares).logit(eps=1e-6))
    _train(model, collate, visits, loop, folder, seed, "Phenotypes")


def _train(
    model: PreTrainedModel,
    collate: Callable[[Pairs], dict[str, torch.Tensor]],
    visits: Visits,
    loop: Loop,
    folder: Path,
    seed: int,
    description: str,
) -> None:
    rows = visits.rows("train").tolist()
    if steps := count_steps(loop, len(rows)):
        pairs = _batch_by_size(draw(rows, steps * examples_a_step(loop), seed), visits.sizes, loop.batch_size, seed)
        arguments = make_arguments(
            TrainingArguments, loop, folder, steps, seed, None, train_sampling_strategy="sequential"
        )
        fit(Trainer(model, arguments, **Examples(pairs, [], collate).trainer_arguments()), description)


def _batch_by_size(pairs: Pairs, sizes: np.ndarray, batch_size: int, seed: int) -> Pairs:
    """Give each batch visits of like size. In a random batch, half of the positions would be padding."""
    random, ordered, window = np.random.default_rng(seed), [], batch_size * BATCHES_SORTED_TOGETHER
    for start in range(0, len(pairs), window):
        by_size = sorted(pairs[start : start + window], key=lambda pair: sizes[pair[0]])
        for first in random.permutation(range(0, len(by_size), batch_size)):
            ordered += by_size[first : first + batch_size]
    return ordered


@torch.inference_mode()
def embed_visits(model: HBertForPhenotyping, processor: HBertProcessor, visits: Visits, rows: np.ndarray) -> np.ndarray:
    """`(rows, hidden_size)`. Visits of like length share a batch."""
    model.eval()
    inputs = [processor.token_ids(visits.codes_of(row)) for row in rows]
    order = np.argsort([-len(ids) for ids in inputs], kind="stable")
    embeddings, done = np.empty((len(rows), model.config.hidden_size), np.float32), 0
    with progress(None, "Embedding visits", len(rows)) as bar:
        while done < len(rows):
            batch = order[done : done + max(1, NODES_A_BATCH // (1 + len(inputs[order[done]])))]
            padded = processor.pad([inputs[index] for index in batch])
            output = model.hbert(**{name: tensor.to(model.device) for name, tensor in padded.items()})
            embeddings[batch] = output.pooler_output.float().cpu().numpy()
            done += len(batch)
            bar.update(len(batch))
    return embeddings
