"""Reading a recipe: a shipped name or a YAML file, which may extend another, with overrides on top."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python

from ..data import DataSettings
from ..data.settings import locate_score
from ..errors import InputError
from ..progress import say
from .settings import Recipe

SHIPPED = Path(__file__).parents[1] / "recipes"
DEFAULT_RECIPE = "cpu"
#: In a run's folder: the file that marks it as ours, the settings of its model, and those of its latest start.
RUN_MARKER, RECIPE_FILE, LATEST_SETTINGS = ".gloc-run", "recipe.yaml", "stages/latest.yaml"
FOLDS_FOLDER = "folds"
Schema = TypeVar("Schema", bound=BaseModel)


def recipe_of_run(out: Path) -> str | Path:
    """The recipe to use when none is given: that of the run in `out`, with all its settings, or else the default."""
    for file in (out / LATEST_SETTINGS, out / RECIPE_FILE):
        if (out / RUN_MARKER).is_file() and file.is_file():
            say(f"Going on with the settings of the run in {out}. Give a recipe to start from other ones.")
            return file
    return DEFAULT_RECIPE


def fold_folders(out: Path, folds: int) -> list[Path]:
    """The runs of the cross-validation in `out`."""
    return [out / FOLDS_FOLDER / f"{number}-of-{folds}" for number in range(1, folds + 1)]


def run_flags(
    parent: str | os.PathLike | None, folds: int | None, comparators: Mapping[str, Any] | None
) -> dict[str, Any]:
    """The settings that `gloc run` has flags for, and `train` keywords. One that is not given stays as it was."""
    scores = {
        name: locate_score(score) if isinstance(score, str | os.PathLike) else score
        for name, score in (comparators or {}).items()
    }
    flags = {"parent": parent and os.fspath(parent), "folds": folds, "comparators": scores}
    return {key: value for key, value in flags.items() if value is not None}


def load_recipe(
    name_or_file: str | os.PathLike, overrides: Sequence[str] = (), flags: dict[str, Any] | None = None
) -> Recipe:
    """The recipe with each `section.key=value` of `overrides`, and then `flags`. An unknown key is an error."""
    return validate(Recipe, read_settings(name_or_file), overrides, flags)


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
        settings = merge(settings, value)
    try:
        return schema.model_validate(merge(settings, flags or {}))
    except ValidationError as error:
        raise InputError("The settings are wrong:" + "".join(map(_describe, error.errors()))) from None


def settings_as_yaml(settings: BaseModel, absolute_paths: bool = False) -> str:
    """With `absolute_paths`, the text means the same from any working directory."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        return to_jsonable_python(value.absolute() if absolute_paths and isinstance(value, Path) else value)

    return yaml.safe_dump(plain(settings.model_dump()), sort_keys=False)


def read_settings(name: str | os.PathLike, folder: Path = Path(), extended_by: tuple[Path, ...] = ()) -> dict[str, Any]:
    """The mapping in a shipped recipe or a YAML file, on top of the one that it `extends`."""
    name = str(name)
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
    return settings if parent is None else merge(read_settings(parent, path.parent, (*extended_by, path)), settings)


def _parse(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise InputError(f"{origin} is not valid YAML: {error}") from None


def merge(base: Any, change: Any) -> Any:
    if isinstance(base, dict) and isinstance(change, dict):
        return base | {key: merge(base.get(key), value) for key, value in change.items()}
    return change


def _describe(error: Any) -> str:
    key = ".".join(map(str, error["loc"]))
    problem = "there is no such key" if error["type"] == "extra_forbidden" else f"{error['msg']}: {error['input']!r}"
    return f"\n  {key}: {problem}"
