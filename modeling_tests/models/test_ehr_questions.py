import pytest
import torch

from modeling_tests import tiny
from transformers_gloc.models import EhrQuestionAnsweringPipeline, GlocEhrProcessor, RecordError
from transformers_gloc.models.ehr_questions import find_test
from transformers_gloc.models.ehr_vocabulary import Concept, EhrVocabulary

LOW_SODIUM = "Will Sodium be low in the next 24 hours?"
TESTS = ("Sodium", "Sodium, Urine", "Platelet count", "Cuff mean pressure", "Invasive mean pressure")


@pytest.fixture
def ask(model, processor):
    return EhrQuestionAnsweringPipeline(model, processor=processor)


@pytest.mark.parametrize(
    ("name", "test"),
    [("sodium", "Sodium"), ("urine sodium", "Sodium, Urine"), ("the platelets", "Platelet count"), ("the", None)],
)
def test_a_test_is_found_by_its_name_or_part_of_it(name, test):
    assert find_test(name, TESTS) == test


def test_a_name_that_several_tests_share_is_refused_with_theirs():
    with pytest.raises(RecordError, match="Cuff mean pressure; Invasive mean pressure"):
        find_test("mean pressure", TESTS)


def test_names_that_no_question_could_tell_apart_are_one_test():
    names = ("Urea nitrogen", "UREA, NITROGEN", "Urea")
    concepts = [Concept(str(code), name, "measurement", "cohort", "") for code, name in enumerate(names)]
    assert EhrVocabulary(concepts).tests == {"Urea nitrogen": [2, 3], "Urea": [4]}


def test_a_question_is_worded_as_in_training(processor):
    task = processor.find_task(None, "will this patient’s  LACTATE be high in the next 6.0 hours")
    assert task.question == "Will this patient's Lactate be high in the next 6 hours?"
    assert (task.test, task.direction, task.is_calibrated) == ("Lactate", 1, False)
    assert task.probability(0, "direct") == pytest.approx(task.threshold) == 0.2


@pytest.mark.parametrize(
    "question",
    [
        "Will sodium be low in the next 48 hours?",
        "Will sodium be normal in the next 24 hours?",
        "Will sodium not be low in the next 24 hours?",
        "Will gout be low in the next 24 hours?",
        "Will sodium or lactate be low in the next 24 hours?",
    ],
)
def test_a_question_that_fits_no_template_is_refused_with_the_templates(processor, question):
    with pytest.raises(RecordError, match=r"(?s)Will \{test\} be.*one of 6, 24"):
        processor.find_task(None, question)


def test_a_pretrained_backbone_takes_any_horizon():
    task = tiny.processor(open_questions=True).find_task(None, "Will sodium be low in the next 48 hours?")
    assert task.test == "Sodium"


def test_the_templates_are_saved(processor, tmp_path):
    processor.save_pretrained(tmp_path)
    assert GlocEhrProcessor.from_pretrained(tmp_path).find_task(None, LOW_SODIUM) == processor.find_task(
        None, LOW_SODIUM
    )


def test_the_pointer_is_at_the_latest_stays_position_of_the_test(ask):
    record = [tiny.event(-900, "HOSPITAL_ADMISSION"), tiny.event(-890, "SODIUM", 120), *tiny.record()]
    positions = ask.preprocess({"record": record, "question": LOW_SODIUM}).positions
    assert (positions.record_rows([positions.asked]), positions.direction) == ([7], -1)


def test_a_test_that_is_absent_or_lies_in_the_future_is_not_pointed_at(ask):
    record = [row for row in tiny.record() if row["code"] != "SODIUM"]
    case = {"question": LOW_SODIUM, "prediction_time": tiny.CUT}
    assert ask.preprocess({"record": record, **case}).positions.direction == 0
    assert ask(record=[*record, tiny.event(25, "SODIUM", 110)], **case) == ask(record=record, **case)


def test_the_pointer_changes_only_its_own_row_and_is_cut_with_its_position(model, processor):
    inputs = processor([LOW_SODIUM, tiny.QUESTION], [tiny.record(), tiny.record(1)])
    pointed = model(**inputs).logits[:, -1]
    unpointed = model(**{name: value for name, value in inputs.items() if name != "ehr_asked"}).logits[:, -1]
    assert not torch.allclose(pointed[0], unpointed[0], atol=1e-3)
    torch.testing.assert_close(pointed[1], unpointed[1])
    inputs["ehr_attention_mask"][0, inputs["ehr_asked"][0, 0]] = False
    ehr_inputs = {name: value for name, value in inputs.items() if name.startswith("ehr_")}
    assert not model.model.encode_records(**ehr_inputs).asked_states.any()
