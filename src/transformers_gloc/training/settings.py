"""A recipe's settings: one section a stage. What a stage's section lacks, that stage does not depend on."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
)

from ..data import DataSettings
from ..data.settings import Comparator, TaskName
from .section import Section

Share = Annotated[float, Field(ge=0, le=1)]
Part = Literal["backbone", "encoder", "resampler", "selector", "global_attention", "local_attention"]


class Loop(Section):
    """A training loop of `epochs` passes over its examples, cut at `max_steps`. With 0 of either it is skipped."""

    epochs: NonNegativeFloat = 1
    max_steps: NonNegativeInt = 1_000_000
    batch_size: PositiveInt = 32
    learning_rate: PositiveFloat = 1e-4
    weight_decay: NonNegativeFloat = 0.01
    #: Checkpoints in a loop, which are also its chances to stop early. There is one at least every 500 steps.
    checkpoints: PositiveInt = 4
    #: Autocast to bfloat16 where the hardware has it. Weights stay in float32.
    bf16: bool = True
    #: Passed to the trainer's config as they are, such as `gradient_accumulation_steps`.
    trainer: dict[str, Any] = {}

    @property
    def runs(self) -> bool:
        return bool(self.epochs and self.max_steps)


class ModelLoop(Loop):
    """A loop over the whole model, of which only the parts in `train` learn."""

    train: list[Part] = []
    #: Adapt the backbone through LoRA of this rank, whatever `train` says of it.
    lora_rank: NonNegativeInt = 0
    #: The word embeddings and this many of the backbone's first blocks do not learn.
    frozen_blocks: NonNegativeInt = 0
    #: Stop after this many checkpoints in a row that are no better on the tuning cases. With 0, the loop runs on.
    patience: NonNegativeInt = 0


class Augmentation(Section):
    """Each time a record is drawn, up to `event_dropout` of its events and `position_dropout` of its concepts go."""

    event_dropout: Share = 0
    position_dropout: Share = 0


class Vocabulary(Section):
    min_patients: PositiveInt = 5
    #: Read a rarer or unseen diagnosis, drug or procedure as its nearest ancestor that is common enough.
    ancestors: bool = False
    #: The built-in tasks also train on about this many cases a stay at random times, and are calibrated at any time.
    cases_a_stay: NonNegativeFloat = 0
    #: A task with more training cases than this trains on a seeded sample, which favours the rarer outcome.
    max_cases: PositiveInt = 120_000
    pool_events: bool = True
    max_positions: PositiveInt = 2048


class Questions(Section):
    """Questions that label themselves, at about `moments` random times in the training stays. With 0 there are none."""

    moments: NonNegativeInt = 0
    per_moment: PositiveInt = 4
    horizons: Annotated[list[PositiveFloat], Field(min_length=1)] = [6, 12, 24]
    #: Tests with any of these in their names are never asked about, so that they can measure unseen questions.
    never_about: list[str] = []
    templates: Annotated[list[str], Field(min_length=1)] = [
        "Will this patient's {test} be {direction} in the next {horizon} hours?",
        "Will {test} be {direction} in the next {horizon} hours?",
        "Will {test} be {direction} within {horizon} hours?",
        "Will this patient have {direction} {test} in the next {horizon} hours?",
        "Is this patient's {test} going to be {direction} over the next {horizon} hours?",
        "In the next {horizon} hours, will {test} be {direction}?",
        "Over the coming {horizon} hours, is {test} likely to be {direction}?",
        "Do you expect a {direction} {test} result within {horizon} hours?",
    ]

    @field_validator("templates")
    @classmethod
    def _has_each_slot(cls, templates: list[str]) -> list[str]:
        for template in templates:
            if sorted(re.findall(r"{\w*}|[{}]", template)) != ["{direction}", "{horizon}", "{test}"]:
                raise ValueError(f"{template!r} needs {{test}}, {{direction}} and {{horizon}}, once each")
        return templates


class Forecasting(Loop):
    """The forecaster, which learns from `moments` random times in the training records, or fewer if they are few."""

    epochs: NonNegativeFloat = 0
    batch_size: PositiveInt = 256
    learning_rate: PositiveFloat = 6e-3
    bf16: bool = False
    moments: PositiveInt = 200_000
    moments_a_patient: PositiveFloat = 30
    #: An event is learned, and a horizon is offered, only if this many training patients show it.
    min_patients: Annotated[int, Field(ge=5)] = 20
    hidden_size: PositiveInt = 64
    #: It is up to three times this where the concepts are as many as the patients.
    dropout: Share = 0.1
    #: At most this many networks are trained and averaged, as long as `max_steps` suffices for all.
    members: PositiveInt = 4


class Backbone(Loop):
    """A pretrained Qwen3 or Llama by `name` or, without one, a Qwen3 and a tokenizer of these sizes trained here."""

    name: str | None = None
    vocab_size: PositiveInt = 4096
    hidden_size: PositiveInt = 128
    num_layers: PositiveInt = 4
    num_heads: PositiveInt = 4


class Descriptions(Section):
    #: Principal components kept, at most the backbone's width.
    size: PositiveInt = 2048
    #: Share of the mean variance added to each component's before whitening.
    shrinkage: NonNegativeFloat = 0.1


class Encoder(Loop, Augmentation):
    hidden_size: PositiveInt = 768
    num_layers: PositiveInt = 8
    num_heads: PositiveInt = 12
    value_size: PositiveInt = 64
    dropout: Share = 0.1
    id_dropout: Share = 0.3
    mask_share: Share = 0.3
    #: Chance that a masked position with a value still shows its bare concept.
    keep_concept: Share = 0
    contrast_weight: NonNegativeFloat = 0.1
    #: Weight of a loss on the ranks of a masked position's statistics.
    value_weight: NonNegativeFloat = 0
    #: Add each code's ancestors to its embedding, through graph attention, where the data has a hierarchy.
    hierarchy: bool = False


class LabelLoop(Loop, Augmentation):
    #: Keep the checkpoint with the best tuning AUROC, and not the last. On a few hundred cases that choice is noise.
    early_stopping: bool = True


class Warmup(LabelLoop):
    statistic_dropout: Share = 0


class Distillation(Loop, Augmentation):
    """The student's loop, and its teachers, each of which is trained once for each of the `folds`."""

    epochs: NonNegativeFloat = 0
    #: The student is a summary network, with layers of their own for at most this many concepts. With 0, the encoder.
    common_concepts: NonNegativeInt = 0
    folds: Annotated[int, Field(ge=2)] = 4
    #: The networks that teach in each fold. They see `teacher_epochs` examples for each patient.
    encoders: NonNegativeInt = 1
    summary_networks: NonNegativeInt = 1
    teacher_epochs: PositiveFloat = 10
    #: LightGBM's part of the blend, from which the cases may move it. With 0 it does not teach, and with 1 it alone.
    lightgbm_share: Share = 0.6
    #: Share of the student's examples that are a mixture of two records.
    mixed_share: Share = 0.7


