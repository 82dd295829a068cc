"""The two ways to reach a chat model: in this process, or on an OpenAI-compatible server."""

import ipaddress
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import urllib3

from ...errors import InputError


class ChatServer:
    """Prompts hold patient data, so they go to the one host that was checked: never by a proxy or a redirect."""

    def __init__(
        self,
        url: str,
        allowed_hosts: Sequence[str],
        api_key_variable: str,
        retries: int,
        timeout: float,
        connections: int,
    ) -> None:
        self.url = _completions_url(url, allowed_hosts)
        self.api_key_variable = api_key_variable
        retry = urllib3.Retry(
            total=retries,
            allowed_methods=None,
            status_forcelist=(408, 429, 500, 502, 503, 504),
            backoff_factor=0.5,
            backoff_max=30,
            respect_retry_after_header=False,
            raise_on_status=False,
        )
        self._pool = urllib3.PoolManager(retries=retry, timeout=timeout, maxsize=connections)

    def reply(self, prompt: str, settings: Mapping[str, Any]) -> str:
        key = os.environ.get(self.api_key_variable, "").strip()
        body = {**settings, "messages": [{"role": "user", "content": prompt}]}
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            response = self._pool.request("POST", self.url, json=body, headers=headers, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            cause = getattr(error, "reason", error)
            raise InputError(f"The teacher at {self.url} did not answer ({cause}). Run again to go on.") from error
        if response.status != 200:
            raise InputError(
                f"The teacher at {self.url} answered with status {response.status}. {self._advice(response.status)}"
            )
        try:
            return str(response.json()["choices"][0]["message"]["content"] or "")
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(f"The reply of {self.url} is not an OpenAI chat completion.") from error

    def _advice(self, status: int) -> str:
        """The server's own message is left out, since it may quote the record."""
        if status < 400:
            return "Redirects are not followed: give the final URL."
        if status in (401, 403):
            return f"Put its API key in the environment variable {self.api_key_variable}."
        if status in (400, 404, 413, 422):
            return (
                "Check the model's name, that the URL ends as in /v1, and that a record fits the model's context. "
                "If the server does not take `chat_template_kwargs`, set rationales.extra_body={}."
            )
        return "Run again to go on."


def _completions_url(url: str, allowed_hosts: Sequence[str]) -> str:
    try:
        parts = urllib3.util.parse_url(url)  # the parser that the connection uses, so both see the same host
    except ValueError:
        parts = urllib3.util.Url()
    if parts.scheme not in ("http", "https") or not parts.host or parts.auth or parts.query:
        raise InputError("The teacher's URL must look like http://localhost:8000/v1, with no password or query.")
    host = parts.host.strip("[]").lower()
    if not _is_loopback(host) and host not in {allowed.strip("[]").lower() for allowed in allowed_hosts}:
        raise InputError(
            f"The teacher would send patient records to {host}, which is not this machine. "
            "If your data agreement permits that, name the host in allowed_hosts."
        )
    path = (parts.path or "").rstrip("/").removesuffix("/chat/completions")
    return parts._replace(path=f"{path}/chat/completions", fragment=None).url


def _is_loopback(host: str) -> bool:
    """Decided from the text alone: a name that resolves to this machine now may not do so later."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class LocalChat:
    """A transformers chat model, loaded when it is first asked."""

    def __init__(self, name: str, temperature: float, seed: int) -> None:
        self.name, self.temperature, self.seed = name, temperature, seed

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        on_gpu = {"device_map": "auto", "dtype": "auto"} if torch.cuda.is_available() else {"dtype": torch.float32}
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.name, padding_side="left")
            model = AutoModelForCausalLM.from_pretrained(self.name, **on_gpu)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot load the teacher {self.name}: {error}") from error
        if not tokenizer.chat_template:
            raise InputError(f"The teacher {self.name} has no chat template. Choose an instruction-tuned model.")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return model, tokenizer

    def go_on(self, prompts: Sequence[str], openings: Sequence[str], max_new_tokens: int, stop: list[str]) -> list[str]:
        """Each reply, made to start with its opening."""
        import torch

        model, tokenizer = self._loaded
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        turns = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True, enable_thinking=False)
        texts = [turn + opening for turn, opening in zip(turns, openings, strict=True)]
        inputs = tokenizer(texts, add_special_tokens=False, padding=True, return_tensors="pt").to(model.device)
        length = inputs["input_ids"].shape[1]
        if length + max_new_tokens > getattr(model.config, "max_position_embeddings", float("inf")):
            raise InputError(f"A record of {length} tokens and its rationale do not fit the context of {self.name}.")
        sampling = {"do_sample": True, "temperature": self.temperature} if self.temperature else {"do_sample": False}
        with torch.random.fork_rng():
            torch.manual_seed(self.seed)
            output = model.generate(
                **inputs, **sampling, max_new_tokens=max_new_tokens, stop_strings=stop, tokenizer=tokenizer
            )
        replies = tokenizer.batch_decode(output[:, length:], skip_special_tokens=True)
        return [opening + reply for opening, reply in zip(openings, replies, strict=True)]
