"""Does GLoC-EHR gain from code hierarchies when leaf codes are rare or unseen?

Each simulated patient's diagnosis is replaced by a random leaf of the same ICD-10-CM category, with that leaf's real
title. Training patients draw from one half of each category's leaves. A second simulated hospital is then scored twice:
with leaves from the same half (`rare`), and from the other (`unseen`). With `--common`, no code is replaced.

A run stops after stage `warmup`, and the encoder is scored through its own heads.

    python benchmarks/hierarchy.py --out DIR [--common]
"""

import argparse
import shutil
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import simple_icd_10_cm
import torch
from sklearn.metrics import roc_auc_score

from transformers_gloc.data import PreparedDataset, icd, prepare
from transformers_gloc.data.simulator import simulate
from transformers_gloc.folders import require_ours
from transformers_gloc.models.ehr_positions import pad_positions
from transformers_gloc.models.ehr_records import Record
from transformers_gloc.training.recipe import load_recipe
from transformers_gloc.training.runner.run import run_recipe
from transformers_gloc.training.runner.workspace import Workspace
from transformers_gloc.training.stages.warmup import load_classifier

ARMS = {
    "without": ["encoder.hierarchy=false", "vocabulary.ancestors=false"],
    "graph": ["encoder.hierarchy=true", "vocabulary.ancestors=false"],
    "ancestors": ["encoder.hierarchy=false", "vocabulary.ancestors=true"],
    "graph and ancestors": ["encoder.hierarchy=true", "vocabulary.ancestors=true"],
}
HALVES = {"rare": 0, "unseen": 1}
MARKER = ".hierarchy-benchmark"


@cache
def leaves(category: str, half: int, seed: int) -> list[str]:
    """A category of one leaf has it in both halves."""
    found = [code for code in simple_icd_10_cm.get_descendants(category) if simple_icd_10_cm.is_leaf(code)]
    return np.random.default_rng(seed).permutation(found)[half::2].tolist() or found or [category]


def recode(events: pa.Table, variant: str, seed: int) -> pa.Table:
    """A patient keeps one leaf for each diagnosis."""
    if variant == "common":
        return events
    codes = events["code"].to_pylist()
    for row, code in enumerate(codes):
        if code.startswith("ICD10CM/"):
            choices = leaves(code.removeprefix("ICD10CM/")[:3], HALVES[variant], seed)
            random = np.random.default_rng([seed, events["subject_id"][row].as_py(), *code.encode()])
            codes[row] = f"ICD10CM/{choices[random.integers(len(choices))]}"
    return events.set_column(events.column_names.index("code"), "code", pa.array(codes))


def hospital(folder: Path, patients: int, seed: int, variant: str) -> PreparedDataset:
    simulate(folder / "source", patients, seed)
    dataset = prepare(folder / "source", folder / "data")
    described = {row["code"]: row for row in dataset.codes().to_pylist()}
    for file in dataset.event_files:
        events = recode(pq.read_table(file), variant, seed)
        pq.write_table(events, file, row_group_size=len(events))
        for code in sorted(set(events["code"].to_pylist()) - described.keys()):
            described[code] = {"code": code, "description": icd.title(code), "parent_codes": [], "type": "condition"}
    codes = pa.Table.from_pylist(list(described.values()), dataset.codes().schema)
    pq.write_table(codes, dataset.path / "metadata" / "codes.parquet")
    return dataset


@torch.inference_mode()
def aurocs(workspace: Workspace, test: PreparedDataset, records: dict[int, Record]) -> list[float]:
    """The encoder's AUROC for each task, on every patient of `test`."""
    model, processor, scores = load_classifier(workspace, "warmup"), workspace.processor, []
    positions = cache(lambda subject, time: processor.positions(processor.cut(records[subject], time).events))
    for index, task in enumerate(workspace.dataset.tasks):
        cases, log_odds = test.labels(task).to_pylist(), []
        for start in range(0, len(cases), 64):
            batch = [positions(case["subject_id"], case["prediction_time"]) for case in cases[start : start + 64]]
            log_odds += model(torch.full((len(batch),), index), **pad_positions(batch)).tolist()
        scores.append(roc_auc_score([case["boolean_value"] for case in cases], log_odds))
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--patients", type=int, default=1000, help="in each of the two hospitals")
    parser.add_argument("--seeds", type=int, default=3, help="each has its own patients, leaves and weights")
    parser.add_argument("--common", action="store_true", help="keep the simulator's own codes")
    arguments = parser.parse_args()
    require_ours(arguments.out, MARKER)
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / MARKER).touch()

    variants, results = ["common"] if arguments.common else list(HALVES), defaultdict(list)
    for seed in range(arguments.seeds):
        folder = arguments.out / f"{variants[0]}-{seed}"
        shutil.rmtree(folder, ignore_errors=True)
        train = hospital(folder / "train", arguments.patients, seed, variants[0])
        test = hospital(folder / "test", arguments.patients, 1000 + seed, "common")
        records = {v: {subject: Record.of(recode(t, v, seed)) for subject, t in test.records()} for v in variants}
        for arm, settings in ARMS.items():
            recipe = load_recipe("demo", [f"seed={seed}", *settings])
            workspace = run_recipe(train.path, folder / "run", recipe, until="warmup")
            for variant in variants:
                results[variant, arm].append(scores := aurocs(workspace, test, records[variant]))
                print(f"seed {seed}, {variant}, {arm}: {np.round(scores, 3)}", flush=True)

    print(f"| leaves | hierarchy | {' | '.join(train.tasks)} | mean | mean by seed |")
    for (variant, arm), scores in sorted(results.items(), key=lambda item: item[0][0]):
        by_seed = ", ".join(f"{value:.3f}" for value in np.mean(scores, axis=1))
        figures = " | ".join(f"{value:.3f}" for value in [*np.mean(scores, axis=0), np.mean(scores)])
        print(f"| {variant} | {arm} | {figures} | {by_seed} |")


if __name__ == "__main__":
    main()
