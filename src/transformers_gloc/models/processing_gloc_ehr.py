"""The processor: a question and a record, up to a time, as the model's tensors."""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict
from datetime import timedelta
from functools import cached_property
from typing import Any, NoReturn

import torch
from transformers import BatchFeature, PreTrainedTokenizerBase, ProcessorMixin
from transformers.utils import cached_file

from .checked_loading import HUB_OPTIONS, CheckedProcessor
from .ehr_events import Events, Snapshot, Timeline
from .ehr_positions import Positions, make_many_positions, pad_positions
from .ehr_questions import DIRECTIONS, fill_template, find_test, fit_template
from .ehr_records import RecordError
from .ehr_tasks import TaskSpec
from .ehr_vocabulary import EVENT_TYPES, VOCABULARY_FILE, EhrVocabulary
from .forecast_questions import ForecastResolver, task_meant
from .forecast_targets import FORECASTS_FILE, ForecastTargets
from .question_parsing import NotUnderstoodError, Question, exact_question, parse_question
from .response_format import PLACEHOLDER, ResponseFormat
from .upload_guard import GuardedUpload


class GlocEhrProcessor(GuardedUpload, CheckedProcessor, ProcessorMixin):
    """Turns records into positions, each pointing back at its events, and questions into prompts.

    Args:
        tokenizer: The backbone's. It gains the `<EMR>` placeholder.
        vocabulary: The concepts that the model knows.
        global_memory_size: Copies of the placeholder in a prompt.
        pool_events: One position for each concept and stay. False gives the paper's one position an event.
        max_positions: The static facts and the latest positions are kept, this many in all.
        current_stay_only: Read nothing from before the latest admission but the static facts.
        tasks: The trained tasks by name.
        templates: The trained wordings of a question about a test's next values, with their slots.
        horizons, template_prevalence: The hours that those questions looked ahead, and the share answered Yes.
        open_questions: Whether the backbone was pretrained, and so can read a question that it never trained on.
        forecasts: What the model's forecaster can be asked, if it has one.
        data_terms: As in `GlocEhrConfig`. The vocabulary too is learned from patients.
        system_prompt: Keep the system prompt that the chat template adds, which can be half of a prompt's tokens.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        vocabulary: EhrVocabulary,
        global_memory_size: int = 64,
        pool_events: bool = True,
        max_positions: int = 2048,
        current_stay_only: bool = False,
        tasks: dict[str, TaskSpec | dict[str, Any]] | None = None,
        templates: Sequence[str] = (),
        horizons: Sequence[float] = (),
        template_prevalence: float = 0.5,
        open_questions: bool = True,
        data_terms: str = "unknown",
        forecasts: ForecastTargets | None = None,
        system_prompt: bool = True,
    ):
        tokenizer.add_tokens([PLACEHOLDER], special_tokens=True)
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        super().__init__(tokenizer)
        self.vocabulary = vocabulary
        self.global_memory_size = global_memory_size
        self.pool_events = pool_events
        self.max_positions = max_positions
        self.current_stay_only = current_stay_only
        self.tasks = {
            name: TaskSpec(**task) if isinstance(task, dict) else task for name, task in (tasks or {}).items()
        }
        self.templates, self.horizons, self.template_prevalence = list(templates), list(horizons), template_prevalence
        self.open_questions = open_questions
        self.data_terms = data_terms
        self.forecasts = forecasts
        self.system_prompt = system_prompt
        self.format = ResponseFormat(tokenizer, global_memory_size, system_prompt)

    def __call__(
        self,
        text: str | Sequence[str],
        records: Sequence[Any] | None = None,
        prediction_time: Any = None,
        return_tensors: str = "pt",
        padding: bool = True,
    ) -> BatchFeature:
        """A batch for `forward` or `generate`, as torch tensors padded for generation.

        Args:
            text: One question a row.
            records: One record a question, each a list of dicts, a data frame or an Arrow table of MEDS rows.
            prediction_time: One time for all records, or one for each. By default, each record's last event.

        Returns:
            `input_ids` and `attention_mask` of shape `(batch_size, sequence_length)` and, with records, the `ehr_*`
            tensors of shape `(batch_size, num_positions, ...)`.

        Example:
            ```python
            inputs = processor(text=[question], records=[record], prediction_time="2024-03-02 08:00")
            ids = model.generate(**inputs)
            ```
        """
        if return_tensors != "pt" or not padding:
            raise ValueError("The processor returns padded torch tensors only.")
        questions = [text] if isinstance(text, str) else text
        tasks = [self._trained(None, question) or TaskSpec(question) for question in questions]
        batch = self.format.pad([self.format.prompt(task.question, records is not None) for task in tasks])
        if records is not None:
            is_single = isinstance(prediction_time, str) or not hasattr(prediction_time, "__len__")
            times = [prediction_time] * len(records) if is_single else prediction_time
            if not len(questions) == len(records) == len(times):
                raise RecordError(
                    f"Got {len(questions)} questions, {len(records)} records and {len(times)} prediction times. "
                    "`records` is a list with one record for each question."
                )
            snapshots = [self.cut(record, time) for record, time in zip(records, times, strict=True)]
            batch |= pad_positions(
                [
                    self.positions(snapshot.events).asking_about(task.test, task.direction, self.vocabulary)
                    for snapshot, task in zip(snapshots, tasks, strict=True)
                ]
            )
        return BatchFeature(batch)

    def timeline(self, record: Any) -> Timeline:
        """The record, read once against the vocabulary. Pass it in a record's place to ask at many times cheaply."""
        return Timeline.of(record, self.vocabulary, self.current_stay_only)

    def cut(self, record: Any, prediction_time: Any = None) -> Snapshot:
        """What was known of `record` at `prediction_time`, which defaults to the time of its last event."""
        return self.timeline(record).at(prediction_time)

    def positions(self, events: Events) -> Positions:
        """A snapshot's events as the encoder's positions. With no event at all, this is a `RecordError`."""
        return self.many_positions([events])[0]

    def many_positions(self, records: Sequence[Events]) -> list[Positions]:
        """`positions` of each record. They are computed together, which is faster."""
        if not all(map(len, records)):
            examples = ", ".join(sorted({concept.code for concept in self.vocabulary.concepts[-3:]}))
            raise RecordError(
                f"The record has no known event up to the prediction time. This model's codes look like {examples}."
            )
        return make_many_positions(records, self.vocabulary, self.pool_events, self.max_positions) if records else []

    def find_task(
        self,
        task: str | None = None,
        question: str | None = None,
        event: str | None = None,
        below: float | str | None = None,
        above: float | str | None = None,
        within: str | timedelta | None = None,
    ) -> TaskSpec:
        """What the pipeline's keywords ask: a trained task, a forecast, or an open question for a pretrained backbone.

        Raises:
            RecordError: With the reason, if the model cannot answer just that question.
        """
        if [task, question, event].count(None) != 2:
            raise RecordError("Give either a task or a question, or else an event with its horizon.")
        if not isinstance(name := next(given for given in (task, question, event) if given is not None), str):
            raise RecordError(f"A task, a question or an event is text, and not {type(name).__name__}.")
        if event is not None or (task is not None and within is not None):
            return self._forecast(exact_question(name, below, above, within))
        if (below, above, within) != (None, None, None):
            raise RecordError("`below`, `above` and `within` go with `event`.")
        if (spec := self._trained(task, question, templates=self.forecasts is None)) or task is not None:
            return spec or self._refuse(f"This model was not trained on {task!r}.")
        try:
            parsed = parse_question(name, self._resolver.whole_names if self.forecasts else ())
            return task_meant(parsed, self.tasks) or self._forecast(parsed)
        except NotUnderstoodError as error:
            if name.strip() and self.open_questions:
                return TaskSpec(name)
            return self._refuse(f"This model was not trained on {name[:200]!r}. {error}.")

    def _refuse(self, reason: str) -> NoReturn:
        known = "".join(f"\n  {name}: {spec.question}" for name, spec in self.tasks.items())
        if self.forecasts:
            known += "\nIt also forecasts a test crossing a limit, or another event, within a horizon. "
            known += "`processor.forecasts.names` lists them."
        elif self.templates:
            known += "".join(f"\n  {template}" for template in self.templates)
            hours, tests = (f"{horizon:g}" for horizon in self.horizons), list(self.vocabulary.tests)
            known += f"\nThe direction is {' or '.join(DIRECTIONS)}, and the horizon one of {', '.join(hours)}. "
            known += f"The test is one of {len(tests):,} in `processor.vocabulary.tests`, such as {tests[0]}."
        raise RecordError(f"{reason} Its tasks and questions are:{known}") from None

    @cached_property
    def _resolver(self) -> ForecastResolver:
        if self.forecasts is None:
            raise NotUnderstoodError("It has no forecaster, which a new run trains where the records show what follows")
        return ForecastResolver(self.forecasts, self.vocabulary)

    def _forecast(self, question: Question) -> TaskSpec:
        """A forecast says Yes where that is more likely than not. It trusts the records that the tasks trust."""
        resolver, tasks = self._resolver, self.tasks.values()
        forecast = resolver.resolve(question)
        return TaskSpec(
            forecast.question,
            forecast=forecast,
            prevalence=forecast.usual,
            is_calibrated=resolver.targets.targets[forecast.target].is_calibrated,
            hours_range=[0, resolver.targets.longest_hours],
            max_unknown_share=max((task.max_unknown_share for task in tasks), default=0),
            usually_missed=[code for task in tasks for code in task.usually_missed],
        )

    def _trained(self, task: str | None, question: str | None, templates: bool = True) -> TaskSpec | None:
        """A task, or a template filled in, worded as in training."""
        if task is not None or question is None:
            return self.tasks.get(str(task))
        if spec := next((spec for spec in self.tasks.values() if spec.is_asked_by(question)), None):
            return spec
        if not (templates and (fit := fit_template(question, self.templates))):
            return None
        template, name, direction, horizon = fit
        if not (test := find_test(name, tuple(self.vocabulary.tests))) or not (
            horizon in self.horizons or self.open_questions
        ):
            return None
        worded, share = fill_template(template, test, direction, horizon), self.template_prevalence
        platt = {mode: [1, math.log(share / (1 - share))] for mode in ("direct", "reasoning")}
        return TaskSpec(worded, threshold=share, platt=platt, test=test, direction=DIRECTIONS[direction])

    def model_settings(self) -> dict[str, Any]:
        """The fields of `GlocEhrConfig` that must agree with this processor."""
        return {
            "ehr_token_id": self.format.placeholder[0],
            "ehr_vocab_size": len(self.vocabulary),
            "ehr_num_concepts": self.vocabulary.num_concepts,
            "ehr_num_types": len(EVENT_TYPES),
            "ehr_num_statistics": self.vocabulary.quantiles.shape[1] if self.pool_events else 0,
            "global_memory_size": self.global_memory_size,
            "forecast_shape": self.forecasts and self.forecasts.shape,
        }

    def finding_text(self, size: int) -> torch.Tensor:
        """`(ehr_vocab_size, size)` for the model's selector: each finding as a bullet words it, padded with -1."""
        rows = (self.format.encode(f" {finding}")[-size:] + (-1,) * size for finding in self.vocabulary.findings)
        return torch.tensor([row[:size] for row in rows], dtype=torch.long)

    def to_dict(self) -> dict[str, Any]:
        """`processor_config.json`. The vocabulary has a file of its own."""
        names: tuple[str, ...] = (
            "global_memory_size",
            "pool_events",
            "max_positions",
            "current_stay_only",
            "open_questions",
        )
        names += ("templates", "horizons", "template_prevalence", "data_terms", "system_prompt")
        return {
            **{name: getattr(self, name) for name in names},
            "tasks": {name: asdict(task) for name, task in self.tasks.items()},
            "forecasts": self.forecasts and FORECASTS_FILE,
            "processor_class": type(self).__name__,
            "auto_map": {"AutoProcessor": "processing_gloc_ehr.GlocEhrProcessor"},
        }

    def to_json_file(self, json_file_path: str | os.PathLike) -> None:
        """The last step of `save_pretrained`, before any upload: the vocabulary is written beside the config."""
        super().to_json_file(json_file_path)
        self.vocabulary.save(os.path.dirname(json_file_path))  # noqa: PTH120
        if self.forecasts:
            self.forecasts.save(os.path.dirname(json_file_path))  # noqa: PTH120

    @classmethod
    def get_processor_dict(cls, name_or_path: str | os.PathLike, **kwargs: Any) -> tuple[dict[str, Any], dict]:
        options = {name: kwargs[name] for name in HUB_OPTIONS if name in kwargs}
        settings, kwargs = super().get_processor_dict(name_or_path, **kwargs)
        settings["vocabulary"] = EhrVocabulary.load(cached_file(name_or_path, VOCABULARY_FILE, **options))
        if settings.get("forecasts"):
            settings["forecasts"] = ForecastTargets.load(cached_file(name_or_path, FORECASTS_FILE, **options))
        return settings, kwargs


GlocEhrProcessor.register_for_auto_class()
