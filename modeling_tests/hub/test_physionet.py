"""The bundle, and through it what any release holds."""

import hashlib
import json
import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoProcessor

from modeling_tests.checkpoints import VISITS, edit_json, hbert, saved
from modeling_tests.command import gloc
from transformers_gloc.hub.export import files_of
from transformers_gloc.inference.adaptation import embed_descriptions
from transformers_gloc.inference.loading import load_pipeline


def test_the_bundle_loads_and_its_checksums_verify(hub, tiny_run, tmp_path):
    gloc("publish", tiny_run.out, "--physionet", out := tmp_path / "bundle")
    sums = {name: digest for digest, name in map(str.split, (out / "SHA256SUMS.txt").read_text().splitlines())}
    files = {name: file for name, file in files_of(out).items() if name != "SHA256SUMS.txt"}
    assert sums == {name: hashlib.sha256(file.read_bytes()).hexdigest() for name, file in files.items()}
    assert {"README.md", "LICENSE.txt", "PROJECT_DESCRIPTION.md", "modeling_gloc_ehr.py"} <= set(sums)
    original = load_pipeline(tiny_run.out).model.state_dict()
    torch.testing.assert_close(AutoModel.from_pretrained(out).state_dict(), original, atol=0, rtol=0)
    assert AutoProcessor.from_pretrained(out).tasks.keys() == tiny_run.dataset.tasks.keys() and not hub.requests


def test_nothing_private_leaves_in_a_file_or_behind_a_link(tiny_run, tmp_path):
    model = shutil.copytree(tiny_run.out / "model", tmp_path / "model")
    secret = "subject 10009999"
    for name in ("predictions.csv", "notes.py", "README.md", "rationales.json", "description_backbone/extra.json"):
        (model / name).write_text(secret)
    (model / "optimizer.pt").write_bytes(pickle.dumps(secret))
    (model / "ehr_events.py").unlink()
    (model / "ehr_events.py").symlink_to(model / "predictions.csv")
    (model / "data").symlink_to(tiny_run.out / "data")
    save_file(load_file(model / "model.safetensors"), model / "new", metadata={"format": "pt", "cases": secret})
    (model / "new").replace(model / "model.safetensors")
    backbone = (model / "description_backbone").rename(tmp_path / "backbone")
    paths = {"_name_or_path": str(model), "trained_on": r"C:\Users\jqdoe\cohort", "data_origins": None}
    edit_json(model / "config.json", description_backbone=str(backbone), **paths)
    edit_json(model / "tokenizer_config.json", name_or_path=str(backbone), merges_source=str(backbone / "merges.txt"))

    gloc("publish", model, "--physionet", out := tmp_path / "bundle")
    for name, file in files_of(out).items():
        assert not any(text.encode() in file.read_bytes() for text in (secret, str(tmp_path), "jqdoe")), name
        assert not file.is_symlink() and file.suffix in (".json", ".py", ".safetensors", ".md", ".txt")
    assert json.loads((out / "config.json").read_text())["trained_on"] == "cohort"
    shutil.rmtree(backbone)
    ask = load_pipeline(out)
    rows = embed_descriptions(ask, ask.processor.vocabulary.typed_descriptions()[:5])
    torch.testing.assert_close(rows, ask.model.model.ehr_encoder.descriptions[:5], atol=1e-4, rtol=0)
    assert "embeds new codes" in gloc("publish", model, "--physionet", out, fails=True)


def test_rare_codes_leave_only_from_open_data(tmp_path):
    closed, opened = (saved(tmp_path / terms, hbert(terms, min_patients=1)) for terms in ("credentialed", "open"))
    assert "very few patients" in gloc("publish", closed, "--physionet", tmp_path / "out", fails=True)
    gloc("publish", opened, "--physionet", tmp_path / "out")
    inputs = AutoProcessor.from_pretrained(tmp_path / "out")(VISITS)
    assert AutoModel.from_pretrained(tmp_path / "out")(**inputs).pooler_output.shape == (2, 8)


@pytest.mark.parametrize("name", ["PROJECT_DESCRIPTION.md", "mine.txt"])
def test_a_bundle_is_replaced_unless_the_user_has_worked_on_it(tmp_path, name):
    arguments = ["publish", saved(tmp_path / "model", hbert("credentialed")), "--physionet", out := tmp_path / "out"]
    assert "SHA256SUMS.txt" in gloc(*arguments, "--dry-run") and not out.exists()
    for _ in range(2):
        gloc(*arguments)
    (out / name).write_text("mine")
    assert name in gloc(*arguments, fails=True) and (out / name).read_text() == "mine"
