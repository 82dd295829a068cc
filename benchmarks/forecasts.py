"""Forecasts beside a LightGBM that is fitted for each question, and beside the test's last value.

    python -m benchmarks.forecasts RUN SCRATCH [--kind tests | codes] [--split tuning]

RUN has passed its stage `forecasting`. The questions are drawn by a seeded rule from the training patients. Labels are
made here from the dataset's events, apart from the package's own. A case is a whole hour of a stay with the whole
horizon still recorded. For a test, it was measured within the horizon, and its last value had not crossed the limit.
LightGBM reads the forecaster's own features, stops early on the tuning split, and is kept in SCRATCH for the next call.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from transformers_gloc.evaluation.metrics.scores import CALIBRATION_BINS
from transformers_gloc.models.ehr_events import Events, Timeline
from transformers_gloc.models.forecast_inputs import NUM_FEATURES, make_forecast_inputs
from transformers_gloc.models.forecast_questions import ForecastResolver
from transformers_gloc.models.forecast_targets import ForecastTargets
from transformers_gloc.models.forecasting import forecast_log_odds
from transformers_gloc.models.question_parsing import Question
from transformers_gloc.training.recipe import load_recipe
from transformers_gloc.training.runner.workspace import Workspace
from transformers_gloc.training.stages.forecasting import load_forecaster

QUESTIONS = {"tests": 30, "codes": 20}
HORIZONS, PERCENTILES = (6, 12, 24), (5, 10, 20)
CASES = {"train": 60_000, "tuning": 12_000, "held_out": 30_000}
CASES_A_STAY = 15
#: A question is drawn again unless this many training patients have a Yes.
MIN_PATIENTS = 100
#: Of the other concepts, LightGBM gets the last, first, least, greatest and three means, the spread, recency and count.
SHARED_FEATURES = [0, 2, 3, 4, 7, 8, 9, 10, 12, 17]
PARAMETERS = {"objective": "binary", "learning_rate": 0.04, "num_leaves": 15, "min_data_in_leaf": 100, "max_bin": 63}
PARAMETERS |= {"feature_fraction": 0.25, "bagging_fraction": 0.8, "bagging_freq": 1, "lambda_l2": 10, "verbosity": -1}
HOUR = pd.Timedelta(hours=1)


@dataclass
class Split:
    """`cases` has `subject_id`, `time` and the `left` hours of recording. `features` has a row a concept."""

    cases: pd.DataFrame
    events: pd.DataFrame
    records: list[Events]
    features: np.ndarray


def read_split(workspace: Workspace, targets: ForecastTargets, split: str, concepts: np.ndarray) -> Split:
    dataset, random = workspace.dataset, np.random.default_rng(0)
    columns = ["subject_id", "time", "code", "numeric_value"]
    events = pd.concat(pd.read_parquet(file, columns=columns) for file in dataset.event_files_of(split))
    events = events[events.time.notna() & ~events.code.str.match("MEDS_|HOSPITAL_DISCHARGE")].sort_values("time")
    stays = dataset.stays(split).to_pandas().sort_values("start")
    inside = pd.merge_asof(events, stays, left_on="time", right_on="start", by="subject_id")
    spans = inside[~(inside.time > inside.end)].groupby(["subject_id", "start"]).time.max().reset_index()
    hours = ((spans.time - spans.start) / HOUR - min(HORIZONS)).clip(lower=0).astype(int)
    cases = spans.loc[spans.index.repeat(hours)]
    at = cases.start + (cases.groupby(level=0).cumcount() + 1) * HOUR
    cases = pd.DataFrame({"subject_id": cases.subject_id, "time": at, "left": (cases.time - at) / HOUR})
    cases = cases.iloc[
        np.sort(random.permutation(len(cases))[: min(CASES[split], CASES_A_STAY * len(spans))])
    ].reset_index(drop=True)
    times, records = cases.groupby("subject_id").time.agg(list), []
    for subject, table in dataset.records(times.index):
        timeline = Timeline.of(table, workspace.vocabulary, dataset.current_stay_only)
        records += [timeline.at(time.to_pydatetime()).events for time in times[subject]]
    features = np.full((len(cases), len(concepts), NUM_FEATURES), np.nan, np.float16)
    for start in range(0, len(records), 2000):
        inputs = make_forecast_inputs(part := records[start : start + 2000], [True] * len(part), targets)
        kept = np.isin(inputs.concepts, concepts)
        features[start + inputs.record_of[kept], concepts.searchsorted(inputs.concepts[kept])] = inputs.features[kept]
    return Split(cases, events, records, features)


def label(split: Split, question: Question) -> pd.DataFrame:
    """The cases that count, with `label` and, for a test, its `last` value."""
    own = split.events[split.events.code == question.event]
    cases = split.cases[split.cases.left >= question.hours].reset_index().sort_values("time")
    cases["time"] = cases.time.astype(own.time.dtype)

    def comes(rows: pd.DataFrame) -> np.ndarray:
        rows, within = rows[["subject_id", "time"]].assign(found=True), question.hours * HOUR
        joined = pd.merge_asof(
            cases, rows, on="time", by="subject_id", direction="forward", allow_exact_matches=False, tolerance=within
        )
        return joined.found.notna().to_numpy()

    if not question.direction:
        return cases.assign(label=comes(own), last=0.0).set_index("index")
    own, limit = own[own.numeric_value.notna()], np.float32(question.limit)
    last = pd.merge_asof(cases, own, on="time", by="subject_id").numeric_value.to_numpy()
    crossed = comes(own[(own.numeric_value - limit) * question.direction > 0])
    counts = comes(own) & ((last - limit) * question.direction <= 0)
    return cases.assign(label=crossed, last=last * question.direction)[counts].set_index("index")


def draw_questions(train: Split, types: dict[str, str], kind: str) -> list[Question]:
    wanted = ("measurement",) if kind == "tests" else ("drug", "procedure", "condition")
    patients = train.events.groupby("code").subject_id.nunique()
    codes = sorted(code for code in patients.index[patients >= MIN_PATIENTS] if types[code] in wanted)
    random, questions = np.random.default_rng(0), []
    while len(questions) < QUESTIONS[kind]:
        question = Question(str(random.choice(codes)), hours=float(random.choice(HORIZONS)))
        if kind == "tests":
            values = train.events.numeric_value[train.events.code == question.event].dropna()
            direction, percentile = int(random.choice([-1, 1])), random.choice(PERCENTILES)
            if not len(values):
                continue
            limit = np.percentile(values, 50 + direction * (50 - percentile), method="nearest")
            question = Question(question.event, direction, float(f"{limit:.6g}"), hours=question.hours)
        cases = label(train, question)
        if question not in questions and cases[cases.label].subject_id.nunique() >= MIN_PATIENTS:
            questions.append(question)
    return questions


def boost(splits: dict[str, Split], question: Question, own: np.ndarray, file: Path, split: str) -> np.ndarray:
    def data(name: str) -> tuple[np.ndarray, np.ndarray]:
        cases = label(splits[name], question)
        rows = splits[name].features[cases.index]
        parts = rows[:, :, SHARED_FEATURES], rows[:, own]
        return np.hstack([part.reshape(len(rows), -1) for part in parts], dtype=np.float32), cases.label.to_numpy()

    if not file.exists():
        train, stop = (lightgbm.Dataset(*data(name)) for name in ("train", "tuning"))
        stopping = [lightgbm.early_stopping(50, verbose=False)]
        lightgbm.train(PARAMETERS, train, 2000, [stop], callbacks=stopping).save_model(file)
    return lightgbm.Booster(model_file=file).predict(data(split)[0])


def calibration_error(probabilities: np.ndarray, labels: np.ndarray) -> float:
    bins = np.array_split((labels - probabilities)[np.argsort(probabilities)], CALIBRATION_BINS)
    return sum(abs(errors.sum()) for errors in bins) / len(labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--kind", choices=list(QUESTIONS), default="tests")
    parser.add_argument("--split", choices=["tuning", "held_out"], default="held_out")
    arguments = parser.parse_args()
    arguments.scratch.mkdir(parents=True, exist_ok=True)
    workspace = Workspace(load_recipe(arguments.run / "recipe.yaml"), arguments.run)
    vocabulary, (targets, forecaster) = workspace.vocabulary, load_forecaster(workspace)
    shares = np.bincount(vocabulary.concept_of, vocabulary.frequencies)
    concepts = np.sort(np.argsort(-shares)[: min(150, np.count_nonzero(shares))])
    names = dict.fromkeys(["train", "tuning", arguments.split])
    splits = {name: read_split(workspace, targets, name, concepts) for name in names}
    types = {row["code"]: row["type"] for row in workspace.dataset.codes().to_pylist()}
    resolver, tested, rows = ForecastResolver(targets, vocabulary), splits[arguments.split], []
    for number, question in enumerate(draw_questions(splits["train"], types, arguments.kind)):
        forecast, cases = resolver.resolve(question), label(tested, question)
        records = [tested.records[index] for index in cases.index]
        parts = [records[start : start + 2000] for start in range(0, len(records), 2000)]
        log_odds = [forecast_log_odds(forecaster, targets, [forecast] * len(p), p, [True] * len(p)) for p in parts]
        ours, labels = 1 / (1 + np.exp(-np.concatenate(log_odds))), cases.label.to_numpy()
        own = np.isin(concepts, targets.targets[forecast.target].concepts)
        trees = boost(splits, question, own, arguments.scratch / f"{arguments.kind}_{number}.txt", arguments.split)
        scores = {"forecast": ours, "lightgbm": trees} | ({"last value": cases["last"]} if question.direction else {})
        row = {"question": forecast.question[5:65], "hours": question.hours, "cases": len(cases), "yes": labels.mean()}
        row |= {name: roc_auc_score(labels, score) for name, score in scores.items()}
        rows.append(
            row | {"error": calibration_error(ours, labels), "lightgbm error": calibration_error(trees, labels)}
        )
    table = pd.DataFrame(rows)
    print(table.round(3).to_string(), table.mean(numeric_only=True).round(4).to_string(), sep="\n\n")
    print(f"Ahead of LightGBM on {(table.forecast > table.lightgbm).sum()} of {len(table)} questions.")


if __name__ == "__main__":
    main()
