"""The teachers of stage `distillation`, made from a run's cases and settings, and what is kept of them."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score
from transformers import TrainingArguments, set_seed

from ...errors import InputError
from ...evaluation.metrics.scores import metric_row
from ...models.ehr_positions import Positions, make_many_positions
from ...progress import progress, say
from ..examples.augmentation import augment
from ..examples.bank import PositionBank
from ..examples.sampling import examples_a_step
from ..loop_trainer import LoopTrainer
from ..runner.workspace import Workspace
from ..teachers.blend import Blend, fit_blend
from ..teachers.cohort import Cohort, TaskCases, Teacher, deal_folds
from ..teachers.columns import Columns
from ..teachers.networks import MIXED_SHARE, NetworkForTeaching, NetworkTargets, NetworkTeacher
from ..teachers.parent import ParentTeacher
from ..teachers.regression import RegressionTeacher
from ..teachers.trees import grow_trees
from ..trainers.loop import fit, make_arguments
from ..trainers.precision import has_bf16, tune_attention
from .encoder import ENCODER_FILE
from .warmup import new_classifier

OUT_OF_FOLD_FILE, TEACHERS_FILE = "out_of_fold.parquet", "teachers.json"
KEPT_COLUMNS = ("task", "subject_id", "prediction_time", "hours_since_admission", "is_standard", "weight")
#: A small cohort gets up to this many copies of each record, with event dropout, until it has about as many rows.
MOST_COPIES, ENOUGH_ROWS = 3, 16_000
#: The seeds of the teaching networks lie this far apart, so that runs with neighbouring seeds share none.
MEMBER_SEEDS = 1000
ENCODER_PARTS = 3


def gather_cohort(workspace: Workspace) -> Cohort:
    recipe, store = workspace.recipe, workspace.store
    by_task = {task: store.followed(task) for task in workspace.dataset.tasks}
    records = np.unique([case.record for cases in by_task.values() for case in cases])
    copies = int(np.clip(ENOUGH_ROWS // len(records), 1, MOST_COPIES)) if recipe.distillation.event_dropout else 1
    random, sizes = np.random.default_rng(recipe.seed), recipe.vocabulary
    augmentation = recipe.distillation.model_copy(update={"position_dropout": 0})

    def parts() -> Iterator[list[Positions]]:
        with progress(None, "Reading the cases", copies * len(records), delay=2) as bar:
            for copy in range(copies):
                for part in store.scan(records):
                    events = [augment(each, augmentation, random) for each in part] if copy else part
                    yield make_many_positions(events, workspace.vocabulary, sizes.pool_events, sizes.max_positions)
                    bar.update(len(part))

    fold_of, tasks = deal_folds(by_task.values(), recipe.distillation.folds, random), []
    for name, cases in by_task.items():
        own, folds = records.searchsorted([case.record for case in cases]), [fold_of[case.patient] for case in cases]
        tasks.append(TaskCases(name, cases, own, np.array(folds), workspace.dataset.tasks[name].horizon_hours))
    return Cohort(PositionBank.of(parts()), len(records), copies, recipe.distillation.folds, tasks)


def train_networks(workspace: Workspace, cohort: Cohort, folder: Path) -> list[Teacher]:
    """Each starts from the pre-trained encoder, which has seen no label, with a head and examples of its own."""
    settings, targets = workspace.recipe.distillation, NetworkTargets(cohort)
    kinds = {"summary network": settings.summary_networks * workspace.has_summary, "encoder": settings.encoders}
    kinds = {kind: count for kind, count in kinds.items() if count and settings.lightgbm_share < 1}
    if not (kinds or settings.lightgbm_share):
        raise InputError("Stage distillation has no teacher. Raise distillation.encoders or its lightgbm_share.")
    pretrained = load_file(workspace.folder("encoder") / ENCODER_FILE)
    pretrained = {f"ehr_encoder.{name}": weight for name, weight in pretrained.items()}
    examples = settings.teacher_epochs * max(task.patients for task in cohort.tasks) * (1 - 1 / cohort.folds)
    # Labels are noisier than the teachers' answers, so a teacher takes smaller steps than the student, and fewer.
    smaller = {
        "batch_size": settings.batch_size // (1 if settings.batch_size % 32 else 2),
        "learning_rate": settings.learning_rate * 0.75,
    }
    loop = settings.model_copy(update=smaller | {"checkpoints": 1})
    steps = math.ceil(min(settings.max_steps / 5, examples / examples_a_step(loop)))

    bf16 = {"summary network": False, "encoder": workspace.recipe.encoder.bf16 and has_bf16()}

    def train(kind: str, fold: int, member: int) -> NetworkForTeaching:
        set_seed(seed := workspace.recipe.seed + MEMBER_SEEDS * (1 + fold + cohort.folds * member))
        outputs, inherits = len(targets.priors), workspace.parent_can_teach
        network = new_classifier(workspace, pretrained, outputs, kind != "encoder", inherits=inherits)
        model = NetworkForTeaching(network, targets.priors, ENCODER_PARTS if kind == "encoder" else 1)
        count = steps * examples_a_step(loop)
        records = np.arange(cohort.size).repeat(targets.repeats * (targets.fold_of != fold))
        mixtures = cohort.draw([records], np.zeros(count, int), MIXED_SHARE, np.random.default_rng(seed))
        own = folder / f"{kind.replace(' ', '_')}_{fold + 1}_{member + 1}"
        arguments = make_arguments(TrainingArguments, loop, own, steps, seed, None, bf16=bf16[kind])
        tune_attention(network, bf16[kind])
        trainer = LoopTrainer(model, arguments, lambda rows: targets.collate(mixtures[rows]), range(count))
        fit(trainer, f"Teaching {kind}, fold {fold + 1}")
        return model

    share = (1 - settings.lightgbm_share) / max(1, len(kinds))
    return [
        NetworkTeacher(
            kind, share, targets, bf16[kind], [[train(kind, f, m) for m in range(count)] for f in range(cohort.folds)]
        )
        for kind, count in kinds.items()
    ]


def blend_teachers(workspace: Workspace, cohort: Cohort, networks: list[Teacher]) -> list[Blend]:
    """Each task's blend of the `networks` with the teachers that read a table, which are fitted here."""
    share, seed = workspace.recipe.distillation.lightgbm_share, workspace.recipe.seed
    columns, blends = Columns(cohort.bank, cohort.size), []
    trees = grow_trees(cohort, columns, share, seed) if share else []
    for number, task in enumerate(cohort.tasks):
        regression = [RegressionTeacher(cohort, columns, task, seed)] if share < 1 else []
        teachers = [*networks, *trees, *regression, *_parent_teachers(workspace, cohort, number)]
        blends.append(fit_blend(teachers, cohort, number))
    return blends


