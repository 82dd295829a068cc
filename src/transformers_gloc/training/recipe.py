"""Reading a recipe: a shipped name or a YAML file, which may extend another, with overrides on top."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from ..data import DataSettings
from ..errors import InputError
from .settings import Recipe

SHIPPED = Path(__file__).parents[1] / "recipes"
Schema = TypeVar("Schema", bound=BaseModel)


def default_recipe() -> str:
    import torch

    return "qwen3" if torch.cuda.is_available() else "cpu"


def load_recipe(name_or_file: str | Path, overrides: Sequence[str] = (), flags: dict[str, Any] | None = None) -> Recipe:
    """The recipe with each `section.key=value` of `overrides`, and then `flags`. An unknown key is an error."""
    return validate(Recipe, _read(str(name_or_file), Path(), ()), overrides, flags)


def load_data_settings(overrides: Sequence[str], flags: dict[str, Any] | None = None) -> DataSettings:
    """A recipe's `data` section alone, whose keys may be written with or without `data.`."""
    return validate(DataSettings, {}, [override.removeprefix("data.") for override in overrides], flags)


def validate(
    schema: type[Schema], settings: dict[str, Any], overrides: Sequence[str], flags: dict[str, Any] | None = None
) -> Schema:
    for override in overrides:
        path, equals, text = override.partition("=")
        if not equals:
            raise InputError(f"{override!r} is no setting. Write it as key=value.")
        value = _parse(text, override)
        for key in reversed(path.strip().split(".")):
            value = {key: value}
        settings = _merge(settings, value)
    try:
        return schema.model_validate(_merge(settings, flags or {}))
    except ValidationError as error:
        raise InputError("The settings are wrong:" + "".join(map(_describe, error.errors()))) from None


def _read(name: str, folder: Path, extended_by: tuple[Path, ...]) -> dict[str, Any]:
    shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.yaml"))}
    path = shipped.get(name, folder / name).resolve()
    if not path.is_file():
        raise InputError(f"There is no recipe {name!r}. Give a YAML file or one of: {', '.join(shipped)}.")
    if path in extended_by:
        raise InputError(f"The recipe {path} extends itself.")
    settings = _parse(path.read_bytes(), str(path)) or {}
    if not isinstance(settings, dict):
        raise InputError(f"The recipe {path} must be a mapping of sections, such as `extends: cpu`.")
    parent = settings.pop("extends", None)
    return settings if parent is None else _merge(_read(str(parent), path.parent, (*extended_by, path)), settings)


def _parse(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise InputError(f"{origin} is not valid YAML: {error}") from None


def _merge(base: Any, change: Any) -> Any:
    if isinstance(base, dict) and isinstance(change, dict):
        return base | {key: _merge(base.get(key), value) for key, value in change.items()}
    return change


def _describe(error: Any) -> str:
    key = ".".join(map(str, error["loc"]))
    problem = "there is no such key" if error["type"] == "extra_forbidden" else f"{error['msg']}: {error['input']!r}"
    return f"\n  {key}: {problem}"
