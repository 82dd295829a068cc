"""Evidence on PhysioNet 2012: every cited finding checked against the downloaded files.

    python benchmarks/grounding.py RUN SOURCE

The check shares no code with the package. It reads the challenge's files itself, finds each cited event in them, and
judges a bullet's level from the ranks of the training patients' values.
"""

import bisect
import sys
import tarfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from transformers import pipeline

CASES = 1000
#: The ranks that each word claims. The package fits its edges on a sample, so a little slack is allowed.
BANDS = {"very low": (0, 0.05), "low": (0.05, 0.2), "typical": (0.2, 0.8), "high": (0.8, 0.95), "very high": (0.95, 1)}
SLACK = 0.02
STATIC = {"MEDS_BIRTH": "Age", "GENDER": "Gender"}


def read_source(folder):
    """For each stay and parameter, its (minute, value) rows in order."""
    stays = {}
    for archive in sorted(folder.glob("set-*.tar.gz")):
        with tarfile.open(archive) as members:
            for member in filter(tarfile.TarInfo.isfile, members):
                rows = stays[int(Path(member.name).stem)] = defaultdict(list)
                for line in members.extractfile(member).read().decode().splitlines()[1:]:
                    clock, parameter, value = line.split(",")
                    if float(value) != -1:
                        rows[parameter].append((int(clock[:2]) * 60 + int(clock[3:]), float(value)))
    return stays


def fault(item, record, rows, cohort, names):
    """Why a bullet is not supported by the stay's source `rows`, or None."""
    events = [record[index] for index in item["events"]]
    if len({event["code"] for event in events}) != 1:
        return "no events, or those of several codes"
    code = events[0]["code"]
    kind, *rest = code.split("//")
    parameter = STATIC.get(kind) or rest[0]
    name, _, qualifier = item["finding"].partition(", ")
    if not rows[parameter] or not (item["finding"].startswith(names[code]) or name == parameter == "Age"):
        return "not a parameter of this stay"
    if kind == "GENDER":
        return None if rest == ["FM"[int(rows[parameter][0][1])]] else "wrong sex"
    if parameter == "ICUType":
        return None if float(rest[1]) == rows[parameter][0][1] else "wrong unit"
    values = [value for _, value in sorted(rows[parameter])]
    cited = [event["numeric_value"] for event in events if event["numeric_value"] is not None]
    if not all(np.isclose(value, values, rtol=1e-6).any() for value in cited):
        return "a cited value is not in the file"
    if qualifier in ("rising", "falling"):
        return None if (values[-1] - values[0]) * (1 if qualifier == "rising" else -1) > 0 else "wrong trend"
    if qualifier.endswith(" for the cohort"):
        low, high = BANDS[qualifier.removesuffix(" for the cohort")]
        sample = cohort[parameter]
        below, up_to = (side(sample, values[-1]) / len(sample) for side in (bisect.bisect_left, bisect.bisect_right))
        return None if up_to >= low - SLACK and below <= high + SLACK else "wrong level"
    return None if item["finding"] == names[code] else "an unknown qualifier"


def main(run, source):
    stays, data = read_source(source), run / "data"
    cohort = defaultdict(list)
    for row in pq.read_table(data / "metadata" / "subject_splits.parquet").to_pylist():
        for parameter, rows in stays[row["subject_id"]].items() if row["split"] == "train" else ():
            cohort[parameter] += [value for _, value in rows]
    cohort = {parameter: sorted(values) for parameter, values in cohort.items()}
    names = {row["code"]: row["description"] for row in pq.read_table(data / "metadata" / "codes.parquet").to_pylist()}
    points = pq.read_table(run / "predictions" / "reasoning" / "mortality.parquet").slice(0, CASES).to_pylist()
    events = pq.read_table(
        data / "data" / "held_out", filters=[("subject_id", "in", [p["subject_id"] for p in points])]
    )
    subjects = events["subject_id"].to_numpy()
    cases = [
        {"record": events.filter(subjects == p["subject_id"]), "prediction_time": p["prediction_time"]} for p in points
    ]

    ask = pipeline("ehr-question-answering", model=str(run / "model"), trust_remote_code=True)
    answers = ask(cases, task="mortality")
    faults = defaultdict(int)
    for point, case, answer in zip(points, cases, answers, strict=True):
        record = case["record"].to_pylist()
        for item in answer["evidence"]:
            faults[fault(item, record, stays[point["subject_id"]], cohort, names)] += 1
    bullets, supported = sum(faults.values()), faults.pop(None)
    print(f"{len(cases)} cases, {bullets} bullets, {bullets - supported} unsupported {dict(faults)}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
