"""A finished run's evidence, checked by deleting events and asking again, and its time beside release 0.1.0's.

    python benchmarks/evidence.py RUN [--task NAME | --forecasts] [--cases 500] [--show 20] [--released MODEL]

Every finding of each held-out case is deleted from the record in turn, and the pipeline is asked for the rest. The
numbers in a bullet are compared with the record's rows, and its rank with the training cases of the task.

`--released` is a checkpoint that release 0.1.0 trained on the same source. It carries that release's code, which is
timed against the installed code on the same weights and cases. The two take turns, and each reports its CPU time.
"""

import argparse
import pickle
import re
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import numpy as np
from scipy.special import logit

from transformers_gloc.data import PreparedDataset
from transformers_gloc.inference.loading import load_pipeline
from transformers_gloc.models import RecordError

MIN_EFFECT, TOLERANCE, STRONGEST = 0.05, 0.02, 5
TIMED_ALONE, TIMED_BATCH, ROUNDS = 32, 128, 5
HOURS = {"minute": 1 / 60, "hour": 1, "day": 24, "month": 24 * 30.44, "year": 24 * 365.25}
SPAN = r"(\d+) (minute|hour|day|month|year)s?"
#: Answers each line of its input with the milliseconds of an explained answer, alone and in a batch.
TIMER = f"""
import pickle, sys, time
from transformers import pipeline
if sys.argv[3] == "installed":
    from transformers_gloc.inference.loading import load_pipeline
    ask = load_pipeline(sys.argv[1])
else:
    sys.modules["transformers_gloc"] = None
    ask = pipeline("ehr-question-answering", model=sys.argv[1], trust_remote_code=True)
cases = pickle.load(open(sys.argv[2], "rb"))
for _ in sys.stdin:
    start = time.process_time()
    alone = [ask(case) for case in cases[:{TIMED_ALONE}]]
    middle = time.process_time()
    ask(cases)
    print(1e3 * (middle - start) / len(alone), 1e3 * (time.process_time() - middle) / len(cases), flush=True)
"""


def sample_cases(dataset, task, split, count):
    labels = dataset.labels(task, split)
    points = labels.take(np.random.default_rng(0).permutation(len(labels))[:count]).to_pylist()
    records = dict(dataset.records(point["subject_id"] for point in points))
    return [{"record": records[p["subject_id"]], "prediction_time": p["prediction_time"], "task": task} for p in points]


def as_forecasts(ask, cases):
    """Each case with a question, in its task's place, about a random test's 15th or 85th percentile within 12 hours."""
    random, targets = np.random.default_rng(0), ask.processor.forecasts
    tests = [target for target in targets.targets if target.kind == "test" and target.num_horizons >= 4]
    for case in cases:
        while True:
            test, (side, place) = tests[random.integers(len(tests))], [("below", 42), ("above", 85)][random.integers(2)]
            question = {"event": test.code, side: f"{targets.quantiles(test.concepts[0])[place]:.4g}", "within": "12h"}
            with suppress(RecordError):
                ask.processor.find_task(**question)
                break
        yield {"record": case["record"], "prediction_time": case["prediction_time"], **question}


def cohort_values(cases):
    """For each code and unit, the latest number of each case that has one."""
    cohort = defaultdict(list)
    for case in cases:
        rows = case["record"].select(["time", "code", "unit", "numeric_value"]).to_pylist()
        known = [row for row in rows if row["time"] is None or row["time"] <= case["prediction_time"]]
        for key, value in {
            (r["code"], r["unit"]): r["numeric_value"] for r in known if r["numeric_value"] is not None
        }.items():
            cohort[key].append(value)
    return {key: np.array(values) for key, values in cohort.items()}


