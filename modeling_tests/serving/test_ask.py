import asyncio
import json
from http.client import HTTPConnection

import httpx
import pytest

from modeling_tests import tiny
from modeling_tests.command import gloc
from transformers_gloc.models import EhrQuestionAnsweringPipeline, RecordError
from transformers_gloc.models.pipeline_gloc_ehr import CASE_FIELDS, OPTIONS
from transformers_gloc.serving import guard
from transformers_gloc.serving.batcher import Batcher
from transformers_gloc.serving.schema import Answer, Ask

TOKEN = "a-token-that-is-long-enough"


def case(seed=0, /, **changes):
    given = {"record": tiny.record(seed), "task": "mortality", "prediction_time": tiny.CUT} | changes
    return json.loads(json.dumps(given, default=str))


@pytest.fixture(scope="module")
def ask(processor):
    return EhrQuestionAnsweringPipeline(tiny.model(processor), processor=processor)


@pytest.fixture(scope="module")
def client(ask, serving):
    with serving(ask) as address, httpx.Client(base_url=address, trust_env=False, timeout=60) as client:
        yield client


@pytest.mark.parametrize("options", [{}, {"explain": False}, {"seed": 1, "grounded": False, "max_chain_tokens": 8}])
def test_it_gives_the_pipelines_answer_as_its_schema_says(ask, client, options):
    response = client.post("/ask", json=case(3, **options))
    assert response.json() == ask(**case(3, **options)) and response.headers["cache-control"] == "no-store"
    Answer.model_validate(response.json())


def test_the_schema_has_every_keyword_of_the_pipeline_and_no_page_needs_the_network(client):
    schema = client.get("/openapi.json").json()
    assert list(schema["paths"]) == ["/ask"] and set(Ask.model_fields) >= {*CASE_FIELDS, *OPTIONS}
    assert client.get("/docs").status_code == 404 and tiny.QUESTION in client.get("/").text


def test_requests_that_arrive_together_share_a_batch_and_a_bad_one_fails_alone(ask, monkeypatch):
    cases, sizes, forward = [case(seed) for seed in range(8)], [], ask.forward
    expected = [ask(each, explain=False)["probability"] for each in cases]
    monkeypatch.setattr(ask, "forward", lambda queries, **kw: sizes.append(len(queries)) or forward(queries, **kw))

    async def together(cases):
        batcher = Batcher(ask)
        serving = asyncio.create_task(batcher.serve())
        answers = await asyncio.gather(*(batcher.answer(c, {"explain": False}) for c in cases), return_exceptions=True)
        serving.cancel()
        return answers

    assert [answer["probability"] for answer in asyncio.run(together(cases))] == pytest.approx(expected, abs=1e-5)
    assert sizes == [8]
    bad, *good = asyncio.run(together([case(task="gout"), *cases]))
    assert isinstance(bad, RecordError) and [each["probability"] for each in good] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"task": "sepsis"}, "sepsis"),
        ({"task": None}, "task"),
        ({"record": []}, "record"),
        ({"record": "LACTATE"}, "body.record"),
        ({"record": [{"time": "2024-03-01", "numeric_value": 1}]}, "code"),
        ({"record": [{"time": "soon", "code": "LACTATE"}]}, "time"),
        ({"record": [{"time": ["2024"], "code": {"a": 1}, "numeric_value": [1]}]}, "record"),
        ({"record": [{"time": None, "code": "\ud800"}]}, "record"),
        ({"prediction_time": "yesterday"}, "prediction_time"),
        ({"explian": False}, "explian"),
        ({"max_chain_tokens": 10**9}, "max_chain_tokens"),
    ],
)
def test_bad_input_gets_a_4xx_that_names_the_cause(client, changes, cause):
    response = client.post("/ask", content=json.dumps(case(**changes)), headers={"Content-Type": "application/json"})
    assert response.status_code == 422 and cause in response.json()["detail"]


def test_a_body_that_is_no_json_is_refused(client):
    assert "JSON" in client.post("/ask", content="{", headers={"Content-Type": "application/json"}).json()["detail"]
    assert client.post("/ask", data={"task": "mortality"}).status_code == 415


def test_a_body_past_the_limit_is_refused_before_it_is_sent_or_once_it_passes(client, monkeypatch):
    connection = HTTPConnection("127.0.0.1", client.base_url.port, timeout=30)
    connection.request("POST", "/ask", headers={"Content-Length": str(guard.MAX_BODY_BYTES + 1)})
    assert (response := connection.getresponse()).status == 413 and b"32 MB" in response.read()
    connection.close()
    monkeypatch.setattr(guard, "MAX_BODY_BYTES", 1000)
    assert client.post("/ask", content=iter([b" " * 600] * 2)).status_code == 413


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "localhost.example"}, 403),
        ({"Origin": "http://pages.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"}, 403),
    ],
)
def test_other_host_names_and_origins_are_refused(client, headers, status):
    assert client.post("/ask", json=case(explain=False), headers=headers).status_code == status


def test_with_a_token_every_request_needs_it(ask, serving):
    with serving(ask, token=TOKEN) as address, httpx.Client(base_url=address, trust_env=False) as client:
        assert [client.get(path).status_code for path in ("/", "/openapi.json", "/?token=wrong")] == [401] * 3
        headers = {"Authorization": f"Bearer {TOKEN}", "Host": "ward.example"}
        assert client.post("/ask", json=case(explain=False), headers=headers).status_code == 200
        opened = client.get(f"/?token={TOKEN}", follow_redirects=True)
        assert opened.status_code == 200 and TOKEN not in str(opened.url)


def test_another_address_needs_a_good_token_before_anything_listens(monkeypatch):
    monkeypatch.setattr("socket.create_server", lambda *_, **__: pytest.fail("It listened."))
    monkeypatch.delenv("GLOC_TOKEN", raising=False)
    assert "needs a token" in gloc("serve", "model", "--host", "0.0.0.0", fails=True)
    monkeypatch.setenv("GLOC_TOKEN", "short")
    assert "at least 16" in gloc("serve", "model", fails=True)


def test_no_record_is_logged_even_when_the_server_fails(ask, client, monkeypatch, caplog, capfd):
    def fail(case):
        raise KeyError(case["record"])

    caplog.set_level("INFO")
    monkeypatch.setattr(ask, "preprocess", fail)
    response = client.post("/ask", json=case())
    assert response.status_code == 500 and "KeyError" in caplog.text
    assert "SODIUM" not in "".join([response.text, caplog.text, *capfd.readouterr()])
