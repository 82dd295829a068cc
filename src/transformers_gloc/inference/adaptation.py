"""Using a model on a source that it was not trained on."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Container
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
import torch
from safetensors import SafetensorError
from torch import nn
from transformers import AutoModel, PreTrainedModel

from ..data import PreparedDataset
from ..data.aggregates import MIN_PATIENTS, patient_numbers
from ..data.etl.units import mislabelled_tests
from ..data.io.database import parquet
from ..data.names import storable_names
from ..data.provenance import origins_of, strictest
from ..errors import InputError
from ..models import EhrQuestionAnsweringPipeline
from ..models.description_backbone import BACKBONE_FOLDER
from ..models.description_embedding import embed_texts, fit_whitening, whiten
from ..models.ehr_spelling import BIRTH, DEATH, DISCHARGE, canonical_code, canonical_unit
from ..models.ehr_tasks import MIN_KNOWN_SHARE
from ..models.ehr_vocabulary import Concept, EhrVocabulary, Fault, words_of
from .description_matching import Embedder, Match, Unknown, match_descriptions
from .match_files import read_matches
from .units import learn_source_units, learn_units

SITE_STAYS = 20
MIN_UNDERSTOOD = 0.1
LISTED_UNITS = 5
#: The last hidden state of this text tells synonyms better than the mean over a description does.
MEANING, MAX_NAME, MEANING_SHRINKAGE = 'The medical term "{}" means', 200, 3


@dataclass
class Coverage:
    """How much of a source a model reads. The first five are shares of its events.

    Attributes:
        known: With a known code.
        matched: With a code that was matched to a known one, by its spelling, description or ancestry.
        embedded: With a new code, which was embedded from its description.
        understood: Those that the model can use, which leaves out `unread`.
        unread: Known or matched, but with a number in a unit that the model neither knows nor can convert.
        unread_units: Each such test with its unit, the most frequent first.
        uncalibrated: The tasks whose calibration was fitted at another source, or not at all.
        likely, doubtful: The codes whose match, which is not certain, is used, and those whose match is not.
    """

    known: float
    matched: float
    embedded: float
    understood: float
    uncalibrated: list[str]
    unread: float = 0.0
    unread_units: list[str] = field(default_factory=list)
    likely: int = 0
    doubtful: int = 0

    def summary(self) -> str:
        text = (
            f"Understood {self.understood:.1%} of the events: {self.known:.1%} have a known code, {self.matched:.1%} "
            f"were matched to one, and {self.embedded:.1%} were embedded from theirs."
        )
        if self.likely or self.doubtful:
            text += (
                f" Of the codes in other words, {self.likely:,} have a likely match, which is used, and "
                f"{self.doubtful:,} a doubtful one, which is not. Review them with `gloc match`."
            )
        if self.unread_units:
            listed = "; ".join(self.unread_units[:LISTED_UNITS]) + "; ..." * (len(self.unread_units) > LISTED_UNITS)
            text += f" Not understood, for their unit, are {self.unread:.1%}: {listed}."
        return text + (f" Not calibrated here: {', '.join(self.uncalibrated)}." if self.uncalibrated else "")


class SourceCode(NamedTuple):
    """An input code of a source. By unit, `numbers` counts its numbers, and `unit_patients` training patients."""

    code: str
    name: str
    type: str
    numbers: dict[str, int]
    unit_patients: dict[str, int]
    events: int
    training_patients: int


def site_of(dataset: PreparedDataset) -> str:
    """The site's fingerprint: a digest of its format and earliest stays, which a later export of it shares."""
    return fingerprints_of(dataset)[0]


