"""Making a checkpoint of format 1 safe to release: it may hold a name or a number that is one patient's own.

Its patients are no longer at hand, so what they shared is judged from the checkpoint alone, on the cautious side.
"""

import json
from dataclasses import replace

import numpy as np
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from ..data.aggregates import MIN_PATIENTS, make_shared
from ..data.names import impersonal_names
from ..models import GlocEhrForCausalLM, GlocEhrProcessor, HBertProcessor
from ..models.ehr_vocabulary import NUM_QUANTILES, STATISTICS, EhrVocabulary, words_of
from ..models.response_format import NO, YES

#: What this many training records share counts as shared by enough patients. A patient has a few records a stay.
MIN_RECORDS = 20 * MIN_PATIENTS
#: A whole number up to this, such as a count of one or a change of zero, is nobody's own.
SMALL_NUMBER = 10


def share_numbers(processor: GlocEhrProcessor) -> None:
    """Replace, in place, each number that few patients may have by an average over its neighbours."""
    vocabulary = processor.vocabulary
    # Frequencies are multiples of one over the number of records, so this is at most that number.
    records = 1 / np.diff(np.unique([0, 1, *vocabulary.frequencies])).min()
    # Averaging draws in the tails, which tell what is plausible. So their ends are kept, rounded outwards to numbers
    # that are not round, as a round one may be a patient's own.
    low, high = vocabulary.seen_ranges.T
    with np.errstate(divide="ignore", invalid="ignore"):
        step = 2 ** np.ceil(np.log2((high - low) / 16))
        vocabulary.extremes[:] = (
            np.stack([np.floor(low / step) - 0.013, np.ceil(high / step) + 0.013], 1) * step[:, None]
        )
    concept_records = records * np.bincount(vocabulary.concept_of, vocabulary.frequencies)
    for concept, count in enumerate(concept_records.tolist()):
        rows, edges = vocabulary.quantiles[concept], vocabulary.edges[concept]
        edges[:] = _averaged(edges, rows[STATISTICS.index("last")], count)
        rows[:] = [_averaged(row, row, count) for row in rows]
    if (is_rare := vocabulary.frequencies * records < MIN_RECORDS).any():
        vocabulary.frequencies[is_rare] = vocabulary.frequencies[is_rare].mean()
    concepts = [
        replace(concept, range_low=_rounded(concept.range_low, 3), range_high=_rounded(concept.range_high, 3))
        for concept in vocabulary.concepts
    ]
    processor.vocabulary = EhrVocabulary(concepts, vocabulary.arrays, vocabulary.aliases, vocabulary.tree, MIN_PATIENTS)
    processor.vocabulary.conversions = vocabulary.conversions
    for task in processor.tasks.values():
        task.hours_range = task.hours_range and [_rounded(hours, 2) or 0 for hours in task.hours_range]


def _averaged(numbers: np.ndarray, quantiles: np.ndarray, records: float) -> np.ndarray:
    """`numbers` made shared, where each distinct one of the `quantiles` of `records` records counts as one patient."""
    if np.isnan(numbers).any():
        return numbers
    distinct = np.union1d(numbers, quantiles[~np.isnan(quantiles)])
    ties = (quantiles == distinct[:, None]).sum(axis=1)
    is_small = (abs(distinct) <= SMALL_NUMBER) & (distinct == distinct.round())
    is_shared = is_small | ((ties - 1) / NUM_QUANTILES * records >= MIN_RECORDS)
    values = distinct.repeat(np.where(is_shared, MIN_PATIENTS, 1))
    return make_shared(numbers, values, np.arange(len(values)))


def _rounded(number: float | None, digits: int) -> float | None:
    return None if number is None else float(f"{number:.{digits}g}")


def replace_titles(processor: HBertProcessor) -> int:
    """Title each node from its code alone, in place. Returns how many titles that changed."""
    tree = processor.tree
    titles = list(impersonal_names(dict(zip(tree.codes, tree.titles, strict=True))).values())
    changed = sum(old not in (new, code) for code, old, new in zip(tree.codes, tree.titles, titles, strict=True))
    tree.titles = titles
    return changed


def replace_names(model: GlocEhrForCausalLM, processor: GlocEhrProcessor) -> int:
    """Name each concept from its code alone, in place. Returns how many names that changed.

    The model was not trained to cite the new names, so its tasks are no longer marked as calibrated.
    """
    old = processor.vocabulary
    names = {concept.code: concept.name for concept in reversed(old.concepts) if concept.value is None}
    new = {code: name for code, name in impersonal_names(names).items() if words_of(name) != words_of(names[code])}
    if not new:
        return 0
    concepts = [
        replace(c, name=new[c.code] + c.name.removeprefix(names[c.code])) if c.code in new else c for c in old.concepts
    ]
    tree = old.tree and replace(old.tree, titles=list(old.tree.codes))
    processor.vocabulary = EhrVocabulary(concepts, old.arrays, old.aliases, tree, old.min_patients)
    processor.vocabulary.conversions = old.conversions
    processor.tasks = {name: replace(task, is_calibrated=False) for name, task in processor.tasks.items()}
    if processor.forecasts:  # It was fine-tuned from format 1, and has kept that vocabulary.
        for target in processor.forecasts.targets:
            target.name = new.get(target.code, target.name)
    if processor.open_questions:  # The tokenizer is a pretrained one, by which these ids would spell the old names.
        model.model.selector.finding_text = processor.finding_text(model.config.local_text_tokens)
    else:
        kept = [*processor.vocabulary.typed_descriptions(), *(task.question for task in processor.tasks.values())]
        removed = [text for text in old.typed_descriptions() if any(names[code] in text for code in new)]
        processor.tokenizer = _without_tokens_of(processor.tokenizer, removed, [*kept, YES, NO])
    return len(new)


def _without_tokens_of(
    tokenizer: PreTrainedTokenizerFast, removed: list[str], kept: list[str]
) -> PreTrainedTokenizerFast:
    """The tokenizer with a blank for each token that is a piece of a `removed` text and of no `kept` one."""
    settings = json.loads(tokenizer.backend_tokenizer.to_str())
    split = tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str
    gone, staying = ("\n".join({piece for text in texts for piece, _ in split(text)}) for texts in (removed, kept))
    vocab, added = settings["model"]["vocab"], tokenizer.get_added_vocab()
    blank = {token for token in vocab if len(token) > 1 and token in gone and token not in staying} - added.keys()
    merges = [pair for pair in settings["model"]["merges"] if blank.isdisjoint([*pair, "".join(pair)])]
    vocab = {f"<unused{index}>" if token in blank else token: index for token, index in vocab.items()}
    settings["model"] |= {"vocab": vocab, "merges": merges}
    backend = Tokenizer.from_str(json.dumps(settings))
    return PreTrainedTokenizerFast(tokenizer_object=backend, **tokenizer.special_tokens_map)