class Interface(Section):
    """Fields of `GlocEhrConfig`."""

    global_memory_size: PositiveInt = 64
    resampler_num_layers: PositiveInt = 4
    resampler_num_heads: PositiveInt = 16
    local_memory_size: PositiveInt = 64
    local_text_tokens: NonNegativeInt = 0
    use_mean_state: bool = False
    use_pointer: bool = False
    global_layers: list[int] | None = None
    local_layers: list[int] | None = None
    gate_init: float = -2.0
    selector_temperature: PositiveFloat = 1.0


class Alignment(ModelLoop):
    train: list[Part] = ["resampler", "global_attention"]
    #: Compose the hospital course from the stay's events where there is no note.
    compose_courses: bool = True
    max_response_tokens: PositiveInt = 1024


class LocalAlignment(Alignment):
    train: list[Part] = ["selector", "local_attention"]
    local_memory_size: PositiveInt = 256
    phases: tuple[Share, Share, Share] = (0.2, 0.4, 0.4)
    concept_share: Share = 0.4
    mask_share: Share = 0.05
    budget: Share = 0.1
    budget_weight: NonNegativeFloat = 0.01


class Direct(ModelLoop, LabelLoop):
    train: list[Part] = ["global_attention", "local_attention"]
    #: Share of the loss that is on the encoder's own log-odds, and not on the label.
    soft_targets: Share = 0


