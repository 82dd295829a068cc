import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from modeling_tests.training.runner import launched
from transformers_gloc.errors import InputError
from transformers_gloc.evaluation.evaluate import predict_held_out
from transformers_gloc.evaluation.predictions import read_predictions
from transformers_gloc.inference.loading import load_pipeline
from transformers_gloc.training.recipe import load_recipe
from transformers_gloc.training.runner import launch
from transformers_gloc.training.runner.run import run_recipe
from transformers_gloc.training.runner.workspace import Workspace
from transformers_gloc.training.settings import Loop
from transformers_gloc.training.stages.rationales import read_rationales

SCRIPTS = Path(__file__).parents[3] / "training_scripts"
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def start(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | ON_LOOPBACK, capture_output=True, text=True, timeout=600)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def launcher(kind):
    if kind == "ddp":
        return ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port"]
    return ["-m", "accelerate.commands.launch", "--config_file", SCRIPTS / "fsdp2.yaml", "--main_process_port"]


def weights(out, stage):
    return load_file(out / "stages" / stage / "model.safetensors")


@pytest.fixture(scope="module")
def one_process(tiny_run, tiny_recipe, tmp_path_factory):
    out = shutil.copytree(tiny_run.out, tmp_path_factory.mktemp("one") / "run")
    for stage, overrides in launched.COMPARED.items():
        run_recipe(None, out, load_recipe(tiny_recipe, overrides), stage)
    return out


@pytest.fixture(scope="module", params=["ddp", "fsdp2"])
def two_processes(request, tiny_run, tiny_recipe, tiny_hospital, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    shutil.copytree(tiny_run.out, folder / "compared")
    ended = start(*launcher(request.param), free_port(), launched.__file__, folder, tiny_recipe, tiny_hospital)
    assert ended.returncode == 0, ended.stderr[-5000:]
    wrapper = {"ddp": "DistributedDataParallel", "fsdp2": "FSDPGlocEhrForCausalLM"}[request.param]
    assert [file.read_text() for file in folder.glob("wrapper-*")] == [wrapper] * 2
    return folder


@pytest.mark.parametrize(("stage", "before"), [("direct", "local_alignment"), ("sft", "direct")])
def test_two_processes_give_the_loss_and_gradients_of_one(two_processes, one_process, tiny_run, stage, before):
    runs, initial = (two_processes / "compared", one_process), weights(tiny_run.out, before)
    two, one = ({name: weights(run, stage)[name] - initial[name] for name in initial} for run in runs)
    assert max(change.abs().max() for change in one.values()) > 1e-3
    torch.testing.assert_close(two, one, atol=1e-6, rtol=1e-3)
    for history in (one_process / "stages" / stage).glob("*/history.json"):
        logs = (json.loads((run / history.relative_to(one_process)).read_text()) for run in runs)
        two, one = ([row[name] for row in log if "loss" in row for name in ("loss", "grad_norm")] for log in logs)
        assert len(one) == 6 and two == pytest.approx(one, rel=1e-4)


def test_grpo_leaves_both_processes_with_the_same_new_weights(two_processes):
    first, second = (load_file(two_processes / f"grpo-{rank}.safetensors") for rank in (0, 1))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert any(weight.any() for name, weight in first.items() if "lora_B" in name)


def test_a_killed_stage_ends_as_if_it_had_not_been_with_lora_bf16_and_checkpointing(two_processes):
    whole = load_file(two_processes / "unkilled.safetensors")
    torch.testing.assert_close(weights(two_processes / "whole", "sft"), whole, atol=0, rtol=0)


def test_every_stage_runs_and_each_shared_rationale_cites_its_own_record(two_processes, tiny_recipe):
    systems = {row["system"] for row in json.loads((two_processes / "metrics.json").read_text())}
    assert {"direct", "reasoning", "local_route_off", "lightgbm_counts", "gru"} <= systems
    assert (two_processes / "phenotypes" / "embeddings.parquet").exists()
    run = Workspace(load_recipe(tiny_recipe), two_processes / "whole")
    alone = {}
    predict_held_out(load_pipeline(run.out), run.dataset, "mortality", {"direct": "direct"}, alone)
    shared = read_predictions(two_processes / "predictions")["direct"]["mortality"]
    assert shared[-1].to_pylist() == pytest.approx(alone["direct"]["mortality"][-1].to_pylist(), abs=1e-4)
    assert len(rationales := read_rationales(run)) == 28
    for rationale in rationales:
        view = run.positions(run.store.cases[rationale.case], run.recipe.rationales, rationale.seed)
        assert set(rationale.bullets) <= set(view.findings(run.vocabulary))


def test_a_launch_ends_with_the_error_of_the_one_process_that_fails(tmp_path, tiny_recipe):
    (tmp_path / "theirs").touch()
    on_two_gpus = (
        "import torch; torch.cuda.device_count = lambda: 2\n"
        "from transformers_gloc.training import recipe\n"
        "from transformers_gloc.training.runner import launch\n"
        f"launch.use_all_gpus(recipe.load_recipe({str(tiny_recipe)!r}))"
    )
    ended = start("-c", on_two_gpus, "run", tmp_path / "theirs", "--out", tmp_path, "--recipe", tiny_recipe)
    assert ended.returncode == 1 and "Using 2 of 2 GPUs." in ended.stderr
    assert ended.stderr.count("Error: ") == 1 and "Traceback" not in ended.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["theirs"]


@pytest.mark.parametrize(
    ("gpus", "rank", "used"), [(0, None, 0), (1, None, 0), (3, None, 2), (8, None, 8), (8, "0", 0)]
)
def test_a_run_takes_the_gpus_that_divide_its_batches(monkeypatch, gpus, rank, used):
    launches = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(launch, "launch", lambda count, command: launches.append(count))
    monkeypatch.setattr(sys, "exit", lambda status: None)
    if rank:
        monkeypatch.setenv("LOCAL_RANK", rank)
    launch.use_all_gpus(load_recipe("qwen3"))
    assert launches == ([used] if used else [])


@pytest.mark.parametrize(
    ("batch_size", "accumulation", "processes", "each"),
    [(32, 1, 1, (32, 1)), (32, 1, 4, (8, 1)), (2, 8, 4, (2, 2)), (4, 4, 8, (2, 1)), (4, 3, 2, (2, 3))],
)
def test_the_batch_of_a_step_is_the_recipes(batch_size, accumulation, processes, each):
    loop = Loop(batch_size=batch_size, trainer={"gradient_accumulation_steps": accumulation})
    assert launch.split_batch(loop, processes, "sft") == each


def test_a_batch_that_cannot_be_divided_is_refused_at_the_start():
    with pytest.raises(InputError, match="16 examples of a step of grpo cannot be divided among 32 processes"):
        launch.check_batches(load_recipe("cpu"), 32)