def has_true_numbers(item, rows, now):
    """Whether each number of a bullet is that of its events. `rows` are those, by time."""
    if rows[-1]["code"] == "MEDS_BIRTH":
        return (
            item["value"] == int((now - rows[0]["time"]) / timedelta(days=365.25))
            and f" {item['value']}" in item["text"]
        )
    rows = (
        [row for row in rows if row["code"] == rows[-1]["code"] and row["unit"] == rows[-1]["unit"]]
        if len(rows) > 1
        else rows
    )
    values = np.array([row["numeric_value"] for row in rows], float)
    ago = np.array([(now - (row["time"] or now)) / timedelta(hours=1) for row in rows])
    text, latest = item["text"], values[ago == ago.min()]
    checks = [item["value"] is None or np.isclose(item["value"], latest, rtol=1e-5).any()]
    name = item["finding"].removesuffix(", recorded earlier").rpartition(", ")[0]
    number, is_single_stay = r"[<>]?=?(-?[\d.]*\d)", "recorded earlier" not in item["finding"]
    claims = {rf"^{re.escape(name)} {number}": latest}
    if is_single_stay:
        claims[rf"(?:up|down) from {number}"] = values[ago == ago.max()]
        claims |= {f"lowest value: {number}": values.min(), f"highest value: {number}": values.max()}
        claims[r"(\d+) times"] = len(item["events"])
    for pattern, truth in claims.items():
        checks += [np.isclose(float(said), truth, rtol=1e-3).any() for said in re.findall(pattern, text)]
    for word, said in re.findall(rf"(up|down) from {number}", text):
        checks.append((item["value"] > float(said)) == (word == "up"))
    for pattern, truth in ((f"{SPAN} ago", ago), (f"over {SPAN}", ago - ago.min())):
        checks += [(abs(int(n) - truth / HOURS[unit]) <= 0.51).any() for n, unit in re.findall(pattern, text)]
    return all(checks)


def check(ask, cases, answers, cohort):
    counts, errors, overstated = Counter(), [0.0], []
    for case, answer in zip(cases, answers, strict=True):
        record, now, query = case["record"], case["prediction_time"], ask.preprocess(case)
        rows_of = {name: query.positions.record_rows(places) for name, places in query.findings.items()}
        # A record with nothing else gets no answer.
        rows_of = {name: rows for name, rows in rows_of.items() if len(rows) < len(query.snapshot.events)}
        rests = [case | {"record": record.filter(~np.isin(np.arange(len(record)), rows))} for rows in rows_of.values()]
        whole, *without = (logit(again["probability"]) for again in ask([case, *rests], explain=False))
        effects = {name: whole - value for name, value in zip(rows_of, without, strict=True)}
        cited = [item["finding"] for item in answer["evidence"]]
        counts["two probabilities"] += abs(logit(answer["probability"]) - whole) > 1e-3
        counts["repeats"] += len(cited) - min(len(set(cited)), len({item["text"] for item in answer["evidence"]}))
        counts["cases with no bullet"] += not cited
        own = [row["code"] for row in record.to_pylist() if row["time"] and row["time"] <= now]
        if case.get("event") in own:
            counts["tested"] += 1
            rows = [row for item in answer["evidence"] for row in item["events"]]
            counts["test cited"] += case["event"] in record["code"].take(np.array(rows, int)).to_pylist()
        strongest = [
            name
            for name in sorted(effects, key=lambda n: -abs(effects[n]))[:STRONGEST]
            if abs(effects[name]) > MIN_EFFECT
        ]
        counts["strongest"] += sum(abs(effects[name]) for name in strongest)
        counts["held"] += sum(abs(effects[name]) for name in strongest if name in cited)
        sign = 1 if answer["answer"] == "No" else -1
        against = max(effects, key=lambda name: sign * effects[name], default=None)
        if against and sign * effects[against] > MIN_EFFECT:
            counts["against"] += 1
            counts["against cited"] += against in cited
        for item in answer["evidence"]:
            counts["bullets"] += 1
            rows = record.take(item["events"]).to_pylist()
            if item["events"] != rows_of.get(item["finding"], item["events"]) or any(
                (r["time"] or now) > now for r in rows
            ):
                counts["unsupported"] += 1
                continue
            effect = effects.get(item["finding"], item["effect"])
            errors.append(abs(whole - logit(item["probability_without"]) - effect))
            counts["wrong directions"] += (effect > 0) != (item["effect"] > 0)
            counts["idle"] += abs(effect) < MIN_EFFECT
            counts["wrong numbers"] += not has_true_numbers(item, rows, now)
            others = cohort.get((rows[-1]["code"], rows[-1]["unit"]), [])
            if len(others) >= 100 and "matters" not in item["text"]:
                for word, share in re.findall(r"(higher|lower) than in (\d+)%", item["text"]):
                    overstated.append(
                        int(share)
                        - 100 * np.mean(others < item["value"] if word == "higher" else others > item["value"])
                    )
        sides = {1: "It is raised", -1: "It is lowered"}
        signs = {np.sign(item["effect"]) for item in answer["evidence"] if abs(item["effect"]) >= MIN_EFFECT}
        agrees = all((words in answer["reasoning"]) == (side in signs) for side, words in sides.items())
        counts["reasonings that disagree"] += not (agrees and answer["reasoning"].endswith(f"{answer['answer']}."))
    bullets = max(counts["bullets"], 1)
    print(f"{len(cases)} cases, {counts['bullets']} bullets, {counts['cases with no bullet']} cases with none")
    faults = (
        "unsupported",
        "wrong directions",
        "repeats",
        "wrong numbers",
        "two probabilities",
        "reasonings that disagree",
    )
    print(", ".join(f"{name} {counts[name]}" for name in faults))
    too_far = sum(error > TOLERANCE for error in errors)
    print(f"largest error of an effect: {max(errors):.1e} log-odds; over {TOLERANCE}: {too_far}")
    print(
        f"share held of the {STRONGEST} strongest findings' effect: {counts['held'] / (counts['strongest'] or 1):.1%}"
    )
    print(f"bullets under {MIN_EFFECT} log-odds: {counts['idle'] / bullets:.1%}")
    print(f"the main finding against the answer is cited in {counts['against cited']} of {counts['against']} cases")
    if counts["tested"]:
        print(f"the asked test is cited in {counts['test cited']} of the {counts['tested']} cases that have it")
    too_high = sum(points > 5 for points in overstated)
    print(f"ranks over 5 points above those among the task's training cases: {too_high} of {len(overstated)}")


