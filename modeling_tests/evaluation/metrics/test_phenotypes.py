import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from transformers_gloc.evaluation.metrics.phenotypes import metric_rows, score_classes


def test_scores_equal_scikit_learns_and_means_skip_undefined_classes():
    random = np.random.default_rng(0)
    labels = random.random((300, 4)) < [0.3, 0.1, 0.2, 0]
    coded = labels & (random.random(labels.shape) < [0.5, 0.5, 1, 0])
    scores = (random.normal(size=labels.shape) + labels).round(1)
    table = score_classes(scores, labels, coded)
    for column in range(2):
        for subset, rows in enumerate((slice(None), ~coded[:, column])):
            case = labels[rows, column], scores[rows, column]
            assert table[column, subset] == pytest.approx([roc_auc_score(*case), average_precision_score(*case)])

    tables = {"hb": table, "look_up": score_classes(coded.astype(float), labels, coded)}
    rows = metric_rows(tables, "abcd", np.array([False, True, False, True]))
    values = {(row["system"], row["task"], row["metric"]): row["value"] for row in rows}
    assert [values["hb", task, "classes"] for task in ("macro", "macro_rare", "macro_uncoded")] == [3, 1, 2]
    assert values["hb", "macro", "auroc"] == pytest.approx(table[:3, 0, 0].mean())
    assert values["hb", "d", "auroc"] is None
    assert values["look_up", "macro_uncoded", "auroc"] == 0.5
    assert values["hb - look_up", "macro_uncoded", "auroc"] == pytest.approx(table[:2, 1, 0].mean() - 0.5)
