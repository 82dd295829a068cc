import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

import transformers_gloc as gloc
from modeling_tests.evaluation.browser import Page
from transformers_gloc.cli import app
from transformers_gloc.data.splitting import fold_splits, write_with_splits

QUICK = {"evaluation": {"evidence_cases": 0, "chain_cases": 4}, "baselines": {"systems": ["lightgbm_summaries"]}}
KEY = ["system", "task", "metric"]


@pytest.fixture(scope="module")
def patients():
    """`points` is an old score that every fourth patient lacks, and `risk` is a probability."""
    random = np.random.default_rng(0)
    lactate = random.normal(3, 1, 160)
    risk = 1 / (1 + np.exp(7 - 2 * lactate))
    points = np.where(np.arange(160) % 4, (3 * lactate + random.normal(0, 2, 160)).round(), np.nan)
    columns = {"lactate": lactate, "pulse": random.normal(80, 9, 160), "points": points, "risk": risk}
    return pd.DataFrame({"id": range(160), **columns, "died": random.random(160) < risk})


@pytest.fixture(scope="module")
def run(patients, tiny_recipe, tmp_path_factory):
    """It is started by the command, which stops early, and is finished from Python with the settings that it kept."""
    folder = tmp_path_factory.mktemp("folds")
    patients.to_csv(table := folder / "patients.csv", index=False)
    flags = ["--id-column", "id", "--target", "died", "--folds", "2", "--until", "vocabulary"]
    flags += ["--comparator", "old=points", "--comparator", f"true={table}:risk", "--recipe", str(tiny_recipe)]
    CliRunner().invoke(app, ["run", str(table), "--out", str(folder / "run"), *flags], catch_exceptions=False)
    for fold in gloc.Run(folder / "run").folds:
        assert [path.name for path in sorted(fold.folder.glob("stages/*/")) if path.name != "data"] == ["vocabulary"]
    return gloc.train(table, folder / "run", settings=QUICK)


def test_each_patient_is_scored_once_by_a_model_that_did_not_see_them(run, patients):
    pooled = pd.read_parquet(run.folder / "predictions/direct/died.parquet").set_index("subject_id")
    assert pooled.index.tolist() == patients["id"].tolist() and len(run.folds) == 2
    for fold in run.folds:
        own = pd.read_parquet(fold.folder / "predictions/direct/died.parquet").set_index("subject_id")
        assert set(own.index) == set(fold.dataset.splits().to_pandas().query("split == 'held_out'")["subject_id"])
        pd.testing.assert_frame_equal(pooled.loc[own.index], own)
        assert sorted(fold.dataset.codes()["code"].to_pylist()) == ["lactate", "pulse"]
    auroc = roc_auc_score(pooled["boolean_value"], pooled["predicted_boolean_probability"])
    values = run.metrics.set_index(KEY)["value"]
    assert values.index.is_unique and values["direct", "died", "auroc"] == pytest.approx(auroc)
    assert values["direct - lightgbm_summaries", "died", "cases"] == 160


def test_a_comparator_is_compared_on_its_own_cases_and_calibrated_only_if_it_is_a_probability(run, patients):
    values, scored = run.metrics.set_index(KEY)["value"].sort_index(), patients.dropna()
    ours = pd.read_parquet(run.folder / "predictions/direct/died.parquet").loc[scored["id"]]
    theirs = roc_auc_score(scored["died"], scored["points"])
    difference = roc_auc_score(scored["died"], ours["predicted_boolean_probability"]) - theirs
    assert values["old", "died", "auroc"] == pytest.approx(theirs)
    assert values["direct - old", "died", "auroc"] == pytest.approx(difference)
    assert set(values["old", "died"].index) == {"auroc", "auprc", "cases", "available_from"}
    assert "brier" not in values["direct - old", "died"] and "calibration_slope" in values["true", "died"]
    assert values["true", "died", "brier"] == pytest.approx(((patients["risk"] - patients["died"]) ** 2).mean())
    page = Page((run.folder / "report.html").read_text())
    assert "in 2 folds" in page.text and "Old has a score for 120 of the 160" in page.text


def test_a_further_comparator_trains_nothing_again(run, patients, tmp_path):
    patients.assign(guess=-patients["pulse"])[["id", "guess"]].to_csv(tmp_path / "guess.csv", index=False)
    files = [fold.folder / "metrics.json" for fold in run.folds]
    written = [file.stat().st_mtime_ns for file in files]
    gloc.train(run.folder.with_name("patients.csv"), run.folder, comparators={"guess": tmp_path / "guess.csv"})
    assert [file.stat().st_mtime_ns for file in files] == written
    assert {"old", "guess", "direct - guess"} < set(run.metrics["system"])


def test_a_run_without_folds_has_the_comparator_on_its_held_out_cases(run_copy, tmp_path):
    dataset = gloc.PreparedDataset(run_copy / "data")
    labels = dataset.labels("long_stay").to_pandas()
    labels.assign(oracle=labels["boolean_value"] * 5).to_parquet(tmp_path / "oracle.parquet")
    comparators = {"oracle": {"file": tmp_path / "oracle.parquet", "tasks": ["long_stay"]}}
    metrics = gloc.train(dataset, run_copy, comparators=comparators, settings=QUICK).metrics
    own = metrics.query("system == 'oracle'").set_index(["task", "metric"])["value"].to_dict()
    cases = len(dataset.labels("long_stay", "held_out"))
    assert own == {("long_stay", "auroc"): 1, ("long_stay", "auprc"): 1, ("long_stay", "cases"): cases}


def test_what_cannot_go_with_folds_is_refused(run, run_copy, patients, tiny_recipe):
    for problem, out, keywords in [
        ("a run without folds", run_copy, {"folds": 2}),
        ("holds a cross-validation", run.folder, {"recipe": tiny_recipe}),
        ("greater than or equal to 2", run.folder, {"folds": 1}),
        ("your own or dated splits", run.folder, {"split_by_date": True}),
        ("the run's own systems", run.folder, {"comparators": {"direct": "points"}}),
    ]:
        with pytest.raises(gloc.InputError, match=problem):
            gloc.train(patients, out, **keywords)
    with pytest.raises(gloc.InputError, match="a model for each fold"):
        run.pipeline()


def test_folds_keep_a_patients_rows_together_and_share_out_a_rare_outcome(tmp_path):
    rows = pd.DataFrame({"id": np.arange(200) // 2, "pulse": np.arange(200) % 13, "died": np.arange(200) % 20 == 0})
    dataset = gloc.prepare(rows, tmp_path / "data", id_column="id", target="died")
    cases, held_out = dataset.labels("died").to_pandas().merge(dataset.patients().to_pandas()), []
    for splits in fold_splits(dataset, 5, 0):
        own = cases.merge(splits.to_pandas())
        assert own.groupby("patient_id")["split"].nunique().max() == 1
        assert own.groupby("split")["boolean_value"].sum().to_dict() == {"held_out": 2, "train": 7, "tuning": 1}
        held_out += own.query("split == 'held_out'")["patient_id"].unique().tolist()
    assert sorted(held_out) == list(range(100))
    write_with_splits(dataset, splits, "by hand", tmp_path / "fold")
    fold = gloc.PreparedDataset(tmp_path / "fold")
    assert dict(fold.records()) == dict(dataset.records())
    stored = pd.read_parquet(fold.event_files_of("tuning"))["subject_id"]
    assert set(stored) == set(own.query("split == 'tuning'")["subject_id"])
