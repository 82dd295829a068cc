"""From a data frame to a cited answer: `python examples/from_data_frame.py OUT [RECIPE]`."""

import sys

import numpy as np
import pandas as pd

import transformers_gloc as gloc

out, recipe = sys.argv[1], sys.argv[2] if len(sys.argv) > 2 else "demo"

# One row a patient, as `pd.read_csv` would give it. These are made up: lactate and age raise the risk of death.
random, count = np.random.default_rng(0), 1500
patients = pd.DataFrame({"id": range(count), "age": random.integers(30, 90, count)})
patients["lactate"] = random.lognormal(0.5, 0.5, count).round(1)
patients["sodium"] = random.normal(139, 4, count).round()
patients["died"] = random.logistic(size=count) < patients["lactate"] + patients["age"] / 20 - 6.5

run = gloc.train(patients, out, recipe, id_column="id", target="died")
print(run.metrics.query("metric == 'auroc' and task == 'died'"))

# Ask about new patients: many at once, or one with the evidence.
new = pd.DataFrame({"age": [45, 84], "lactate": [1.1, 5.2], "sodium": [140, 133]})
print(risks := run.predict(new, task="died"))
ask = run.pipeline()
answer = ask(record=run.record(new.iloc[1]), task="died")
print(answer["answer"], f"{answer['probability']:.0%}", *(item["text"] for item in answer["evidence"]), sep="\n")
