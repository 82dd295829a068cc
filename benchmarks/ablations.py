"""The paper's ablations, each in a copy of a run so that it reuses the stages that it leaves alone.

    python benchmarks/ablations.py RUN SCRATCH [NAME ...]

An ablation of direct training stops there, and is compared with the run's own `direct` stage.
"""

import json
import shutil
import sys
from pathlib import Path

from transformers_gloc.evaluation.asking import load_pipeline
from transformers_gloc.evaluation.metrics import score_predictions
from transformers_gloc.evaluation.results import predict_held_out
from transformers_gloc.training.recipe import load_recipe
from transformers_gloc.training.runner import run_recipe

ABLATIONS = {
    "direct_stage": ("direct", []),
    "no_alignment": ("direct", ["global_alignment.epochs=0", "local_alignment.epochs=0"]),
    "lora": ("direct", ["direct.lora_rank=8"]),
    "sft_only": ("evaluation", ["grpo.epochs=0"]),
    "no_evidence_terms": ("evaluation", ["grpo.evidence_weight=0", "grpo.sufficiency_weight=0"]),
    "global_route_only": ("evaluation", ["interface.local_layers=[]"]),
}
SHOWN = {
    "direct": ("auroc", "auprc"),
    "reasoning": ("auroc", "auprc"),
    "reasoning_free": ("unsupported_share", "distinct_findings", "own_minus_other_support"),
}


def ablate(run, copy, stage, overrides):
    if not copy.exists():
        shutil.copytree(run, copy)
    recipe = load_recipe(run / "recipe.yaml", [*overrides, "evaluation.interventions=false"])
    workspace = run_recipe(None, copy, recipe, until=stage)
    if stage == "evaluation":
        return json.loads((copy / "metrics.json").read_text())
    ask, predictions = load_pipeline(workspace.folder(stage)), {}
    for task in workspace.dataset.tasks:
        predict_held_out(ask, workspace.dataset, task, {"direct": "direct"}, predictions)
    return score_predictions(predictions)


def main(run, scratch, *names):
    for name in names or ABLATIONS:
        for row in ablate(Path(run), Path(scratch) / name, *ABLATIONS[name]):
            if row["metric"] in SHOWN.get(row["system"], ()) and row["low"] is not None:
                print(name, "{system} {task} {metric} {value:.3f} ({low:.3f}-{high:.3f})".format(**row), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
