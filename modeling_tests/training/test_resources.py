import shutil
from types import SimpleNamespace

import pytest
from transformers import Qwen3Config

from benchmarks.full_size import QWEN3
from transformers_gloc.errors import InputError
from transformers_gloc.training import resources
from transformers_gloc.training.recipe import load_recipe
from transformers_gloc.training.resources import GB, estimate
from transformers_gloc.training.runner.run import run_recipe


@pytest.fixture
def backbone(tmp_path):
    """Qwen3-1.7B's config, with no weights."""
    Qwen3Config(**QWEN3).save_pretrained(tmp_path / "backbone")
    return {"backbone": {"name": str(tmp_path / "backbone")}}


def test_recipe_qwen3_fits_24_gb_at_the_papers_sizes_and_only_with_lora(backbone):
    def most(*settings):
        needs = estimate(load_recipe("qwen3", settings, backbone), 10_000, 20_561, 2048, bf16=True)
        return max(need.memory for need in needs.values()) / GB

    assert most() < 22 and most("sft.lora_rank=0") > 32


def test_the_weights_are_those_of_a_real_checkpoint(tiny_run):
    recipe, vocabulary = tiny_run.recipe.model_copy(deep=True), tiny_run.vocabulary
    recipe.backbone.vocab_size = tiny_run.config().vocab_size
    kept = estimate(recipe, vocabulary.num_concepts, len(vocabulary), 64, bf16=False)["direct"].kept
    assert kept == pytest.approx((tiny_run.folder("direct") / "model.safetensors").stat().st_size, rel=0.2)


@pytest.mark.parametrize(
    ("memory", "disk", "message"), [(24, 500, "of sft and grpo do not fit"), (80, 20, "Free some space")]
)
def test_what_cannot_fit_is_refused_before_any_stage(tiny_run, backbone, tmp_path, monkeypatch, memory, disk, message):
    monkeypatch.setattr(resources, "_memory", lambda: ("GPU memory", memory * GB))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=disk * GB))
    recipe = load_recipe("qwen3", ["sft.lora_rank=0", "grpo.lora_rank=0"], backbone)
    with pytest.raises(InputError, match=rf"needs up to \d+.\d GB of GPU memory.*{message}"):
        run_recipe(tiny_run.dataset.path, tmp_path / "run", recipe)
    assert not (tmp_path / "run" / "stages" / "vocabulary").exists()
