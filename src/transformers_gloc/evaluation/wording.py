"""Names and figures as the report words them."""

import re

_NAMES = {
    "direct": "GLoC-EHR, direct",
    "reasoning": "GLoC-EHR, reasoning",
    "reasoning_free": "GLoC-EHR, free decoding",
    "lightgbm_counts": "LightGBM on counts",
    "lightgbm_summaries": "LightGBM on summaries",
    "macro": "Mean over tasks",
    "brier": "Brier score",
}
_CAPITALS = re.compile(r"\b(?:auroc|auprc|sft|grpo|gru|retain|llm|ehr|bert|lora|kl)\b")


def readable(name: str) -> str:
    """A system, task, metric or stage: `bullets_only_auroc` is "Bullets only AUROC"."""
    if " - " in name:
        return " − ".join(map(readable, name.split(" - ")))
    words = _CAPITALS.sub(lambda match: match[0].upper(), name.replace("_", " "))
    return _NAMES.get(name, words[:1].upper() + words[1:])


def figure(value: float, signed: bool = False) -> str:
    if isinstance(value, int) or abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:{'+' if signed else ''}z.3f}".replace("-", "−")
