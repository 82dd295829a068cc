r"""Questions about two tests that training never asked about, beside the last value, a control and a zero-shot LLM.

    python benchmarks/unseen_questions.py MODEL SOURCE SCRATCH [--split tuning] [--zero-shot 60]

MODEL must answer such questions through its language model, and never have been asked about these tests:

    gloc run SOURCE --out MODEL --set forecasting.epochs=0 --set interface.use_pointer=true \
        --set 'questions={moments: 12000, never_about: [sodium, platelet]}'

The labels are the data's own threshold tasks, which share no code with the questions that the model trains on.
The control asks the same model, on the same cases, whether another test will be low.
"""

import argparse
from pathlib import Path

import numpy as np

from transformers_gloc.data import DataSettings, PreparedDataset, is_prepared, prepare
from transformers_gloc.data.settings import LAB_TASKS
from transformers_gloc.evaluation.metrics.scores import score_predictions
from transformers_gloc.evaluation.predictions import prediction_table
from transformers_gloc.inference.batching import ask_in_batches
from transformers_gloc.inference.loading import load_pipeline
from transformers_gloc.training.baselines.text import serialize
from transformers_gloc.training.baselines.zero_shot import ZeroShotReader
from transformers_gloc.training.settings import ZeroShot

CONTROL = "Will this patient's potassium be low in the next 24 hours?"
BACKBONE = "HuggingFaceTB/SmolLM2-135M-Instruct"


def show(task, system, points, scores):
    ranks = np.unique(scores, return_inverse=True)[1] / len(scores)
    rows = score_predictions({system: {task: prediction_table(points, ranks)}})
    auroc = next(row for row in rows if (row["task"], row["metric"]) == (task, "auroc"))
    cases = f"{len(points)} cases, {sum(point.label for point in points)} Yes"
    print("{task} {system}: AUROC {value:.3f} ({low:.3f}-{high:.3f}),".format(**auroc), cases, flush=True)


def measure(ask, dataset, task, split, reader, cases_a_class):
    labels, question = dataset.labels(task, split), dataset.tasks[task].question
    for system, text, mode in (
        ("control", CONTROL, "direct"),
        ("direct", question, "direct"),
        ("reasoning", question, "reasoning"),
    ):
        batches = [
            [a for a in batch if a.query] for batch in ask_in_batches(ask, dataset, labels, system, question=text)
        ]
        log_odds = [value for batch in batches for value in ask.log_odds([a.query for a in batch], mode)]
        points = [asked.point for batch in batches for asked in batch]
        show(task, system, points, log_odds)

    queries = [asked.query for batch in batches for asked in batch]
    last = np.array([last_value(query) for query in queries])
    show(task, "last value", points, -np.nan_to_num(last, nan=np.nanmedian(last)))
    if reader:
        is_yes, random = np.array([point.label for point in points]), np.random.default_rng(0)
        sample = np.concatenate(
            [random.permutation(np.flatnonzero(side))[:cases_a_class] for side in (is_yes, ~is_yes)]
        )
        texts = [serialize(queries[index].snapshot.events, ask.processor.vocabulary) for index in sample]
        scores = [reader.log_odds(texts[start : start + 4], [question])[0] for start in range(0, len(texts), 4)]
        show(task, "zero-shot", [points[index] for index in sample], np.concatenate(scores))


def last_value(query):
    positions = query.positions
    return query.snapshot.events.value[positions.stops[positions.asked] - 1] if positions.direction else np.nan


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "source", "scratch"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--split", default="held_out")
    parser.add_argument("--zero-shot", type=int, default=60, help="Cases of each outcome for the LLM; 0 leaves it out.")
    options = parser.parse_args()
    if not is_prepared(options.scratch):
        prepare(options.source, options.scratch, DataSettings(lab_tasks=list(LAB_TASKS)))
    ask, dataset = load_pipeline(options.model), PreparedDataset(options.scratch)
    reader = ZeroShotReader(ZeroShot(model=BACKBONE), chain_of_thought=False) if options.zero_shot else None
    for task in LAB_TASKS:
        measure(ask, dataset, task, options.split, reader, options.zero_shot)


if __name__ == "__main__":
    main()
