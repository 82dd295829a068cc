"""A checkpoint as its JSON files describe it, and the run that it lies in."""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml
from safetensors import SafetensorError

from ..data import PreparedDataset, is_prepared
from ..data.aggregates import MIN_PATIENTS
from ..data.names import has_checked_names
from ..data.provenance import Origin, Terms, origins_of, strictest
from ..errors import InputError
from ..inference.adaptation import fingerprints_of
from ..models.checked_loading import require_known_format
from ..models.configuration_gloc_ehr import GlocEhrConfig
from ..models.configuration_hbert import HBertConfig
from ..models.ehr_vocabulary import VOCABULARY_FILE, EhrVocabulary
from ..models.upload_guard import OPEN_TERMS, is_local_path


@dataclass
class Run:
    """`settings` is the run's recipe. `dataset` is None for H-BERT, and where the patient data has been removed."""

    folder: Path
    metrics: list[dict[str, Any]]
    settings: dict[str, Any]
    dataset: PreparedDataset | None = None


@dataclass
class Checkpoint:
    """`config` and `processor` are the contents of its JSON files, and `origins` the sources that shaped it."""

    folder: Path
    config: dict[str, Any]
    processor: dict[str, Any]
    origins: list[Origin] = field(default_factory=list)
    run: Run | None = None

    @property
    def is_hbert(self) -> bool:
        return self.config["model_type"] == HBertConfig.model_type

    @property
    def title(self) -> str:
        return f"{'H-BERT' if self.is_hbert else 'GLoC-EHR'} on {self.origins[0].title}"

    @property
    def terms(self) -> Terms:
        """The strictest that any of its files gives."""
        stated = (part.get("data_terms", "unknown") for part in (self.config, self.processor))
        return strictest(*stated, *(origin.terms for origin in self.origins))

    @property
    def is_open(self) -> bool:
        return self.terms in OPEN_TERMS

    @property
    def hub_backbone(self) -> str | None:
        """The Hub's name of the pretrained backbone. Any other backbone travels with a release."""
        name = self.config.get("description_backbone")
        return None if name is None or is_local_path(name) else name

    @cached_property
    def min_patients(self) -> int | None:
        """How many training patients share each code. None for a GLoC-EHR of format 1, which does not record it."""
        if self.is_hbert:
            return self.config.get("min_patients", 1)
        try:
            return EhrVocabulary.load(self.folder / VOCABULARY_FILE).min_patients
        except (OSError, ValueError, LookupError, TypeError, SafetensorError) as error:
            raise InputError(f"{self.folder / VOCABULARY_FILE} is missing or damaged: {error}") from None

    @property
    def lists_rare_codes(self) -> bool:
        settings = self.run.settings.get("vocabulary", {}) if self.run else {}
        return (self.min_patients or settings.get("min_patients", MIN_PATIENTS)) < MIN_PATIENTS

    @property
    def has_checked_names(self) -> bool:
        """Whether no code can be named by one patient's row. In format 1, only what its source was can tell."""
        if self.config["format_version"] > 1 if self.is_hbert else self.min_patients is not None:
            return True
        if self.run and self.run.dataset and not self.config.get("fine_tuned_from"):
            return has_checked_names(self.run.dataset)
        return all(origin.terms != "unknown" for origin in self.origins)


def find_checkpoint(model: str | Path) -> Checkpoint:
    """The checkpoint in folder `model`, or that of the run there. Of several H-BERT models, the run's first."""
    folder = Path(model).resolve()
    try:
        if (folder / "models").is_dir() and (folder / "settings.yaml").is_file():
            folder = folder / "models" / _read(folder / "settings.yaml")["systems"][0]
        elif (folder / "model").is_dir():
            folder = folder / "model"
        if not (folder / "config.json").is_file():
            raise InputError(f"{model} holds no model. Give a finished run, or a checkpoint's folder.")
        config = _read(folder / "config.json")
        if config["model_type"] not in (GlocEhrConfig.model_type, HBertConfig.model_type):
            raise InputError(f"{model} is neither a GLoC-EHR nor an H-BERT checkpoint.")
        require_known_format(config["format_version"])
        origins = [replace(origin, title=without_path(origin.title)) for origin in origins_of(config)]
        return Checkpoint(folder, config, _read(folder / "processor_config.json"), origins, _run_of(folder, config))
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{model} cannot be read, and may be damaged. {type(error).__name__}: {error}") from None


def without_path(text: str) -> str:
    """An absolute path, of any system, is cut to its last name."""
    path = PureWindowsPath(text)
    return path.name if path.name and (path.root or text.startswith("~/")) else text


def _run_of(folder: Path, config: dict[str, Any]) -> Run | None:
    """None unless the results around `folder` are those of this checkpoint."""
    if config["model_type"] == HBertConfig.model_type:
        root, settings, is_placed = folder.parent.parent, "settings.yaml", folder.parent.name == "models"
    else:
        root, settings, is_placed = folder.parent, "recipe.yaml", folder.name == "model"
    if not (is_placed and (root / settings).is_file() and (root / "metrics.json").is_file()):
        return None
    run = Run(root, _read(root / "metrics.json"), _read(root / settings))
    # A rerun leaves this marker while it has replaced the data, and not yet the model.
    if is_prepared(root / "data") and not (root / "stages" / "newer-data").exists():
        run.dataset = PreparedDataset(root / "data")
        if config.get("site_fingerprint", config.get("trained_at")) not in fingerprints_of(run.dataset):
            return None
    return run


def _read(file: Path) -> Any:
    try:
        return (json.loads if file.suffix == ".json" else yaml.safe_load)(file.read_text(encoding="utf-8"))
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(f"{file} is damaged: {error}") from None
