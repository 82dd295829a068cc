"""What each of the two processes of `test_distributed.py` runs: `launched.py FOLDER RECIPE SOURCE`."""

import shutil
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from safetensors.torch import save_model

from transformers_gloc.distributed import on_main, processes
from transformers_gloc.training.hbert.plan import run_phenotyping
from transformers_gloc.training.hbert.settings import load_settings
from transformers_gloc.training.loop_trainer import LoopTrainer
from transformers_gloc.training.recipe import load_recipe
from transformers_gloc.training.runner.run import run_recipe
from transformers_gloc.training.stages import grpo
from transformers_gloc.training.trainers.loop import fit

#: With so large an epsilon and no clipping, the change of a weight is all but a weighted sum of its gradients.
LINEAR = "adam_epsilon: 100, max_grad_norm: 0, load_best_model_at_end: false"
AS_ON_A_GPU = "dataloader_num_workers: 1, dataloader_multiprocessing_context: fork"
COMPARED = {
    "sft": [
        f"sft.trainer={{{LINEAR}, {AS_ON_A_GPU}, gradient_accumulation_steps: 3}}",
        "sft.learning_rate=1",
        "sft.weight_decay=0",
    ],
    "direct": [f"direct.trainer={{{LINEAR}}}", "direct.learning_rate=10", "direct.weight_decay=0"],
}
THRIFTY = "{lora_rank: 2, bf16: true, trainer: {activation_checkpointing: true, gradient_accumulation_steps: 4}}"


class Killed(Exception):
    pass


def run_killed_once(out, recipe, stage, step):
    training_step = LoopTrainer.training_step

    def dying(self, *args):
        if self.state.global_step == step:
            raise Killed
        return training_step(self, *args)

    on_main((out / "stages" / stage / "stage.json").unlink)()
    with suppress(Killed), patch.object(LoopTrainer, "training_step", dying):
        run_recipe(None, out, recipe, stage)
    assert list((out / "stages" / f"{stage}.partial").glob(f"*/checkpoint-{step}"))
    run_recipe(None, out, recipe, stage)


def main(folder, recipe, source):
    for stage, overrides in COMPARED.items():
        run_killed_once(folder / "compared", load_recipe(recipe, overrides), stage, 2)

    def fit_and_show(trainer, description):
        fit(trainer, description)
        (folder / f"wrapper-{processes().process_index}").write_text(type(trainer.model_wrapped).__name__)
        save_model(trainer.given_model, folder / f"grpo-{processes().process_index}.safetensors")

    overrides = [f"{stage}={THRIFTY}" for stage in ("sft", "grpo")]
    overrides += ["baselines={systems: [lightgbm_counts, gru], recurrent: {max_steps: 2}}"]
    overrides += ["evaluation={evidence_cases: 4, interventions: routes}"]
    with patch.object(grpo, "fit", fit_and_show):
        whole = run_recipe(source, folder / "whole", load_recipe(recipe, overrides))
    on_main(shutil.copytree)(whole.out / "predictions", folder / "predictions")
    on_main((whole.out / "metrics.json").rename)(folder / "metrics.json")
    on_main((whole.folder("sft") / "model.safetensors").rename)(folder / "unkilled.safetensors")
    run_killed_once(whole.out, whole.given, "sft", 1)

    brief = [f"{loop}={{max_steps: 2, batch_size: 4, checkpoints: 1}}" for loop in ("pretraining", "finetuning")]
    run_phenotyping(source, folder / "phenotypes", load_settings(None, ["model.hidden_size=16", *brief]))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
