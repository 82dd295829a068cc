"""Which patients of a dataset a model has learned from, and so must not be scored on.

A run's folder holds their records, and tells exactly. A checkpoint alone knows no patient, but it knows the sources
that trained it and a digest of how each was split.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import yaml

from ..data import PreparedDataset, is_prepared
from ..data.aggregates import patient_numbers
from ..errors import InputError
from ..inference.adaptation import SITE_STAYS, fingerprints_of, site_of
from ..models import GlocEhrConfig

COMPARED_RECORDS, COMPARED_EVENTS = 200, 10


def splits_digest(dataset: PreparedDataset) -> str:
    """A digest of which of the site's earliest patients are held out. Another seed or fold gives another."""
    stays, splits = dataset.stays().select(["start", "subject_id"]), dataset.splits()
    first = stays if len(stays) else splits.select(["subject_id"])
    subjects = first.sort_by([(name, "ascending") for name in first.column_names])["subject_id"][:SITE_STAYS]
    pattern = np.isin(subjects, splits.filter(pc.field("split") == "held_out")["subject_id"])
    return hashlib.sha256(pattern.tobytes()).hexdigest()[:8]


def training_splits(config: GlocEhrConfig) -> dict[str, str]:
    """Each site that trained the model or its parents, with its `splits_digest`. Format 1 has an empty one."""
    return ({config.site_fingerprint: ""} if config.site_fingerprint else {}) | (config.training_splits or {})


def seen_subjects(model: str | Path | None, config: GlocEhrConfig, dataset: PreparedDataset) -> np.ndarray:
    """The subjects of `dataset` whose patients are known to have trained or calibrated `model` or its parents.

    Where no run's folder can tell, that is all but the held-out split of a source that trained it.

    Raises:
        InputError: If the model was trained on this source with other splits, and no run's folder shows which.
    """
    sites, splits = fingerprints_of(dataset), dataset.splits()
    runs = list(_training_data(model))
    seen = np.concatenate([np.empty(0, np.int64), *(shared_subjects(own, dataset) for own in runs)])
    trained = training_splits(config)
    # A run's data may have been replaced since it made the model.
    told = {site for own in runs for site in fingerprints_of(own) if trained.get(site) in ("", splits_digest(own))}
    if digests := {digest for site, digest in trained.items() if site in sites and site not in told}:
        if digests - {"", splits_digest(dataset)}:
            raise InputError(
                f"The model was trained on {dataset.name} with other splits, so patients who trained it would count as "
                "held out. Give the folder of its run, or prepare the source with the splits that it had."
            )
        seen = np.append(seen, splits.filter(pc.field("split") != "held_out")["subject_id"])
    subjects = splits["subject_id"].to_numpy()
    return subjects[np.isin(patient_numbers(dataset, subjects), patient_numbers(dataset, seen))]


def shared_subjects(own: PreparedDataset, dataset: PreparedDataset) -> np.ndarray:
    """The subjects of `dataset` that are training or tuning subjects of `own`.

    Two sites may use the same ids, so there most of the records that have a common id must also begin alike.
    """
    seen = own.splits().filter(pc.field("split") != "held_out")["subject_id"]
    common = np.intersect1d(seen, dataset.splits()["subject_id"])
    if site_of(own) == site_of(dataset):
        return common
    sample = np.random.default_rng(0).permutation(common)[:COMPARED_RECORDS]
    mixed = own.mixed_units.keys() | dataset.mixed_units.keys()  # One of the two may have converted their numbers.
    # One of the two may also have left a column out, such as another target.
    codes = set(own.codes()["code"].to_pylist()).intersection(dataset.codes()["code"].to_pylist()) - mixed

    def beginnings(source: PreparedDataset) -> Iterator[tuple]:
        for subject, record in source.records(sample):
            record = record.filter(pc.field("code").isin(list(codes))).slice(0, COMPARED_EVENTS)
            if rows := record.select(["code", "time", "numeric_value", "text_value"]).to_pylist():
                yield subject, *(tuple(row.values()) for row in rows)

    is_alike = bool(codes) and 2 * len(set(beginnings(own)) & set(beginnings(dataset))) > len(sample)
    return common if is_alike else common[:0]


def _training_data(model: str | Path | None) -> Iterator[PreparedDataset]:
    """The datasets of the run that `model` lies in, and of the runs that it was fine-tuned from, while they exist."""
    visited = set()
    while model is not None:
        folder = Path(model).resolve()
        run = (
            folder.parent if folder.name == "model" else folder.parents[1] if folder.parent.name == "stages" else folder
        )
        if run in visited or not is_prepared(run / "data"):
            return
        visited.add(run)
        yield PreparedDataset(run / "data")
        file = run / "stages" / "latest.yaml"
        model = yaml.safe_load(file.read_bytes()).get("parent") if file.is_file() else None
