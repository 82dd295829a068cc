"""H-BERT's two training loops. With the same settings, every system sees the same visits in the same order."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedModel, TrainingArguments

from ...models import HBertForPhenotyping, HBertForPreTraining, HBertProcessor
from ...models.processing_hbert import MASK_ID, pad_rows
from ...progress import progress
from ..examples.sampling import Examples, by_length, count_steps, draw, examples_a_step
from ..loop_trainer import LoopTrainer
from ..settings import Loop
from ..trainers.loop import fit, make_arguments
from .phenotypes import Phenotypes
from .settings import Pretraining
from .visits import Visits

Pairs = list[tuple[int, int]]
NODES_A_BATCH = 8192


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
        pairs = by_length(draw(rows, steps * examples_a_step(loop), seed), visits.sizes.__getitem__, loop.batch_size)
        arguments = make_arguments(TrainingArguments, loop, folder, steps, seed, None)
        fit(LoopTrainer(model, arguments, **Examples(pairs, [], collate).trainer_arguments()), description)


@torch.inference_mode()
def read_visits(
    model: HBertForPhenotyping, processor: HBertProcessor, visits: Visits, rows: np.ndarray, classify: bool
) -> np.ndarray:
    """Each visit's embedding or, with `classify`, its log-odds of each class. Visits of like length share a batch."""
    model.eval()
    inputs = [processor.token_ids(visits.codes_of(row)) for row in rows]
    order = np.argsort([-len(ids) for ids in inputs], kind="stable")
    width = model.config.num_labels if classify else model.config.hidden_size
    results, done = np.empty((len(rows), width), np.float32), 0
    with progress(None, "Scoring visits" if classify else "Embedding visits", len(rows)) as bar:
        while done < len(rows):
            batch = order[done : done + max(1, NODES_A_BATCH // (1 + len(inputs[order[done]])))]
            padded = processor.pad([inputs[index] for index in batch])
            padded = {name: tensor.to(model.device) for name, tensor in padded.items()}
            output = model(**padded).logits if classify else model.hbert(**padded).pooler_output
            results[batch] = output.float().cpu().numpy()
            done += len(batch)
            bar.update(len(batch))
    return results
