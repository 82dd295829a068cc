"""GRPO's rewards: pure functions in TRL's form, which take the dataset's columns as keywords."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...models.evidence_matching import match_bullets
from ...models.response_format import parse_response
from .leakage import leaks_outcome

INVALID = -1.5
MIN_BULLETS = 4
EVIDENCE_SECTION = re.compile(r"\A\s*<evidence>\s*(?:- [^\n]+\n)+\s*</evidence>")
REASONING_SECTION = re.compile(r"</evidence>\s*<reasoning>\s*(?!</reasoning>)\S.*?</reasoning>", re.DOTALL)
FINAL_ANSWER = re.compile(r"<answer>\s*(?:Yes|No)\s*</answer>\s*\Z")
EVENT_IDENTIFIER = re.compile(r"\b(?:event|row|slot|position|concept)[ _-]?(?:id)?[ :#]*\d+|\[E?\d+\]", re.IGNORECASE)


def correctness_reward(completions: Sequence[str], label: Sequence[bool], **_: Any) -> list[float]:
    """1 for the right answer, else -1.

    >>> correctness_reward(["<answer>No</answer>", "<answer>Yes</answer>"], label=[True, True])
    [-1.0, 1.0]
    """
    return [
        1.0 if parse_response(text).answer == truth else -1.0 for text, truth in zip(completions, label, strict=True)
    ]


def format_reward(completions: Sequence[str], **_: Any) -> list[float]:
    """A third each for the evidence, the reasoning and a last answer tag, halved if events are cited by number.

    >>> format_reward(["<evidence>\\n- Event 12\\n</evidence>\\n<reasoning>Bad.</reasoning>\\n<answer>No</answer>"])
    [0.5]
    """
    parts = EVIDENCE_SECTION, REASONING_SECTION, FINAL_ANSWER
    return [
        sum(bool(part.search(text)) for part in parts) / 3 * (0.5 if EVENT_IDENTIFIER.search(text) else 1)
        for text in completions
    ]


def evidence_reward(
    completions: Sequence[str],
    findings: Sequence[Mapping[str, float]],
    containment: bool = False,
    unsupported_penalty: float = 0,
    **_: Any,
) -> list[float]:
    """The credit of each finding that is cited, once, over the number of bullets or four if there are fewer.

    Args:
        findings: For each completion, the findings of its record, each with its credit.
        containment: The paper's rule, by which a bullet that is contained in a finding is supported.
        unsupported_penalty: The credit lost for each bullet that the record does not support.

    >>> evidence_reward(["<evidence>\\n- Sepsis\\n- Sepsis\\n- Gout\\n</evidence>"], [{"Sepsis": 0.8, "Anemia": 0.5}])
    [0.2]
    """
    rewards = []
    for text, credits in zip(completions, findings, strict=True):
        bullets, names = parse_response(text).bullets, list(credits)
        matches = match_bullets(bullets, names, containment=containment)
        earned = sum(credits[names[match]] for match in set(matches) if match is not None)
        rewards.append((earned - unsupported_penalty * matches.count(None)) / max(len(bullets), MIN_BULLETS))
    return rewards


def gloc_ehr_reward(
    completions: Sequence[str],
    label: Sequence[bool],
    findings: Sequence[Mapping[str, float]],
    format_weight: float = 0.2,
    evidence_weight: float = 0.5,
    **options: Any,
) -> list[float]:
    """The weighted sum of the three rewards, or -1.5 for an invalid answer or a leak, whatever else is there.

    Set the weights, and the `options` of `evidence_reward`, with `functools.partial`.

    >>> gloc_ehr_reward(["<reasoning>The patient died.</reasoning><answer>Yes</answer>"], [True], [{}])
    [-1.5]
    """
    parts = correctness_reward(completions, label), format_reward(completions)
    rows = zip(completions, findings, *parts, evidence_reward(completions, findings, **options), strict=True)
    return [
        correct + format_weight * formatted + evidence_weight * supported if _is_valid(text, credits) else INVALID
        for text, credits, correct, formatted, supported in rows
    ]


def _is_valid(completion: str, findings: Mapping[str, float]) -> bool:
    response = parse_response(completion)
    # A finding of the record was known at the prediction time, whatever its words.
    own_words = re.sub("|".join(re.escape(b) for b in response.bullets if b in findings) or "$^", "", completion)
    return response.answer is not None and not leaks_outcome(own_words)
