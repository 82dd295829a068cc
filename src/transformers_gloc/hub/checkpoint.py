"""A checkpoint as its JSON files describe it, and the run that it lies in."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml

from ..data import PreparedDataset, is_prepared
from ..data.provenance import Origin, Terms, origins_of, strictest
from ..errors import InputError
from ..inference.adaptation import MIN_PATIENTS, site_of
from ..models.checked_loading import require_known_format
from ..models.configuration_gloc_ehr import GlocEhrConfig
from ..models.configuration_hbert import HBertConfig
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

    @property
    def lists_rare_codes(self) -> bool:
        settings = self.config if self.is_hbert else self.run.settings.get("vocabulary", {}) if self.run else {}
        return settings.get("min_patients", 1 if self.is_hbert else MIN_PATIENTS) < MIN_PATIENTS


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
    if is_prepared(root / "data"):
        run.dataset = PreparedDataset(root / "data")
        if site_of(run.dataset) != config.get("trained_at"):
            return None
    return run


def _read(file: Path) -> Any:
    try:
        return (json.loads if file.suffix == ".json" else yaml.safe_load)(file.read_text(encoding="utf-8"))
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(f"{file} is damaged: {error}") from None
