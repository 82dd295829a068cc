"""Stages `global_alignment` and `local_alignment`: both memories learn to carry clinical text."""

from pathlib import Path

import numpy as np

from ...errors import InputError
from ...models import GlocEhrForCausalLM
from ..examples.hospital_course import CONCEPT_PROMPT, COURSE_PROMPT, compose_course, list_findings
from ..examples.sampling import Examples, count_steps
from ..examples.store import Case
from ..runner.workspace import Workspace
from ..settings import Alignment, LocalAlignment
from ..trainers.sft import Objective, TextExample, collate_text, train_on_text
from .encoder import choose_masked, hide
from .warmup import load_classifier

MAX_MASKED, MAX_DESCRIBED = 32, 8


def align_globally(workspace: Workspace, folder: Path) -> None:
    """Join the backbone and the encoder, and learn to write the hospital course from the global memory alone."""
    settings, text = workspace.recipe.global_alignment, workspace.processor.format
    encoder = load_classifier(workspace).ehr_encoder
    model = GlocEhrForCausalLM.from_backbone(workspace.backbone, **workspace.model_settings())
    model.model.ehr_encoder.load_state_dict(encoder.state_dict())
    model.model.selector.finding_text = workspace.processor.finding_text(model.config.local_text_tokens)
    model.generation_config.update(eos_token_id=text.tokenizer.eos_token_id, pad_token_id=text.tokenizer.pad_token_id)

    def collate(pairs: list[tuple[Case, int]]) -> dict:
        return collate_text([course_example(workspace, stay, settings) for stay, _ in pairs], text)

    stays = _stays(workspace, settings)
    if steps := count_steps(settings, len(stays)):
        examples = Examples(workspace.schedule(stays, settings, steps), [], collate)
        # The local route is untrained, and would only add noise.
        with model.model.without_routes("local"):
            train_on_text(workspace, model, settings, examples, Objective(), folder / "loop", steps, "Hospital course")
    workspace.save_model(model, folder)


def align_locally(workspace: Workspace, folder: Path) -> None:
    """Learn to describe masked concepts, with hospital-course replay, under forced, soft and then hard selection."""
    settings, model = workspace.recipe.local_alignment, workspace.load_model("global_alignment")

    def collate(pairs: list[tuple[Case, int]]) -> dict:
        examples = [_concept_or_course(workspace, stay, settings, np.random.default_rng(seed)) for stay, seed in pairs]
        return collate_text(examples, workspace.processor.format)

    size = settings.local_memory_size
    phases = {
        "forced": Objective(size, force_marked=True, selector_weight=1),
        "soft": Objective(soft=True, bar_marked=True, budget=settings.budget, budget_weight=settings.budget_weight),
        "hard": Objective(size, bar_marked=True),
    }
    stays = _stays(workspace, settings)
    for index, (phase, objective) in enumerate(phases.items()):
        steps = int(np.ceil(settings.phases[index] * count_steps(settings, len(stays))))
        if steps and model.config.local_layers:
            examples = Examples(workspace.schedule(stays, settings, steps, offset=1 + index), [], collate)
            train_on_text(workspace, model, settings, examples, objective, folder / phase, steps, f"Concepts, {phase}")
    workspace.save_model(model, folder)


def _stays(workspace: Workspace, settings: Alignment) -> list[Case]:
    stays = [stay for stay in workspace.store.stays("train") if stay.course or settings.compose_courses]
    if not stays and settings.epochs and settings.max_steps:
        raise InputError(
            "No training stay has a discharge note with a hospital course. To compose courses from the events, set "
            "global_alignment.compose_courses=true and local_alignment.compose_courses=true."
        )
    return stays


def course_example(workspace: Workspace, stay: Case, settings: Alignment) -> TextExample:
    positions, text = workspace.positions(stay), workspace.processor.format
    course = text.encode(stay.course or compose_course(positions, workspace.vocabulary))
    response = [*course, text.tokenizer.eos_token_id][: settings.max_response_tokens]
    return TextExample(positions, text.prompt(COURSE_PROMPT), response)


def _concept_or_course(
    workspace: Workspace, stay: Case, settings: LocalAlignment, random: np.random.Generator
) -> TextExample:
    if random.random() >= settings.concept_share:
        return course_example(workspace, stay, settings)
    positions, vocabulary, text = workspace.positions(stay), workspace.vocabulary, workspace.processor.format
    masked = choose_masked(positions, vocabulary, settings.mask_share, random, MAX_MASKED)
    described = [vocabulary.findings[token] for token in np.sort(positions.token_ids[masked[:MAX_DESCRIBED]])]
    hide(positions, masked, vocabulary, keep_concept=False)
    response = [*text.encode(list_findings(described)), text.tokenizer.eos_token_id]
    return TextExample(positions, text.prompt(CONCEPT_PROMPT), response, masked.tolist())