def compare_times(model, cases):
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder) / "cases.pickle").write_bytes(pickle.dumps(cases))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        sides = {
            s: subprocess.Popen([sys.executable, "-c", TIMER, model, file, s], **pipes)
            for s in ("installed", "released")
        }
        times = defaultdict(list)
        for side, timer in list(sides.items()) * ROUNDS:
            print(file=timer.stdin, flush=True)
            times[side].append([float(value) for value in timer.stdout.readline().split()])
        for timer in sides.values():
            timer.communicate()
    ours, theirs = (np.min(times[side], axis=0) for side in sides)
    for how, own, other in zip(("alone", f"in a list of {len(cases)}"), ours, theirs, strict=True):
        print(f"an explained answer, {how}: {own:.1f} ms against {other:.1f} ms, {own / other:.2f} times as long")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--task", help="by default the first")
    parser.add_argument("--forecasts", action="store_true", help="ask about tests, at the times of the task")
    parser.add_argument("--cases", type=int, default=500)
    parser.add_argument("--show", type=int, default=20)
    parser.add_argument("--released", type=Path)
    args = parser.parse_args()
    ask, dataset = load_pipeline(args.run), PreparedDataset(args.run / "data")
    task = args.task or next(iter(ask.processor.tasks))
    cases = sample_cases(dataset, task, "held_out", args.cases)
    cases = list(as_forecasts(ask, cases)) if args.forecasts else cases
    answers = ask(cases)
    for answer in answers[: args.show]:
        print(
            answer["question"],
            answer["reasoning"],
            *(f"  {item['effect']:+.2f} {item['text']}" for item in answer["evidence"]),
            "",
            sep="\n",
        )
    check(ask, cases, answers, cohort_values(sample_cases(dataset, task, "train", 1000)))
    if args.released:
        compare_times(args.released, sample_cases(dataset, task, "held_out", TIMED_BATCH))


if __name__ == "__main__":
    main()
