"""Stage `backbone`: fetch a pretrained language model, or train a small Qwen3 and its tokenizer on the spot."""

from pathlib import Path

import numpy as np
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, Qwen3Config, Qwen3ForCausalLM, TrainingArguments

from ...data.aggregates import patient_numbers
from ...distributed import on_main
from ...errors import InputError
from ...inference.adaptation import load_description_backbone
from ...models.response_format import NO, YES, ResponseFormat, pad_left
from ..examples.hospital_course import CONCEPT_PROMPT, COURSE_PROMPT, compose_course
from ..examples.questions import fixed_phrases
from ..examples.sampling import Examples, count_steps, draw, examples_a_step
from ..examples.store import Case
from ..loop_trainer import LoopTrainer
from ..runner.workspace import Workspace
from ..settings import Backbone
from ..teachers.attribution import word_reasoning
from ..tokenizer import shared_text, train_tokenizer
from ..trainers.loop import fit, make_arguments

MAX_TOKENS = 128
SAMPLED_STAYS = 2000


def build_backbone(workspace: Workspace, folder: Path) -> None:
    settings, seed = workspace.recipe.backbone, workspace.recipe.seed
    if settings.name is not None:
        try:
            AutoTokenizer.from_pretrained(settings.name)
        except (OSError, ValueError) as error:
            raise InputError(f"The backbone {settings.name} could not be loaded: {error}") from None
        return
    if parent := workspace.parent:
        on_main(load_description_backbone(parent.model).save_pretrained)(folder)
        on_main(parent.processor.tokenizer.save_pretrained)(folder)
        return
    if settings.hidden_size % (2 * settings.num_heads):
        raise InputError("backbone.hidden_size must be a multiple of twice backbone.num_heads.")
    stays = workspace.store.stays("train")
    stays = [stay for stay, _ in draw(stays, min(len(stays), SAMPLED_STAYS), seed)]
    descriptions, (courses, responses) = workspace.vocabulary.typed_descriptions(), _corpus(workspace, stays)
    questions = [COURSE_PROMPT, CONCEPT_PROMPT, *(task.question for task in workspace.dataset.tasks.values())]
    phrases = fixed_phrases(workspace.recipe.questions.templates) if workspace.store.questions("train") else []
    # A phrase becomes one token only if it recurs, so ours are repeated.
    recurring = workspace.recipe.vocabulary.min_patients
    patients = patient_numbers(workspace.dataset, [stay.subject_id for stay in stays]).tolist()
    notes = zip(patients, (stay.course or "" for stay in stays), strict=True)
    texts = [*descriptions, *questions, YES, NO] * recurring + shared_text(notes, recurring)
    texts += [course for stay, course in zip(stays, courses, strict=True) if not stay.course]
    tokenizer = on_main(train_tokenizer)(texts, settings.vocab_size, recurring, phrases)
    text = ResponseFormat(tokenizer, 0)
    rows = [[*text.encode(line)[:MAX_TOKENS], tokenizer.eos_token_id] for line in descriptions + courses]
    rows += [text.chain(list(effects), word_reasoning(effects)) + text.ending(yes) for effects, yes in responses]

    config = scratch_config(settings, len(tokenizer))
    config.pad_token_id, config.eos_token_id = tokenizer.pad_token_id, tokenizer.eos_token_id
    model = Qwen3ForCausalLM(config)

    def collate(pairs: list[tuple[list[int], int]]) -> dict:
        ids = [row for row, _ in pairs]
        return {**text.pad(ids), "labels": pad_left([[-100, *row[1:]] for row in ids], -100)}

    if steps := count_steps(settings, len(rows)):
        examples = Examples(draw(rows, steps * examples_a_step(settings), seed), [], collate)
        arguments = make_arguments(TrainingArguments, settings, folder / "loop", steps, seed, None)
        fit(LoopTrainer(model, arguments, **examples.trainer_arguments()), "Language model")
    on_main(model.save_pretrained)(folder)
    on_main(tokenizer.save_pretrained)(folder)


def backbone_config(settings: Backbone) -> PreTrainedConfig:
    """Its sizes before the stage has run, with the largest vocabulary that a new tokenizer may have."""
    return AutoConfig.from_pretrained(settings.name) if settings.name else scratch_config(settings, settings.vocab_size)


def scratch_config(settings: Backbone, vocab_size: int) -> Qwen3Config:
    return Qwen3Config(
        vocab_size=vocab_size,
        hidden_size=settings.hidden_size,
        intermediate_size=2 * settings.hidden_size,
        num_hidden_layers=settings.num_layers,
        num_attention_heads=settings.num_heads,
        num_key_value_heads=settings.num_heads,
        head_dim=settings.hidden_size // settings.num_heads,
        initializer_range=0.5 * settings.hidden_size**-0.5,
        tie_word_embeddings=True,
    )


def _corpus(workspace: Workspace, stays: list[Case]) -> tuple[list[str], list[tuple[dict[str, float], bool]]]:
    """Hospital courses, and responses that cite findings at random to show the format."""
    vocabulary, random = workspace.vocabulary, np.random.default_rng(workspace.recipe.seed)
    courses, responses = [], []
    for stay in stays:
        positions = workspace.positions(stay)
        courses.append(stay.course or compose_course(positions, vocabulary))
        cited = random.permutation(list(positions.findings(vocabulary)))[:5].tolist()
        responses.append(({finding: random.normal() for finding in cited}, random.random() < 0.5))
    return courses, responses