def fingerprints_of(dataset: PreparedDataset) -> list[str]:
    """The site's fingerprint and, where it differs, the one that a checkpoint of format 1 knows the site by."""
    stays = dataset.stays().select(["start", "subject_id"])
    first = stays if len(stays) else dataset.splits().select(["subject_id"])
    first = first.sort_by([(name, "ascending") for name in first.column_names])
    # The stays of one or two patients could be found from their digest by trial.
    starts = np.sort(np.unique(patient_numbers(dataset, first["subject_id"].to_numpy()), return_index=True)[1])
    rows = first.slice(0, max(SITE_STAYS, starts[:MIN_PATIENTS].max(initial=0) + 1)).to_pylist()
    content: list = rows
    if not len(stays):  # Any table may number its rows from 1, so their first measured values count too.
        records = dataset.records(row["subject_id"] for row in rows)
        content = sorted((subject, _first_measurements(record, dataset.mixed_units)) for subject, record in records)
    digests = (hashlib.sha256(repr((dataset.source_format, each)).encode()) for each in (content, rows[:SITE_STAYS]))
    return list(dict.fromkeys(digest.hexdigest()[:16] for digest in digests))


def _first_measurements(record: pa.Table, mixed: Container[str]) -> list[float]:
    """Zeros and ones are passed over: a table's outcome is among its events whenever it is not the target.

    So are the `mixed` tests, whose numbers depend on whether their units were converted.
    """
    results = zip(record["code"].to_pylist(), record["numeric_value"].to_pylist(), strict=True)
    return [value for code, value in results if value not in (None, 0, 1) and code not in mixed][:2]


def has_shaped(ask: EhrQuestionAnsweringPipeline, sites: list[str]) -> bool:
    """Whether the source with these fingerprints trained or calibrated the model."""
    known = (ask.model.config.site_fingerprint, *(task.site for task in ask.processor.tasks.values()))
    return any(site in sites for site in known)


def record_source(ask: EhrQuestionAnsweringPipeline, dataset: PreparedDataset) -> None:
    """A model that a further source has shaped names it too, and has the stricter terms."""
    config, origin = ask.model.config, asdict(dataset.origin)
    known = list(map(asdict, origins_of(config.to_dict())))
    config.data_terms = ask.processor.data_terms = strictest(config.data_terms, ask.processor.data_terms, dataset.terms)
    config.data_origins = known if origin in known else [*known, origin]


