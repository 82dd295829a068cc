import json
import re
import shutil
from datetime import datetime, timedelta

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from modeling_tests.evaluation.browser import FLAGS, Page
from transformers_gloc.evaluation.reports.formatting import percent
from transformers_gloc.inference.loading import load_pipeline

FORECAST = "Will serum sodium fall below 135 within 12 hours?"


@pytest.fixture(scope="module")
def address(tiny_run, serving):
    with serving(load_pipeline(tiny_run.out), tiny_run.dataset) as address:
        yield address


@pytest.fixture
def page():
    if (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        flags = [f"{flag}, EXCLUDE 127.0.0.1" if "resolver" in flag else flag for flag in FLAGS]
        yield playwright.chromium.launch(executable_path=chromium, args=flags).new_page()


def get(address, path, **query):
    """The page, once it no longer says that the patients are being scored."""
    responses = (httpx.get(address + path, params=query, trust_env=False, timeout=60) for _ in range(30))
    return next(response for response in responses if response.status_code != 202)


def test_the_list_is_sorted_by_risk_either_way_and_holds_every_patient(address, tiny_run):
    pages = [get(address, "/", page=number).text for number in (1, 2, 3)]
    risks = [float(risk) for text in pages for risk in re.findall(r'class="risk">([\d.]+)%', text)]
    assert risks == sorted(risks, reverse=True) and len(set(risks)) > 1
    assert sum(text.count('href="/patient?') for text in pages) == len(tiny_run.dataset.splits())
    assert float(re.search(r'class="risk">([\d.]+)%', get(address, "/", order="risk").text)[1]) == risks[-1]


def test_bad_input_gets_a_page_that_names_the_cause_and_keeps_text_as_text(address, tiny_run):
    subject, markup = tiny_run.dataset.labels("mortality")["subject_id"][0].as_py(), '"><img src=x>'
    for path, query, status in [
        ("/", {"task": markup}, 404),
        ("/", {"search": markup}, 200),
        ("/patient", {"id": markup}, 404),
        ("/patient", {"id": subject, "at": markup}, 422),
        ("/patient", {"id": subject, "question": markup}, 422),
    ]:
        response = get(address, path, **query)
        shown = Page(response.text)
        assert response.status_code == status and not shown.count("img")
        assert markup in shown.text or markup in shown.values("value")


def test_ask_takes_a_forecast_and_every_question_on_offer_is_answered(address, tiny_run):
    subject, record = next(tiny_run.dataset.records(tiny_run.dataset.labels("mortality")["subject_id"][:1]))
    offered = [
        attributes["value"]
        for tag, attributes in Page(get(address, "/patient", id=subject).text).elements
        if tag == "option"
    ]
    assert len(offered) > 10 and all(get(address, "/patient", id=subject, question=q).is_success for q in offered[3::9])
    body = {"record": record.slice(0, 20).to_pylist(), "event": "death", "within": ["1d", "2d"], "explain": False}
    body = json.loads(json.dumps(body, default=str))
    assert httpx.post(f"{address}/ask", json=body, trust_env=False).json() == load_pipeline(tiny_run.out)(**body)


def test_a_user_finds_a_patient_asks_a_forecast_moves_the_time_and_follows_a_bullet(address, tiny_run, page):
    ask, requested, errors = load_pipeline(tiny_run.out), [], []
    subject = tiny_run.dataset.labels("mortality")["subject_id"][0].as_py()
    record = dict(tiny_run.dataset.records([subject]))[subject]
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", errors.append)

    def expect_the_pipelines_answer(**question):
        time = datetime.fromisoformat(page.get_by_label("Prediction time").input_value())
        answer = ask(record=record, prediction_time=time, **question)
        expect(page.locator("#case")).to_contain_text(f"record up to {time:%Y-%m-%d %H:%M}", timeout=30_000)
        expect(page.locator("h1")).to_have_text(answer["question"], timeout=30_000)
        expect(page.locator(".card b").nth(1)).to_have_text(percent(answer["probability"]))
        return time, answer

    page.goto(address)
    page.get_by_label("Patient id").fill(str(subject))
    page.keyboard.press("Enter")
    page.wait_for_url("**search=*")
    page.get_by_role("link", name=str(subject), exact=True).click()
    first, _ = expect_the_pipelines_answer(task="mortality")

    page.get_by_label("Question", exact=True).fill(FORECAST)
    page.get_by_role("button", name="Ask").click()
    expect_the_pipelines_answer(question=FORECAST)
    marker = page.locator(".curve line.now").get_attribute("x1")
    page.get_by_label("Hours since admission").press("ArrowLeft")
    assert expect_the_pipelines_answer(question=FORECAST)[0] == first - timedelta(hours=1)
    assert page.locator(".curve line.now").get_attribute("x1") != marker
    page.locator(".curve .target").nth(3).click()
    time, answer = expect_the_pipelines_answer(question=FORECAST)
    assert time < first - timedelta(hours=1)

    page.locator(".evidence li > a").first.click()
    row = page.locator("tr:target")
    expect(row).to_be_in_viewport()
    assert int(row.get_attribute("id").removeprefix("event-")) in answer["evidence"][0]["events"]

    page.set_viewport_size({"width": 375, "height": 700})
    assert page.locator("html").evaluate("root => root.scrollWidth") == 375
    assert not errors and all(url.startswith((address, "data:")) for url in requested)
