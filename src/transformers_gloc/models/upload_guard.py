"""`push_to_hub` cannot gate a repo, so it is open only to what was trained on simulated or open data."""

import inspect
import os
from pathlib import Path
from typing import Any

from huggingface_hub.utils import HFValidationError, validate_repo_id

OPEN_TERMS = ("simulated", "open")


def is_local_path(name: str) -> bool:
    """Whether `name` is a folder on this machine, and not the name of a repo on the Hub."""
    try:
        validate_repo_id(name)
    except HFValidationError:
        return True
    return Path(name).is_dir()


def require_open(owner: Any) -> None:
    """Refuse to upload a model or a processor, or a pipeline or trainer that holds one, unless all of it is open."""
    config = getattr(getattr(owner, "model", owner), "config", None)
    parts: tuple[Any, ...] = (owner, config, getattr(owner, "processor", None))
    terms = {part.data_terms for part in parts if hasattr(part, "data_terms")} or {"unknown"}
    if closed := sorted(terms.difference(OPEN_TERMS)):
        raise PermissionError(
            f"The terms of this model's training data are {closed[0]}, and `push_to_hub` cannot gate a repo. "
            "Use `gloc publish MODEL --hub REPO`, or `--physionet DIR` for a model of MIMIC."
        )
    if (backbone := getattr(config, "description_backbone", None)) and is_local_path(backbone):
        raise PermissionError(
            f"This model's config names the local folder {backbone}. `gloc publish` sends that backbone in its place."
        )


class GuardedUpload:
    """Makes a model, a processor or a pipeline call `require_open` before it sends any request to upload."""

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        require_open(self)
        return super().push_to_hub(*args, **kwargs)  # type: ignore[misc]

    def save_pretrained(self, save_directory: str | os.PathLike, *args: Any, **kwargs: Any) -> Any:
        save = super().save_pretrained  # type: ignore[misc]
        positional = inspect.signature(save).bind_partial(save_directory, *args).arguments
        if (positional | kwargs).get("push_to_hub"):
            require_open(self)
        return save(os.fspath(save_directory), *args, **kwargs)