def adapt(ask: EhrQuestionAnsweringPipeline, dataset: PreparedDataset, reviewed: Path | None = None) -> Coverage:
    """Teach the pipeline, in place, the codes and units of `dataset`, and withdraw calibration fitted elsewhere.

    `reviewed` is a file of `gloc match`, whose decisions go before the model's own.
    """
    processor, config, sites = ask.processor, ask.model.config, fingerprints_of(dataset)
    is_home, vocabulary, codes = has_shaped(ask, sites), processor.vocabulary, source_codes(dataset)
    calibrated_with = dict(vocabulary.aliases)
    matches = find_matches(ask, dataset, codes, reviewed)
    is_changed = any(m.status == "reviewed" and m.known != calibrated_with.get(m.code) for m in matches)
    processor.tasks = {
        name: task if task.site in sites and not is_changed else replace(task, is_calibrated=False)
        for name, task in processor.tasks.items()
    }
    if processor.forecasts and config.site_fingerprint not in sites:
        for target in processor.forecasts.targets:
            target.is_calibrated = False
    if not is_home:
        record_source(ask, dataset)
    events, new = Counter[str](), []
    if vocabulary.min_patients is not None or not is_home:  # A checkpoint of format 1 keeps its answers at home.
        adapt_units(vocabulary, dataset, codes)
    usual, unread = vocabulary.code_frequencies, Counter[str]()
    for code, name, kind, numbers, _, count, patients in codes:
        if (read_as := vocabulary.read_as(code)) in usual:
            events["known" if read_as == code else "matched"] += count
            for unit, values in numbers.items():
                if vocabulary.find(code, unit, "", 0.0)[1] == Fault.UNIT and not vocabulary.conversion(code, unit):
                    unread[f"{name} in {unit or 'no unit'}"] += values
        elif patients >= MIN_PATIENTS and not is_home:
            events["embedded"] += count
            new.append((code, Concept(read_as, name, kind)))
        else:
            events["unknown"] += count

    known_share, matched, embedded = (
        events[kind] / max(1, events.total()) for kind in ("known", "matched", "embedded")
    )
    unread_share = unread.total() / max(1, events.total())
    # A backbone trained from scratch knows no words beyond its own descriptions.
    understood = known_share + matched + embedded * processor.open_questions - unread_share
    # A source may hold much that the model never saw, such as hourly charting, beside all that it relies on.
    present = {vocabulary.read_as(source.code) for source in codes}
    relied_on = 1 - sum(usual[code] for code in usual.keys() - present) / (sum(usual.values()) or 1)
    if not is_home and (relied_on < MIN_KNOWN_SHARE or understood < MIN_UNDERSTOOD):
        raise InputError(
            f"The model, trained on {config.trained_on}, understands {understood:.0%} of the events of {dataset.name}, "
            f"which has {relied_on:.0%} of its usual findings. "
            f"It needs {MIN_UNDERSTOOD:.0%} and {MIN_KNOWN_SHARE:.0%}. "
            "Match its codes to the model's with `gloc match` and --matches, or train on this source."
        )
    if new:
        names = storable_names(dataset)  # `gloc calibrate` saves these concepts.
        add_concepts(ask, [replace(concept, name=names[code]) for code, concept in new])
    uncalibrated = [name for name, task in processor.tasks.items() if not task.is_calibrated]
    units = [unit for unit, _ in unread.most_common()]
    likely, doubtful = (sum(match.status == status for match in matches) for status in ("likely", "doubtful"))
    return Coverage(known_share, matched, embedded, understood, uncalibrated, unread_share, units, likely, doubtful)


def find_matches(
    ask: EhrQuestionAnsweringPipeline, dataset: PreparedDataset, codes: list[SourceCode], reviewed: Path | None = None
) -> list[Match]:
    """Set the vocabulary's aliases for `dataset`, and tell how each code that it does not know by itself is read.

    A source that calibrated the model keeps the aliases that it was calibrated with.
    """
    vocabulary, sites = ask.processor.vocabulary, fingerprints_of(dataset)
    is_home, usual, own = has_shaped(ask, sites), vocabulary.code_frequencies, {source.code for source in codes}
    # A model that was fine-tuned here reads this source through the aliases that it was trained with.
    if (ask.model.config.site_fingerprint in sites and not ask.model.config.fine_tuned_from) or not is_home:
        vocabulary.aliases = {} if is_home else _aliases(vocabulary, codes, sites[0])
    decided = read_matches(reviewed, usual) if reviewed else {}
    aliases = {code: twin for code, twin in vocabulary.aliases.items() if code not in decided}
    for code, known in (decided := {code: known for code, known in decided.items() if code in own}).items():
        if known or (code in usual and vocabulary.read_as(code) != code):  # A known code means something else here.
            aliases[code] = known or f"{code}@{sites[0]}"
    vocabulary.aliases = aliases
    matches = {code: Match(code, twin, "same") for code, twin in vocabulary.aliases.items() if twin in usual}
    unknown = [each for each in codes if each.code not in decided and vocabulary.read_as(each.code) not in usual]
    matches |= {source.code: Match(source.code, None, "none") for source in unknown}
    missing = usual.keys() - {BIRTH, *map(vocabulary.read_as, own)}
    if unknown and missing and not is_home:
        found = match_descriptions(vocabulary, _profiles(dataset, unknown), missing, _embedder(ask))
        vocabulary.aliases = vocabulary.aliases | {match.code: str(match.known) for match in found if match.is_used}
        matches |= {match.code: match for match in found}
    matches |= {code: Match(code, known, "reviewed") for code, known in decided.items()}
    return [match for code, match in matches.items() if code in own]


