"""The text that alignment teaches the model to write."""

from ...models.ehr_positions import Positions
from ...models.ehr_vocabulary import EhrVocabulary

COURSE_PROMPT = "Write the brief hospital course of the latest stay."
CONCEPT_PROMPT = "Describe the masked findings."
COURSE_FINDINGS = 8


def list_findings(findings: list[str]) -> str:
    return "Findings:" + "".join(f" {finding}." for finding in findings)


def compose_course(positions: Positions, vocabulary: EhrVocabulary) -> str:
    """In place of a note: the latest stay's rarest findings, the rarest first."""
    tokens = positions.token_ids[positions.stays == 0]
    ranked = sorted(set(tokens[vocabulary.is_citable[tokens]].tolist()), key=lambda t: (vocabulary.frequencies[t], t))
    return list_findings([vocabulary.findings[token] for token in ranked[:COURSE_FINDINGS]])
