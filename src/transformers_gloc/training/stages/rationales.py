"""Stage `rationales`: a teacher writes the evidence, reasoning and answer that SFT learns from."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from scipy.special import expit

from ...distributed import on_main, processes, shared_map
from ...errors import InputError
from ...models import GlocEhrForCausalLM
from ...models.ehr_events import Events
from ...models.ehr_positions import Positions, pad_positions
from ...models.response_format import NO, YES
from ...progress import progress
from ..examples.sampling import draw
from ..examples.store import Case
from ..runner.workspace import Workspace
from ..settings import Augmentation
from ..teachers.attribution import Attribution, attribute, attribute_scores, word_reasoning
from ..trainers.precision import has_bf16, tune_attention
from .warmup import load_classifier

RATIONALES_FILE = "rationales.jsonl"
BATCH_SIZE = 128
#: A teacher must give a usable rationale for this share of the cases of each answer.
MIN_KEPT_SHARE = 0.5
#: An LLM is tried on this many cases first, of which a smaller share will do.
TRIAL_CASES, MIN_TRIAL_SHARE = 64, 0.2


@dataclass
class Rationale:
    """A response to one of the store's cases, augmented with `seed`. `probability` is that of Yes."""

    case: int
    seed: int
    bullets: list[str]
    reasoning: str
    probability: float


def write_rationales(workspace: Workspace, folder: Path) -> None:
    """Tuning patients' rationales only ever choose SFT's checkpoint."""
    settings, store, seed = workspace.recipe.rationales, workspace.store, workspace.recipe.seed
    train, tuning = workspace.asked("train"), workspace.asked("tuning")

    def group(case: Case) -> tuple:
        return case.task, settings.balance_labels and case.label

    drawn = draw(train, min(settings.examples, round(settings.epochs * len(train)) or 1), seed, group)
    if tuning:
        drawn += [(case, 0) for case, _ in draw(tuning, min(settings.tuning_examples, len(tuning)), seed, group)]
    teach = _by_attribution if settings.teacher == "attribution" else _by_llm
    save_rationales(store.cases, teach(workspace, drawn, folder), folder)


@on_main
def save_rationales(cases: list[Case], responses: Iterable[tuple], folder: Path) -> None:
    """Each response is one of `cases`, and then the other fields of a `Rationale`."""
    index_of = {case: index for index, case in enumerate(cases)}
    with (folder / RATIONALES_FILE).open("w") as file:
        for case, *response in responses:
            file.write(json.dumps(asdict(Rationale(index_of[case], *response))) + "\n")


def read_rationales(workspace: Workspace) -> list[Rationale]:
    with (workspace.folder("rationales") / RATIONALES_FILE).open() as file:
        return [Rationale(*json.loads(line).values()) for line in file]


