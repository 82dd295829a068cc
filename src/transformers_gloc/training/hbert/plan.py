"""The stages of `gloc phenotype`, and running them."""

from functools import partial
from pathlib import Path
from typing import Any

import transformers

from ...data import source_fingerprint, source_path
from ...distributed import on_main
from ...errors import InputError
from ...models import HBertForPhenotyping, HBertForPreTraining
from ..runner.scheduler import Layout, Runner, Stage
from .loops import finetune, pretrain
from .results import RESULTS, save_pretrained_models, write_results
from .settings import PhenotypeSettings
from .study import DATASET_FOLDER, Study

LAYOUT = Layout(".gloc-phenotype", DATASET_FOLDER, "settings.yaml")


def run_phenotyping(source: Any, out: Path, settings: PhenotypeSettings, until: str = "results") -> None:
    """Train each system and score it beside the baselines. With `until="pretrained"`, only pre-train them."""
    path = None if source is None else source_path(source)
    if path and (out.resolve().is_relative_to(path) or path.is_relative_to(out.resolve())):
        raise InputError(f"The output {out} and the input {path} overlap. Give an output folder elsewhere.")
    Runner(Study(out, settings), out, settings, plan(settings), LAYOUT).run(source, until)


def plan(settings: PhenotypeSettings) -> dict[str, Stage]:
    systems, ccsr = list(dict.fromkeys(settings.systems)), settings.classes.ccsr
    hierarchies = tuple(map(source_fingerprint, settings.codes.hierarchies))
    # The order of the cohorts is that of the model's outputs. A missing mapping is reported by the stage that reads it.
    classes = (list(settings.classes.cohorts), source_fingerprint(ccsr) if ccsr and ccsr.exists() else None)
    stages = {"classes": Stage(_check_classes, ("data",), ("codes", "classes", "results"), (), hierarchies + classes)}
    for system in systems:
        stages[f"{system}_pretraining"] = Stage(
            partial(_pretrain, system), ("data",), ("seed", "codes", "model", "pretraining"), (), hierarchies
        )
        stages[f"{system}_finetuning"] = Stage(
            partial(_finetune, system), (f"{system}_pretraining",), ("classes", "finetuning"), (), classes
        )
    pretrained, finetuned = ([f"{system}_{loop}" for system in systems] for loop in ("pretraining", "finetuning"))
    return stages | {
        "pretrained": Stage(save_pretrained_models, tuple(pretrained), ("systems",), ("pretrained",)),
        "results": Stage(write_results, ("classes", *finetuned), ("systems",), (*RESULTS, LAYOUT.settings)),
    }


def _check_classes(study: Study, _: Path) -> None:
    """A wrong class is reported before anything is trained."""
    study.shown_classes()


def _pretrain(system: str, study: Study, folder: Path) -> None:
    processor, config, settings = study.processor(system), study.config(system), study.settings
    transformers.set_seed(settings.seed)
    model = HBertForPreTraining(config)
    model.hbert.graph.edges.copy_(processor.edges())
    pretrain(model, processor, study.visits_for(system), settings.pretraining, folder / "loop", settings.seed)
    on_main(model.save_pretrained)(folder)


def _finetune(system: str, study: Study, folder: Path) -> None:
    processor, settings, labels = study.processor(system), study.settings, dict(enumerate(study.phenotypes.names))
    label_ids = {name: index for index, name in labels.items()}
    config = study.config(system, id2label=labels, label2id=label_ids, problem_type="multi_label_classification")
    base = HBertForPreTraining.from_pretrained(study.folder(f"{system}_pretraining")).hbert
    transformers.set_seed(settings.seed)
    model = HBertForPhenotyping(config)
    model.hbert.load_state_dict(base.state_dict())
    visits = study.visits_for(system)
    finetune(model, processor, visits, study.phenotypes, settings.finetuning, folder / "loop", settings.seed)
    on_main(model.save_pretrained)(folder)
