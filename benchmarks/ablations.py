"""Our additions and the paper's ablations, each in a copy of a run so that it reuses the stages that it leaves alone.

    python benchmarks/ablations.py RUN SCRATCH [NAME ...]

Each stops after the stage that it affects, and that stage is scored on the held-out split: an encoder through its own
heads, and a whole model through the pipeline, uncalibrated.
"""

import shutil
import sys
from pathlib import Path

import torch

from transformers_gloc.evaluation.evaluate import predict_held_out
from transformers_gloc.evaluation.evidence.analysis import EvidenceAnalysis
from transformers_gloc.evaluation.metrics.scores import score_predictions
from transformers_gloc.evaluation.predictions import prediction_table
from transformers_gloc.inference.loading import load_pipeline
from transformers_gloc.models.ehr_positions import pad_positions
from transformers_gloc.training.recipe import load_recipe
from transformers_gloc.training.runner.run import run_recipe
from transformers_gloc.training.stages.rationales import read_rationales, save_rationales
from transformers_gloc.training.stages.warmup import load_classifier
from transformers_gloc.training.teachers.attribution import word_reasoning

PLAIN_PRETRAINING = ["encoder={value_weight: 0, event_dropout: 0}"]
LONG_WARMUP = "warmup={epochs: 11, max_steps: 2000}"
NO_LABELS_IN_ENCODER = [
    "warmup.epochs=0",
    "distillation.epochs=0",
    "interface={use_mean_state: false, local_text_tokens: 0}",
    "direct={soft_targets: 0, early_stopping: true, event_dropout: 0, position_dropout: 0, max_steps: 600}",
]
#: A stay has 14 times as many events as pooled positions, so these steps see about as many positions.
BY_EVENT = ["vocabulary={pool_events: false, max_positions: 2048}", "encoder={keep_concept: 0, max_steps: 220}"]
ABLATIONS = {
    "paper": ("direct", [*PLAIN_PRETRAINING, *NO_LABELS_IN_ENCODER, *BY_EVENT]),
    "pooled": ("direct", [*PLAIN_PRETRAINING, *NO_LABELS_IN_ENCODER]),
    "warmup": ("warmup", [*PLAIN_PRETRAINING, LONG_WARMUP]),
    "value_loss": ("warmup", [LONG_WARMUP]),
    "ensemble": ("distillation", ["distillation.lightgbm_share=0"]),
    "no_summary_network": ("distillation", ["distillation={common_concepts: 0, batch_size: 64}"]),
    "lightgbm": ("distillation", []),
    "no_mean_state": ("direct", ["interface.use_mean_state=false"]),
    "direct": ("direct", []),
    "paper_sft": ("sft", ["sft={start_from: local_alignment, replay_weight: 0, citation_weight: 0}"]),
    "sft": ("sft", []),
    "hard_grpo": ("grpo", ["grpo.soft_targets=0"]),
    "grpo": ("grpo", []),
    "no_alignment": ("direct", ["global_alignment.epochs=0", "local_alignment.epochs=0"]),
    "lora": ("direct", ["direct.lora_rank=8"]),
    "no_evidence_terms": ("grpo", ["grpo={evidence_weight: 0, sufficiency_weight: 0}"]),
    "global_route_only": ("grpo", ["interface.local_layers=[]"]),
}
SHOWN = {
    "direct": ("auroc", "auprc", "calibration_error"),
    "reasoning": ("auroc", "auprc"),
    "reasoning_free": ("unsupported_share", "distinct_findings", "own_minus_other_support"),
}


def teach_knowing_the_label(workspace):
    """Stands in for the paper's LLM teacher: the same cases, with their rarest findings and their true outcome."""
    responses, vocabulary = [], workspace.vocabulary
    for rationale in read_rationales(workspace):
        case = workspace.store.cases[rationale.case]
        positions = workspace.positions(case, workspace.recipe.rationales, rationale.seed)
        findings, rarity = positions.findings(vocabulary), vocabulary.frequencies[positions.token_ids]
        cited = sorted(findings, key=lambda finding: rarity[findings[finding][0]])[: len(rationale.bullets)]
        reasoning = word_reasoning(dict.fromkeys(cited, 1 if case.label else -1))
        responses.append((case, rationale.seed, cited, reasoning, float(case.label)))
    save_rationales(workspace.store.cases, responses, workspace.folder("rationales"))


@torch.no_grad()
def score_encoder(workspace, stage):
    classifier, tables = load_classifier(workspace, stage), {}
    for index, task in enumerate(workspace.dataset.tasks):
        cases = workspace.store.labelled("held_out", task)
        batches = (map(workspace.positions, cases[start : start + 256]) for start in range(0, len(cases), 256))
        log_odds = torch.cat([classifier(**pad_positions(list(batch)))[:, index] for batch in batches])
        tables[task] = prediction_table(cases, log_odds.sigmoid().tolist())
    return score_predictions({"direct": tables})


def score_model(workspace, stage):
    ask, predictions, settings = load_pipeline(workspace.folder(stage)), {}, workspace.recipe.evaluation
    ask.model.generation_config.max_new_tokens = workspace.recipe.grpo.max_completion_tokens
    modes, analysis = ("direct",) if stage == "direct" else ("direct", "reasoning"), EvidenceAnalysis(ask)
    for task in workspace.dataset.tasks:
        predict_held_out(ask, workspace.dataset, task, {mode: mode for mode in modes}, predictions)
        if "reasoning" in modes:
            analysis.add_task(workspace.dataset, task, settings.evidence_cases, interventions=False)
    return score_predictions(predictions) + analysis.rows(settings.resamples)


def ablate(name, run, copy):
    (stage, overrides), is_new = ABLATIONS[name], not copy.exists()
    if is_new:
        shutil.copytree(run, copy)
    if name == "paper_sft" and is_new:
        teach_knowing_the_label(run_recipe(None, copy, load_recipe(run / "recipe.yaml"), until="rationales"))
    workspace = run_recipe(None, copy, load_recipe(run / "recipe.yaml", overrides), until=stage)
    return (score_encoder if stage in ("warmup", "distillation") else score_model)(workspace, stage)


def main(run, scratch, *names):
    for name in names or ABLATIONS:
        for row in ablate(name, Path(run), Path(scratch) / name):
            if row["metric"] in SHOWN.get(row["system"], ()) and row["low"] is not None:
                print(name, "{system} {task} {metric} {value:.3f} ({low:.3f}-{high:.3f})".format(**row), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
