"""Times with and without a zone are put on one clock, or refused."""

import pytest

from modeling_tests.data.sources import at, event, from_table, prepared, spans, stay, times, write_csv
from transformers_gloc.errors import InputError

DRUG = "MEDICATION//norepinephrine"


def ward(zone):
    rows = [each for number in (1, 2) for each in stay(number, f"2023-03-01T09:30{zone}", f"2023-03-06T10:00{zone}")]
    return [*rows, event(1, f"2023-03-02T15:00{zone}", DRUG), event(1, "2023-03-02", "PROCEDURE//intubation")]


def shock(tmp_path, time):
    rows = [{"subject_id": number, "prediction_time": time, "boolean_value": number % 2} for number in (1, 2)]
    return {"shock": write_csv(tmp_path / "shock.csv", rows)}


def hours_until_the_drug(dataset):
    return (at(times(dataset)[DRUG]) - dataset.labels("shock")["prediction_time"][0].as_py()).total_seconds() / 3600


@pytest.fixture(scope="module")
def tokyo(tmp_path_factory):
    return from_table(tmp_path_factory.mktemp("tokyo"), ward("+09:00"))


@pytest.mark.parametrize(
    ("zone", "asked"), [("+09:00", "2023-03-02 09:30"), ("Z", "2023-03-02 09:30"), ("", "2023-03-02T00:30Z")]
)
def test_two_clocks_are_refused(tmp_path, zone, asked):
    with pytest.raises(InputError, match="State the zone .* time_zone"):
        from_table(tmp_path, ward(zone), labels=shock(tmp_path, asked))


@pytest.mark.parametrize(
    ("zone", "asked", "time_zone"),
    [
        ("+09:00", "2023-03-02 09:30", "Asia/Tokyo"),
        ("", "2023-03-02T00:30Z", "Asia/Tokyo"),
        ("+09:00", "2023-03-01T19:30-05:00", None),
    ],
)
def test_one_clock_for_events_and_labels(tmp_path, zone, asked, time_zone):
    assert (
        hours_until_the_drug(from_table(tmp_path, ward(zone), labels=shock(tmp_path, asked), time_zone=time_zone))
        == 5.5
    )


def test_labels_for_a_prepared_dataset_are_put_on_its_clock(tmp_path, tokyo):
    local = shock(tmp_path, "2023-03-02 09:30")
    with pytest.raises(InputError, match="time_zone"):
        prepared(tmp_path, tokyo.path, labels=local)
    assert hours_until_the_drug(prepared(tmp_path, tokyo.path, labels=local, time_zone="Asia/Tokyo")) == 5.5
    assert hours_until_the_drug(prepared(tmp_path, tokyo.path, labels=shock(tmp_path, "2023-03-02T00:00Z"))) == 6


def test_a_time_to_ask_at_needs_the_zone_that_the_source_has(tokyo):
    assert tokyo.on_clock(at("2023-03-02T09:30+09:00")) == at("2023-03-02 00:30")
    with pytest.raises(InputError, match="have a zone"):
        tokyo.on_clock(at("2023-03-02 09:30"))


def test_a_date_is_known_at_the_end_of_its_local_day(tmp_path, tokyo):
    assert times(tokyo)["PROCEDURE//intubation"] == "2023-03-02 14:59:59"
    summer = [*stay(3, "2023-03-11T10:00-08:00", "2023-03-18T10:00-07:00"), event(3, "2023-03-15T00:00-07:00", "DX//x")]
    west = from_table(tmp_path, ward("-08:00") + summer)
    assert times(west)["PROCEDURE//intubation"] == "2023-03-03 07:59:59"
    assert times(west)["DX//x"] == "2023-03-16 07:59:59"
    assert spans(west, 3) == [("2023-03-11 18:00:00", "2023-03-18 17:00:00")]
