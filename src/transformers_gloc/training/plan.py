"""The stages of a recipe, in their order, and what each depends on."""

from .baselines import train_baselines
from .recipe import RECIPE_FILE
from .runner.scheduler import Stage
from .settings import Recipe
from .stages.backbone import build_backbone
from .stages.calibration import calibrate_model
from .stages.descriptions import build_descriptions
from .stages.direct import train_direct
from .stages.distillation import distil_encoder
from .stages.encoder import pretrain_encoder
from .stages.evaluation import evaluate_run
from .stages.forecasting import train_forecaster
from .stages.global_alignment import align_globally
from .stages.grpo import train_grpo
from .stages.local_alignment import align_locally
from .stages.rationales import write_rationales
from .stages.sft import train_sft
from .stages.single_task import train_single_tasks
from .stages.vocabulary import build_vocabulary
from .stages.warmup import warm_up_encoder


def plan(recipe: Recipe) -> dict[str, Stage]:
    teacher_reads = "direct" if recipe.rationales.teacher == "attribution" else "vocabulary"
    return {
        "vocabulary": Stage(build_vocabulary, ("data",), ("vocabulary", "questions")),
        "forecasting": Stage(train_forecaster, ("vocabulary",), ("seed", "forecasting")),
        "backbone": Stage(build_backbone, ("vocabulary",), ("seed", "backbone")),
        "descriptions": Stage(build_descriptions, ("backbone",), ("descriptions",)),
        "encoder": Stage(pretrain_encoder, ("descriptions",), ("encoder",)),
        "warmup": Stage(warm_up_encoder, ("encoder",), ("warmup",)),
        "distillation": Stage(distil_encoder, ("warmup",), ("distillation",)),
        "global_alignment": Stage(align_globally, ("distillation",), ("interface", "global_alignment")),
        "local_alignment": Stage(align_locally, ("global_alignment",), ("local_alignment",)),
        "direct": Stage(train_direct, ("local_alignment",), ("direct",)),
        "single_task": Stage(train_single_tasks, ("local_alignment",), ("single_task", "direct")),
        "rationales": Stage(write_rationales, (teacher_reads,), ("seed", "rationales")),
        "sft": Stage(train_sft, ("rationales", recipe.sft.start_from), ("sft",)),
        "grpo": Stage(train_grpo, ("sft",), ("grpo",)),
        "calibration": Stage(calibrate_model, ("grpo", "forecasting"), ("calibration",), ("model", RECIPE_FILE)),
        "baselines": (
            Stage(train_baselines, ("encoder",), ("seed", "baselines", "warmup"))
            if recipe.baselines.needs_encoder
            else Stage(train_baselines, ("vocabulary",), ("seed", "baselines"))
        ),
        "evaluation": Stage(
            evaluate_run,
            ("calibration", "baselines", "single_task", "direct"),
            ("evaluation",),
            ("predictions", "metrics.json", "report.html", RECIPE_FILE),
        ),
    }
