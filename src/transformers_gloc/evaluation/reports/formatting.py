"""Names and figures as the reports, the case page and the terminal word them."""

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
    "events_understood": "Share of events understood",
}
_CAPITALS = re.compile(
    r"\b(?:auroc|auprc|sft|grpo|gru|retain|llm|ehr|bert|lora|kl|hb|berto|leafo6?|apache|iv|saps|sofa)\b"
)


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


def percent(probability: float) -> str:
    """A probability is never rounded to a certainty."""
    return "<0.1%" if probability < 0.001 else ">99.9%" if probability > 0.999 else f"{probability:.1%}"


def with_interval(row: dict) -> str:
    """A row of metrics.json, as in "0.871 (0.855–0.886)"."""
    if row["value"] is None:
        return "undefined"
    signed = " - " in row.get("system", "")
    bounds = [figure(row[end], signed) for end in ("low", "high") if row[end] is not None]
    return figure(row["value"], signed) + (f" ({(' to ' if signed else '–').join(bounds)})" if bounds else "")


def limit_notes(metrics: list[dict]) -> list[str]:
    """A sentence for each row of metrics.json that records a limit which cut the work short."""
    values = {(row["system"], row["task"], row["metric"]): row["value"] for row in metrics}
    notes = []
    for (system, task, metric), value in values.items():
        subject = f"{readable(task)}: {readable(system)}"
        if metric == "sampled_from":
            notes.append(
                f"{subject} is scored on a seeded sample of {values[system, task, 'cases']:,} of the {value:,} "
                "held-out cases (evaluation.chain_cases). Its paired differences use those same cases."
            )
        elif metric == "trained_on_sample_from":
            notes.append(
                f"{subject} learned from a seeded sample of {values[system, task, 'training_cases']:,} of the "
                f"{value:,} training and tuning cases (baselines.training_cases)."
            )
        elif metric == "available_from":
            notes.append(
                f"{subject} has a score for {values[system, task, 'cases']:,} of the {value:,} held-out cases. "
                "Its paired differences use those same cases."
            )
        elif metric == "resamples":
            notes.append(f"With so many cases, the bootstrap was cut to {value:,} resamples.")
    return notes
