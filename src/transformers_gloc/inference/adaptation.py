"""Using a model on a source that it was not trained on."""

import hashlib
import shutil
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import duckdb
import numpy as np
import pyarrow.dataset
import torch
from safetensors import SafetensorError
from torch import nn
from transformers import AutoModel, PreTrainedModel

from ..data import PreparedDataset
from ..data.provenance import origins_of, strictest
from ..errors import InputError
from ..models import EhrQuestionAnsweringPipeline
from ..models.description_embedding import embed_texts, whiten
from ..models.ehr_spelling import BIRTH, DEATH, DISCHARGE
from ..models.ehr_tasks import MIN_KNOWN_SHARE
from ..models.ehr_vocabulary import FIRST_CONCEPT_ID, Concept, EhrVocabulary, words_of

BACKBONE_FOLDER = "description_backbone"
SITE_STAYS = 20
#: As in training, a rarer code stays out of the vocabulary, which `gloc calibrate` saves.
MIN_PATIENTS = 5
MIN_UNDERSTOOD = 0.1


@dataclass
class Coverage:
    """Shares of a source's events: with a known code, matched to one by description or ancestry, and newly embedded."""

    known: float
    matched: float
    embedded: float
    understood: float
    uncalibrated: list[str]

    def summary(self) -> str:
        text = (
            f"Understood {self.understood:.1%} of the events: {self.known:.1%} have a known code, {self.matched:.1%} "
            f"were matched to one, and {self.embedded:.1%} were embedded from theirs."
        )
        return text + (f" Not calibrated here: {', '.join(self.uncalibrated)}." if self.uncalibrated else "")


def site_of(dataset: PreparedDataset) -> str:
    """One digest of the source's format and earliest stays, which a later export of the same hospital shares."""
    stays = dataset.stays().select(["start", "subject_id"])
    first = stays if len(stays) else dataset.splits().select(["subject_id"])
    rows = first.sort_by([(name, "ascending") for name in first.column_names]).slice(0, SITE_STAYS).to_pylist()
    return hashlib.sha256(repr((dataset.source_format, rows)).encode()).hexdigest()[:16]


def copy_description_backbone(backbone: str | Path, checkpoint: Path) -> None:
    """A backbone trained from scratch exists nowhere else, and training has changed the checkpoint's own."""
    (checkpoint / BACKBONE_FOLDER).mkdir(exist_ok=True)
    for name in ("config.json", "model.safetensors"):
        shutil.copy(Path(backbone) / name, checkpoint / BACKBONE_FOLDER)


def record_source(ask: EhrQuestionAnsweringPipeline, dataset: PreparedDataset) -> None:
    """A model that a further source has shaped names it too, and has the stricter terms."""
    config, origin = ask.model.config, asdict(dataset.origin)
    known = list(map(asdict, origins_of(config.to_dict())))
    config.data_terms = ask.processor.data_terms = strictest(config.data_terms, ask.processor.data_terms, dataset.terms)
    config.data_origins = known if origin in known else [*known, origin]


def adapt(ask: EhrQuestionAnsweringPipeline, dataset: PreparedDataset) -> Coverage:
    """Teach the pipeline, in place, the codes of `dataset`, and withdraw calibration that was fitted elsewhere."""
    processor, config, site = ask.processor, ask.model.config, site_of(dataset)
    is_home = site in (config.trained_at, *(task.site for task in processor.tasks.values()))
    processor.tasks = {
        name: task if task.site == site else replace(task, is_calibrated=False)
        for name, task in processor.tasks.items()
    }
    if not is_home:
        record_source(ask, dataset)
    vocabulary, codes, events, new = processor.vocabulary, _codes(dataset), Counter[str](), []
    if site == config.trained_at or not is_home:
        vocabulary.aliases = {} if is_home else _aliases(vocabulary, codes, site)
    known = {concept.code for concept in vocabulary.concepts}
    for code, name, kind, _, count, patients in codes:
        if (read_as := vocabulary.read_as(code)) in known:
            events["known" if read_as == code else "matched"] += count
        elif patients >= MIN_PATIENTS and not is_home:
            events["embedded"] += count
            new.append(Concept(read_as, " ".join(name.split()), kind))
        else:
            events["unknown"] += count

    known_share, matched, embedded = (
        events[kind] / max(1, events.total()) for kind in ("known", "matched", "embedded")
    )
    # A backbone trained from scratch knows no words beyond its own descriptions.
    understood = known_share + matched + embedded * processor.open_questions
    # A source may hold much that the model never saw, such as hourly charting, beside all that it relies on.
    usual, present = _code_frequencies(vocabulary), {vocabulary.read_as(code) for code, *_ in codes}
    relied_on = sum(usual[code] for code in present) / usual.total()
    if not is_home and (relied_on < MIN_KNOWN_SHARE or understood < MIN_UNDERSTOOD):
        raise InputError(
            f"The model, trained on {config.trained_on}, understands {understood:.0%} of the events of {dataset.name}, "
            f"which has {relied_on:.0%} of its usual findings. "
            f"It needs {MIN_UNDERSTOOD:.0%} and {MIN_KNOWN_SHARE:.0%}. "
            "Give the codes the descriptions that it knows, or train on this source."
        )
    if new:
        add_concepts(ask, new)
    uncalibrated = [name for name, task in processor.tasks.items() if not task.is_calibrated]
    return Coverage(known_share, matched, embedded, understood, uncalibrated)


def forget_rare_aliases(vocabulary: EhrVocabulary, dataset: PreparedDataset) -> None:
    """Before a model is saved: an alias names a code of `dataset`, and a rare one may identify a patient."""
    rare = {code for code, *_, patients in _codes(dataset) if patients < MIN_PATIENTS}
    rare -= {concept.code for concept in vocabulary.concepts}
    vocabulary.aliases = {code: twin for code, twin in vocabulary.aliases.items() if code not in rare}


