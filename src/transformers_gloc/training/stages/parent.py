"""Stage `parent`: a copy of the checkpoint to fine-tune, which the stages after it start from."""

import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...data import PreparedDataset, source_fingerprint
from ...data.dataset import MANIFEST
from ...data.splitting import write_with_splits
from ...distributed import on_main
from ...errors import InputError
from ...evaluation.seen_patients import seen_subjects
from ...folders import replacing_whole
from ...inference.adaptation import load_description_backbone
from ...inference.loading import checkpoint_name, load_pipeline
from ...models import GlocEhrConfig
from ...progress import say
from ..parent import Parent
from ..runner.scheduler import Stage
from ..runner.stage_cache import read_stamp, write_stamp
from ..runner.workspace import Workspace
from ..settings import Recipe


def fit_to_parent(recipe: Recipe, out: Path) -> Recipe:
    """`recipe` with the parent's backbone, and its way of reading a record."""
    if not recipe.parent:
        return recipe
    if Path(recipe.parent).resolve().is_relative_to(out.resolve()):
        raise InputError(f"Fine-tuning in {out} would replace the model that it starts from. Give another folder.")
    config = _config(recipe.parent)
    if config.ehr_summary_concepts and not (recipe.distillation.runs and recipe.distillation.common_concepts):
        raise InputError(
            f"{recipe.parent} has a summary network, which this recipe would drop. Use a recipe such as cpu, in "
            "which distillation.epochs and distillation.common_concepts are above 0."
        )
    changes: dict[str, dict[str, Any]] = {
        "backbone": {"name": config.description_backbone},
        "vocabulary": {"pool_events": config.ehr_num_statistics > 0},
        "encoder": {"hierarchy": False},  # The parent's own is kept, if it has one.
        "interface": {key: getattr(config, key) for key in recipe.interface.model_dump()},
    }
    return recipe.model_copy(update={key: getattr(recipe, key).model_copy(update=own) for key, own in changes.items()})


def with_parent(stages: dict[str, Stage], recipe: Recipe) -> dict[str, Stage]:
    """`stages`, after this one if the recipe has a parent. A checkpoint on disk is known by its content."""
    if not recipe.parent:
        return stages
    folder = Path(name := checkpoint_name(recipe.parent))
    own = Stage(copy_parent, (), (), (), (source_fingerprint(folder) if folder.exists() else name,))
    vocabulary = replace(stages["vocabulary"], needs=(*stages["vocabulary"].needs, "parent"))
    return {"parent": own} | stages | {"vocabulary": vocabulary}


@on_main
def copy_parent(workspace: Workspace, folder: Path) -> None:
    ask = load_pipeline(str(workspace.given.parent))
    load_description_backbone(ask.model)  # It embeds the new codes. If it is lost, that is said before any training.
    ask.model.save_pretrained(folder)
    ask.processor.save_pretrained(str(folder))
    parent = Parent(folder)
    shared = parent.tasks_among(workspace.dataset)
    say(f"Tasks that the parent knows: {', '.join(shared) or 'none'}.")
    if lost := [name for name, task in parent.processor.tasks.items() if task not in shared.values()]:
        say(f"The new model will not answer {', '.join(lost)}, for which this source has no labels.")


def keep_parents_patients_in_training(workspace: Workspace) -> None:
    """Move the held-out patients who trained the parent to the training split of the run's data."""
    if not (parent := workspace.given.parent):
        return
    dataset = PreparedDataset(workspace.out / "data")
    splits = dataset.splits()
    is_held_out = pc.equal(splits["split"], "held_out").to_numpy()
    is_moved = is_held_out & np.isin(splits["subject_id"], seen_subjects(parent, _config(parent), dataset))
    if not is_moved.any():
        return
    if is_moved.sum() == is_held_out.sum():
        raise InputError(f"Every held-out patient of {dataset.name} trained {parent}, so none is left to score.")
    say(f"{is_moved.sum():,} held-out patients trained {parent}, so they join the training split.")
    splits = splits.set_column(1, "split", pc.if_else(pa.array(is_moved), "train", splits["split"]))
    method = f"{dataset.audit['splits']['method']}, with the patients who trained the parent model in training"
    # Whatever was made from the earlier splits is stale, even if the run dies before the new ones are written.
    write_stamp(workspace.folder("data"), read_stamp(workspace.folder("data")) | {"id": uuid.uuid4().hex})
    with replacing_whole(dataset.path, MANIFEST, lambda _: True) as draft:
        write_with_splits(dataset, splits, method, draft)


def _config(parent: str | Path) -> GlocEhrConfig:
    name = checkpoint_name(parent)
    try:
        if (kind := GlocEhrConfig.get_config_dict(name)[0].get("model_type")) != GlocEhrConfig.model_type:
            raise ValueError(f"its model type is {kind}")
        return GlocEhrConfig.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise InputError(f"{parent} is no GLoC-EHR checkpoint, or a damaged one: {error}") from None
