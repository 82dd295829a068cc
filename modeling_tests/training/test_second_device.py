import shutil

import torch

from modeling_tests.second_device import DEVICE, second_device
from transformers_gloc.inference.loading import load_pipeline
from transformers_gloc.training.plan import plan
from transformers_gloc.training.recipe import load_recipe
from transformers_gloc.training.runner.run import run_recipe


def test_the_emulation_notices_what_a_gpu_refuses():
    with second_device() as device:
        there, here = torch.ones(1, 1, 2, 2).to(DEVICE), torch.ones(1, 1, 2, 2)
        assert (there * 2).device == there[[0]].device == DEVICE != there.cpu().device and not device.faults
        _ = there + here, there.numpy(), here[there.bool()]
        torch.nn.functional.scaled_dot_product_attention(there, there, there, attn_mask=there.clone().requires_grad_())
    assert len(device.faults) == 4


def test_every_stage_and_the_pipeline_run_on_a_second_device(run_copy, tiny_recipe):
    overrides = ["single_task.enabled=true", "evaluation.evidence_cases=2", "backbone.max_steps=2"]
    overrides += ["baselines={systems: [gru], recurrent: {max_steps: 1}}", "grpo.max_completion_tokens=8"]
    recipe = load_recipe(tiny_recipe, overrides)
    for stage in plan(recipe).keys() - {"vocabulary"}:
        shutil.rmtree(run_copy / "stages" / stage, ignore_errors=True)
    with second_device() as device:
        run = run_recipe(None, run_copy, recipe)
        ask, (_, record) = load_pipeline(run_copy), next(run.dataset.records())
        for options in ({"explain": False}, {"effects": True}, {"seed": 1}, {"grounded": False}):
            answers = ask([{"task": task} for task in ask.processor.tasks], record=record, **options)
            assert all(0 < answer["probability"] < 1 for answer in answers)
        assert ask.model.device == DEVICE
    assert not device.faults
    assert device.layers["device"] > 1000 and not device.layers["host"]
