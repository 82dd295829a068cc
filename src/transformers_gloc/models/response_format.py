"""The text of prompts and responses, and its token ids.

Each piece is tokenized on its own, in training and in decoding alike, so no tokenizer can merge across pieces.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import torch
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

PLACEHOLDER = "<EMR>"
EVIDENCE_OPEN, REASONING_OPEN, REASONING_CLOSE = "<evidence>\n", "</evidence>\n<reasoning>", "</reasoning>\n"
ANSWER_OPEN, ANSWER_CLOSE = "<answer>", "</answer>"
TAGS = (EVIDENCE_OPEN, REASONING_OPEN, REASONING_CLOSE, ANSWER_OPEN, ANSWER_CLOSE)
YES, NO = "Yes", "No"


@dataclass
class Response:
    """The parts of a response. `answer` is None unless there is exactly one answer tag, holding Yes or No."""

    bullets: list[str]
    reasoning: str
    answer: bool | None


def parse_response(text: str) -> Response:
    """Read the parts that `text` has; a section that was cut off runs to the next tag or the end."""
    evidence, reasoning = (_section(name, text) for name in ("evidence", "reasoning"))
    answers = re.findall(r"<answer>\s*(Yes|No)\s*</answer>", text)
    is_valid = len(answers) == 1 == text.count(ANSWER_OPEN)
    bullets = [line.strip().removeprefix("-").strip() for line in evidence.splitlines() if line.strip()]
    return Response(bullets, reasoning.strip(), answers[0] == YES if is_valid else None)


def _section(name: str, text: str) -> str:
    found = re.search(rf"<{name}>(.*?)(?:</?(?:evidence|reasoning|answer)>|\Z)", text, re.DOTALL)
    return found[1] if found else ""


class ResponseFormat:
    """Prompts and responses as one tokenizer's ids. Without `system_prompt`, the template's own is left out."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, memory_size: int, system_prompt: bool = True):
        self.tokenizer = tokenizer
        self.encode = lru_cache(maxsize=1 << 16)(self._encode)
        self.placeholder = (tokenizer.convert_tokens_to_ids(PLACEHOLDER),) * memory_size
        turn = [{"role": "user", "content": PLACEHOLDER}]
        chat = f"{tokenizer.bos_token or ''}{PLACEHOLDER}\n"
        if tokenizer.chat_template:
            options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
            chat = tokenizer.apply_chat_template(turn, **options)
            if not system_prompt:
                with suppress(TemplateError):  # A template may refuse a system turn.
                    emptied = tokenizer.apply_chat_template([{"role": "system", "content": ""}, *turn], **options)
                    chat = emptied if PLACEHOLDER in emptied and len(emptied) < len(chat) else chat
        self.before, self.after = (tokenizer.encode(part, add_special_tokens=False) for part in chat.split(PLACEHOLDER))

    def _encode(self, text: str) -> tuple[int, ...]:
        """Text as text: a special token's name in a question or a description stays characters."""
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True))

    def prompt(self, question: str, with_record: bool = True) -> list[int]:
        """The user's turn. The record comes first, unless `question` places it with `<EMR>`."""
        first, _, last = question.rpartition(PLACEHOLDER)
        record = self.placeholder if with_record else ()
        return [*self.before, *self.encode(first), *record, *self.encode(last), *self.after]

    def bullet(self, text: str) -> tuple[int, ...]:
        return self.encode(f"- {text}\n")

    def bullets(self, texts: Sequence[str]) -> list[int]:
        return [token for text in texts for token in self.bullet(text)]

    def chain(self, bullets: Sequence[str] = (), reasoning: str = "") -> list[int]:
        """A response up to and with the opening answer tag. With nothing before the tag, it asks directly."""
        if not bullets and not reasoning:
            return list(self.encode(ANSWER_OPEN))
        rest = (REASONING_OPEN, reasoning, REASONING_CLOSE, ANSWER_OPEN)
        return [*self.encode(EVIDENCE_OPEN), *self.bullets(bullets), *(i for text in rest for i in self.encode(text))]

    def ending(self, answer: bool) -> list[int]:
        return [*self.encode(YES if answer else NO), *self.encode(ANSWER_CLOSE), self.tokenizer.eos_token_id]

    def closed_chain(self, ids: list[int]) -> list[int]:
        """Generated `ids` up to their first answer tag. A chain that never got there is closed with one."""
        tag = list(self.encode(ANSWER_OPEN))
        for index, token in enumerate(ids):
            if token == self.tokenizer.eos_token_id:
                return ids[:index] + tag
            if token == tag[0] and ids[index : index + len(tag)] == tag:
                return ids[: index + len(tag)]
        return ids + tag

    def pad(self, rows: Sequence[Sequence[int]], device: torch.device | str = "cpu") -> dict[str, torch.Tensor]:
        """`input_ids` and `attention_mask`, padded on the left so that every row ends in the last column."""
        return {
            "input_ids": pad_left(rows, self.tokenizer.pad_token_id).to(device),
            "attention_mask": pad_left([[1] * len(row) for row in rows], 0).to(device),
        }


def pad_left(rows: Sequence[Sequence[int]], value: int) -> torch.Tensor:
    width = max(map(len, rows))
    return torch.tensor([[value] * (width - len(row)) + list(row) for row in rows])
