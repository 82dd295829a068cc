"""A model trained on one simulated hospital, at another with a different case mix and other codes.

    python benchmarks/transfer.py RUN SCRATCH [PATIENTS]

RUN is a run on the simulator, such as that of `gloc demo`, or the folder of its stage `direct`. Prints the direct macro
AUROC at the other hospital as it is, and with a third of its codes changed:

    renumbered   other codes, with the same descriptions
    reworded     those descriptions in a sentence too, such as "Result of serum lactate"
    synonyms     the model-labelled synonyms, brand names and abbreviations of rewordings.tsv instead
    reviewed     those, with each match that `gloc match` suggests accepted if it is right, and rejected if not
"""

import shutil
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

from transformers_gloc.data import prepare
from transformers_gloc.data.simulator import simulate
from transformers_gloc.errors import InputError
from transformers_gloc.evaluation.evaluate import predict_held_out
from transformers_gloc.evaluation.metrics.scores import score_predictions
from transformers_gloc.inference.adaptation import adapt, find_matches, source_codes
from transformers_gloc.inference.loading import load_pipeline
from transformers_gloc.inference.sharing import resumable
from transformers_gloc.training.trainers.precision import has_bf16

PATIENTS = 8000
SENTENCES = {"Condition": "Diagnosis of {}", "Drug": "{} given", "Measurement": "Result of {}"}


def other_hospital(folder, patients):
    """Another seed, and an older, more often readmitted population: most young patients with one stay are left out."""
    simulate(folder, patients, seed=1)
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
    """Gives each new code's original description."""
    shutil.copytree(source, folder)
    concepts = pd.read_csv(folder / "concept.csv", dtype=str, keep_default_na=False)
    clinical = concepts.index[concepts["domain_id"].isin(["Condition", "Drug", "Measurement"])]
    chosen = np.random.default_rng(0).permutation(clinical)[: len(clinical) // 3]
    concepts.loc[chosen, "vocabulary_id"] = "LOCAL"
    concepts.loc[chosen, "concept_code"] = [str(1000 + number) for number in range(len(chosen))]
    rows = list(concepts.loc[chosen, ["domain_id", "concept_name"]].itertuples(index=False))
    concepts.loc[chosen, "concept_name"] = [reword(*row) for row in rows]
    concepts.to_csv(folder / "concept.csv", index=False)
    return {f"LOCAL/{1000 + number}": name for number, (_, name) in enumerate(rows)}


def judge(run, dataset, originals, review):
    """Print how many matches are right, and write the file that a reviewer of the suggestions would pass back."""
    ask = load_pipeline(run)
    names = {concept.code: concept.name for concept in reversed(ask.processor.vocabulary.concepts)}
    matches = [match for match in find_matches(ask, dataset, source_codes(dataset)) if match.code in originals]
    is_right = [bool(match.known) and originals[match.code].startswith(names[match.known]) for match in matches]
    counts = Counter(
        (match.status, "right" if right else "wrong") for match, right in zip(matches, is_right, strict=True)
    )
    print("  matches:", ", ".join(f"{count} {' '.join(kind)}" for kind, count in sorted(counts.items())))
    rows = [(match.code, "yes" if right else "no", match.known) for match, right in zip(matches, is_right, strict=True)]
    pd.DataFrame(rows, columns=["code", "use", "match"]).to_csv(review, index=False)


def main(run, scratch, patients=PATIENTS):
    other_hospital(scratch / "unchanged", patients)
    synonyms = pd.read_csv(Path(__file__).with_name("rewordings.tsv"), sep="\t").to_numpy().tolist()
    rewordings = {
        "renumbered": lambda _, name: name,
        "reworded": lambda domain, name: SENTENCES[domain].format(name.lower()),
        "synonyms": lambda _, name: max(
            (pair for pair in synonyms if name.startswith(pair[0])), key=lambda pair: len(pair[0])
        )[1],
    }
    predictions, review = {}, scratch / "review.csv"
    for name in ("unchanged", *rewordings, "reviewed"):
        originals = recode(scratch / "unchanged", scratch / name, rewordings[name]) if name in rewordings else None
        if name != "reviewed":
            dataset = prepare(scratch / name, scratch / f"{name}-data")
        ask = load_pipeline(run)
        try:
            print(f"{name}: {adapt(ask, dataset, review if name == 'reviewed' else None).summary()}")
        except InputError as error:
            print(f"{name}: {error}")
        else:
            with resumable(scratch / "answers", bf16=ask.processor.open_questions and has_bf16()):
                for task in sorted(dataset.tasks.keys() & ask.processor.tasks.keys()):
                    predict_held_out(ask, dataset, task, {"direct": name}, predictions)
        if originals:
            judge(run, dataset, originals, review)
    for row in score_predictions(predictions):
        if (row["task"], row["metric"]) == ("macro", "auroc"):
            print(f"{row['system']}: macro AUROC {row['value']:.3f} ({row['low']:.3f}-{row['high']:.3f})")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]), *map(int, sys.argv[3:]))
