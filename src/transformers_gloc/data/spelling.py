"""The rules of `models/ehr_spelling.py`, by which `prepare` and a checkpoint's pipeline both read spellings.

Importing `models` imports torch, which `prepare` does without. So that one file is loaded by its path.
"""

from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..models import ehr_spelling as _rules
else:
    _spec = spec_from_file_location(f"{__name__}.rules", Path(__file__).parents[1] / "models" / "ehr_spelling.py")
    _rules = module_from_spec(_spec)
    _spec.loader.exec_module(_rules)

BIRTH, DEATH, ADMISSION, DISCHARGE = _rules.BIRTH, _rules.DEATH, _rules.ADMISSION, _rules.DISCHARGE
FEMALE, MALE = _rules.FEMALE, _rules.MALE
COLUMN_NAMES = _rules.COLUMN_NAMES
canonical_code = _rules.canonical_code
canonical_column = _rules.canonical_column
canonical_unit = _rules.canonical_unit
convert_number = _rules.convert_number
convert_result = _rules.convert_result
icd_code = _rules.icd_code
milestone_of = _rules.milestone_of
parse_result = _rules.parse_result
sex_of = _rules.sex_of
standard_icd = _rules.standard_icd