def _codes(dataset: PreparedDataset) -> list[tuple]:
    """Each input code with its description, type, units, events and training patients."""
    with duckdb.connect(config={"temp_directory": ""}) as db:
        db.register("events", pyarrow.dataset.dataset(dataset.event_files))
        db.register("codes", dataset.codes())
        db.register("splits", dataset.splits())
        query = """SELECT code, description, type, list(DISTINCT lower(trim(unit))) FILTER (unit IS NOT NULL),
                   sum(count), count(DISTINCT subject_id) FILTER (split = 'train')
                   FROM (SELECT subject_id, code, unit, count(*) AS count FROM events GROUP BY ALL)
                   JOIN codes USING (code) JOIN splits USING (subject_id)
                   WHERE split_part(code, '//', 1) NOT IN (?, ?) GROUP BY ALL ORDER BY code"""
        return db.execute(query, [DEATH, DISCHARGE]).fetchall()


def _aliases(vocabulary: EhrVocabulary, codes: list[tuple], site: str) -> dict[str, str]:
    """Each code whose description is that of another known code, and each that means something else at this site."""
    matcher = _Matcher(vocabulary)
    twins = {code: matcher.twin(code, name, set(units or ())) for code, name, _, units, *_ in codes if code != BIRTH}
    aliases = {code: twin for code, twin in twins.items() if twin not in (None, code)}
    # A known code whose description has passed to another one here is a new code, not a reworded one.
    reused = {code for code in aliases.values() if code in twins and twins[code] is None}
    return aliases | {code: f"{code}@{site}" for code in reused}  # type: ignore[return-value]


def _code_frequencies(vocabulary: EhrVocabulary) -> Counter[str]:
    """How many findings of each code a training record has, on average."""
    frequencies, shares = Counter[str](), np.bincount(vocabulary.concept_of, vocabulary.frequencies)
    for concept, share in zip(vocabulary.concepts, shares[FIRST_CONCEPT_ID:], strict=True):
        frequencies[concept.code] += share
    return frequencies


class _Matcher:
    """Finds the known code that has a description, whatever the case and punctuation."""

    def __init__(self, vocabulary: EhrVocabulary):
        self.codes, self.units, self.frequency = defaultdict(set), defaultdict(set), _code_frequencies(vocabulary)
        for concept in vocabulary.concepts:
            if concept.unit:
                self.units[concept.code].add(concept.unit)
            if concept.value is None:
                self.codes[tuple(words_of(concept.name))].add(concept.code)

    def twin(self, code: str, description: str, units: set[str]) -> str | None:
        """Of several, the code itself, else one with a unit in common, else the most frequent."""
        stem, _, last = code.rpartition("//")
        if code not in self.frequency and stem in self.frequency and last.lower() in {*units, "unk"}:
            return stem  # One MEDS dialect ends a code with its unit.
        candidates = sorted(self.codes[tuple(words_of(description))])
        return max(candidates, key=lambda c: (c == code, bool(units & self.units[c]), self.frequency[c]), default=None)


@torch.no_grad()
def add_concepts(ask: EhrQuestionAnsweringPipeline, concepts: list[Concept]) -> None:
    """New bare concepts, known by their descriptions alone: they have no levels, and their learned rows are zero."""
    old, encoder, count = ask.processor.vocabulary, ask.model.base_model.ehr_encoder, len(concepts)
    at, extended = old.num_concepts, old.with_concepts(concepts)
    rows = embed_descriptions(ask, extended.typed_descriptions()[at - 1 : at + count])
    if torch.dot(rows[0], encoder.descriptions[at - 1].float().cpu()) < 0.999:
        raise InputError("The backbone has changed: it embeds a known description differently from training.")

    def insert(table: torch.Tensor, added: torch.Tensor | None = None) -> torch.Tensor:
        added = table.new_zeros(count, table.shape[1]) if added is None else added.to(table)
        return torch.cat([table[:at], added, table[at:]])

    encoder.descriptions = insert(encoder.descriptions, rows[1:])
    for embedding in (encoder.id_embedding, *([encoder.value_embedding.tables] if encoder.value_embedding else [])):
        embedding.weight = nn.Parameter(insert(embedding.weight))
        embedding.num_embeddings += count
    ask.processor.vocabulary = extended
    ask.model.config.update(ask.processor.model_settings())
    selector = ask.model.base_model.selector
    selector.finding_text = ask.processor.finding_text(ask.model.config.local_text_tokens).to(ask.model.device)
    ask.__dict__.pop("mention_checker", None)


def load_description_backbone(model: PreTrainedModel) -> PreTrainedModel:
    """The language model as it was before any training on records."""
    name = model.config.description_backbone
    source, folder = (name, "") if name else (model.name_or_path, BACKBONE_FOLDER)
    try:
        return AutoModel.from_pretrained(source, subfolder=folder)
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(
            f"The backbone that embeds new codes for this model, {name or f'its folder {folder}'}, cannot be loaded: "
            f"{error}"
        ) from None


def embed_descriptions(ask: EhrQuestionAnsweringPipeline, texts: list[str]) -> torch.Tensor:
    """Rows like those of the checkpoint's table: from the backbone before training, and the saved whitening."""
    encoder = ask.model.base_model.ehr_encoder
    states = embed_texts(load_description_backbone(ask.model).float(), ask.processor.tokenizer, texts)
    return whiten(states, encoder.description_centre.float().cpu(), encoder.whitening.float().cpu())
