"""Stage `local_alignment`: the local memory learns to carry single findings."""

from pathlib import Path
from typing import Any

import numpy as np

from ...models.ehr_positions import Positions
from ..examples.hospital_course import CONCEPT_PROMPT, list_findings
from ..examples.sampling import Examples, count_steps
from ..examples.store import Case
from ..runner.workspace import Workspace
from ..settings import LocalAlignment
from ..stage_loops import train_on_text
from ..trainers.sft import GlocEhrSFTCollator, TextExample
from .encoder import choose_masked, hide
from .global_alignment import course_example, stays_with_courses

MAX_MASKED, MAX_DESCRIBED = 32, 8


def align_locally(workspace: Workspace, folder: Path) -> None:
    """Learn to describe masked concepts, with hospital-course replay, under forced, soft and then hard selection."""
    settings, model = workspace.recipe.local_alignment, workspace.load_model("global_alignment")

    def collate(pairs: list[tuple[Case, int]]) -> dict:
        batch = workspace.many_positions([stay for stay, _ in pairs])
        examples = [
            _concept_or_course(workspace, stay, positions, settings, np.random.default_rng(seed))
            for (stay, seed), positions in zip(pairs, batch, strict=True)
        ]
        return GlocEhrSFTCollator(workspace.processor)(examples)

    size, budget = settings.local_memory_size, {"budget": settings.budget, "budget_weight": settings.budget_weight}
    phases: dict[str, dict[str, Any]] = {
        "forced": {"local_memory_size": size, "force_marked": True, "selector_weight": 1},
        "soft": {"soft_selection": True, "bar_marked": True, **budget},
        "hard": {"local_memory_size": size, "bar_marked": True},
    }
    stays = stays_with_courses(workspace, settings)
    for index, (phase, objective) in enumerate(phases.items()):
        steps = int(np.ceil(settings.phases[index] * count_steps(settings, len(stays))))
        if steps and model.config.local_layers:
            examples = Examples(workspace.schedule(stays, settings, steps, offset=1 + index), [], collate)
            train_on_text(
                workspace, model, settings, examples, folder / phase, steps, f"Concepts, {phase}", **objective
            )
    workspace.save_model(model, folder)


def _concept_or_course(
    workspace: Workspace, stay: Case, positions: Positions, settings: LocalAlignment, random: np.random.Generator
) -> TextExample:
    if random.random() >= settings.concept_share:
        return course_example(workspace, stay, positions, settings)
    vocabulary, text = workspace.vocabulary, workspace.processor.format
    masked = choose_masked(positions, vocabulary, settings.mask_share, random, MAX_MASKED)
    described = [vocabulary.findings[token] for token in np.sort(positions.token_ids[masked[:MAX_DESCRIBED]])]
    hide(positions, masked, vocabulary, keep_concept=False)
    response = [*text.encode(list_findings(described)), text.tokenizer.eos_token_id]
    return TextExample(positions, text.prompt(CONCEPT_PROMPT), response, masked.tolist())
