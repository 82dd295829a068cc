import pytest
import torch

from transformers_gloc.inference.sharing import map_shared, resumable


def test_a_killed_job_does_only_what_is_left_and_leaves_no_journal(tmp_path):
    journal, done = tmp_path / "answers", []

    def job(dies_at=None):
        def square(number):
            if number == dies_at:
                raise KeyboardInterrupt
            done.append(number)
            return number**2

        with resumable(journal):
            return [list(map_shared(square, numbers.__iter__, "same name")) for numbers in (range(3), range(3, 7))]

    with pytest.raises(KeyboardInterrupt):
        job(dies_at=6)
    torn = max(journal.iterdir())
    torn.write_bytes(torn.read_bytes()[:-2])
    done.clear()
    assert job() == [[0, 1, 4], [9, 16, 25, 36]] and done == [5, 6] and not journal.exists()


def test_exact_work_stays_in_float32(tmp_path):
    def dtypes(**options):
        return list(map_shared(lambda x: (x @ x).dtype, [torch.ones(2, 2)].__iter__, "product", **options))

    with resumable(tmp_path / "answers", bf16=True):
        assert dtypes() + dtypes(exact=True) == [torch.bfloat16, torch.float32]
    assert dtypes() == [torch.float32]
