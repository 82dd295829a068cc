"""Runs `gloc phenotype`. Earlier results stay in place until all of the new ones are written."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import yaml
from rich.console import Console

from ...errors import InputError
from ...evaluation.phenotype_report import write_phenotype_report
from ...evaluation.phenotype_scores import metric_rows, score_classes
from ...folders import replacing
from ..claiming import claimed
from ..loop import quiet_libraries
from .baselines import logistic_regression, look_up
from .loops import read_visits
from .patients import write_patients
from .settings import PhenotypeSettings
from .study import Study

MARKER = ".gloc-phenotype"
console = Console(stderr=True, highlight=False, markup=False)


@contextmanager
def open_study(source: Path, out: Path, settings: PhenotypeSettings) -> Iterator[Study]:
    """Claim `out`, unless it is someone else's folder."""
    quiet_libraries()
    if not source.exists():
        raise InputError(f"{source} does not exist.")
    if out.resolve().is_relative_to(source.resolve()) or source.resolve().is_relative_to(out.resolve()):
        raise InputError(f"The output {out} and the input {source} overlap. Give an output folder elsewhere.")
    with claimed(out, MARKER):
        yield Study(source, out, settings)


def run_pretraining(source: Path, out: Path, settings: PhenotypeSettings) -> None:
    """Pre-train only, into `pretrained/<system>`. `run_phenotyping` with the same settings goes on from there."""
    with open_study(source, out, settings) as study, replacing(out, MARKER) as draft:
        for system in settings.systems:
            console.print(system, style="bold")
            study.pretrained(system).save_pretrained(draft / "pretrained" / system)
            study.processor(system).save_pretrained(draft / "pretrained" / system)


def run_phenotyping(source: Path, out: Path, settings: PhenotypeSettings) -> None:
    """Train each system, score it beside the baselines, and describe the patients with the first."""
    with open_study(source, out, settings) as study, replacing(out, MARKER) as draft:
        visits, phenotypes, shown = study.visits, study.phenotypes, _shown_classes(study)
        held_out = visits.rows("held_out")
        labels, coded = phenotypes.members[visits.patient[held_out]].toarray(), phenotypes.coded[held_out].toarray()
        tables: dict[str, np.ndarray] = {}
        embeddings = None
        for system in dict.fromkeys(settings.systems):
            console.print(system, style="bold")
            model, processor = study.finetuned(system), study.processor(system)
            model.save_pretrained(draft / "models" / system)
            processor.save_pretrained(draft / "models" / system)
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
    _remove_superseded(study)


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


def _remove_superseded(study: Study) -> None:
    """Delete what the same steps left with other settings."""
    steps = (study.pretraining_folder, study.finetuning_folder)
    for current in [study.folder("data"), *(step(system) for system in study.settings.systems for step in steps)]:
        for folder in current.parent.glob("*"):
            if folder != current:
                shutil.rmtree(folder, ignore_errors=True)
