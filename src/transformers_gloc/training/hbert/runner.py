"""Runs `gloc phenotype`. Earlier results stay in place until all of the new ones are written."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import yaml
from transformers import PreTrainedModel

from ...distributed import on_main, processes
from ...errors import InputError
from ...evaluation.metrics.phenotypes import metric_rows, score_classes
from ...evaluation.reports.phenotype_report import write_phenotype_report
from ...folders import replacing
from ...models import HBertForPhenotyping
from ..runner.claiming import claimed
from ..runner.launch import check_batches
from ..runner.stage_cache import console
from ..trainers.loop import quiet_libraries
from .baselines import logistic_regression, look_up
from .loops import read_visits
from .patients import write_patients
from .settings import PhenotypeSettings
from .study import Study

MARKER = ".gloc-phenotype"


@contextmanager
def open_study(source: Path, out: Path, settings: PhenotypeSettings) -> Iterator[Study]:
    """Claim `out`, unless it is someone else's folder."""
    quiet_libraries()
    if not source.exists():
        raise InputError(f"{source} does not exist.")
    if out.resolve().is_relative_to(source.resolve()) or source.resolve().is_relative_to(out.resolve()):
        raise InputError(f"The output {out} and the input {source} overlap. Give an output folder elsewhere.")
    check_batches(settings, processes().num_processes)
    with claimed(out, MARKER):
        yield Study(source, out, settings)


def run_pretraining(source: Path, out: Path, settings: PhenotypeSettings) -> None:
    """Pre-train only, into `pretrained/<system>`. `run_phenotyping` with the same settings goes on from there."""
    with open_study(source, out, settings) as study:
        _publish_pretrained(study, {system: study.pretrained(system) for system in settings.systems})


def run_phenotyping(source: Path, out: Path, settings: PhenotypeSettings) -> None:
    """Train each system, score it beside the baselines, and describe the patients with the first."""
    with open_study(source, out, settings) as study:
        shown = _shown_classes(study)
        _score(study, {system: study.finetuned(system) for system in dict.fromkeys(settings.systems)}, shown)


@on_main
def _publish_pretrained(study: Study, models: Mapping[str, PreTrainedModel]) -> None:
    with replacing(study.out, MARKER) as draft:
        _save(study, models, draft / "pretrained")


def _save(study: Study, models: Mapping[str, PreTrainedModel], folder: Path) -> None:
    for system, model in models.items():
        model.save_pretrained(folder / system)
        study.processor(system).save_pretrained(folder / system)


@on_main
def _score(study: Study, models: dict[str, HBertForPhenotyping], shown: dict[str, np.ndarray]) -> None:
    with replacing(study.out, MARKER) as draft:
        _save(study, models, draft / "models")
        visits, phenotypes, settings = study.visits, study.phenotypes, study.settings
        held_out = visits.rows("held_out")
        labels, coded = phenotypes.members[visits.patient[held_out]].toarray(), phenotypes.coded[held_out].toarray()
        tables: dict[str, np.ndarray] = {}
        embeddings = None
        for system, model in models.items():
            processor = study.processor(system)
            if embeddings is None:
                states = read_visits(model, processor, visits, np.arange(len(visits.patient)), classify=False)
                embeddings = (visits.of_patients @ states) / visits.of_patients.sum(axis=1)[:, None]
            log_odds = read_visits(model, processor, visits, held_out, classify=True)
            if not np.isfinite(log_odds).all():
                raise InputError(f"The training of {system} diverged. Lower the learning rates.")
            tables[system] = score_classes(log_odds, labels, coded)
        assert embeddings is not None
        console.print("baselines", style="bold")
        tables["look_up"] = score_classes(look_up(phenotypes, held_out), labels, coded)
        tables["logistic_regression"] = score_classes(logistic_regression(visits, phenotypes, held_out), labels, coded)
        metrics = metric_rows(tables, phenotypes.names, phenotypes.training_share < settings.results.rare_share)
        _write_results(study, draft, metrics, embeddings, shown)


def _shown_classes(study: Study) -> dict[str, np.ndarray]:
    """The members of each class that is plotted and gets candidates."""
    phenotypes, settings = study.phenotypes, study.settings
    commonest = [phenotypes.names[index] for index in np.argsort(-phenotypes.training_share)[:2]]
    names = settings.results.show or list(settings.classes.cohorts) or commonest
    if unknown := [name for name in names if name not in phenotypes.names]:
        raise InputError(
            f"results.show names {unknown[0]}, which is no cohort and no trained class like {commonest[0]}."
        )
    return {name: phenotypes.members[:, [phenotypes.names.index(name)]].toarray().ravel() for name in names}


def _write_results(
    study: Study, folder: Path, metrics: list[dict], embeddings: np.ndarray, shown: dict[str, np.ndarray]
) -> None:
    visits, phenotypes, settings = study.visits, study.phenotypes, study.settings
    (folder / "metrics.json").write_text(json.dumps(metrics, indent=1, allow_nan=False))
    (folder / "settings.yaml").write_text(yaml.safe_dump(settings.model_dump(mode="json"), sort_keys=False))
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
