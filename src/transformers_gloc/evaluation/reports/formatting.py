"""Names and figures as the report words them."""

import re

_NAMES = {
    "direct": "GLoC-EHR, direct",
    "reasoning": "GLoC-EHR, reasoning",
    "reasoning_free": "GLoC-EHR, free decoding",
    "lightgbm_counts": "LightGBM on counts",
    "lightgbm_summaries": "LightGBM on summaries",
    "sft_free": "Before GRPO, free decoding",
    "free_greedy": "Free and greedy decoding",
    "all": "All tasks",
    "unsupported_share": "Share of bullets unsupported",
    "distinct_findings": "Distinct supported findings",
    "own_minus_other_support": "Support: own less another record",
    "deletion_shift_cited": "Shift in log-odds when the cited findings are deleted",
    "deletion_cited_over_uncited": "That shift, as a multiple of the one from as many uncited findings",
    "deletion_cited_over_fixed_list": "That shift, as a multiple of the one from a fixed list of findings",
    "slot_persistence_cited": "Findings cited again when their local slots are masked",
    "slot_persistence_control": "Findings cited again when other slots are masked",
    "slot_shift_cited": "Shift in log-odds when cited slots are masked",
    "slot_shift_control": "Shift in log-odds when other slots are masked",
    "slot_shift_cited_minus_control": "Difference of those two shifts",
    "macro": "Mean over tasks",
    "look_up": "Look-up",
    "brier": "Brier score",
}
_CAPITALS = re.compile(r"\b(?:auroc|auprc|sft|grpo|gru|retain|llm|ehr|bert|lora|kl|hb|berto|leafo6?)\b")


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
