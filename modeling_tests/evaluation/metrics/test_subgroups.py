from datetime import datetime

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score

from modeling_tests.evaluation.predictions import prediction_table
from transformers_gloc.evaluation.metrics.subgroups import score_subgroups


def subgroups_of(*groups, subjects=None):
    """Each group is (sex, age, positives, negatives). The prediction times lie at the start of 1970."""
    rows = [(sex, age, label) for sex, age, yes, no in groups for label in [True] * yes + [False] * no]
    sexes, ages, labels = zip(*rows, strict=True)
    births = [None if age is None else datetime(1969 - age, 7, 1) for age in ages]
    people = pa.table({"subject_id": range(len(rows)), "sex": sexes, "birth": births})
    table = prediction_table(labels, np.random.default_rng(0).random(len(rows)), subjects)
    return table, {group.name: group for group in score_subgroups({"direct": table}, people[::-1])}


def test_each_group_is_scored_on_its_own_patients():
    table, groups = subgroups_of(("F", 44, 15, 25), ("M", 45, 20, 30), (None, 80, 0, 12))
    assert {name: (group.cases, group.positives) for name, group in groups.items()} == {
        **dict.fromkeys(["Sex: F", "Age: under 45"], (40, 15)),
        **dict.fromkeys(["Sex: M", "Age: 45 to 64"], (50, 20)),
        **dict.fromkeys(["Sex: unknown", "Age: 80 and over"], (12, 0)),
    }
    expected = roc_auc_score(table[2].to_numpy()[:40], table[3].to_numpy()[:40])
    assert groups["Sex: F"].auroc["direct"]["value"] == pytest.approx(expected)
    assert groups["Sex: unknown"].auroc["direct"]["value"] is None


def test_a_small_group_is_hidden_with_the_one_that_would_give_it_away():
    _, groups = subgroups_of((None, 30, 10, 90), (None, 50, 11, 20), (None, 70, 30, 30))
    assert {name: group.cases for name, group in groups.items()} == {
        "Age: under 45": None,
        "Age: 45 to 64": None,
        "Age: 65 to 79": 60,
    }
    assert groups["Age: under 45"].positives is None and groups["Age: under 45"].auroc is None


def test_a_few_patients_of_unknown_sex_hide_no_one_else():
    _, groups = subgroups_of(("F", None, 15, 25), ("M", None, 20, 30), (None, None, 1, 2))
    assert {name: group.cases for name, group in groups.items()} == {"Sex: F": 40, "Sex: M or unknown": 53}


def test_many_stays_of_few_patients_are_a_small_group():
    _, groups = subgroups_of(("F", None, 20, 20), subjects=np.arange(40) // 4)
    assert [(name, group.cases) for name, group in groups.items()] == [("Sex: F", None)]


def test_without_demographics_there_are_no_subgroups():
    assert subgroups_of((None, None, 20, 20))[1] == {}
