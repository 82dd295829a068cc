"""The tokenizer of a backbone that is trained on the spot."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from ..models.ehr_positions import EARLIER
from ..models.response_format import PLACEHOLDER, TAGS
from .teachers.attribution import PHRASES

PAD, END = "<|pad|>", "<|end|>"
CLAUSE_END = r"\n|(?<![^\n])-|[.:;](?!\S)"


def train_tokenizer(
    texts: list[str], vocab_size: int, min_frequency: int = 2, phrases: Sequence[str] = ()
) -> PreTrainedTokenizerFast:
    """A byte-level BPE that may merge a whole clause, so that a finding is two tokens: its name and its qualifier."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(CLAUSE_END), "isolated"),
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


def shared_text(notes: Iterable[tuple[int, str]], min_patients: int) -> list[str]:
    """The clauses and words of the notes that `min_patients` patients share, once for each of them.

    `notes` are pairs of a patient and a text. A tokenizer is published, and would otherwise keep a name that one
    patient's notes repeat.
    """
    pieces: dict[int, set[str]] = defaultdict(set)
    for patient, note in notes:
        pieces[patient] |= {*re.split(f"{CLAUSE_END}|(?=, )", note), *re.findall(r" ?\w+", note)}
    counts = Counter(piece for own in pieces.values() for piece in own)
    return sorted(piece for piece in counts.elements() if counts[piece] >= min_patients)
