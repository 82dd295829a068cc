"""The library's own ways to upload."""

from pathlib import Path

import pytest
from transformers import AutoModel, TrainingArguments

from modeling_tests.checkpoints import gloc_ehr, hbert
from transformers_gloc.errors import InputError
from transformers_gloc.models import EhrQuestionAnsweringPipeline
from transformers_gloc.training.loop_trainer import LoopTrainer
from transformers_gloc.training.settings import Loop
from transformers_gloc.training.trainers.loop import make_arguments


def parts(terms):
    model, processor = gloc_ehr(terms)
    return [model, processor, EhrQuestionAnsweringPipeline(model, processor=processor), *hbert(terms)]


def trainer(terms, folder, **arguments):
    arguments = TrainingArguments(str(folder), hub_model_id="lab/model", use_cpu=True, report_to="none", **arguments)
    return LoopTrainer(hbert(terms)[0], arguments)


@pytest.mark.parametrize("terms", ["credentialed", "unknown"])
def test_what_is_not_open_is_refused_before_any_request(hub, tmp_path, terms):
    for part in parts(terms):
        with pytest.raises(PermissionError, match="gloc publish"):
            part.push_to_hub("lab/model", private=True)
        with pytest.raises(PermissionError, match="gloc publish"):
            part.save_pretrained(tmp_path / "saved", push_to_hub=True)
    with pytest.raises(PermissionError):
        hbert(terms)[1].save_pretrained(tmp_path / "saved", True)
    assert not hub.requests and not (tmp_path / "saved").exists()


def test_a_pipeline_is_as_closed_as_either_part_and_no_local_path_is_pushed(hub, tmp_path):
    ask = EhrQuestionAnsweringPipeline(gloc_ehr("open")[0], processor=gloc_ehr("unknown")[1])
    for part in (ask, gloc_ehr("open", description_backbone=str(tmp_path))[0]):
        with pytest.raises(PermissionError, match="gloc publish"):
            part.push_to_hub("lab/model")
    assert not hub.requests


def test_what_is_open_is_pushed(hub, tmp_path):
    for number, part in enumerate(parts("simulated")):
        part.push_to_hub(f"lab/pushed-{number}")
        part.save_pretrained(tmp_path / str(number), push_to_hub=True, repo_id=f"lab/saved-{number}")
    for way in ("pushed", "saved"):
        assert all("upload_guard.py" in hub.repos[f"lab/{way}-{number}"].files for number in range(5))
        assert {"model.safetensors", "ehr_vocabulary.safetensors"} <= hub.repos[f"lab/{way}-2"].files.keys()


def test_a_checkpoint_is_pushed_with_its_description_backbone_and_saved_whole_from_the_hub(hub, tmp_path):
    old = Path(__file__).parents[1] / "fixtures" / "format_1" / "gloc_ehr"
    AutoModel.from_pretrained(old).save_pretrained(tmp_path / "pushed", push_to_hub=True, repo_id="lab/model")
    AutoModel.from_pretrained("lab/model").save_pretrained(tmp_path / "saved")
    weights = "description_backbone/model.safetensors"
    assert (tmp_path / "saved" / weights).read_bytes() == (old / weights).read_bytes()
    with pytest.raises(PermissionError):
        AutoModel.from_pretrained(old, data_terms="unknown").save_pretrained(tmp_path / "closed", push_to_hub=True)
    assert list(hub.repos) == ["lab/model"]


def test_a_trainer_refuses_at_construction_or_sends_the_model_alone(hub, tmp_path):
    with pytest.raises(PermissionError, match="gloc publish"):
        trainer("credentialed", tmp_path, push_to_hub=True)
    with pytest.raises(PermissionError, match="gloc publish"):
        trainer("unknown", tmp_path).push_to_hub()
    assert not hub.requests
    (tmp_path / "completions.parquet").write_text("patients")
    trainer("open", tmp_path, push_to_hub=True).save_model()
    sent = {name for name in hub.repos["lab/model"].files if not name.endswith(".py")}
    assert sent == {"README.md", "config.json", "model.safetensors"}


@pytest.mark.parametrize("key", ["push_to_hub", "log_completions_hub_repo"])
def test_a_recipe_cannot_turn_uploads_on(tmp_path, key):
    with pytest.raises(InputError, match="gloc publish"):
        make_arguments(TrainingArguments, Loop(trainer={key: True}), tmp_path, 1, 0, None)
