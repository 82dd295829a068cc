"""Whether a run's language model cites the record, from its checkpoints after SFT and GRPO, with no calibration.

    python benchmarks/pretrained.py RUN TASK [OTHER_RUN]

Free chains are sampled as in the paper, on 200 held-out cases. The direct AUROC is on all of them, and is compared
with that of OTHER_RUN. For a large backbone, this takes a fraction of the time of stage `evaluation`.
"""

import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch

from transformers_gloc.data import PreparedDataset
from transformers_gloc.evaluation.evaluate import predict_held_out
from transformers_gloc.evaluation.evidence.mentions import MentionChecker
from transformers_gloc.evaluation.evidence.support import count_evidence
from transformers_gloc.evaluation.metrics.scores import ratio_interval, score_predictions
from transformers_gloc.evaluation.predictions import read_predictions
from transformers_gloc.inference.batching import ask_in_batches
from transformers_gloc.inference.loading import load_pipeline
from transformers_gloc.process_state import tune_memory
from transformers_gloc.training.trainers.precision import flushing_denormals, has_bf16

CASES, MAX_TOKENS, RESAMPLES = 200, 144, 1000
FIGURES = ("unsupported_share", "distinct_findings", "own_minus_other_support")


def show(name, value, low, high):
    figures = ("undefined" if figure is None else f"{figure:.3f}" for figure in (value, low, high))
    print("{}: {} ({} to {})".format(name, *figures), flush=True)


def precision(ask):
    return torch.autocast(ask.model.device.type, torch.bfloat16, enabled=has_bf16())


def measure_chains(name, ask, dataset, task, closed=False):
    labels = dataset.labels(task, "held_out")
    sample = labels.take(np.sort(np.random.default_rng(0).permutation(len(labels))[:CASES]))
    points, replies = [], []
    for batch in ask_in_batches(ask, dataset, sample, name, task=task):
        points += [asked.point for asked in batch if asked.query]
        with precision(ask), ask.model.base_model.without_routes("local") if closed else nullcontext():
            replies += ask.answerer.after_chain([asked.query for asked in batch if asked.query], False, 0, MAX_TOKENS)
    counts, subjects = count_evidence(points, replies, MentionChecker([])), [point.subject_id for point in points]
    for figure in FIGURES:
        show(f"{name}, {figure}", *ratio_interval(*zip(*(c[figure] for c in counts), strict=True), subjects, RESAMPLES))


def main(run, task, other=None):
    dataset, stages = PreparedDataset(Path(run) / "data"), Path(run) / "stages"
    measure_chains("after SFT", load_pipeline(stages / "sft"), dataset, task)
    measure_chains("after GRPO", ask := load_pipeline(stages / "grpo"), dataset, task)
    measure_chains("local route off", ask, dataset, task, closed=True)
    predictions = {"other": {task: read_predictions(Path(other) / "predictions")["direct"][task]}} if other else {}
    with precision(ask):
        predict_held_out(ask, dataset, task, {"direct": "direct"}, predictions)
    for row in score_predictions(predictions, RESAMPLES):
        if row["task"] == task and row["metric"] in ("auroc", "auprc"):
            show(f"{row['system']}, {row['metric']}", row["value"], row["low"], row["high"])


if __name__ == "__main__":
    tune_memory()
    with flushing_denormals():
        main(*sys.argv[1:])
