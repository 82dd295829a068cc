"""GRPO's rewards: pure functions of one completion."""

import re
from collections.abc import Mapping

from ...models.evidence_matching import match_bullets
from ...models.response_format import parse_response
from ..settings import Reward
from .leakage import leaks_outcome

INVALID = -1.5
MIN_BULLETS = 4
EVIDENCE_SECTION = re.compile(r"\A\s*<evidence>\s*(?:- [^\n]+\n)+\s*</evidence>")
REASONING_SECTION = re.compile(r"</evidence>\s*<reasoning>\s*(?!</reasoning>)\S.*?</reasoning>", re.DOTALL)
FINAL_ANSWER = re.compile(r"<answer>\s*(?:Yes|No)\s*</answer>\s*\Z")
EVENT_IDENTIFIER = re.compile(r"\b(?:event|row|slot|position|concept)[ _-]?(?:id)?[ :#]*\d+|\[E?\d+\]", re.IGNORECASE)


def correctness_reward(completion: str, label: bool) -> float:
    """1 for the right answer, else -1.

    >>> correctness_reward("<answer>No</answer>", True)
    -1.0
    """
    return 1.0 if parse_response(completion).answer == label else -1.0


def format_reward(completion: str) -> float:
    """A third each for the evidence, the reasoning and a last answer tag, halved if events are cited by number.

    >>> format_reward("<evidence>\\n- Event 12\\n</evidence>\\n<reasoning>It is bad.</reasoning>\\n<answer>No</answer>")
    0.5
    """
    parts = sum(bool(part.search(completion)) for part in (EVIDENCE_SECTION, REASONING_SECTION, FINAL_ANSWER))
    return parts / 3 * (0.5 if EVENT_IDENTIFIER.search(completion) else 1)


def evidence_reward(
    completion: str, credits: Mapping[str, float], containment: bool = False, penalty: float = 0
) -> float:
    """The credit of each finding that is cited, once, over the number of bullets or four if there are fewer.

    `credits` holds the findings of the record, so an unsupported bullet or metadata earns nothing, less `penalty`.

    >>> evidence_reward("<evidence>\\n- Sepsis\\n- Sepsis\\n- Gout\\n</evidence>", {"Sepsis": 0.8, "Anemia": 0.5})
    0.2
    """
    bullets, findings = parse_response(completion).bullets, list(credits)
    matches = match_bullets(bullets, findings, containment=containment)
    earned = sum(credits[findings[match]] for match in set(matches) if match is not None)
    return (earned - penalty * matches.count(None)) / max(len(bullets), MIN_BULLETS)


def total_reward(completion: str, label: bool, credits: Mapping[str, float], weights: Reward) -> float:
    """The parts composed, since TRL would add them: an invalid answer or a leak scores -1.5 whatever else is there.

    >>> total_reward("<reasoning>The patient died.</reasoning><answer>Yes</answer>", True, {}, Reward())
    -1.5
    """
    response = parse_response(completion)
    # A finding of the record was known at the prediction time, whatever its words.
    own_words = re.sub("|".join(re.escape(b) for b in response.bullets if b in credits) or "$^", "", completion)
    if response.answer is None or leaks_outcome(own_words):
        return INVALID
    return (
        correctness_reward(completion, label)
        + weights.format_weight * format_reward(completion)
        + weights.evidence_weight
        * evidence_reward(completion, credits, weights.containment, weights.unsupported_penalty)
    )