class SingleTask(Section):
    """The paper's single-task branches: stage `direct` once for each task."""

    enabled: bool = False


class Rationales(Augmentation):
    teacher: Literal["attribution", "llm"] = "attribution"
    examples: PositiveInt = 2500
    #: At most this many passes over the training cases, however many `examples` are asked for.
    epochs: PositiveFloat = 1
    tuning_examples: PositiveInt = 256
    balance_labels: bool = True
    bullets: PositiveInt = 5
    #: Findings that the attribution teacher picks by gradient, and then removes one by one.
    shortlist: PositiveInt = 12
    #: Whose answer that teacher, and GRPO's reward, attribute. The encoder's is quicker, if it has seen labels.
    attributed: Literal["language_model", "encoder"] = "language_model"
    model: str | None = None
    url: str | None = None
    allowed_hosts: list[str] = []
    max_new_tokens: PositiveInt = 512
    #: More fields for each request to `url`. By default they turn off the thinking of Qwen3.
    extra_body: dict[str, Any] | None = None


class Sft(ModelLoop):
    start_from: Literal["direct", "local_alignment"] = "direct"
    #: The selector is trained in the soft phase only.
    train: list[Part] = ["backbone", "resampler", "selector", "global_attention", "local_attention"]
    soft_share: Share = 0.3
    answer_weight: NonNegativeFloat = 1
    replay_weight: NonNegativeFloat = 1
    #: Weight of a loss that teaches the selector to keep the findings that the teacher cites.
    citation_weight: NonNegativeFloat = 0
    #: By default the model's chains can cite only the record's findings. Without this they are free, as in the paper.
    grounded_chains: bool = True


class Reward(Section):
    format_weight: NonNegativeFloat = 0.2
    evidence_weight: NonNegativeFloat = 0.5
    #: Credit lost for each bullet that the record does not support. The paper has none.
    unsupported_penalty: NonNegativeFloat = 0
    #: The paper's rule: a bullet that is contained in a description is supported.
    containment: bool = False


class Grpo(ModelLoop, Reward, Augmentation):
    """`batch_size` counts prompts, each with `completions` samples."""

    train: list[Part] = ["backbone", "global_attention", "local_attention"]
    completions: Annotated[int, Field(ge=2)] = 4
    max_completion_tokens: PositiveInt = 1536
    temperature: PositiveFloat = 1.0
    beta: NonNegativeFloat = 0.04
    epsilon: PositiveFloat = 0.2
    #: Share of a finding's credit that follows its effect on the direct answer, and not its rarity.
    attribution_share: Share = 0
    #: Share of the answer and replay losses' target that is the SFT model's direct probability, and not the label.
    soft_targets: Share = 0
    answer_weight: NonNegativeFloat = 1
    sufficiency_weight: NonNegativeFloat = 0.5
    replay_weight: NonNegativeFloat = 1


class Calibration(Section):
    enabled: bool = True
    #: Answer under autocast to bfloat16, where the hardware has it.
    bf16: bool = False


System = Literal[
    "lightgbm_counts",
    "lightgbm_summaries",
    "logistic_counts",
    "gru",
    "retain",
    "ehr_bert_multi_task",
    "ehr_bert_single_task",
    "text_embeddings",
    "zero_shot_direct",
    "zero_shot_cot",
]


class Recurrent(Warmup):
    """GRU and RETAIN, each trained once for each task."""

    epochs: NonNegativeFloat = 4
    learning_rate: PositiveFloat = 1e-2
    bf16: bool = False
    hidden_size: PositiveInt = 32
    dropout: Share = 0.1
    max_events: PositiveInt = 2048


class TextEmbeddings(Section):
    model: str = "Qwen/Qwen3-Embedding-0.6B"
    max_tokens: Annotated[int, Field(ge=16)] = 8192
    #: Seeded samples of this many cases a task, in place of all.
    training_cases: PositiveInt | None = None
    held_out_cases: PositiveInt | None = None


