import pytest

from benchmarks import full_size
from modeling_tests import tiny
from transformers_gloc.data.simulator import simulate
from transformers_gloc.training.recipe import load_recipe

NARROW = ["encoder={hidden_size: 24, value_size: 8}", "interface.resampler_num_heads=2"]


@pytest.mark.parametrize(("name", "branch"), [("qwen3", "warmup"), ("paper", "single_task")])
def test_the_large_recipes_take_a_step_of_every_stage_at_tiny_widths(tmp_path, name, branch):
    simulate(tmp_path / "hospital", 30)
    full_size.write_backbone(tmp_path / "backbone", tmp_path / "hospital", tiny.BACKBONE | {"vocab_size": 4608})
    with full_size.teacher_url() as url:
        flags = {"backbone": {"name": str(tmp_path / "backbone")}, "rationales": {"url": url}}
        recipe = load_recipe(name, full_size.shortened(1, 1) + NARROW, flags)
        rows = list(full_size.run_stages(tmp_path / "hospital", tmp_path / "run", recipe))
    trained = {row["stage"] for row in rows if row["steps"]}
    assert trained >= {"encoder", branch, "global_alignment", "local_alignment", "direct", "sft", "grpo"}
    assert all(row["peak_gb"] > 0 for row in rows) and (tmp_path / "run" / "metrics.json").exists()
