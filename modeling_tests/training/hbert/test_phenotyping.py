import json
import shutil
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoProcessor
from typer.testing import CliRunner

from modeling_tests.data.sources import open_data, write_csv
from modeling_tests.evaluation.browser import Page
from transformers_gloc.cli import app
from transformers_gloc.errors import InputError
from transformers_gloc.training.hbert import loops
from transformers_gloc.training.hbert.patients import nearest_outsiders
from transformers_gloc.training.hbert.phenotypes import find_phenotypes
from transformers_gloc.training.hbert.plan import run_phenotyping
from transformers_gloc.training.hbert.settings import load_settings
from transformers_gloc.training.hbert.study import Study
from transformers_gloc.training.runner.script import run_stage

SMALL = ["model.hidden_size=16", "pretraining.max_steps=2", "finetuning.max_steps=20", "finetuning.learning_rate=0.01"]
SMALL += [f"{loop}.{key}" for loop in ("pretraining", "finetuning") for key in ("bf16=false", "checkpoints=1")]
COHORT = "arthritis=ICD10CM/M06"
METHOTREXATE = "ATC/L04AX03"


def visits_of(patient):
    """One patient in three has arthritis, coded in the first visit only and treated in both. Patient 0 has no code."""
    other = ["ICD10CM/I10", "ICD9CM/428.0"][patient % 2]
    if patient % 3:
        return [[other], [other, "ATC/A02BC01"]]
    arthritis = [["ICD10CM/M06.9", "ICD9CM/714.0"][patient % 2]] if patient else []
    return [[other, METHOTREXATE, *arthritis], [other, METHOTREXATE]]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The first visit is a stay of three days, and the second is a day outside hospital."""
    rows = []
    for patient in range(240):
        stay, outside = visits_of(patient)
        events = [("01-01 08", "HOSPITAL_ADMISSION"), ("01-03 12", "HOSPITAL_DISCHARGE")]
        events += [(f"01-0{day} 10", code) for day, code in enumerate(stay, 1)]
        events += [("06-01 10", code) for code in outside]
        rows += [{"subject_id": f"patient-{patient}", "time": f"2020-{t}:00:00", "code": code} for t, code in events]
    return write_csv(tmp_path_factory.mktemp("source") / "<b>events.csv", rows)


@pytest.fixture(scope="module")
def run(source, tmp_path_factory):
    out = tmp_path_factory.mktemp("phenotype")
    options = ["--compare", "--cohort", COHORT, *(part for setting in SMALL for part in ("--set", setting))]
    result = CliRunner().invoke(app, ["phenotype", str(source), "--out", str(out), *options], catch_exceptions=False)
    assert "LEAFO6" in result.output
    return out


@pytest.fixture
def trained(monkeypatch):
    """The loops that have trained rather than loaded, each with its examples."""
    seen, fit = {}, loops.fit

    def watch(trainer, description):
        fit(trainer, description)
        if trainer.state.global_step:
            seen[trainer.args.output_dir.split("/")[-2].removesuffix(".partial")] = trainer.data_collator(
                trainer.train_dataset
            )["labels"]

    monkeypatch.setattr(loops, "fit", watch)
    return seen


def values_of(run):
    return {(r["system"], r["task"], r["metric"]): r["value"] for r in json.loads((run / "metrics.json").read_text())}


def test_visits_are_stays_or_days_and_a_cohort_takes_in_both_icd_versions(run):
    study = Study(run, load_settings(None, SMALL, [COHORT]))
    visits, phenotypes = study.visits, study.phenotypes
    for index, name in enumerate(study.dataset.source_ids(visits.subject_ids)):
        patient, rows = int(name.removeprefix("patient-")), np.flatnonzero(visits.patient == index)
        assert [set(visits.codes_of(row)) for row in rows] == list(map(set, visits_of(patient)))
        is_member = patient > 0 and patient % 3 == 0
        assert phenotypes.members[index, 0] == is_member
        assert phenotypes.coded[rows].toarray()[:, 0].tolist() == [is_member, False]


def test_subjects_who_are_one_person_share_their_classes(run):
    study = Study(run, load_settings(None, SMALL, [COHORT]))
    paired = replace(study.visits, people=np.arange(240) // 2)
    alone = study.phenotypes.members[:, [0]].toarray().reshape(-1, 2)
    together = find_phenotypes(paired, study.hierarchy, study.settings.classes).members[:, [0]].toarray()
    assert together.sum() > alone.sum() and together.ravel().tolist() == alone.any(axis=1).repeat(2).tolist()


def test_every_system_learns_what_the_look_up_cannot_see(run):
    values = values_of(run)
    assert values["look_up", "arthritis", "auroc_uncoded"] == 0.5
    for system in ("hb", "berto", "leafo", "leafo6", "logistic_regression"):
        assert values[system, "arthritis", "auroc_uncoded"] > 0.9


def test_a_patients_embedding_is_the_saved_models_mean_over_their_visits(run):
    table = pq.read_table(run / "embeddings.parquet").to_pylist()
    assert len(table) == 240
    inputs = AutoProcessor.from_pretrained(run / "models" / "hb")(visits_of(3))
    expected = AutoModel.from_pretrained(run / "models" / "hb")(**inputs).pooler_output.mean(0)
    stored = next(row["embedding"] for row in table if row["source_id"] == "patient-3")
    torch.testing.assert_close(torch.tensor(stored), expected, atol=1e-4, rtol=0)


def test_the_treated_patient_with_no_code_is_the_first_candidate(run):
    candidates = pq.read_table(run / "candidates.parquet").to_pylist()
    assert (candidates[0]["class"], candidates[0]["source_id"]) == ("arthritis", "patient-0")
    assert all(int(row["source_id"].removeprefix("patient-")) % 3 for row in candidates[1:])
    assert nearest_outsiders(np.eye(3), np.ones(3, bool), 5) == []


def test_the_report_has_the_plot_and_no_patient(run):
    page = Page((run / "report.html").read_text())
    assert page.is_self_contained() and page.count("img") == 1
    assert "<b>events" in page.text and "arthritis" in page.text and "patient-" not in page.text


def test_only_what_a_change_affects_is_trained_again(source, run, tmp_path, trained):
    out = shutil.copytree(run, tmp_path / "run")
    run_phenotyping(source, out, load_settings(None, SMALL, [COHORT]))
    assert not trained and values_of(out).items() < values_of(run).items()
    changed = [*SMALL, "finetuning.max_steps=3", "systems=[hb, leafo]"]
    run_phenotyping(source, out, load_settings(None, changed, ["heart=ICD10CM/I00-I99", "pressure=ICD10CM/I10"]))
    assert list(trained) == ["hb_finetuning", "leafo_finetuning"]
    assert torch.equal(*trained.values())
    assert not list((out / "stages").glob("*.partial"))


def test_the_pretraining_script_leaves_what_phenotyping_goes_on_from(source, tmp_path, trained):
    settings = [*SMALL, "finetuning.max_steps=1"]
    options = ["--source", str(source), "--out", str(tmp_path), *(f"--set={setting}" for setting in settings)]
    run_stage("hbert_pretraining", None, options)
    assert AutoModel.from_pretrained(tmp_path / "pretrained" / "hb").graph.edges.any()
    trained.clear()
    run_stage("hbert_phenotyping", None, options)
    assert list(trained) == ["hb_finetuning"]


@pytest.mark.parametrize(
    ("overrides", "cohorts", "problem"),
    [
        ([], ["none=ICD10CM/Q00"], "No training patient is in the cohort"),
        ([], ["macro=ICD10CM/I10"], "another"),
        ([], ["ICD10CM/I10"], "is no cohort"),
        (["results.show=[x]"], [], "no cohort and no trained class"),
        (["model.hidden_size=30"], [], "no multiple"),
        (["model.depth=3"], [], "no such key"),
        (["codes.types=[procedure]"], [], "no procedure codes"),
        (["codes.types=[drug]"], [], "--cohort"),
        (["classes.ccsr=absent.csv"], [], "cannot be read"),
    ],
)
def test_bad_settings_are_named_and_lose_nothing(source, run, overrides, cohorts, problem):
    before = values_of(run)
    with pytest.raises(InputError, match=problem):
        run_phenotyping(source, run, load_settings(None, [*SMALL, *overrides], cohorts))
    assert values_of(run) == before and (run / "models" / "leafo6").is_dir()


def test_a_folder_of_someone_elses_is_left_alone(source, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InputError, match="did not write"):
        run_phenotyping(source, tmp_path, load_settings())
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_a_rare_code_is_read_as_its_ancestor_whose_class_is_known_without_training(tmp_path):
    """One patient in five has a leaf of M06 and a local drug. No leaf and no drug has five patients."""
    leaves = [f"ICD10CM/M06.{kind}{site}{side}" for kind in "028" for site in "1234" for side in "12"]
    rows = [(n, "ICD10CM/I10") for n in range(120)]
    rows += [(5 * n, code) for n, leaf in enumerate(leaves) for code in (leaf, f"RXNORM/77{n:02}")]
    source = write_csv(tmp_path / "events.csv", [{"subject_id": n, "time": "2020-01-01", "code": c} for n, c in rows])
    drugs = [{"code": f"RXNORM/77{n:02}", "parent_codes": METHOTREXATE} for n in range(len(leaves))]
    hierarchy = write_csv(tmp_path / "drugs.csv", drugs)
    settings = load_settings(None, [*SMALL, "finetuning.max_steps=0"], [COHORT], hierarchies=[hierarchy])
    run_phenotyping(source, tmp_path / "run", settings)

    saved = tmp_path / "run" / "models" / "hb"
    processor, model = AutoProcessor.from_pretrained(saved), AutoModelForSequenceClassification.from_pretrained(saved)
    assert {"ICD10CM/M06", METHOTREXATE} < set(processor.tree.codes)
    assert not any(code in (saved / "processor_config.json").read_text() for code in (*leaves, "RXNORM/77"))
    assert METHOTREXATE in Study(tmp_path / "run", settings).visits_for("hb").codes_of(0)
    risks = model(**processor([["ICD10CM/M06.9"], ["ICD10CM/I10"]])).logits.sigmoid()[:, 0]
    assert risks[0] > 0.9 and risks[1] < 0.3
    assert values_of(tmp_path / "run")["hb", "arthritis", "auprc"] == 1


def test_the_mimic_demo_joins_icd9_and_icd10_in_one_tree(tmp_path):
    settings = load_settings(None, [*SMALL, "finetuning.max_steps=2", "finetuning.batch_size=8"])
    run_phenotyping(open_data("mimic-iv-demo"), tmp_path, settings)
    tree = AutoProcessor.from_pretrained(tmp_path / "models" / "hb").tree
    assert tree.parents[tree.codes.index("ICD9CM/401.9")] == [tree.codes.index("ICD10CM/I10")]
    assert values_of(tmp_path)["look_up", "macro", "auroc"] > 0.6
