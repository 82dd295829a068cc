import numpy as np

from transformers_gloc.inference import timelines
from transformers_gloc.training.examples import cutting


def test_the_store_is_the_same_in_any_parts_and_with_workers(tiny_run, tmp_path_factory, monkeypatch):
    questions = tiny_run.recipe.questions.model_copy(update={"moments": 200})

    def write():
        folder = tmp_path_factory.mktemp("store")
        return cutting.write_case_store(
            folder, tiny_run.dataset, tiny_run.vocabulary, tiny_run.recipe.vocabulary, questions
        )

    whole, moments = write()
    monkeypatch.setattr(timelines, "ROWS_AT_ONCE", 2000)
    monkeypatch.setattr(cutting, "CUTS_AT_ONCE", 7)
    monkeypatch.setattr(cutting, "count_workers", lambda *_: 2)
    parted, same_moments = write()
    assert whole.cases == parted.cases and moments == same_moments and moments
    for case in whole.cases:
        np.testing.assert_equal(vars(whole.events(case.record)), vars(parted.events(case.record)))
    for case in whole.cases[::50]:
        ((_, record),) = tiny_run.dataset.records([case.subject_id])
        expected = tiny_run.processor.cut(record, case.prediction_time).events
        np.testing.assert_array_equal(whole.events(case.record).row, expected.row)
