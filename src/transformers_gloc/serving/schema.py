"""The body of `POST /ask` and its answer, from which the OpenAPI schema is made."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from ..models.grounded_decoding import MAX_CHAIN_TOKENS
from .guard import MAX_BODY_BYTES

MAX_HORIZONS = 100
Text = Annotated[str, Field(max_length=2000)]
Cell = Annotated[str, Field(max_length=MAX_BODY_BYTES)] | int | float | bool | None
Horizons = Annotated[list[Text], Field(min_length=1, max_length=MAX_HORIZONS)]


class Ask(BaseModel):
    """The pipeline's keywords. Give one of `task`, `question` and `event`."""

    model_config = ConfigDict(extra="forbid")

    record: list[dict[str, Cell]] = Field(description="Events, with `time`, `code`, `numeric_value`, `unit` and so on.")
    prediction_time: Text | None = Field(None, description="ISO 8601. By default, the time of the last event.")
    task: Text | None = Field(None, description="A task that the model was trained on.")
    question: Text | None = Field(None, description="A task's question, or a forecast in words.")
    event: Text | None = Field(None, description="What to forecast: a code, a name, death, discharge or admission.")
    below: FiniteFloat | Text | None = Field(None, description="For a test, the limit that it may fall below.")
    above: FiniteFloat | Text | None = Field(None, description="For a test, the limit that it may rise above.")
    within: Text | Horizons | None = Field(None, description="Such as `12h`. A list gives a list of answers.")
    explain: bool | None = Field(None, description="False gives the probability alone, without evidence.")
    effects: bool | None = Field(None, description="Adds `direct_probability`.")
    grounded: bool | None = Field(None, description="False decodes freely, so a bullet may be unsupported.")
    seed: int | None = Field(None, ge=0, lt=2**63, description="The language model samples a `chain` and the bullets.")
    max_chain_tokens: int | None = Field(None, ge=1, le=MAX_CHAIN_TOKENS)


class Bullet(BaseModel):
    model_config = ConfigDict(extra="allow")

    text: str
    events: list[int] = Field(description="Indices into the record.")
    probability_without: float | None = Field(None, description="The probability when those events are removed.")
    effect: float | None = Field(None, description="In log-odds. A positive effect raises the risk.")


class Answer(BaseModel):
    """The pipeline's answer, with all of its keys."""

    model_config = ConfigDict(extra="allow")

    answer: Literal["Yes", "No"]
    probability: float
    threshold: float
    calibrated: bool
    question: str | None = Field(None, description="The question as it was understood.")
    unread: list[dict[str, Any]] = Field([], description="The codes and units that the model could not use.")
    reasoning: str | None = None
    evidence: list[Bullet] = []


class Problem(BaseModel):
    detail: str = Field(description="The cause.")
