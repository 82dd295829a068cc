"""The backbone that embeds new codes. If it exists nowhere else, it lies in a folder of the checkpoint."""

import os
import shutil
from pathlib import Path
from typing import Any

from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_NAME, cached_file

from .checked_loading import HUB_OPTIONS

BACKBONE_FOLDER = "description_backbone"
UPLOAD_OPTIONS = ("commit_message", "create_pr", "private", "token")


def copy_description_backbone(backbone: str | os.PathLike, checkpoint: str | os.PathLike) -> None:
    """Copy the language model in the folder `backbone` into the checkpoint's `BACKBONE_FOLDER`."""
    target = Path(checkpoint) / BACKBONE_FOLDER
    if Path(backbone).resolve() != target.resolve():
        target.mkdir(parents=True, exist_ok=True)
        for name in (CONFIG_NAME, SAFE_WEIGHTS_NAME):
            shutil.copyfile(Path(backbone) / name, target / name)


class KeepsDescriptionBackbone:
    """Makes `save_pretrained` write the `BACKBONE_FOLDER` of the checkpoint that the model was loaded from."""

    #: That folder on this machine, or None if the checkpoint had none.
    description_backbone_folder: Path | None = None

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        loaded = super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)  # type: ignore[misc]
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        if pretrained_model_name_or_path is not None and model.config.description_backbone is None:
            model.description_backbone_folder = _find_backbone(pretrained_model_name_or_path, kwargs)
        return loaded

    def save_pretrained(self: Any, save_directory: str | os.PathLike, *args: Any, **kwargs: Any) -> None:
        folder = self.description_backbone_folder
        # The parent would upload before the folder is there. `push_to_hub` saves whole, and then uploads.
        is_pushed = folder is not None and kwargs.pop("push_to_hub", False)
        super().save_pretrained(save_directory, *args, **kwargs)  # type: ignore[misc]
        if folder is not None and kwargs.get("is_main_process", True):
            copy_description_backbone(folder, save_directory)
        if is_pushed:
            options = {name: kwargs[name] for name in UPLOAD_OPTIONS if name in kwargs}
            self.push_to_hub(kwargs.get("repo_id") or Path(save_directory).name, **options)


def _find_backbone(name: str | os.PathLike, kwargs: dict[str, Any]) -> Path | None:
    options = {option: kwargs[option] for option in HUB_OPTIONS if option in kwargs}
    options["subfolder"] = Path(options.get("subfolder") or "", BACKBONE_FOLDER).as_posix()
    try:
        files = [cached_file(name, file, **options) for file in (SAFE_WEIGHTS_NAME, CONFIG_NAME)]
    except OSError:  # The model answers without it. Only adapting to new codes needs it, and says so.
        return None
    return Path(files[0]).parent.absolute() if all(files) else None
