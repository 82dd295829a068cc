import subprocess
import sys

import pytest

from transformers_gloc.data.spelling import canonical_code, canonical_unit, parse_result

UNITS = [
    "mEq/L; meq/l; 10*-3.eq/L; MEQ / L; milliequivalent per liter; mval/l",
    "mmol/L; 10*-3.mol/L; millimoles per litre; mmol.L-1; umol/mL; mmol·L⁻¹",
    "K/uL; 10*3/uL; 10^9/L; /nL; x10^3/µL; ×10⁹/L; 10E3/mcL; cells/nL; thou/cumm; 1000/mm3; x10(3)/mcL; 10**9/l",
    "m/uL; M/µL; 10*6/uL; 10^12/L; /pL; million/mm3; T/L",
    "/uL; #/uL; cells/mm3; {cells}/uL; 10*6/L",
    "mmHg; mm[Hg]; mm Hg; torr; millimeter mercury",
    "cmH2O; cm[H2O]; cm H2O",
    "bpm; /min; beats/min; {beats}/min; 1/min; insp/min; breaths per minute; min-1",
    "°C; Cel; degC; deg C; ℃; degrees Celsius; C",
    "°F; [degF]; deg. F; Fahrenheit",
    "ug/L; µg/L; μg/l; mcg/L; ng/mL",
    "mg/dL; MG/DL; mg%; mg/100mL; milligram per deciliter",
    "mg/L; ug/mL",
    "g/dL; gm/dl",
    "g/L; mg/mL",
    "U/L; IU/L; [IU]/L; units/L; mU/mL",
    "mIU/L; m[IU]/L; uIU/mL",
    "fL; um3",
    "mL; cc; cm3",
    "mcg/kg/min; ug/(kg.min); ug/min/kg; ug.kg-1.min-1",
    "mL/min/1.73m2; mL/min/{1.73_m2}; mL/min/1.73 m²",
    "mL/min",
    "kg/m2; kg/m^2; kg/m²",
    "mg/24h; mg/d; mg/(24.h); mg/day",
    "s; sec; seconds",
    "ms; msec",
    "m/s",
    "%; percent; per cent",
    "lb; lbs; [lb_av]",
    "ng/mL FEU; ng/mL{FEU}",
    "{score}; points; {ratio}; 1; [pH]",
    "OMOP/8753",
    "OMOP/9557",
    "+/-",
    "",
]


def test_spellings_of_one_unit_share_a_key_and_other_units_do_not():
    keys = [{unit: canonical_unit(unit) for unit in group.split("; ")} for group in UNITS]
    assert [group for group in keys if len(set(group.values())) > 1] == []
    assert len({key for group in keys for key in group.values()}) == len(UNITS)
    # Checkpoints store units in lower case, and a key may be read again.
    for unit, key in (pair for group in keys for pair in group.items()):
        assert canonical_unit(unit.lower()) == canonical_unit(key) == key


@pytest.mark.parametrize(
    ("test", "same"),
    [
        ("Serum sodium", True),
        ("LOINC/2823-3", True),
        ("K", True),
        ("Calcium", False),
        ("Magnesium", False),
        ("", False),
    ],
)
def test_an_equivalent_is_a_mole_only_at_valence_one(test, same):
    assert (canonical_unit("mEq/L", test) == canonical_unit("mmol/L", test)) == same


def test_giga_per_litre_is_a_count_only_for_cells():
    assert canonical_unit("G/L", "Platelet count") == canonical_unit("K/uL") != canonical_unit("G/L", "Albumin")


def test_spellings_of_one_code_share_a_key_and_other_codes_do_not():
    codes = [
        ["ICD9CM/401.9", " icd9cm/4019 ", "DIAGNOSIS//ICD//9//4019", "ICD-9: 401.9"],
        ["ICD9Proc/40.19", "icd9proc/4019", "PROCEDURE//ICD//9//4019"],
        ["ICD10CM/E11.9", "icd10cm/e119"],
        ["E11.9", "e119"],
        ["DX//401.9", "dx//4019"],
        ["DOSE//100.5"],
        ["DOSE//1005"],
        ["LOINC/2951-2", "loinc / 2951-2"],
        ["LAB//51265//K/uL", "lab//51265//10*3/uL"],
        ["GENDER//F", "Gender/F", "sex_female"],
        ["GENDER//M", "SEX:male"],
        ["MEDS_BIRTH", "meds_birth", "SNOMED/184099003"],
    ]
    keys = [set(map(canonical_code, group)) for group in codes]
    assert all(len(group) == 1 for group in keys) and len(set.union(*keys)) == len(codes)


def test_results():
    numbers = {"<10": (10, "<"), "> 15": (15, ">"), "≤0,05": (0.05, "<="), ">=1e3": (1000, ">="), "-2.5": (-2.5, "")}
    numbers |= {"GREATER THAN 150.": (150, ">"), ">100,000": (1e5, ">"), "1,234.5": (1234.5, ""), "<.01": (0.01, "<")}
    assert {text: parse_result(text) for text in numbers} == numbers
    assert not any(map(parse_result, ["", "NEG", "1+", "3-5", "1,234", "120/80", "nan", "1e999", "1.2.3", "room 12"]))


def test_the_rules_load_without_torch():
    script = "import sys, transformers_gloc.data.spelling; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
