"""The settings of `gloc phenotype`. The defaults suit a CPU."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from ...data import DataSettings
from ...data.settings import TaskName
from ...errors import InputError
from ..recipe import read_settings, validate
from ..section import Section
from ..settings import Loop, Share

System = Literal["hb", "berto", "leafo", "leafo6"]


class Codes(Section):
    #: The types of event that a visit is made of.
    types: Annotated[list[Literal["condition", "drug", "procedure"]], Field(min_length=1)] = ["condition", "drug"]
    #: Tables of further titles and parents, or folders of OMOP's vocabulary.
    hierarchies: list[Path] = []
    #: Codes below this level are read as their ancestors at it. ICD chapters are level 1.
    max_depth: PositiveInt | None = None
    #: A code is a node if this many training patients have it or a code below it.
    min_patients: PositiveInt = 5
    max_nodes: PositiveInt = 512


class Model(Section):
    """Fields of `HBertConfig`. The depth is set by the system."""

    hidden_size: PositiveInt = 128
    num_attention_heads: PositiveInt = 4
    num_graph_heads: PositiveInt = 4
    dropout: Share = 0.0


class Pretraining(Loop):
    epochs: NonNegativeFloat = 10
    max_steps: NonNegativeInt = 500
    batch_size: PositiveInt = 64
    learning_rate: PositiveFloat = 1e-3
    mask_share: Share = 0.15


class Finetuning(Loop):
    epochs: NonNegativeFloat = 40
    max_steps: NonNegativeInt = 2500
    batch_size: PositiveInt = 64
    learning_rate: PositiveFloat = 2e-3


class Classes(Section):
    #: AHRQ's full mapping, in place of one class a code.
    ccsr: Path | None = None
    #: Classes of your own: the patients with one of these codes, or with a code below one.
    cohorts: dict[TaskName, Annotated[list[str], Field(min_length=1)]] = {}
    #: A CCSR class is trained if this many training patients have it.
    min_patients: PositiveInt = 5


class Results(Section):
    #: A class is rare if less than this share of the training patients have it.
    rare_share: Share = 0.005
    #: The classes to plot and to find candidates for. By default the cohorts, or else the two commonest classes.
    show: list[str] = []
    #: How many patients to list for each of them.
    candidates: NonNegativeInt = 100


class PhenotypeSettings(Section):
    seed: NonNegativeInt = 0
    #: The first one gives the embeddings, the candidates and the plot.
    systems: Annotated[list[System], Field(min_length=1)] = ["hb"]
    data: DataSettings = DataSettings()
    codes: Codes = Codes()
    model: Model = Model()
    pretraining: Pretraining = Pretraining()
    classes: Classes = Classes()
    finetuning: Finetuning = Finetuning()
    results: Results = Results()


def load_settings(
    file: Path | str | None = None,
    overrides: Sequence[str] = (),
    cohorts: Sequence[str] = (),
    ccsr: Path | None = None,
    hierarchies: Sequence[Path] = (),
    compare: bool = False,
) -> PhenotypeSettings:
    """The defaults, then the YAML `file`, then each `section.key=value`, then the command's other options."""
    flags: dict[str, Any] = {"classes": {"ccsr": ccsr} if ccsr else {}}
    for cohort in cohorts:
        name, equals, codes = cohort.partition("=")
        if not equals:
            raise InputError(f"{cohort!r} is no cohort. Write it as arthritis=ICD10CM/M05,ICD10CM/M06.")
        listed = flags["classes"].setdefault("cohorts", {}).setdefault(name, [])
        listed += [code.strip() for code in codes.split(",") if code.strip()]
    if hierarchies:
        flags["codes"] = {"hierarchies": list(hierarchies)}
    if compare:
        flags["systems"] = ["hb", "berto", "leafo", "leafo6"]
    return validate(PhenotypeSettings, read_settings(file) if file else {}, overrides, flags)
