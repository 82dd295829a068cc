"""The last stages of `gloc phenotype`: the checkpoints, their scores beside the baselines, and the report."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa

from ...distributed import on_main, processes
from ...errors import InputError
from ...evaluation.metrics.phenotypes import metric_rows, score_classes
from ...evaluation.reports.phenotype_report import write_phenotype_report
from ...models import HBertForPhenotyping, HBertForPreTraining
from .baselines import logistic_regression, look_up
from .implications import add_implied_classes
from .loops import read_visits
from .patients import write_patients
from .study import Study

RESULTS = ("models", "embeddings.parquet", "candidates.parquet", "metrics.json", "report.html")


@on_main
def save_pretrained_models(study: Study, folder: Path) -> None:
    for system in study.settings.systems:
        for part in (
            HBertForPreTraining.from_pretrained(study.folder(f"{system}_pretraining")),
            study.processor(system),
        ):
            part.save_pretrained(folder / "pretrained" / system)


def _finish(study: Study, system: str, folder: Path) -> HBertForPhenotyping:
    """The fine-tuned model with its implied classes, which is saved in `folder` with its processor."""
    model, processor = (
        HBertForPhenotyping.from_pretrained(study.folder(f"{system}_finetuning")),
        study.processor(system),
    )
    add_implied_classes(model, processor, study.visits_for(system), study.phenotypes, study.settings.codes.min_patients)
    for part in (model, processor):
        part.save_pretrained(folder)
    return model


@on_main
def write_results(study: Study, folder: Path) -> None:
    """Score every system, and describe the patients with the first."""
    models = {system: _finish(study, system, folder / "models" / system) for system in study.settings.systems}
    visits, phenotypes, settings = study.visits, study.phenotypes, study.settings
    held_out = visits.rows("held_out")
    labels, coded = phenotypes.members[visits.patient[held_out]].toarray(), phenotypes.coded[held_out].toarray()
    tables: dict[str, np.ndarray] = {}
    embeddings = None
    for system, model in models.items():
        model, processor = model.to(processes().device), study.processor(system)
        visits = study.visits_for(system)
        if embeddings is None:
            states = read_visits(model, processor, visits, np.arange(len(visits.patient)), classify=False)
            embeddings = (visits.of_patients @ states) / visits.of_patients.sum(axis=1)[:, None]
        log_odds = read_visits(model, processor, visits, held_out, classify=True)
        if not np.isfinite(log_odds).all():
            raise InputError(f"The training of {system} diverged. Lower the learning rates.")
        tables[system] = score_classes(log_odds, labels, coded)
    assert embeddings is not None
    tables["look_up"] = score_classes(look_up(phenotypes, held_out), labels, coded)
    tables["logistic_regression"] = score_classes(logistic_regression(visits, phenotypes, held_out), labels, coded)
    metrics = metric_rows(tables, phenotypes.names, phenotypes.training_share < settings.results.rare_share)
    _write_files(study, folder, metrics, embeddings)


def _write_files(study: Study, folder: Path, metrics: list[dict], embeddings: np.ndarray) -> None:
    visits, phenotypes, settings, shown = study.visits, study.phenotypes, study.settings, study.shown_classes()
    (folder / "metrics.json").write_text(json.dumps(metrics, indent=1, allow_nan=False))
    patients = {
        "subject_id": visits.subject_ids,
        "source_id": study.dataset.source_ids(visits.subject_ids),
        "split": visits.splits,
    }
    write_patients(folder, pa.table(patients), embeddings, shown, settings.results.candidates)
    is_held_out = visits.splits == "held_out"
    counts = phenotypes.members[is_held_out].sum(axis=0).tolist()
    write_phenotype_report(
        folder / "report.html",
        source=study.dataset.name,
        metrics=metrics,
        classes=[
            {"name": name, "title": title, "patients": count}
            for name, title, count in zip(phenotypes.names, phenotypes.titles, counts, strict=True)
        ],
        embeddings=embeddings[is_held_out],
        shown={name: members[is_held_out] for name, members in shown.items()},
        facts={
            "Patients": len(visits.subject_ids),
            "Visits": len(visits.patient),
            "Held-out visits": len(visits.rows("held_out")),
            "Codes": len(visits.codes),
            "Classes": len(phenotypes.names),
        },
        rare_share=settings.results.rare_share,
    )