def attribute_cases(
    workspace: Workspace, model: GlocEhrForCausalLM, drawn: Sequence[tuple[Case, int]], augmentation: Augmentation
) -> list[Attribution]:
    """Each process takes its share of the cases, which come with the seeds of their augmentation."""
    model, recipe = model.to(processes().device).eval(), workspace.recipe
    # An effect is a small difference, which bfloat16 blurs. Only a pretrained backbone is too slow without it.
    bf16 = recipe.backbone.name is not None and recipe.direct.bf16 and has_bf16()
    tune_attention(model, bf16)
    order = sorted(range(len(drawn)), key=lambda index: workspace.length(drawn[index][0]))
    # The questions that label themselves have no head in the encoder.
    has_heads = recipe.warmup.runs or recipe.distillation.runs
    tasks = list(workspace.dataset.tasks) if recipe.rationales.attributed == "encoder" and has_heads else []
    classifier = load_classifier(workspace).to(model.device) if tasks else None

    def read(batch: list[tuple[Case, int]]) -> list[tuple[Events, Positions]]:
        records = [workspace.events(case, augmentation, seed) for case, seed in batch]
        return list(zip(records, workspace.many_positions([case for case, _ in batch], records), strict=True))

    def by_language_model(batch: list[tuple[Case, int]]) -> list[Attribution]:
        records, prompts = read(batch), [workspace.prompt(case) for case, _ in batch]
        with torch.autocast(model.device.type, torch.bfloat16, enabled=bf16):
            return attribute(model, workspace.processor, records, prompts, recipe.rationales.shortlist)

    def by_encoder(batch: list[tuple[Case, int]]) -> list[Attribution]:
        assert classifier is not None
        records = read(batch)
        task_ids = torch.tensor([tasks.index(str(case.task)) for case, _ in batch], device=model.device)

        def score(cases: list[int], ehr_inputs: dict[str, torch.Tensor]) -> torch.Tensor:
            return classifier(task_ids[cases], **ehr_inputs)

        with torch.no_grad():
            wholes = classifier(task_ids, **pad_positions([each for _, each in records], model.device)).tolist()
        return attribute_scores(score, wholes, workspace.processor, records, model.device, recipe.rationales.shortlist)

    def attribute_share(indices: Sequence[int]) -> list[Attribution]:
        found: dict[int, Attribution] = {}
        for start in progress(range(0, len(indices), BATCH_SIZE), "Attributing"):
            part = indices[start : start + BATCH_SIZE]
            for has_head, teach in ((True, by_encoder), (False, by_language_model)):
                if own := [index for index in part if (drawn[index][0].task in tasks) == has_head]:
                    found |= zip(own, teach([drawn[index] for index in own]), strict=True)
        return [found[index] for index in indices]

    found = dict(zip(order, shared_map(attribute_share, order), strict=True))
    return [found[index] for index in range(len(drawn))]


def _by_attribution(workspace: Workspace, drawn: list[tuple[Case, int]], _: Path) -> list[tuple]:
    settings, responses = workspace.recipe.rationales, []
    attributions = attribute_cases(workspace, workspace.load_model("direct"), drawn, settings)
    for attribution, (case, seed) in zip(attributions, drawn, strict=True):
        if cited := {name: attribution.effects[name] for name in list(attribution.weights())[: settings.bullets]}:
            responses.append((case, seed, list(cited), word_reasoning(cited), float(expit(attribution.log_odds))))
    if len(responses) < MIN_KEPT_SHARE * len(drawn):
        raise InputError(
            f"Only {len(responses)} of {len(drawn)} cases have a finding to cite by their prediction time."
        )
    return responses


def _by_llm(workspace: Workspace, drawn: list[tuple[Case, int]], folder: Path) -> Iterator[tuple]:
    """Runs as it is read, and so in the main process alone."""
    from ..teachers.llm import LlmTeacher, TeacherCase

    settings = workspace.recipe.rationales
    if settings.model is None:
        raise InputError("The LLM teacher needs rationales.model: a local model, or the name of one at rationales.url.")
    teacher = LlmTeacher(
        settings.model,
        settings.url,
        settings.allowed_hosts,
        settings.max_new_tokens,
        max_bullets=settings.bullets,
        extra_body=settings.extra_body,
    )
    cases = [
        TeacherCase(
            str(number),
            workspace.question(case),
            list(workspace.positions(case, settings, seed).findings(workspace.vocabulary)),
            bool(case.label),
        )
        for number, (case, seed) in enumerate(drawn)
    ]
    with progress(None, "Teaching", len(cases)) as bar:
        for asked, least in ((cases[:TRIAL_CASES], MIN_TRIAL_SHARE), (cases, MIN_KEPT_SHARE)):
            written = teacher.write(asked, folder / "journal.jsonl", on_progress=lambda done: bar.update(done - bar.n))
            bar.set_postfix(teacher.counts)
            for label, answer in ((True, YES), (False, NO)):
                is_kept = [case.key in written for case in asked if case.label == label]
                if sum(is_kept) < least * len(is_kept):
                    raise InputError(
                        f"The teacher wrote a usable rationale for only {sum(is_kept)} of {len(is_kept)} cases whose "
                        f"answer is {answer} (of all its replies: {dict(teacher.counts)}). If it thinks before it "
                        "answers or is cut short, raise rationales.max_new_tokens. Or try another model."
                    )
    for number, (case, seed) in enumerate(drawn):
        if rationale := written.get(str(number)):
            yield case, seed, rationale.bullets, rationale.reasoning, float(bool(case.label))
