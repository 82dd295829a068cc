import json
import signal
import subprocess
import sys
from contextlib import suppress

import torch
from safetensors.torch import load_file

from transformers_gloc.training.plan import plan
from transformers_gloc.training.recipe import load_recipe
from transformers_gloc.training.runner import stage_cache
from transformers_gloc.training.runner.run import run_recipe
from transformers_gloc.training.trainers import loop

DIES_IN_SFT = """
import os, signal, sys
from transformers_gloc.training.runner import script
from transformers_gloc.training.trainers import loop

def on_save(self, args, state, control, **_):
    if args.output_dir.endswith("hard") and state.global_step == 2:
        os.truncate(f"{args.output_dir}/checkpoint-2/trainer_state.json", 10)
        os.kill(os.getpid(), signal.SIGKILL)

loop.ProgressBar.on_save = on_save
script.run_stage("sft", None)
"""


def assert_same_weights(out, run, stage):
    both = (load_file(folder / "stages" / stage / "model.safetensors") for folder in (out, run.out))
    torch.testing.assert_close(*both, atol=0, rtol=0)


def test_a_run_that_dies_in_every_loop_and_stage_ends_as_one_that_never_did(
    tiny_run, tiny_hospital, tiny_recipe, tmp_path, monkeypatch
):
    died, finish, recipe = set(), stage_cache._finish, load_recipe(tiny_recipe)

    def die_once(place):
        if place not in died:
            died.add(place)
            raise KeyboardInterrupt

    def in_last_step(self, args, state, *_, **__):
        if state.global_step == state.max_steps:
            die_once(args.output_dir)

    monkeypatch.setattr(loop.ProgressBar, "on_step_end", in_last_step)
    monkeypatch.setattr(stage_cache, "_finish", lambda folder, *rest: die_once(folder.name) or finish(folder, *rest))
    for _ in range(100):
        with suppress(KeyboardInterrupt):
            run_recipe(tiny_hospital, tmp_path, recipe)
            break
    assert died > set(plan(recipe))
    for stage in ("direct", "sft", "grpo"):
        assert_same_weights(tmp_path, tiny_run, stage)
    assert json.loads((tmp_path / "metrics.json").read_text())


def test_a_process_that_is_killed_while_it_writes_a_checkpoint_leaves_a_run_that_resumes(
    tiny_run, run_copy, tiny_recipe
):
    (run_copy / "stages" / "sft" / "stage.json").unlink()
    command = [sys.executable, "-c", DIES_IN_SFT, "--config", tiny_recipe, "--output_dir", run_copy]
    assert subprocess.run(command, capture_output=True, timeout=300).returncode == -signal.SIGKILL
    run_recipe(None, run_copy, load_recipe(tiny_recipe), "sft")
    assert_same_weights(run_copy, tiny_run, "sft")
