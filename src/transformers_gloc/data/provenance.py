"""Where a dataset comes from, and so on what terms a model of it may be shared."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

#: From the loosest to the strictest.
Terms = Literal["simulated", "open", "unknown", "credentialed"]


@dataclass(frozen=True)
class Origin:
    """`credit` names the makers and the licence, as a model card must."""

    title: str
    terms: Terms = "unknown"
    credit: str = ""


def strictest(*terms: str) -> Terms:
    """A word that is none of the four counts as unknown."""
    order = get_args(Terms)
    return order[max(order.index(word if word in order else "unknown") for word in terms)]


def origins_of(config: dict[str, Any]) -> list[Origin]:
    """The sources in a checkpoint's config: the one that trained it, then any that it was adapted to."""
    unrecorded = Origin(config.get("trained_on") or "an unnamed source", strictest(config.get("data_terms", "unknown")))
    return [Origin(**fields) for fields in config.get("data_origins") or ()] or [unrecorded]


_ODBL = "Open Data Commons Open Database License (ODbL) 1.0."
_DEMO = "Johnson et al. 2023, MIMIC-IV Clinical Database Demo, PhysioNet."

SIMULATOR = Origin("a simulated hospital", "simulated", "Made by the simulator of transformers_gloc. No real patient.")
PHYSIONET_2012 = Origin(
    "PhysioNet 2012",
    "open",
    "Silva et al. 2012, the PhysioNet/Computing in Cardiology Challenge 2012. "
    "Open Data Commons Attribution License (ODC-By) 1.0.",
)
MIMIC_DEMO = Origin("the MIMIC-IV demo", "open", f"{_DEMO} {_ODBL}")
MIMIC_DEMO_MEDS = Origin(
    "the MIMIC-IV demo in MEDS", "open", f"van de Water et al. 2025, PhysioNet, from {_DEMO} {_ODBL}"
)
MIMIC_DEMO_OMOP = Origin(
    "the MIMIC-IV demo in OMOP",
    "open",
    f"Kallfelz et al. 2021, MIMIC-IV demo data in the OMOP Common Data Model, PhysioNet. {_ODBL}",
)
MIMIC_DEMO_FHIR = Origin(
    "the MIMIC-IV demo in FHIR", "open", f"Bennett et al. 2023, MIMIC-IV on FHIR, PhysioNet, from {_DEMO} {_ODBL}"
)
MIMIC = Origin(
    "MIMIC", "credentialed", "Johnson et al., PhysioNet. PhysioNet's credentialed licence and data use agreement."
)
# The challenge's files state no licence of their own, so a model of them is not called open.
PHYSIONET_2019 = Origin(
    "PhysioNet 2019", "unknown", "Reyna et al. 2020, the PhysioNet/Computing in Cardiology Challenge 2019."
)
_EICU = "Pollard et al. 2018, the eICU Collaborative Research Database, PhysioNet."
EICU_DEMO = Origin("the eICU demo", "open", f"{_EICU} {_ODBL}")
EICU = Origin("eICU", "credentialed", f"{_EICU} PhysioNet's credentialed licence and data use agreement.")
EHRSHOT = Origin("EHRSHOT", "credentialed", "Wornow et al. 2023, Stanford. EHRSHOT's data use agreement.")
