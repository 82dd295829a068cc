from datetime import datetime, timedelta
from io import StringIO

import pyarrow as pa
import pytest
from rich.console import Console

from modeling_tests.evaluation.browser import Page, open_in_chromium
from transformers_gloc.errors import InputError
from transformers_gloc.evaluation.reports.case_page import print_case, write_case_page
from transformers_gloc.evaluation.reports.case_view import view_case
from transformers_gloc.evaluation.reports.timeline import LEFT, RIGHT, lay_out

CUT = datetime(2024, 3, 2, 8)
SCRIPT = "<script>document.body.remove()</script>\"><img src=x onerror='document.body.remove()'>"
SCHEMA = pa.schema(
    {"time": pa.timestamp("us"), "code": pa.string(), "numeric_value": pa.float32(), "text_value": pa.string()}
    | {"unit": pa.string(), "source_table": pa.string(), "source_row": pa.int64()}
)


def event(hours, code, **fields):
    return {"time": None if hours is None else CUT + timedelta(hours=hours), "code": code, **fields}


def make_case(text="Culture", more_events=(), **changes):
    events = [
        event(0, "LACTATE", numeric_value=6.1, unit="mmol/L", source_table="labs", source_row=9223298823261397047),
        event(-20, "LACTATE", numeric_value=4.2, unit="mmol/L", source_table="labs", source_row=0),
        event(0.01, "LACTATE", numeric_value=77.7),
        event(None, "FEMALE"),
        event(-3, text, text_value=text, unit=text, source_table=text),
        event(-1, "MEDS_DEATH"),
        event(-24 * 900, "OLD"),
    ]
    evidence = [
        {"text": "Serum lactate, very high", "events": [0, 1, 2], "probability_without": 0.2, "effect": 1.9},
        {"text": text, "events": [4], "probability_without": 0.8, "effect": -0.95},
        {"text": "Invented", "events": []},
    ]
    result = {"answer": "Yes", "probability": 0.62, "threshold": 0.14, "calibrated": True}
    result["unread"] = [{"code": "OLD", "unit": None, "reason": "unknown code", "count": 1}]
    return {
        "subject": "9223298823261397046",
        "question": f"Will the patient die? {text}",
        "prediction_time": CUT,
        "result": result | {"evidence": evidence, "reasoning": f"Lactate raises the risk. {text}"} | changes,
        "record": pa.Table.from_pylist([*events, *more_events], SCHEMA),
        "descriptions": {"LACTATE": "Serum lactate"},
    }


def printed(case):
    console = Console(file=StringIO(), width=140)
    print_case(console, **case)
    return console.file.getvalue()


def written(case, folder):
    write_case_page(folder / "case.html", **case)
    return Page((folder / "case.html").read_text(encoding="utf-8"))


@pytest.fixture(params=["terminal", "page"])
def show(request, tmp_path):
    return printed if request.param == "terminal" else lambda case: written(case, tmp_path).text


def test_it_shows_the_answer_and_where_each_finding_comes_from(show):
    text = show(make_case())
    for expected in [
        *(
            "9223298823261397046",
            "62.0%",
            "14.0%",
            "20.0%",
            "(-42.0 points)",
            "could not use 1 of the record's events: OLD.",
            "Lactate raises the risk.",
        ),
        "2 events from 4.2 to 6.1; latest 6.1 mmol/L, 2024-03-02 08:00, labs row 9223298823261397047",
        "Not found in the record",
    ]:
        assert expected in text
    assert "77.7" not in text and "MEDS_DEATH" not in text and "not calibrated" not in text


def test_effects_are_signed_bars(tmp_path):
    assert "      |██████" in printed(make_case()) and "   ███|  " in printed(make_case())
    bars = [attributes for tag, attributes in written(make_case(), tmp_path).elements if tag == "i"]
    assert bars == [{"class": "raises", "style": "width: 50.0%"}, {"class": "lowers", "style": "width: 25.0%"}]


def test_the_risk_curve_is_to_scale_and_marks_what_is_not_calibrated(tmp_path):
    risks = [
        (CUT - timedelta(hours=hours), {"probability": probability, "threshold": 0.1, "calibrated": hours < 20})
        for hours, probability in [(24, 0.0), (6, 0.19), (0, 0.38)]
    ]
    page = written(make_case() | {"risks": risks}, tmp_path)
    marks = [(a["cx"], a["cy"], a["class"].strip()) for _, a in page.elements if a.get("r") in ("3", "5.5")]
    assert marks == [("0.0%", "100.0%", "hollow"), ("75.0%", "52.5%", ""), ("100.0%", "5.0%", "now")]
    assert "40%" in page.text and "24 h" in page.text and page.is_self_contained()


def test_a_direct_uncalibrated_answer_on_a_static_record(show):
    case = make_case()
    case["result"] = {"answer": "No", "probability": 1e-6, "threshold": 0.5, "calibrated": False}
    text = show(case | {"record": case["record"].select(["time", "code"]).take([3])})
    assert "not calibrated" in text and "<0.1%" in text and "Evidence" not in text


def test_evidence_from_another_record_is_refused(show):
    with pytest.raises(InputError, match="does not have"):
        show(make_case(evidence=[{"text": "Lactate", "events": [99]}]))


def test_the_terminal_takes_record_text_literally():
    text = printed(make_case("[/bold] :smile: [link=x]y\x1b[2J"))
    assert "[/bold] :smile: [link=x]y" in text and "\x1b" not in text


def test_a_browser_shows_markup_in_the_record_as_text(tmp_path):
    written(make_case(SCRIPT), tmp_path)
    page = open_in_chromium(tmp_path / "case.html")
    assert page.text.count(SCRIPT) >= 8 and page.is_self_contained() and not page.count("img")
    rows = [name for name in page.values("id") if name.startswith("event-")]
    assert rows == ["event-3", "event-6", "event-1", "event-4", "event-0"]
    assert page.count("circle") == 3 and {"#event-0", "#event-1", "#event-4", "#finding-1"} <= set(page.values("href"))


def test_a_long_record_keeps_every_row_and_a_small_drawing(tmp_path):
    events = [event(-index / 10, f"CODE{index % 500}", numeric_value=index % 7) for index in range(5_000)]
    case = make_case(more_events=events, evidence=[{"text": "Many", "events": list(range(7, 67))}])
    page = written(case, tmp_path)
    assert sum(name.startswith("event-") for name in page.values("id")) == 5_005
    assert page.count("circle") == 60 and page.count("path") < 100
    assert len(printed(case).splitlines()) < 12


def test_years_without_events_do_not_squeeze_the_stay():
    case = make_case()
    timeline = lay_out(view_case(CUT, case["result"], case["record"], {}).events, CUT)
    (first_x, first_y, _), (last_x, last_y, _) = timeline.lanes[0].cited
    assert len(timeline.gaps) == 1 and first_x < LEFT + 40 and last_x == RIGHT and last_y < first_y


def test_a_record_of_one_moment_has_no_timeline():
    record = pa.Table.from_pylist([{"time": CUT.replace(year=1950), "code": "MEDS_BIRTH"}, {"time": CUT, "code": "NA"}])
    events = view_case(CUT, {}, record, {}).events
    assert lay_out(events, CUT) is None and lay_out(events, CUT + timedelta(hours=1)).lanes


def test_a_folder_as_the_path_is_refused(tmp_path):
    with pytest.raises(InputError, match="Cannot write"):
        write_case_page(tmp_path, **make_case())
