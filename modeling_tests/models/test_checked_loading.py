"""A newer or damaged checkpoint gets a clear error on every way in, and never random weights."""

import re

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForSequenceClassification, AutoProcessor, pipeline

from modeling_tests.checkpoints import edit_json, gloc_ehr, hbert, saved
from modeling_tests.command import gloc
from transformers_gloc.models import HBertForPreTraining


def truncate(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def drop_a_tensor(file):
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    del tensors[min(name for name in tensors if "layers.0" in name)]
    save_file(tensors, file, metadata={"format": "pt"})


def remove(file):
    file.unlink()


def setting(**changes):
    return lambda file: edit_json(file, **changes)


SHARED = [
    ("model.safetensors", truncate, "damaged"),
    ("model.safetensors", drop_a_tensor, "weights lack"),
    ("model.safetensors", remove, "no file named model.safetensors"),
    ("config.json", truncate, "not a valid JSON|damaged"),
    ("config.json", setting(format_version=99), "format version 99.*Upgrade"),
    ("config.json", setting(hidden_size=64), "another shape"),
    ("processor_config.json", remove, "processor_config.json"),
    ("processor_config.json", truncate, "not a valid JSON|damaged"),
]
GLOC_EHR = [
    ("config.json", setting(local_layers=[]), "no place for"),
    ("processor_config.json", setting(global_memory_size=5), "mixes the files of two"),
    ("ehr_vocabulary.safetensors", remove, "ehr_vocabulary.safetensors"),
    ("ehr_vocabulary.safetensors", truncate, "damaged"),
    ("tokenizer.json", remove, "tokenizer"),
    ("tokenizer.json", truncate, "damaged"),
]
HBERT = [
    ("config.json", setting(num_hidden_layers=2), "no place for"),
    ("processor_config.json", setting(tree={"codes": ["A"], "titles": ["A"], "parents": [[]]}), "mixes the files"),
    ("processor_config.json", setting(tree={}), "damaged"),
]


@pytest.mark.parametrize(("name", "damage", "message"), SHARED + GLOC_EHR)
def test_gloc_ehr(tmp_path, name, damage, message):
    damage((model := saved(tmp_path / "model", gloc_ehr())) / name)
    with pytest.raises((OSError, ValueError), match=message):
        pipeline("ehr-question-answering", model=str(model))
    for command in (["publish", model, "--physionet"], ["predict", model, tmp_path, "--task", "mortality", "--out"]):
        assert re.search(message, gloc(*command, tmp_path / "out.csv", fails=True))


@pytest.mark.parametrize(("name", "damage", "message"), SHARED + HBERT)
def test_hbert(tmp_path, name, damage, message):
    damage((model := saved(tmp_path / "model", hbert())) / name)
    with pytest.raises((OSError, ValueError), match=message):
        AutoModel.from_pretrained(model)
        AutoProcessor.from_pretrained(model)
    assert re.search(message, gloc("publish", model, "--physionet", tmp_path / "out", fails=True))


def test_only_a_head_that_the_checkpoint_never_had_may_be_new(tmp_path):
    model, _ = hbert()
    HBertForPreTraining(model.config).save_pretrained(tmp_path / "pretrained")
    _, report = AutoModelForSequenceClassification.from_pretrained(tmp_path / "pretrained", output_loading_info=True)
    assert set(report["missing_keys"]) == {"classifier.weight", "classifier.bias"}
    headless = {name: tensor for name, tensor in model.state_dict().items() if "classifier" not in name}
    model.save_pretrained(tmp_path / "headless", state_dict=headless)
    with pytest.raises(OSError, match="weights lack classifier"):
        AutoModelForSequenceClassification.from_pretrained(tmp_path / "headless")
