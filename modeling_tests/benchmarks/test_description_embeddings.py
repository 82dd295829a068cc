import numpy as np
import pytest
import torch

from benchmarks.description_embeddings import compare, effective_rank, mean_cosine, neighbour_shares
from transformers_gloc.errors import InputError


def test_rank_and_cosine_of_orthogonal_and_of_equal_vectors():
    assert (effective_rank(torch.eye(4)), mean_cosine(torch.eye(4))) == pytest.approx((4, 0))
    assert (effective_rank(torch.ones(3, 4) / 2), mean_cosine(torch.ones(3, 4) / 2)) == pytest.approx((1, 1))


def test_neighbours_follow_what_the_vectors_encode():
    codes, qualifiers = np.array(["Na", "Na", "K", "K"]), np.array(["low", "high", "low", "high"])
    of_code, of_qualifier = torch.eye(4)[[0, 0, 1, 1]], torch.eye(4)[[2, 3, 2, 3]]
    assert neighbour_shares(of_code - 0.5 * of_qualifier.flip(0), codes, qualifiers) == (1, 1)
    assert neighbour_shares(0.5 * of_code + of_qualifier, codes, qualifiers) == (0, 1)
    assert neighbour_shares(of_code + 0.5 * torch.eye(4)[[2, 3, 3, 2]], codes, qualifiers) == (1, 0)


def test_whitening_spreads_a_runs_descriptions(tiny_run, tmp_path):
    raw, whitened, *_ = (row for row in compare(tiny_run.out, None) if row[0] == "final hidden states")
    assert whitened[2] > raw[2] and abs(whitened[3]) < raw[3]
    with pytest.raises(InputError, match="is no run"):
        compare(tmp_path, None)
