import numpy as np
import pytest

from transformers_gloc.data.aggregates import shared_quantiles

GRID = (np.arange(64) + 0.5) / 64


@pytest.mark.parametrize("seed", range(20))
def test_no_quantile_is_the_number_of_fewer_than_five_patients(seed):
    random = np.random.default_rng(seed)
    size = random.integers(20, 300)
    values = (random.lognormal(size=size) * 10).round(random.integers(0, 3)).astype(np.float32) + np.float32(0.001)
    patients = np.concatenate([np.arange(5), random.integers(0, size // 2, size - 5)])
    values, patients = np.append(values, [np.float32(8123.7)] * 200), np.append(patients, [0] * 200)
    quantiles = shared_quantiles(values, patients, GRID)
    assert (np.diff(quantiles) >= 0).all()
    assert all(len(set(patients[values == quantile])) not in range(1, 5) for quantile in quantiles)


def test_ordinary_data_keeps_its_ties_and_its_ranks():
    random = np.random.default_rng(0)
    sodium, patients = random.normal(138, 4, 3000).round(), np.arange(3000)
    np.testing.assert_array_equal(shared_quantiles(sodium, patients, GRID), np.sort(sodium)[(GRID * 3000).astype(int)])
    weight = random.lognormal(4.3, 0.3, 3000)
    ranks = np.sort(weight).searchsorted(shared_quantiles(weight, patients, GRID)) / 3000
    np.testing.assert_allclose(ranks, GRID, atol=0.002)


def test_too_few_patients_have_no_quantiles():
    assert np.isnan(shared_quantiles([*range(99), np.nan], [*np.arange(99) % 4, 4], GRID)).all()
