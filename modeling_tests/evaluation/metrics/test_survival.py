import numpy as np
import pytest

from transformers_gloc.evaluation.metrics.survival import censoring_weights, concordance, horizon_rows


def cohort(size, seed=0):
    random = np.random.default_rng(seed)
    rates = np.exp(random.normal(size=size)) / 20
    event, censored = np.ceil(random.exponential(1 / rates)), np.ceil(random.uniform(0, 25, size))
    return rates, event, np.minimum(event, censored), event <= censored


def test_the_concordance_is_that_of_all_comparable_pairs():
    rates, _, hours, observed = cohort(200)
    risks = rates.round(2)
    comparable = observed[:, None] & ((hours[:, None] < hours) | ((hours[:, None] == hours) & ~observed))
    agreement = (risks[:, None] > risks) + 0.5 * (risks[:, None] == risks)
    assert concordance(risks, hours, observed) == pytest.approx(agreement[comparable].mean())
    assert concordance(risks, hours, observed & False) is None


def test_weighted_scores_are_those_of_the_cohort_with_no_censoring():
    rates, event, hours, observed = cohort(40_000)
    risks, subjects = 1 - np.exp(-12 * rates), np.arange(len(rates))
    assert censoring_weights(hours, observed, 12).mean() == pytest.approx(1, abs=0.01)
    censored, whole = (
        {row["metric"]: row["value"] for row in horizon_rows("task", subjects, *outcome, 12, risks, 0)}
        for outcome in ((hours, observed), (event, event > 0))
    )
    assert censored.pop("cases") < 0.8 * whole.pop("cases")
    assert censored == pytest.approx(whole, abs=0.012) and censored["calibration_error"] < 0.015
