"""The paper's teacher: an LLM that is given the serialized record and the outcome, and writes a forecast of it."""

import hashlib
import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import InputError
from ..trainers.leakage import leaks_outcome
from .chat import ChatServer, LocalChat

logger = logging.getLogger(__name__)

PROMPT = """\
These are the findings in a patient's hospital record so far:
{findings}

Question: {question}
The answer is {answer}. Write the forecast of a clinician who does not know this yet. Do not say that you were told \
the answer, and do not tell the outcome as something that has happened.

First write "Evidence:" and the {count} findings that matter most, one on each line after "- ", copied exactly \
from the record. Then write "Reasoning:" and two or three sentences on how those findings raise or lower the risk."""

NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
_THINKING = re.compile(r"\A.*</think>|<think>.*", re.DOTALL)
_HEADING = re.compile(
    r"<(evidence|reasoning|answer)>|^[#* ]*(?:key |final )?(evidence|reasoning|answer)[* ]*(?::[*]*|$)",
    re.IGNORECASE | re.MULTILINE,
)
_BULLET = re.compile(r"\s*(?:[-*•]|\d+[.)])\s+(.*\w.*)")
_MARKUP = re.compile(r"</\w+>|\*\*|`")
_JOURNAL_OPENING = b'{"key": '


@dataclass(frozen=True)
class TeacherCase:
    key: str
    question: str
    findings: list[str]
    label: bool


@dataclass(frozen=True)
class Rationale:
    bullets: list[str]
    reasoning: str


def parse_rationale(reply: str, max_bullets: int) -> Rationale:
    """Read what there is of a rationale, whether under headings, in tags, or as a bare list followed by prose."""
    sections: dict[str, str] = {}
    opening, *parts = _HEADING.split(_THINKING.sub("", reply))
    for tag, heading, text in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        sections.setdefault((tag or heading).lower(), text)
    lines = _MARKUP.sub("", sections.get("evidence", opening)).splitlines()
    listed = {index: match[1].strip(' ."') for index, line in enumerate(lines) if (match := _BULLET.match(line))}
    prose = _MARKUP.sub("", sections.get("reasoning", "")).splitlines() or lines[max(listed, default=-1) + 1 :]
    reasoning = " ".join(" ".join(_BULLET.sub(r"\1", line) for line in prose).split())
    whole_sentences = re.match(r".*[.!?](?= |$)", reasoning)  # the token limit may have cut the last one
    return Rationale(list(dict.fromkeys(listed.values()))[:max_bullets], whole_sentences[0] if whole_sentences else "")


