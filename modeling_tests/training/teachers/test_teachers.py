import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from modeling_tests import tiny
from transformers_gloc.training.examples.bank import PositionBank
from transformers_gloc.training.examples.store import Case
from transformers_gloc.training.teachers.blend import fit_blend
from transformers_gloc.training.teachers.cohort import Cohort, TaskCases
from transformers_gloc.training.teachers.columns import Columns
from transformers_gloc.training.teachers.networks import INTERVALS, NetworkTargets
from transformers_gloc.training.teachers.regression import RegressionTeacher
from transformers_gloc.training.teachers.trees import grow_trees

COUNT = 800
LACTATE, SODIUM, CHANCE = np.random.default_rng(0).uniform(0, 10, (3, COUNT))


@pytest.fixture(scope="module")
def bank(processor):
    records = [[tiny.event(1, "LACTATE", a), tiny.event(2, "SODIUM", b)] for a, b in zip(LACTATE, SODIUM, strict=True)]
    return PositionBank.of([[processor.positions(processor.cut(each, tiny.CUT).events) for each in records]])


def cohort_of(bank, labels, hours=None, observed=None):
    follow_up = [
        {} if hours is None else {"hours_followed": hours[n], "is_observed": observed[n]} for n in range(COUNT)
    ]
    cases = [Case(n, n, tiny.CUT, "train", 24, "task", labels[n], **follow_up[n]) for n in range(COUNT)]
    task = TaskCases("task", cases, np.arange(COUNT), np.arange(COUNT) % 3, None if hours is None else 10)
    return Cohort(bank, COUNT, 1, 3, [task])


def trees_of(cohort, share):
    return grow_trees(cohort, Columns(cohort.bank, COUNT), share, seed=0)


def regression_of(cohort):
    return RegressionTeacher(cohort, Columns(cohort.bank, COUNT), cohort.tasks[0], seed=0)


def test_a_mixture_takes_each_concept_whole_from_one_record_and_is_the_same_in_any_batch(bank):
    mixtures = cohort_of(bank, LACTATE > 7).draw([np.arange(COUNT)], np.zeros(2000, int), 1, np.random.default_rng(0))
    batch = bank.mix(mixtures)
    assert not np.ptp(np.sort(bank.inputs["ehr_concept_ids"][batch.positions].reshape(-1, 2)), axis=0).any()
    origins = bank.offsets.searchsorted(batch.positions, "right") - 1
    assert (mixtures.pairs[batch.rows] == origins[:, None]).any(axis=1).all()
    assert (origins != mixtures.pairs[batch.rows, 0]).mean() == pytest.approx(mixtures.swapped.mean(), abs=0.02)
    assert (bank.mix(mixtures[[7]]).positions == batch.positions[batch.rows == 7]).all()


def test_the_trees_learn_from_ranks_and_the_blend_leaves_out_a_teacher_that_knows_nothing(bank):
    class Guessing:
        name, share = "guess", 0.2

        def scores(self, task, fold, batch):
            return np.random.default_rng(fold).normal(size=batch.count)

    cohort = cohort_of(bank, labels := LACTATE + CHANCE / 5 > 8)
    blend = fit_blend([*trees_of(cohort, 0.8), Guessing()], cohort, 0)
    assert roc_auc_score(labels, blend.of(blend.out_of_fold)) > 0.97
    assert blend.slopes[-1] < 0.05 * blend.slopes.sum()


def test_the_regression_finds_a_risk_at_both_ends_of_a_test(bank):
    cohort = cohort_of(bank, labels := np.abs(SODIUM - 5) + CHANCE / 10 > 4.5)
    assert roc_auc_score(labels, fit_blend([regression_of(cohort)], cohort, 0).out_of_fold[0]) > 0.95


def test_a_rare_outcome_is_drawn_more_often_unless_cases_are_censored(bank):
    (task,) = cohort_of(bank, labels := LACTATE > 9.8).tasks
    assert np.average(labels, weights=task.repeats) == pytest.approx(1 / 9, abs=0.02)
    assert (cohort_of(bank, labels, np.full(COUNT, 10), labels).tasks[0].repeats == 1).all()


def test_out_of_fold_scores_know_nothing_of_their_own_labels(bank):
    cohort = cohort_of(bank, CHANCE > 5)
    for scores in fit_blend([*trees_of(cohort, 1), regression_of(cohort)], cohort, 0).out_of_fold:
        assert roc_auc_score(CHANCE > 5, scores) < 0.56


def test_censored_cases_teach_a_time_to_event(bank):
    """Only a few cases have a label, and those say nothing of lactate."""
    times = np.random.default_rng(1).exponential(40 * np.exp(-LACTATE / 3))
    hours, observed = np.minimum(times, 9), times < 9
    cohort = cohort_of(bank, [n % 2 == 0 if n < 12 else None for n in range(COUNT)], hours, observed)
    _, extra = trees_of(cohort, 1)
    for teacher in (extra, regression_of(cohort)):
        assert np.corrcoef(teacher.scores(0, 0, bank.take(np.arange(COUNT))), LACTATE)[0, 1] > 0.8
    targets = NetworkTargets(cohort)
    np.testing.assert_allclose(targets.weights[~observed] @ np.diff(INTERVALS), 0.9, rtol=1e-5)
    assert ((targets.targets * targets.weights).sum(1) == observed).all()


def test_recent_patients_who_have_a_label_only_if_they_died_are_not_taken_to_be_at_risk(bank):
    """Sodium shows who is recent, and has nothing to do with the risk."""
    times, followed = np.random.default_rng(1).exponential(20, COUNT), np.where(SODIUM > 5, 4, 30)
    labels = [
        True if time < min(10, end) else False if end > 10 else None for time, end in zip(times, followed, strict=True)
    ]
    cohort = cohort_of(bank, labels, np.minimum(times, followed), times < followed)
    for teacher in (*trees_of(cohort, 1), regression_of(cohort)):
        scores = teacher.scores(0, 0, bank.take(np.arange(COUNT)))
        assert abs(scores[SODIUM > 5].mean() - scores[SODIUM <= 5].mean()) < 0.3