def _profiles(dataset: PreparedDataset, codes: list[SourceCode]) -> list[Unknown]:
    """How many patients have each code, and the spread of one value from each, chosen by its hash."""
    units = [max(sorted(source.numbers), key=source.numbers.__getitem__, default="") for source in codes]
    with duckdb.connect(config={"temp_directory": ""}) as db:
        db.register("wanted", pa.table({"code": [source.code for source in codes], "usual_unit": units}))
        query = f"""
            SELECT code, count(*), quantile_cont(value, [0.2, 0.5, 0.8]) FROM (
                SELECT code, arg_min(numeric_value, hash(time, numeric_value))
                             FILTER (trim(coalesce(unit, '')) = usual_unit) AS value
                FROM {parquet(*dataset.event_files)} JOIN wanted USING (code) GROUP BY code, subject_id
            ) GROUP BY code"""
        found = {code: (patients, quantiles) for code, patients, quantiles in db.execute(query).fetchall()}
    total = len(dataset.splits())
    return [
        Unknown(code, name, kind, found[code][0], found[code][0] / total, unit, found[code][1])
        for (code, name, kind, *_), unit in zip(codes, units, strict=True)
    ]


def _embedder(ask: EhrQuestionAnsweringPipeline) -> Embedder | None:
    """What the backbone expects each description to mean. One that was trained from scratch knows no other words."""
    if not ask.processor.open_questions:
        return None
    backbone = cache(lambda: load_description_backbone(ask.model).float().to(ask.model.device))

    def embed(names: list[str]) -> np.ndarray:
        texts = [MEANING.format(name.lower()[:MAX_NAME]) for name in names]
        states = embed_texts(backbone(), ask.processor.tokenizer, texts, last_token=True)
        return whiten(states, *fit_whitening(states, states.shape[1], MEANING_SHRINKAGE)).numpy()

    return embed


def adapt_units(vocabulary: EhrVocabulary, dataset: PreparedDataset, codes: list[SourceCode] | None = None) -> None:
    """Teach `vocabulary` to convert the units of `dataset`, and those that its source had."""
    doubtful = mislabelled_tests(dataset.mixed_units)
    trusted = (each for each in codes or source_codes(dataset) if each.code not in doubtful)
    learn_units(vocabulary, ((each.code, *unit) for each in trusted for unit in each.unit_patients.items()))
    learn_source_units(vocabulary, dataset)


def forget_rare_aliases(vocabulary: EhrVocabulary, dataset: PreparedDataset) -> None:
    """Before a model is saved: an alias names a code of `dataset`, and a rare one may identify a patient."""
    rare = {code for code, *_, patients in source_codes(dataset) if patients < MIN_PATIENTS}
    rare -= {concept.code for concept in vocabulary.concepts}
    vocabulary.aliases = {code: twin for code, twin in vocabulary.aliases.items() if code not in rare}


def source_codes(dataset: PreparedDataset) -> list[SourceCode]:
    with duckdb.connect(config={"temp_directory": ""}) as db:
        db.register("codes", dataset.codes())
        db.register("splits", dataset.splits())
        db.register("patients", dataset.patients())
        query = f"""
            WITH written AS (
                SELECT subject_id, code, unit, count(*) AS events, count(numeric_value) AS numbers
                FROM {parquet(*dataset.event_files)} GROUP BY ALL
            ), counted AS MATERIALIZED (
                SELECT * REPLACE (trim(coalesce(unit, '')) AS unit) FROM written
                WHERE split_part(code, '//', 1) NOT IN (?, ?)
            ), units AS (
                SELECT code, map(list(unit), list(numbers)) AS numbers, map(list(unit), list(n)) AS unit_patients
                FROM (SELECT code, unit, sum(numbers) AS numbers, count(DISTINCT patient_id) FILTER (split = 'train') n
                      FROM counted JOIN splits USING (subject_id) JOIN patients USING (subject_id)
                      WHERE numbers > 0 GROUP BY ALL)
                GROUP BY code
            ), totals AS (
                SELECT code, sum(events) AS events, count(DISTINCT patient_id) FILTER (split = 'train') AS patients
                FROM counted JOIN splits USING (subject_id) JOIN patients USING (subject_id) GROUP BY code
            )
            SELECT code, description, type, coalesce(numbers, map()), coalesce(unit_patients, map()), events, patients
            FROM totals JOIN codes USING (code) LEFT JOIN units USING (code) ORDER BY code"""
        return [SourceCode(*row) for row in db.execute(query, [DEATH, DISCHARGE]).fetchall()]


