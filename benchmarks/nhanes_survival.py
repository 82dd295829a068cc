"""One forecaster that was trained on NHANES's follow-up times, beside a LightGBM for 5 years and another for 10.

    GLOC_OPEN_DATA=FOLDER python -m benchmarks.nhanes_survival SCRATCH

The forecaster has the default settings. The other networks take no part in a forecast, and are trained for a few steps.
Each horizon is scored, and its LightGBM trained, on the surveys whose follow-up is complete for that long. LightGBM
reads every column and the drugs of 20 people or more, and is the mean of four folds of all who are not held out.
"""

import os
import sys
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.model_selection import KFold

from benchmarks.forecasts import calibration_error
from benchmarks.speed.commands import BRIEF
from benchmarks.suite.sources import FOLLOW_UP, LAST_SURVEY, nhanes
from transformers_gloc.data import PreparedDataset
from transformers_gloc.evaluation.durations import forecast_outcome
from transformers_gloc.inference.loading import load_pipeline
from transformers_gloc.training.baselines.boosting import MAX_ROUNDS, PARAMETERS, PATIENCE
from transformers_gloc.training.recipe import load_recipe
from transformers_gloc.training.runner.run import run_recipe


def boost(features: pd.DataFrame, labels: pd.Series, tested: pd.DataFrame) -> np.ndarray:
    predictions = []
    for parts in KFold(4, shuffle=True, random_state=0).split(features):
        train, stop = (lightgbm.Dataset(features.iloc[rows].to_numpy(), labels.iloc[rows]) for rows in parts)
        stopping = [lightgbm.early_stopping(PATIENCE, verbose=False)]
        trees = lightgbm.train(PARAMETERS | {"zero_as_missing": False}, train, MAX_ROUNDS, [stop], callbacks=stopping)
        predictions.append(trees.predict(tested.to_numpy()))
    return np.mean(predictions, axis=0)


def main(scratch: Path) -> None:
    scratch.mkdir(parents=True, exist_ok=True)
    source, data = nhanes(Path(os.environ["GLOC_OPEN_DATA"]), scratch, {"died": FOLLOW_UP})
    brief = [setting for setting in BRIEF if not setting.startswith("forecasting")]
    run = run_recipe(source, scratch / "run", load_recipe("cpu", brief, {"data": data}), "calibration").out
    people = pd.read_csv(source / "participants.csv.gz", index_col="participant_id")
    drugs = pd.read_csv(source / "prescriptions.csv.gz").drop_duplicates(["participant_id", "drug"])
    drugs = drugs[drugs.groupby("drug").drug.transform("size") >= 20]
    taken = pd.crosstab(drugs.participant_id, drugs.drug).reindex(people.index, fill_value=0)
    inputs = pd.get_dummies(people.drop(columns=["survey", "followup_months", "died", "cause_of_death"]))
    features = inputs.join(taken.add_suffix(" (drug)")).astype(np.float32)
    horizons = [years * 24 * 365.25 for years in LAST_SURVEY]
    answers = forecast_outcome(load_pipeline(run), PreparedDataset(run / "data"), "died", horizons)
    risks = pd.DataFrame({subject: own for (subject, _), own in answers.items()}, index=list(LAST_SURVEY)).T
    for years, survey in LAST_SURVEY.items():
        died = ((people.died == 1) & (people.followup_months <= 12 * years))[people.survey <= survey]
        tested, known = (died[died.index.isin(risks.index) == is_held_out] for is_held_out in (True, False))
        ours = risks[years][tested.index].to_numpy()
        trees, labels = boost(features.loc[known.index], known, features.loc[tested.index]), tested.to_numpy()
        for name, own in (("forecast", ours), ("lightgbm", trees)):
            scores = roc_auc_score(labels, own), average_precision_score(labels, own), calibration_error(own, labels)
            print(
                f"{years} years, {len(labels):,} people, {name}: AUROC, AUPRC, calibration error", np.round(scores, 4)
            )
        draws = np.random.default_rng(0).integers(len(labels), size=(300, len(labels)))
        gains = [roc_auc_score(labels[rows], ours[rows]) - roc_auc_score(labels[rows], trees[rows]) for rows in draws]
        print("  95% interval of the difference in AUROC:", np.percentile(gains, [2.5, 97.5]).round(4))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
