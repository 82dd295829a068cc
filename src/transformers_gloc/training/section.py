"""The base of every section of settings, in which a size may be written as `{auto: N}`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, model_serializer, model_validator


class Growth(NamedTuple):
    """A setting's exponents, and the limits of its factor."""

    by_patients: float
    by_codes: float
    least: float
    most: float
    #: A width only ever doubles, so its heads still divide it.
    doubles: bool = False


STEPS, WIDTH = Growth(1 / 3, 1 / 4, 0.5, 16), Growth(1 / 4, 1 / 4, 1, 4, doubles=True)
#: The settings that can follow from the data.
GROWTH = {
    "max_steps": STEPS,
    "examples": STEPS,
    "hidden_size": WIDTH,
    "max_positions": Growth(0, 1 / 2, 1, 4),
    "common_concepts": Growth(0, 1 / 4, 1, 2),
}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    #: The settings that were given as `{auto: N}`. They hold N until `sizing.size_recipe` fits them to the data.
    auto: tuple[str, ...] = Field(default=(), exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _read_auto(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if "auto" in given:
            raise ValueError(f"`auto` goes with one of {', '.join(GROWTH)}, as in max_steps: {{auto: 1000}}")
        auto = [key for key in GROWTH if isinstance(given.get(key), dict) and list(given[key]) == ["auto"]]
        return given | {key: given[key]["auto"] for key in auto} | {"auto": auto}

    @model_serializer(mode="wrap")
    def _write_auto(self, write: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        return {key: {"auto": value} if key in self.auto else value for key, value in write(self).items()}
