"""How often a held-out simulated patient's planted cause is cited.

    python benchmarks/planted_causes.py RUN HOSPITAL

HOSPITAL is the simulator's folder, with its `truth/`; `gloc demo` leaves it in RUN/hospital.
"""

import sys
from pathlib import Path

import pyarrow.parquet as pq

from transformers_gloc.data import PreparedDataset
from transformers_gloc.evaluation.metrics.scores import ratio_interval
from transformers_gloc.inference.loading import load_pipeline


def main(run, hospital):
    ask, dataset = load_pipeline(run), PreparedDataset(run / "data")
    keys = ["subject_id", "prediction_time"]
    causes = pq.read_table(hospital / "truth" / "causes.parquet").to_pandas()
    counts = []
    for task in dataset.tasks:
        planted = causes[causes["task"] == task].merge(dataset.labels(task, "held_out").to_pandas(), on=keys)
        records = dict(dataset.records(planted["subject_id"]))
        cases = [
            {"record": records[row.subject_id], "prediction_time": row.prediction_time} for row in planted.itertuples()
        ]
        for row, case, answer in zip(planted.itertuples(), cases, ask(cases, task=task), strict=True):
            codes = case["record"]["code"].to_pylist()
            cited = {codes[index] for item in answer["evidence"] for index in item["events"]}
            counts.append((f"{task}, {row.cause}", bool(cited & set(row.codes)), row.subject_id))
    for name in [*sorted({name for name, *_ in counts}), "all"]:
        _, hits, subjects = zip(*(count for count in counts if name in (count[0], "all")), strict=True)
        print(
            f"{name}: {len(hits)} planted, cited {{:.3f}} ({{:.3f}}-{{:.3f}})".format(
                *ratio_interval(hits, [1] * len(hits), subjects)
            )
        )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