class ZeroShot(Section):
    model: str = "Qwen/Qwen3-1.7B"
    #: Of the record, and of a chain of thought.
    max_tokens: PositiveInt = 8192
    max_new_tokens: PositiveInt = 1536
    batch_size: PositiveInt = 8
    #: Seeded samples of this many held-out cases a task, in place of all.
    direct_cases: PositiveInt | None = None
    cot_cases: PositiveInt | None = None


class Baselines(Section):
    #: A system that is fitted by cross-validation learns from a seeded sample of at most this many cases a task.
    training_cases: PositiveInt = 150_000
    systems: list[System] = ["lightgbm_counts", "lightgbm_summaries"]
    #: Of patients, for LightGBM and for the penalty of a logistic regression.
    folds: Annotated[int, Field(ge=2)] = 5
    recurrent: Recurrent = Recurrent()
    #: By default the settings of `warmup` or, in a recipe with none, three epochs.
    ehr_bert: Warmup | None = None
    text_embeddings: TextEmbeddings = TextEmbeddings()
    zero_shot: ZeroShot = ZeroShot()

    @property
    def needs_encoder(self) -> bool:
        return any(system.startswith("ehr_bert") for system in self.systems)


class Evaluation(Section):
    #: Held-out cases a task that are also answered with a chain. With more cases, a seeded sample is.
    chain_cases: PositiveInt = 5000
    #: Held-out cases a task on which evidence is measured.
    evidence_cases: NonNegativeInt = 500
    #: Also run the interventions: deletion, slots, routes and the local budget. Or only the "routes".
    interventions: bool | Literal["routes"] = True
    #: Answer under autocast to bfloat16, where the hardware has it. Effects are measured in float32 all the same.
    bf16: bool = False
    #: Free chains a case. The paper samples 5.
    chains: PositiveInt = 1
    resamples: PositiveInt = 1000


class Recipe(Section):
    seed: NonNegativeInt = 0
    data: DataSettings = DataSettings()
    #: A checkpoint to fine-tune: a run's folder, its model or a Hub repo. Its sizes replace the recipe's.
    parent: Path | str | None = None
    #: Cross-validates: this many models, each scored on the patients that it did not see.
    folds: Annotated[int, Field(ge=2, le=100)] | None = None
    #: Existing scores to report beside the model, by name.
    comparators: dict[TaskName, Comparator] = {}
    vocabulary: Vocabulary = Vocabulary()
    questions: Questions = Questions()
    forecasting: Forecasting = Forecasting()
    backbone: Backbone = Backbone()
    descriptions: Descriptions = Descriptions()
    encoder: Encoder = Encoder()
    warmup: Warmup = Warmup()
    distillation: Distillation = Distillation()
    interface: Interface = Interface()
    global_alignment: Alignment = Alignment()
    local_alignment: LocalAlignment = LocalAlignment()
    direct: Direct = Direct()
    single_task: SingleTask = SingleTask()
    rationales: Rationales = Rationales()
    sft: Sft = Sft()
    grpo: Grpo = Grpo()
    calibration: Calibration = Calibration()
    baselines: Baselines = Baselines()
    evaluation: Evaluation = Evaluation()

    @field_validator("parent")
    @classmethod
    def _folder_or_repo(cls, parent: Path | str | None) -> Path | str | None:
        return Path(parent) if parent and Path(parent).exists() else parent

    @field_validator("folds")
    @classmethod
    def _no_other_splits(cls, folds: int | None, info: ValidationInfo) -> int | None:
        data = info.data.get("data")
        if folds and data and (data.splits or data.split_column or data.split_by_date):
            raise ValueError("folds hold out every patient in turn, so they cannot go with your own or dated splits")
        return folds

    @field_validator("comparators")
    @classmethod
    def _free_names(cls, comparators: dict[str, Comparator]) -> dict[str, Comparator]:
        ours = r"(?i)model|forecast|(direct|reasoning|sft|free|bullets|global|local|lightgbm)(_.*)?"
        if taken := [name for name in comparators if re.fullmatch(ours, name) or name.lower() in get_args(System)]:
            raise ValueError(f"{taken[0]} is the name of one of the run's own systems")
        return comparators
