"""One unit for each test, where that is safe."""

from io import StringIO

import pytest
from rich.console import Console

from modeling_tests.data.sources import event, events, from_table, labels, prepared, stay, write_csv
from transformers_gloc.data import print_audit
from transformers_gloc.data.spelling import canonical_unit, convert_number
from transformers_gloc.data.units import factors_between
from transformers_gloc.errors import InputError

START, DAY_TWO, END = "2024-03-01 08:00", "2024-03-02 12:00", "2024-03-05 08:00"


def factors(source, target):
    return factors_between(canonical_unit(source), canonical_unit(target))


def split_as(tmp_path, rows, held_out=(), **settings):
    splits = [
        {"subject_id": subject, "split": "held_out" if subject in held_out else "train"}
        for subject in {row["subject_id"] for row in rows}
    ]
    return from_table(tmp_path, rows, splits=write_csv(tmp_path / "splits.csv", splits), **settings)


def results(dataset, code):
    names = ("numeric_value", "text_value", "unit", "range_low", "range_high")
    return {row["subject_id"]: tuple(row[name] for name in names) for row in events(dataset, code)}


@pytest.mark.parametrize(
    ("number", "source", "target", "expected"),
    [
        (100.4, "[degF]", "°C", 38),
        (32, "F", "Cel", 0),
        (37, "Cel", "deg F", 98.6),
        (135, "g/L", "g/dL", 13.5),
        (250_000, "/uL", "10*9/L", 250),
        (0.04, "ng/mL", "ng/L", 40),
        (220, "[lb_av]", "kg", 99.7903),
        (70, "inches", "cm", 177.8),
        (10, "kPa", "mm[Hg]", 75.0062),
        (1200, "umol/L", "mmol/L", 1.2),
        (90, "min", "hours", 1.5),
    ],
)
def test_safe_conversions(number, source, target, expected):
    assert convert_number(number, *factors(source, target)) == expected


@pytest.mark.parametrize(
    "units",
    [
        *("mg/dL,mmol/L", "mEq/L,mmol/L", "mIU/L,U/L", "%,ratio", "%,mL/L", "mg/g,g/g", "mL/dL,L/L", "/min,/h"),
        *("mcg/kg/min,mg/kg/min", "mg/h,mg/min", "mg/kg,g/kg", "ng/mL{FEU},ug/mL", "oz,mL", "mg,mg/dL", "K,C"),
        *("10^3,1", "10^99g,g"),
    ],
)
def test_units_that_stay_apart(units):
    assert factors(*units.split(",")) is None and factors(*units.split(",")[::-1]) is None


def test_values_ranges_and_bounds_go_to_the_unit_of_most_training_patients(tmp_path):
    rows = [event(n, START, "HB", 13, unit="g/dL") for n in (1, 2)]
    rows += [event(3, START, "HB", 135, unit="g/L", range_low=120, range_high=160)]
    rows += [event(n, START, "HB", value, unit="G/L") for n, value in ((4, "<40"), (5, "clotted"), (6, 90), (7, 90))]
    rows += [event(8, START, "HB", 8, unit="mmol/L"), event(9, START, "HB", 135)]
    dataset = split_as(tmp_path, rows, held_out=range(4, 10))
    found = results(dataset, "HB")
    assert found[3] == (13.5, None, "g/dL", 12, 16)
    assert [found[n][:3] for n in (4, 5, 8, 9)] == [
        (4, "<4", "g/dL"),
        (None, "clotted", "G/L"),
        (8, None, "mmol/L"),
        (135, None, None),
    ]
    assert dataset.mixed_units["HB"]["converted"] == {"g/L": {"to": "g/dL", "rows": 4, "training_patients": 1}}
    console = Console(file=StringIO(), width=200)
    print_audit(dataset, console)
    assert "HB from g/L to g/dL (4)" in console.file.getvalue()
    assert "stay apart (no safe conversion), 1: HB (g/dL, mmol/L)" in console.file.getvalue()
    assert results(split_as(tmp_path, rows, range(4, 10), convert_units=False), "HB")[3][:3] == (135, None, "g/L")
    with pytest.raises(InputError, match="already converted"):
        prepared(tmp_path, dataset.path, convert_units=False)


def test_spellings_of_one_unit_are_left_as_they_are(tmp_path):
    dataset = from_table(tmp_path, [event(n, START, "PLT", 123.4567, unit=u) for n, u in enumerate(["K/uL", "/nL"])])
    assert [row["unit"] for row in events(dataset)] == ["K/uL", "/nL"] and "units" not in dataset.audit


def test_a_unit_that_is_plainly_wrong_or_part_of_the_code_is_not_converted(tmp_path):
    rows = [event(n, START, "TEMP", 36 + n % 3, unit="C" if n < 10 else "F") for n in range(16)]
    rows += [event(1, START, f"LAB//7//{unit}", 3, unit=unit) for unit in ("mg/L", "mg/dL")]
    dataset = split_as(tmp_path, rows, held_out=[0])
    assert results(dataset, "TEMP")[15][:3] == (36, None, "F")
    assert {code: test["apart"] for code, test in dataset.mixed_units.items()} == {
        "LAB//7": ["mg/L", "mg/dL"],
        "TEMP": ["C", "F"],
    }


@pytest.mark.parametrize("others", [(37, "C"), (98.6, "F")])
def test_a_limit_means_the_same_whichever_unit_is_kept(tmp_path, others):
    measured = [(38, "C"), (100.4, "F"), (38.1, "C"), (100.5, "F"), (101, "F"), (101.1, "F"), *[others] * 5]
    rows = [row for n in range(len(measured)) for row in stay(n, START, END)]
    rows += [event(n, DAY_TWO, "TEMP", value, unit=unit) for n, (value, unit) in enumerate(measured)]
    limits = {"above_c": {"above": 38, "units": ["C"]}, "above_f": {"above": 101, "units": ["F"]}}
    limits["below_f"] = {"below": 101, "units": ["F"]}
    thresholds = {name: limit | {"codes": ["TEMP"]} for name, limit in limits.items()}
    dataset = split_as(tmp_path, rows, held_out=[10], thresholds=thresholds)
    assert {row["unit"] for row in events(dataset, "TEMP")} == {others[1]}
    crossed = {name: [n for n in range(6) if labels(dataset, name)[n] == [True]] for name in limits}
    assert crossed == {"above_c": [2, 3, 4, 5], "above_f": [5], "below_f": [0, 1, 2, 3]}
