"""Mortality through the first two days of PhysioNet 2012's held-out stays, and the time of many forecasts at once.

python -m benchmarks.any_time RUN
"""

import sys
import time
from datetime import timedelta
from itertools import product

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.forecasts import calibration_error
from transformers_gloc.data import PreparedDataset
from transformers_gloc.inference.loading import load_pipeline

HOURS, TIMED_RECORDS = (6, 12, 24, 48), 20
LIMITS = {"Na": (130, 150), "K": (3.2, 5.5), "HR": (55, 120), "Temp": (35.5, 38.5), "Glucose": (70, 220)}
LIMITS |= {"HCT": (24, 38), "Platelets": (80, 400), "Mg": (1.5, 2.6), "WBC": (4, 20), "HCO3": (18, 30)}


def main(run: str) -> None:
    ask, dataset = load_pipeline(run), PreparedDataset(f"{run}/data")
    labels = dataset.labels("mortality", "held_out").to_pandas().set_index("subject_id").boolean_value
    starts = dataset.stays("held_out").to_pandas().set_index("subject_id").start
    tables = dict(dataset.records(labels.index))
    records = {subject: ask.processor.timeline(table) for subject, table in tables.items()}
    for hours in HOURS:
        times = (starts[labels.index] + timedelta(hours=hours)).items()
        cases = [{"record": records[subject], "prediction_time": time} for subject, time in times]
        answers = ask(cases, task="mortality", explain=False)
        risks, flags = (np.array([answer[key] for answer in answers]) for key in ("probability", "calibrated"))
        error = calibration_error(risks, labels.to_numpy())
        scores = f"AUROC {roc_auc_score(labels, risks):.4f}, calibration error {error:.4f}"
        print(f"{hours} hours, {len(cases):,} stays: {scores}, {flags.mean():.1%} marked calibrated")

    questions = [
        {"event": f"PHYSIONET//{code}", ("below", "above")[side]: limits[side], "within": within}
        for (code, limits), side, within in product(LIMITS.items(), (0, 1), ("2h", "4h", "6h", "12h", "24h"))
    ]
    for explain in (False, True):
        seconds = np.full(2, np.inf)
        for _, (index, asked) in product(range(3), enumerate((questions[0], questions))):
            start = time.process_time()
            for subject in labels.index[:TIMED_RECORDS]:
                ask(
                    asked,
                    record=tables[subject],
                    prediction_time=starts[subject] + timedelta(hours=24),
                    explain=explain,
                )
            seconds[index] = min(seconds[index], time.process_time() - start)
        one, many = 1000 * seconds / TIMED_RECORDS
        print(f"explain={explain}: one {one:.1f} ms, {len(questions)} at once {many:.1f} ms, {many / one:.1f} times")


if __name__ == "__main__":
    main(sys.argv[1])