class LlmTeacher:
    """Writes rationales with a local transformers chat model, or with the OpenAI-compatible server at `url`.

    Args:
        model: A transformers name or folder, or the model's name on the server.
        url: The server's base, such as `http://localhost:8000/v1`.
        allowed_hosts: Hosts other than loopback that may be sent patient records.
        max_new_tokens: The longest reply.
        max_bullets: How many findings to ask for and to keep.
        temperature: 0 is greedy.
        batch_size: Cases in a local batch, or requests at a time.
        retries: How often a request is repeated after a lost connection, a timeout or a busy server.
        timeout: Seconds to wait for one reply.
        api_key_variable: The environment variable that holds the server's key, if it needs one.
        extra_body: More fields for each request. By default they turn off a model's thinking, which would use up
            its tokens. Give `{}` for a server that refuses them.

    After `write`, `counts` tells how many rationales were `kept`, `leaked` or `unusable`.
    """

    def __init__(
        self,
        model: str,
        url: str | None = None,
        allowed_hosts: Sequence[str] = (),
        max_new_tokens: int = 384,
        *,
        max_bullets: int = 6,
        temperature: float = 0.0,
        seed: int = 0,
        batch_size: int = 8,
        retries: int = 3,
        timeout: float = 300.0,
        api_key_variable: str = "GLOC_TEACHER_API_KEY",
        extra_body: Mapping[str, Any] | None = None,
    ) -> None:
        if min(max_bullets, batch_size, max_new_tokens // 2, timeout) <= 0 or min(retries, temperature) < 0:
            raise InputError(
                "The teacher needs max_new_tokens of 2 or more, max_bullets, batch_size and timeout above 0, "
                "and retries and temperature of 0 or more."
            )
        self.max_new_tokens, self.max_bullets, self.batch_size = max_new_tokens, max_bullets, batch_size
        self.settings = {"model": model, "max_tokens": max_new_tokens, "temperature": temperature, "seed": seed}
        self.settings.update(NO_THINKING if extra_body is None else extra_body)
        self.counts: Counter[str] = Counter()
        self._chat = (
            LocalChat(model, temperature, seed)
            if url is None
            else ChatServer(url, allowed_hosts, api_key_variable, retries, timeout, batch_size)
        )

    def prompt(self, case: TeacherCase) -> str:
        findings = dict.fromkeys(" ".join(finding.split()) for finding in case.findings)
        return PROMPT.format(
            findings="\n".join(f"- {finding}" for finding in findings),
            question=case.question,
            answer="Yes" if case.label else "No",
            count=min(self.max_bullets, len(findings)),
        )

    def write(
        self, cases: Iterable[TeacherCase], journal: Path, on_progress: Callable[[int], None] | None = None
    ) -> dict[str, Rationale]:
        """The rationales by case key, without those that leak the outcome or lack evidence or reasoning.

        Each reply is appended to `journal` as it comes. A later call asks only for the cases that are missing there,
        or whose prompt or settings have changed. `on_progress` is called with the number of cases done so far.
        """
        prompts: dict[str, str] = {}
        for case in cases:
            if case.key in prompts:
                raise InputError(f"Two of the teacher's cases have the key {case.key}.")
            prompts[case.key] = self.prompt(case)
        digests = {key: self._digest(prompt) for key, prompt in prompts.items()}
        replies = {key: reply for key, digest, reply in _recover(journal) if digests.get(key) == digest}
        missing = [key for key in prompts if key not in replies]

        with journal.open("a", encoding="utf-8") as file:
            for start in range(0, len(missing), self.batch_size):
                for key, reply in self._ask({key: prompts[key] for key in missing[start : start + self.batch_size]}):
                    print(json.dumps({"key": key, "digest": digests[key], "reply": reply}), file=file, flush=True)
                    replies[key] = reply
                    if on_progress:
                        on_progress(len(replies))

        rationales = {key: parse_rationale(replies[key], self.max_bullets) for key in prompts}
        verdicts = {key: _verdict(rationale) for key, rationale in rationales.items()}
        self.counts = Counter(verdicts.values())
        logger.info("The teacher's rationales: %s", dict(self.counts))
        return {key: rationale for key, rationale in rationales.items() if verdicts[key] == "kept"}

    def _digest(self, prompt: str) -> str:
        return hashlib.sha256(json.dumps([self.settings, prompt], sort_keys=True).encode()).hexdigest()

    def _ask(self, prompts: dict[str, str]) -> Iterator[tuple[str, str]]:
        if isinstance(self._chat, LocalChat):
            yield from zip(prompts, self._ask_locally(self._chat, list(prompts.values())), strict=True)
            return
        with ThreadPoolExecutor(len(prompts)) as pool:
            keys = {pool.submit(self._chat.reply, prompt, self.settings): key for key, prompt in prompts.items()}
            yield from ((keys[done], done.result()) for done in as_completed(keys) if not done.exception())
        for done in keys:
            done.result()  # a failure is raised once the replies that did come are in the journal

    def _ask_locally(self, chat: LocalChat, prompts: list[str]) -> list[str]:
        """Small models follow formats poorly, so each section is opened for them."""
        budget = self.max_new_tokens // 2
        openings = []
        for listing in chat.go_on(prompts, ["Evidence:\n-"] * len(prompts), budget, ["\n\n", "Reasoning"]):
            whole_lines = listing.rpartition("\n")[0] if listing.count("\n") > 1 else listing
            bullets = parse_rationale(whole_lines, self.max_bullets).bullets
            openings.append("\n".join(["Evidence:", *(f"- {bullet}" for bullet in bullets), "", "Reasoning: The"]))
        return chat.go_on(prompts, openings, budget, ["\n"])


def _verdict(rationale: Rationale) -> str:
    if leaks_outcome("\n".join([*rationale.bullets, rationale.reasoning])):
        return "leaked"
    return "kept" if rationale.bullets and rationale.reasoning else "unusable"


def _recover(journal: Path) -> list[tuple[str, str, str]]:
    """The journal's keys, digests and replies. A last line that an interruption tore is cut off the file."""
    try:
        journal.parent.mkdir(parents=True, exist_ok=True)
        journal.touch()
        with journal.open("r+b") as file:
            *lines, torn = file.read().split(b"\n")
            entries = [(entry["key"], entry["digest"], entry["reply"]) for entry in map(json.loads, lines)]
            if not _JOURNAL_OPENING.startswith(torn[: len(_JOURNAL_OPENING)]):
                raise ValueError("its last line is not the start of an entry")
            file.truncate(file.tell() - len(torn))
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{journal} cannot be used as the teacher's journal. Move it or give another path.") from error
    return entries
