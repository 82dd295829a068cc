"""Stage `backbone`: fetch a pretrained language model, or train a small Qwen3 and its tokenizer on the spot."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM, TrainingArguments

from ..distributed import on_main
from ..errors import InputError
from ..models.ehr_positions import EARLIER
from ..models.response_format import NO, PLACEHOLDER, TAGS, YES, ResponseFormat, pad_left
from .hospital_course import CONCEPT_PROMPT, COURSE_PROMPT, compose_course
from .loop import fit, make_arguments
from .loop_trainer import LoopTrainer
from .questions import fixed_phrases
from .sampling import Examples, count_steps, draw, examples_a_step
from .teachers.attribution import PHRASES, word_reasoning
from .workspace import Workspace

PAD, END = "<|pad|>", "<|end|>"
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
    if settings.hidden_size % (2 * settings.num_heads):
        raise InputError("backbone.hidden_size must be a multiple of twice backbone.num_heads.")
    descriptions, courses, responses = _corpus(workspace)
    questions = [COURSE_PROMPT, CONCEPT_PROMPT, *(task.question for task in workspace.dataset.tasks.values())]
    phrases = fixed_phrases(workspace.recipe.questions.templates) if workspace.store.questions("train") else []
    # A phrase becomes one token only if it recurs, so a rare word of a note stays in pieces. Ours are repeated.
    recurring = workspace.recipe.vocabulary.min_patients
    tokenizer = on_main(train_tokenizer)(
        [*descriptions, *questions, YES, NO] * recurring + courses, settings.vocab_size, recurring, phrases
    )
    text = ResponseFormat(tokenizer, 0)
    rows = [[*text.encode(line)[:MAX_TOKENS], tokenizer.eos_token_id] for line in descriptions + courses]
    rows += [text.chain(list(effects), word_reasoning(effects)) + text.ending(yes) for effects, yes in responses]

    config = Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=settings.hidden_size,
        intermediate_size=2 * settings.hidden_size,
        num_hidden_layers=settings.num_layers,
        num_attention_heads=settings.num_heads,
        num_key_value_heads=settings.num_heads,
        head_dim=settings.hidden_size // settings.num_heads,
        initializer_range=0.5 * settings.hidden_size**-0.5,
        tie_word_embeddings=True,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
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


def train_tokenizer(
    texts: list[str], vocab_size: int, min_frequency: int = 2, phrases: Sequence[str] = ()
) -> PreTrainedTokenizerFast:
    """A byte-level BPE that may merge a whole clause, so that a finding is two tokens: its name and its qualifier."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r"\n|(?<![^\n])-|[.:;](?!\S)"), "isolated"),
            pre_tokenizers.Split(Regex(", "), "merged_with_next"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=min_frequency,
        special_tokens=[PAD, END, PLACEHOLDER],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_tokens([*TAGS, *PHRASES, EARLIER, *phrases])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token=PAD, eos_token=END)


def _corpus(workspace: Workspace) -> tuple[list[str], list[str], list[tuple[dict[str, float], bool]]]:
    """Descriptions, hospital courses, and responses that cite findings at random to show the format."""
    vocabulary, random = workspace.vocabulary, np.random.default_rng(workspace.recipe.seed)
    stays = workspace.store.stays("train")
    courses, responses = [], []
    for stay, _ in draw(stays, min(len(stays), SAMPLED_STAYS), workspace.recipe.seed):
        positions = workspace.positions(stay)
        courses.append(stay.course or compose_course(positions, vocabulary))
        cited = random.permutation(list(positions.findings(vocabulary)))[:5].tolist()
        responses.append(({finding: random.normal() for finding in cited}, random.random() < 0.5))
    return vocabulary.typed_descriptions(), courses, responses
