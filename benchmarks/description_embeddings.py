"""Compare ways to embed a run's descriptions, as in appendix A.2 of arXiv 2610.01076. Prints a Markdown table."""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
from accelerate import PartialState
from transformers import AutoModel, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from transformers_gloc.errors import InputError
from transformers_gloc.models.description_embedding import MAX_DESCRIPTION_TOKENS, embed_texts, fit_whitening, whiten
from transformers_gloc.models.ehr_vocabulary import FIRST_CONCEPT_ID, EhrVocabulary
from transformers_gloc.training.recipe import load_recipe
from transformers_gloc.training.runner.workspace import Workspace

COLUMNS = ("vectors", "treatment", "effective rank", "mean cosine", "sibling nearest", "same qualifier")
ROWS_AT_ONCE = 1024


@torch.no_grad()
def input_token_means(backbone: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> torch.Tensor:
    rows = tokenizer(texts, truncation=True, max_length=MAX_DESCRIPTION_TOKENS, split_special_tokens=True)["input_ids"]
    return torch.stack([backbone.get_input_embeddings().weight[row].mean(0) for row in rows]).cpu()


def effective_rank(vectors: torch.Tensor) -> float:
    """The exponential of the entropy of the singular values, as shares of their sum."""
    values = torch.linalg.svdvals(vectors.double())
    return torch.special.entr(values / values.sum()).sum().exp().item()


def mean_cosine(vectors: torch.Tensor) -> float:
    """Over all pairs of distinct unit vectors."""
    count = len(vectors)
    return (vectors.double().sum(0).square().sum().item() - count) / (count * (count - 1))


def neighbour_shares(vectors: torch.Tensor, codes: np.ndarray, qualifiers: np.ndarray) -> tuple[float, float]:
    """Two shares of the tokens that have a qualifier.

    Those whose nearest neighbour is a sibling, that is, of the same code; and those whose nearest neighbour among
    other codes has the same qualifier.
    """
    qualified, code_ids = np.flatnonzero(qualifiers != ""), np.unique(codes, return_inverse=True)[1]
    siblings = same_qualifier = 0
    for start in range(0, len(qualified), ROWS_AT_ONCE):
        rows = qualified[start : start + ROWS_AT_ONCE]
        similarities = (vectors[rows] @ vectors.T).numpy()
        similarities[np.arange(len(rows)), rows] = -np.inf
        siblings += np.sum(code_ids[similarities.argmax(1)] == code_ids[rows])
        similarities[code_ids[rows, None] == code_ids] = -np.inf
        same_qualifier += np.sum(qualifiers[similarities.argmax(1)] == qualifiers[rows])
    return siblings / len(qualified), same_qualifier / len(qualified)


def codes_and_qualifiers(vocabulary: EhrVocabulary) -> tuple[np.ndarray, np.ndarray]:
    """Of every token but padding and the mask. A bare concept's qualifier is empty."""
    concepts = [vocabulary.concepts[index - FIRST_CONCEPT_ID] for index in vocabulary.concept_of[FIRST_CONCEPT_ID:]]
    pairs = zip(concepts, vocabulary.findings[FIRST_CONCEPT_ID:], strict=True)
    qualifiers = [finding.removeprefix(concept.name) for concept, finding in pairs]
    return np.array([concept.code for concept in concepts]), np.array(qualifiers)


def compare(run: Path, name: str | None) -> list[tuple[str, str, float, float, float, float]]:
    """One row of `COLUMNS` for each kind of vector and treatment."""
    if not (run / "recipe.yaml").is_file():
        raise InputError(f"{run} is no run. Give the folder of `gloc run` or of a training script.")
    workspace = Workspace(load_recipe(run / "recipe.yaml"), run)
    name, settings = name or workspace.backbone, workspace.recipe.descriptions
    codes, qualifiers = codes_and_qualifiers(workspace.vocabulary)
    if not np.any(qualifiers != ""):
        raise InputError(f"No concept of {run} has levels or courses, so no token has siblings to compare.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        backbone = AutoModel.from_pretrained(name, dtype=torch.float32).to(PartialState().device)
    except (OSError, ValueError) as error:
        raise InputError(f"The backbone {name} could not be loaded: {error}") from None
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts, width = workspace.vocabulary.typed_descriptions()[FIRST_CONCEPT_ID:], backbone.config.hidden_size
    print(f"{len(texts):,} descriptions, {np.sum(qualifiers != ''):,} with a qualifier; width {width}", file=sys.stderr)
    whitenings = dict.fromkeys(
        [(width, 0), (width, settings.shrinkage), (min(settings.size, width), settings.shrinkage)]
    )
    rows = []
    for kind, embed in (("input-token means", input_token_means), ("final hidden states", embed_texts)):
        states = embed(backbone, tokenizer, texts)
        treated = {"raw": torch.nn.functional.normalize(states, dim=-1)}
        for size, shrinkage in whitenings:
            treatment = f"whitened, {size} components, shrinkage {shrinkage:g}"
            treated[treatment] = whiten(states, *fit_whitening(states, size, shrinkage))
        for treatment, vectors in treated.items():
            shares = neighbour_shares(vectors, codes, qualifiers)
            rows.append((kind, treatment, effective_rank(vectors), mean_cosine(vectors), *shares))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run that has got past stage `vocabulary`")
    parser.add_argument("--backbone", help="a model's name or folder; by default the run's own")
    arguments = parser.parse_args()
    try:
        rows = compare(arguments.run, arguments.backbone)
    except InputError as error:
        sys.exit(f"Error: {error}")
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for row in rows:
        print("| {} | {} | {:.0f} | {:z.2f} | {:.1%} | {:.1%} |".format(*row))


if __name__ == "__main__":
    main()
