import numpy as np
import pandas as pd
import pytest

from modeling_tests.command import gloc
from modeling_tests.inference.test_adaptation import direct, other_hospital, recoded  # noqa: F401
from transformers_gloc.errors import InputError
from transformers_gloc.inference.adaptation import adapt
from transformers_gloc.inference.description_matching import Unknown, match_descriptions
from transformers_gloc.inference.loading import load_pipeline
from transformers_gloc.inference.match_files import read_matches
from transformers_gloc.models.ehr_vocabulary import Concept, EhrVocabulary

CONDITIONS = ["Hyponatremia", "Cellulitis of left lower limb", "Acute kidney failure", "Type 1 diabetes", "Gout"]
TESTS = {"Serum lactate": [0.5, 1, 3, 5], "Blood urea nitrogen": [5, 10, 30, 60], "Platelet count": [50, 150, 300, 450]}


def match(name, quantiles=None, unit="mmol/L", share=0.5, patients=50, missing=(*CONDITIONS, *TESTS), embed=None):
    concepts = [Concept(name, name, "condition") for name in CONDITIONS]
    for test in TESTS:
        concepts += [Concept(test, test, "measurement"), Concept(test, test, "measurement", "cohort", "mmol/l")]
    vocabulary = EhrVocabulary(concepts)
    vocabulary.edges[vocabulary.is_numeric], vocabulary.arrays["code_shares"][:] = list(TESTS.values()), 0.5
    source = Unknown("local", name, "measurement" if quantiles else "condition", patients, share, unit, quantiles)
    return next(iter(match_descriptions(vocabulary, [source], set(missing), embed)), None)


@pytest.mark.parametrize(
    ("name", "values", "known", "status"),
    [
        ("Diagnosis of gout", {}, "Gout", "same"),
        ("Kidney failure, acute", {}, "Acute kidney failure", "same"),
        ("Gout flare", {}, "Gout", "likely"),
        ("Lactic acid", {"quantiles": [1.1, 1.8, 3.2]}, "Serum lactate", "likely"),
        ("Lactic acid", {"quantiles": [1100, 1800, 3200], "unit": "umol/L"}, "Serum lactate", "likely"),
        ("BUN", {"quantiles": [11, 18, 33]}, "Blood urea nitrogen", "likely"),
    ],
)
def test_other_words_for_a_missing_code_are_matched(name, values, known, status):
    found = match(name, **values)
    assert (found.known, found.status, found.is_used) == (known, status, True)


@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("Hypernatremia", {}),
        ("Cellulitis of right lower limb", {}),
        ("Acute liver failure", {}),
        ("Type 2 diabetes", {}),
        ("Diabetes", {}),
        ("Family history of gout", {}),
        ("No gout", {}),
        ("Gout flare", {"share": 0.01}),
        ("Gout flare", {"patients": 2}),
        ("Gout flare", {"missing": ["Hyponatremia"]}),
        ("Lactate dehydrogenase", {"quantiles": [150, 220, 400]}),
        ("Result of serum lactate", {"quantiles": [150, 220, 400]}),
        ("Urine lactate", {"quantiles": [1.1, 1.8, 3.2]}),
        ("Test 17", {"quantiles": [1.1, 1.8, 3.2]}),
    ],
)
def test_a_near_miss_is_not_used(name, facts):
    found = match(name, **facts)
    assert found is None or (not found.is_used and found.doubt)


def test_a_backbone_finds_a_synonym_that_shares_no_letters():
    def embed(names):
        return np.eye(len(names))[[names.index("Gout" if name == "Podagra" else name) for name in names]]

    assert match("Podagra") is None and match("Podagra", embed=embed).is_used


def test_reworded_tests_give_the_same_answers(tiny_run, other_hospital, tmp_path):  # noqa: F811
    def reworded(labs):
        return labs.assign(concept_code="x" + labs["concept_code"], concept_name=labs["concept_name"] + " (bedside)")

    _, expected = direct(tiny_run, recoded(other_hospital, tmp_path / "same", lambda labs: labs))
    coverage, answers = direct(tiny_run, recoded(other_hospital, tmp_path / "new", reworded))
    assert coverage.understood > 0.9 and coverage.likely > 10 and "gloc match" in coverage.summary()
    assert np.corrcoef(answers, expected)[0, 1] > 0.95


def test_a_corrected_file_decides(tiny_run, other_hospital, tmp_path):  # noqa: F811
    def renamed(labs):
        labs = labs.copy()
        labs.loc[labs["concept_code"] == "2524-7", ["concept_code", "concept_name"]] = ["a", "=Panel 7"]
        labs.loc[labs["concept_code"] == "8867-4", ["concept_code", "concept_name"]] = ["b", "Heart rate (monitor)"]
        return labs

    dataset, file = recoded(other_hospital, tmp_path, renamed), tmp_path / "matches.csv"
    gloc("match", tiny_run.out, dataset.path, "--out", file)
    assert "corrections" in gloc("match", tiny_run.out, dataset.path, "--out", file, fails=True)
    rows = pd.read_csv(file, index_col="code")
    assert rows.loc["LOINC/a", ["description", "use"]].tolist() == ["'=Panel 7", "no"]
    assert rows.loc["LOINC/b", ["use", "match", "status"]].tolist() == ["yes", "LOINC/8867-4", "likely"]

    rows.loc["LOINC/a", ["use", "match"]], rows.loc["LOINC/b", "use"] = ["Yes", "LOINC/2524-7"], "no"
    rows.to_csv(file, sep=";", encoding="utf-8-sig")
    adapt(ask := load_pipeline(tiny_run.out), dataset, file)
    assert list(map(ask.processor.vocabulary.read_as, ["LOINC/a", "LOINC/b"])) == ["LOINC/2524-7", "LOINC/b"]
    gloc("predict", tiny_run.out, dataset.path, "--task", "mortality", "--matches", file, "--out", tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("code,use\na,yes", "no column `match`"),
        ("code,use,match\na,maybe,K", "yes or no"),
        ("code,use,match\na,yes,L", "knows no code 'L'"),
        ("code,use,match\na,yes,K\na,no,K", "Line 3"),
    ],
)
def test_a_wrong_file_is_refused(tmp_path, text, message):
    (tmp_path / "matches.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_matches(tmp_path / "matches.csv", {"K"})
