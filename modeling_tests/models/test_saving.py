"""A checkpoint survives being loaded and saved, and carries only the code that it runs."""

import shutil
from pathlib import Path

import pytest
from transformers import AutoModel, AutoProcessor, pipeline

from modeling_tests.checkpoints import gloc_ehr, hbert, saved
from transformers_gloc.hub.export import files_of

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format_1" / "gloc_ehr"


def test_a_loaded_checkpoint_is_saved_whole_also_over_itself(tmp_path):
    pipeline("ehr-question-answering", model=str(FORMAT_1)).save_pretrained(tmp_path / "pipeline")
    saved(tmp_path / "parts", [auto.from_pretrained(FORMAT_1) for auto in (AutoModel, AutoProcessor)])
    again = shutil.copytree(FORMAT_1, tmp_path / "again")
    pipeline("ehr-question-answering", model=str(again)).save_pretrained(again)
    copies = [files_of(tmp_path / name) for name in ("pipeline", "parts", "again")]
    assert copies[0].keys() == copies[1].keys() == copies[2].keys() > files_of(FORMAT_1).keys()
    weights = "description_backbone/model.safetensors"
    assert {files[weights].read_bytes() for files in copies} == {(FORMAT_1 / weights).read_bytes()}
    assert AutoModel.from_pretrained(again).config.site_fingerprint == "545975500ebf4901"


@pytest.mark.parametrize("make", [gloc_ehr, hbert])
def test_a_mistyped_keyword_gives_its_own_error(tmp_path, make):
    with pytest.raises(TypeError, match="dytpe"):
        AutoModel.from_pretrained(saved(tmp_path, make()), dytpe="float32")


@pytest.mark.parametrize(("make", "other"), [(gloc_ehr, "class HBert"), (hbert, "class GlocEhr")])
def test_a_checkpoint_carries_no_trainer_and_nothing_of_the_other_model(tmp_path, make, other):
    code = "".join(file.read_text() for file in saved(tmp_path, make()).glob("*.py"))
    assert "class " in code and other not in code and "Trainer:" not in code and "Trainer(" not in code