def _parent_teachers(workspace: Workspace, cohort: Cohort, task: int) -> list[Teacher]:
    """The run's parent, if it knows the task and may teach it."""
    parent, cases = workspace.parent, cohort.tasks[task]
    if not (parent and (own := parent.tasks_among(workspace.dataset).get(cases.name))):
        return []
    if not workspace.parent_can_teach:
        say(f"  The parent has learned from these patients, so it is only the starting point for {cases.name}.")
        return []
    return [ParentTeacher(parent, own, workspace.vocabulary, cohort.bank, cases)]


def write_out_of_fold(cohort: Cohort, blends: list[Blend], folder: Path) -> None:
    """Each case with the blend's log-odds from its own fold, and each teacher's weight and AUROC as metrics."""
    tables, rows = [], []
    for task, blend in zip(cohort.tasks, blends, strict=True):
        cases = pd.DataFrame({name: [getattr(case, name) for case in task.cases] for name in KEPT_COLUMNS})
        tables.append(cases := cases.assign(label=task.labels, teachers=blend.of(blend.out_of_fold)))
        scored = cases[cases.is_standard & cases.label.notna()]
        names, scores = [each.name for each in blend.teachers], [*blend.out_of_fold, cases.teachers.to_numpy()]
        aurocs = [float(roc_auc_score(scored.label, own[scored.index], sample_weight=scored.weight)) for own in scores]
        for name, auroc, weight in zip([*names, "blend"], aurocs, [*blend.weights, sum(blend.weights)], strict=True):
            rows.append(metric_row(f"teacher: {name}", task.name, "out_of_fold_auroc", auroc))
            rows.append(metric_row(f"teacher: {name}", task.name, "teaching_weight", float(weight)))
        listed = ", ".join(f"{name} {auroc:.4f}" for name, auroc in zip([*names, "blend"], aurocs, strict=True))
        say(f"  {task.name}, AUROC out of fold: {listed}")
    pd.concat(tables, ignore_index=True).to_parquet(folder / OUT_OF_FOLD_FILE)
    (folder / TEACHERS_FILE).write_text(json.dumps(rows))


def read_teacher_rows(workspace: Workspace) -> list[dict]:
    """The teachers' rows of metrics.json."""
    file = workspace.folder("distillation") / TEACHERS_FILE
    return json.loads(file.read_text()) if file.exists() else []


def read_out_of_fold(workspace: Workspace, task: str) -> pd.DataFrame | None:
    """The task's labelled cases, as `calibrate_task` takes them, or None for a run with no distillation."""
    file = workspace.folder("distillation") / OUT_OF_FOLD_FILE
    return pd.read_parquet(file, filters=[("task", "==", task)]).dropna(subset="label") if file.exists() else None
