"""A model trained on one simulated hospital, at another with a different case mix and other codes.

    python benchmarks/transfer.py RUN SCRATCH

RUN is a run on the simulator, such as that of `gloc demo`. Prints the direct macro AUROC at the other hospital as it
is, with a third of its codes renumbered, and with those codes' descriptions reworded too.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from transformers_gloc.data import prepare
from transformers_gloc.data.simulator import simulate
from transformers_gloc.errors import InputError
from transformers_gloc.evaluation.evaluate import predict_held_out
from transformers_gloc.evaluation.metrics.scores import score_predictions
from transformers_gloc.inference.adaptation import adapt
from transformers_gloc.inference.loading import load_pipeline

PATIENTS = 8000


def other_hospital(folder):
    """Another seed, and an older, more often readmitted population: most young patients with one stay are left out."""
    simulate(folder, PATIENTS, seed=1)
    people, visits = (pd.read_csv(folder / f"{name}.csv") for name in ("person", "visit_occurrence"))
    first = pd.to_datetime(visits.groupby("person_id")["visit_start_date"].min()).dt.year
    age = people["person_id"].map(first) - people["year_of_birth"]
    stays = people["person_id"].map(visits["person_id"].value_counts())
    chance = np.where((age >= age.median()) | (stays > 1), 1, 0.15)
    kept = np.random.default_rng(0).random(len(people)) < chance
    print(f"mean age {age.mean():.1f} -> {age[kept].mean():.1f}, stays {stays.mean():.2f} -> {stays[kept].mean():.2f}")
    for file in folder.glob("*.csv"):
        table = pd.read_csv(file, dtype=str, keep_default_na=False)
        if "person_id" in table:
            table[table["person_id"].astype(int).isin(people["person_id"][kept])].to_csv(file, index=False)


def recode(source, folder, reword):
    shutil.copytree(source, folder)
    concepts = pd.read_csv(folder / "concept.csv", dtype=str, keep_default_na=False)
    clinical = concepts.index[concepts["domain_id"].isin(["Condition", "Drug", "Measurement"])]
    chosen = np.random.default_rng(0).permutation(clinical)[: len(clinical) // 3]
    concepts.loc[chosen, "vocabulary_id"] = "LOCAL"
    concepts.loc[chosen, "concept_code"] = [str(1000 + number) for number in range(len(chosen))]
    if reword:
        kinds = {"Condition": "Diagnosis of {}", "Drug": "{} given", "Measurement": "Result of {}"}
        rows = concepts.loc[chosen, ["domain_id", "concept_name"]].itertuples(index=False)
        concepts.loc[chosen, "concept_name"] = [kinds[domain].format(name.lower()) for domain, name in rows]
    concepts.to_csv(folder / "concept.csv", index=False)


def main(run, scratch):
    other_hospital(scratch / "unchanged")
    recode(scratch / "unchanged", scratch / "renumbered", reword=False)
    recode(scratch / "unchanged", scratch / "reworded", reword=True)
    predictions = {}
    for name in ("unchanged", "renumbered", "reworded"):
        ask, dataset = load_pipeline(run), prepare(scratch / name, scratch / f"{name}-data")
        try:
            print(f"{name}: {adapt(ask, dataset).summary()}")
        except InputError as error:
            print(f"{name}: {error}")
            continue
        for task in dataset.tasks:
            predict_held_out(ask, dataset, task, {"direct": name}, predictions)
    for row in score_predictions(predictions):
        if (row["task"], row["metric"]) == ("macro", "auroc"):
            print(f"{row['system']}: macro AUROC {row['value']:.3f} ({row['low']:.3f}-{row['high']:.3f})")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
