import json
import socket
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import try_to_load_from_cache

from transformers_gloc.errors import InputError
from transformers_gloc.training.teachers.llm import LlmTeacher, Rationale, TeacherCase, parse_rationale

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Will the patient die during this stay?"
CASES = [
    TeacherCase("a", QUESTION, ["Serum lactate, very high", "Glasgow Coma Scale, low", "Serum sodium, normal"], True),
    TeacherCase("b", QUESTION, ["Heart rate, normal", "Serum albumin, normal"], False),
    TeacherCase("c", QUESTION, ["Pneumonia"], False),
]
REPLY = "Evidence:\n- Lactate, high\n- Sepsis\n\nReasoning: Both raise the risk."
RATIONALE = Rationale(["Lactate, high", "Sepsis"], "Both raise the risk.")


class StandIn(BaseHTTPRequestHandler):
    """Answers as the server's `respond(prompt)` says: a reply's text, a status, or the bytes of a body."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append({"path": self.path, "key": self.headers["Authorization"], **body})
        answer = self.server.respond(body["messages"][0]["content"])
        self.send_response(answer if isinstance(answer, int) else 200)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        completion = {"choices": [{"message": {"content": str(answer)}}]}
        self.wfile.write(answer if isinstance(answer, bytes) else json.dumps(completion).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.requests, server.respond = [], lambda prompt: REPLY
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "teacher" / "journal.jsonl"


@pytest.fixture
def no_network(monkeypatch):
    for name in ("socket", "getaddrinfo"):
        monkeypatch.setattr(socket, name, lambda *arguments: pytest.fail("The network was used."))


@pytest.mark.parametrize(
    "reply",
    [
        REPLY,
        f"<think>The label is Yes.\n- Draft</think>\n{REPLY}\nAnswer: Yes.",
        "Sure!\n### Key evidence\n1. **Lactate, high**\n2) Sepsis.\n\n**Reasoning:**\nBoth raise\nthe risk.",
        "<evidence>\n- Lactate, high\n- Sepsis\n</evidence><reasoning>Both raise the risk.</reasoning><answer>Yes",
        "* Lactate, high\n* Lactate, high\n* Sepsis\n* One too many\nBoth raise the risk. With a lactate of 6.1 th",
    ],
)
def test_replies_in_loose_formats_are_read(reply):
    assert parse_rationale(reply, max_bullets=2) == RATIONALE


def test_the_server_gets_record_outcome_and_key(server, journal, monkeypatch):
    monkeypatch.setenv("GLOC_TEACHER_API_KEY", "made-up")
    assert LlmTeacher("big", server.url, max_new_tokens=50).write(CASES[:1], journal) == {"a": RATIONALE}
    [request] = server.requests
    expected = {"path": "/v1/chat/completions", "key": "Bearer made-up", "model": "big", "max_tokens": 50}
    expected["chat_template_kwargs"] = {"enable_thinking": False}
    assert expected.items() <= request.items()
    assert all(part in request["messages"][0]["content"] for part in [*CASES[0].findings, QUESTION, "answer is Yes"])
    assert "made-up" not in journal.read_text()


def test_leaking_and_unusable_rationales_are_dropped_and_counted(server, journal):
    replies = {"lactate": f"{REPLY} The patient died.", "albumin": REPLY, "Pneumonia": "I cannot say."}
    server.respond = lambda prompt: next(reply for word, reply in replies.items() if word in prompt)
    for _ in range(2):
        teacher = LlmTeacher("big", server.url)
        assert teacher.write(CASES, journal) == {"b": RATIONALE}
        assert teacher.counts == {"leaked": 1, "kept": 1, "unusable": 1} and len(server.requests) == 3


def test_an_interrupted_run_keeps_what_it_has(server, journal):
    server.respond = lambda prompt: 503 if "lactate" in prompt else REPLY
    with pytest.raises(InputError, match="status 503"):
        LlmTeacher("big", server.url, retries=1).write(CASES, journal)
    assert len(server.requests) == 4

    journal.write_text(journal.read_text() + '{"key": "a", "dig')
    server.respond, progress = lambda prompt: REPLY, []
    assert LlmTeacher("big", server.url).write(CASES, journal, progress.append) == dict.fromkeys("abc", RATIONALE)
    assert len(server.requests) == 5 and progress == [3]
    assert sorted(json.loads(line)["key"] for line in journal.read_text().splitlines()) == ["a", "b", "c"]


def test_a_changed_case_or_model_is_asked_again(server, journal):
    for model, label, requests in [("big", True, 1), ("big", True, 1), ("big", False, 2), ("bigger", False, 3)]:
        LlmTeacher(model, server.url).write([replace(CASES[0], label=label)], journal)
        assert len(server.requests) == requests


def test_a_busy_server_is_asked_again(server, journal):
    server.respond = lambda prompt: 429 if len(server.requests) == 1 else REPLY
    assert LlmTeacher("big", server.url).write(CASES[:1], journal) == {"a": RATIONALE}


def test_a_silent_server_times_out(server, journal):
    released = threading.Event()
    server.respond = lambda prompt: released.wait(30) and b""
    with pytest.raises(InputError, match="did not answer"):
        LlmTeacher("big", server.url, retries=0, timeout=0.05).write(CASES[:1], journal)
    released.set()


@pytest.mark.parametrize(
    ("answer", "message"),
    [(307, "Redirects are not followed"), (401, "GLOC_TEACHER_API_KEY"), (404, "name"), (b"<html>", "not an OpenAI")],
)
def test_other_answers_end_the_run_after_one_request(server, journal, answer, message):
    server.respond = lambda prompt: answer
    with pytest.raises(InputError, match=message):
        LlmTeacher("big", server.url).write(CASES[:1], journal)
    assert len(server.requests) == 1


def test_a_proxy_in_the_environment_is_not_used(server, journal, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, server.url.removesuffix("/v1"))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    LlmTeacher("big", server.url).write(CASES[:1], journal)
    assert server.requests[0]["path"] == "/v1/chat/completions"  # a proxy is sent the whole URL


@pytest.mark.parametrize("host", ["teacher.invalid", "localhost.invalid", "127.0.0.1.invalid", "192.0.2.1"])
def test_another_host_is_refused_unless_it_is_allowed(no_network, host):
    with pytest.raises(InputError, match="allowed_hosts"):
        LlmTeacher("big", f"https://{host}:8000/v1", allowed_hosts=["other.invalid"])
    assert LlmTeacher("big", f"https://{host}:8000/v1", allowed_hosts=[host.upper()]).settings["model"] == "big"


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "[::1]"])
def test_loopback_needs_no_leave(no_network, journal, host):
    assert LlmTeacher("big", f"http://{host}:8000/v1").write([], journal) == {}


@pytest.mark.parametrize("url", ["", "localhost:8000", "ftp://localhost", "http://localhost@teacher.invalid/v1"])
def test_a_malformed_url_is_refused(no_network, url):
    with pytest.raises(InputError, match="must look like"):
        LlmTeacher("big", url)


@pytest.mark.parametrize("text", ["my notes", "my notes\n", '{"other": 1}\n'])
def test_a_file_that_is_no_journal_is_left_alone(server, tmp_path, text):
    (tmp_path / "notes").write_text(text)
    with pytest.raises(InputError, match="journal"):
        LlmTeacher("big", server.url).write(CASES, tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == text


def test_bad_settings_cases_and_models_are_refused(journal, tmp_path):
    with pytest.raises(InputError, match="batch_size"):
        LlmTeacher("big", batch_size=0)
    with pytest.raises(InputError, match="key a"):
        LlmTeacher(str(tmp_path)).write([CASES[0]] * 2, journal)
    with pytest.raises(InputError, match="Cannot load"):
        LlmTeacher(str(tmp_path)).write(CASES, journal)


def test_smollm2_writes_rationales(journal):
    weights = try_to_load_from_cache(SMOLLM2, "model.safetensors")
    if not isinstance(weights, str):
        pytest.skip(f"{SMOLLM2} has not been downloaded")
    teacher = LlmTeacher(weights.removesuffix("model.safetensors"), max_new_tokens=96)
    rationales = teacher.write(CASES[:2], journal)
    assert teacher.counts.total() == 2 and rationales
    for case in CASES[:2]:
        if case.key in rationales:
            assert set(rationales[case.key].bullets) & set(case.findings) and rationales[case.key].reasoning