def _aliases(vocabulary: EhrVocabulary, codes: list[SourceCode], site: str) -> dict[str, str]:
    """Each code whose description is that of another known code, and each that means something else at this site."""
    matcher = _Matcher(vocabulary)
    twins = {source.code: matcher.twin(source) for source in codes if source.code != BIRTH}
    aliases = {code: twin for code, twin in twins.items() if twin not in (None, code)}
    # A known code whose description has passed to another one here is a new code, not a reworded one.
    reused = {code for code in aliases.values() if code in twins and twins[code] is None}
    return aliases | {code: f"{code}@{site}" for code in reused}  # type: ignore[return-value]


class _Matcher:
    """Finds the known code that has a description, whatever the case and punctuation."""

    def __init__(self, vocabulary: EhrVocabulary):
        self.vocabulary, self.frequency, self.codes = vocabulary, vocabulary.code_frequencies, defaultdict(set)
        for concept in vocabulary.concepts:
            if concept.value is None:
                self.codes[tuple(words_of(concept.name))].add(concept.code)

    def twin(self, source: SourceCode) -> str | None:
        """Of several, the code itself, else one with a unit in common, else the most frequent."""
        stem, _, last = source.code.rpartition("//")
        is_unit = last.upper() == "UNK" or canonical_unit(last) in map(canonical_unit, source.numbers)
        if source.code not in self.frequency and stem in self.frequency and is_unit:
            return stem  # One MEDS dialect ends a code with its unit.

        def fit(code: str) -> tuple[bool, bool, bool, float]:
            has_unit = any(unit and self.vocabulary.known_unit(code, unit) for unit in source.numbers)
            return (
                code == source.code,
                canonical_code(code) == canonical_code(source.code),
                has_unit,
                self.frequency[code],
            )

        return max(sorted(self.codes[tuple(words_of(source.name))]), key=fit, default=None)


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
    if encoder.summary:
        encoder.summary.add_concepts(count)
    ask.processor.vocabulary = extended
    ask.model.config.update(ask.processor.model_settings())
    selector = ask.model.base_model.selector
    selector.finding_text = ask.processor.finding_text(ask.model.config.local_text_tokens).to(ask.model.device)
    ask.__dict__.pop("mention_checker", None)


def load_description_backbone(model: PreTrainedModel) -> PreTrainedModel:
    """The language model as it was before any training on records."""
    name = model.config.description_backbone
    if not (source := name or model.description_backbone_folder):
        raise InputError(f"This model has lost its folder {BACKBONE_FOLDER}, which embeds new codes, or a file of it.")
    try:
        return AutoModel.from_pretrained(source)
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"The backbone that embeds new codes, {source}, cannot be loaded: {error}") from None


def embed_descriptions(ask: EhrQuestionAnsweringPipeline, texts: list[str]) -> torch.Tensor:
    """Rows like those of the checkpoint's table: from the backbone before training, and the saved whitening."""
    encoder = ask.model.base_model.ehr_encoder
    states = embed_texts(load_description_backbone(ask.model).float(), ask.processor.tokenizer, texts)
    return whiten(states, encoder.description_centre.float().cpu(), encoder.whitening.float().cpu())
