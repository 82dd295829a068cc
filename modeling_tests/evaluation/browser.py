"""Pages as a real browser parses them."""

import os
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"),
]


class Page(HTMLParser):
    """A page's elements as (tag, attributes), and its text outside styles."""

    def __init__(self, html: str):
        super().__init__()
        self.elements: list[tuple[str, dict]] = []
        self.text = ""
        self.feed(html)
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.lasttag != "style":
            self.text += f" {data}"

    def count(self, tag: str) -> int:
        return sum(name == tag for name, _ in self.elements)

    def values(self, attribute: str) -> list[str]:
        return [attributes[attribute] for _, attributes in self.elements if attribute in attributes]

    def is_self_contained(self) -> bool:
        """It has no script, and every address in it is inline data or one of its own elements."""
        own = {f"#{name}" for name in self.values("id")}
        addresses = self.values("href") + self.values("src")
        return not self.count("script") and all(url in own or url.startswith("data:") for url in addresses)


def open_in_chromium(path: Path) -> Page:
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("chromium is not on PATH")
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [chromium, *FLAGS, *as_root, f"--user-data-dir={path.parent / 'profile'}", "--dump-dom", path.as_uri()]
    return Page(subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout)
