"""Stage `rationales`: a teacher writes the evidence, reasoning and answer that SFT learns from."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from scipy.special import expit

from ...distributed import on_main, processes, shared_map
from ...errors import InputError
from ...models import GlocEhrConfig, GlocEhrForCausalLM
from ...progress import progress
from ..examples.sampling import draw
from ..examples.store import Case
from ..runner.workspace import Workspace
from ..settings import Augmentation
from ..teachers.attribution import Attribution, attribute, word_reasoning
from ..trainers.precision import has_bf16, tune_attention

RATIONALES_FILE = "rationales.jsonl"
#: An attributed batch holds about this many numbers in one layer, and at most so many records.
BATCH_BUDGET, MAX_BATCH_SIZE = 1 << 22, 128


@dataclass
class Rationale:
    """A response to one view of a case, which is an index into the store's. `probability` is that of Yes."""

    case: int
    view: int
    bullets: list[str]
    reasoning: str
    probability: float


def write_rationales(workspace: Workspace, folder: Path) -> None:
    """Tuning patients' rationales only ever choose SFT's checkpoint."""
    settings, store, seed = workspace.recipe.rationales, workspace.store, workspace.recipe.seed
    train, tuning = workspace.asked("train"), workspace.asked("tuning")

    def group(case: Case) -> tuple:
        return case.task, settings.balance_labels and case.label

    views = draw(train, min(settings.examples, round(settings.epochs * len(train)) or 1), seed, group)
    if tuning:
        views += [(case, 0) for case, _ in draw(tuning, min(settings.tuning_examples, len(tuning)), seed, group)]
    teach = _by_attribution if settings.teacher == "attribution" else _by_llm
    save_rationales(store.cases, teach(workspace, views, folder), folder)


@on_main
def save_rationales(cases: list[Case], responses: Iterable[tuple], folder: Path) -> None:
    """Each response is one of `cases`, and then the other fields of a `Rationale`."""
    index_of = {case: index for index, case in enumerate(cases)}
    with (folder / RATIONALES_FILE).open("w") as file:
        for case, view, *response in responses:
            file.write(json.dumps(asdict(Rationale(index_of[case], view, *response))) + "\n")


def read_rationales(workspace: Workspace) -> list[Rationale]:
    with (workspace.folder("rationales") / RATIONALES_FILE).open() as file:
        return [Rationale(**json.loads(line)) for line in file]


def attribute_views(
    workspace: Workspace, model: GlocEhrForCausalLM, views: Sequence[tuple[Case, int]], augmentation: Augmentation
) -> list[Attribution]:
    """Each process takes its share of the views."""
    model, bf16, settings = model.to(processes().device).eval(), has_bf16(), workspace.recipe
    tune_attention(model, bf16)
    order = sorted(range(len(views)), key=lambda index: workspace.length(views[index][0]))
    size = _batch_size(model.config, workspace.length(views[order[-1]][0]))

    def attribute_share(indices: Sequence[int]) -> list[Attribution]:
        found: list[Attribution] = []
        for start in progress(range(0, len(indices), size), "Attributing"):
            batch = [views[index] for index in indices[start : start + size]]
            positions = [workspace.positions(case, augmentation, view) for case, view in batch]
            prompts = [workspace.prompt(case) for case, _ in batch]
            with torch.autocast(model.device.type, torch.bfloat16, enabled=bf16):
                found += attribute(model, workspace.processor, positions, prompts, settings.rationales.shortlist)
        return found

    found = dict(zip(order, shared_map(attribute_share, order), strict=True))
    return [found[index] for index in range(len(views))]


def _batch_size(config: GlocEhrConfig, positions: int) -> int:
    """A record's gradient takes room in the backbone and, with the square of its positions, in the encoder."""
    room = max(config.global_memory_size * config.hidden_size, config.ehr_num_attention_heads * positions**2 // 32)
    return max(1, min(MAX_BATCH_SIZE, BATCH_BUDGET // room))


def _by_attribution(workspace: Workspace, views: list[tuple[Case, int]], _: Path) -> list[tuple]:
    settings, responses = workspace.recipe.rationales, []
    attributions = attribute_views(workspace, workspace.load_model("direct"), views, settings)
    for attribution, (case, view) in zip(attributions, views, strict=True):
        if cited := {name: attribution.effects[name] for name in list(attribution.weights())[: settings.bullets]}:
            responses.append((case, view, list(cited), word_reasoning(cited), float(expit(attribution.log_odds))))
    return responses


def _by_llm(workspace: Workspace, views: list[tuple[Case, int]], folder: Path) -> Iterator[tuple]:
    """Runs as it is read, and so in the main process alone."""
    from ..teachers.llm import LlmTeacher, TeacherCase

    settings = workspace.recipe.rationales
    if settings.model is None:
        raise InputError("The LLM teacher needs rationales.model: a local model, or the name of one at rationales.url.")
    teacher = LlmTeacher(settings.model, settings.url, settings.allowed_hosts, max_new_tokens=settings.max_new_tokens)
    cases = (
        TeacherCase(
            str(number),
            workspace.question(case),
            list(workspace.positions(case, settings, view).findings(workspace.vocabulary)),
            bool(case.label),
        )
        for number, (case, view) in enumerate(views)
    )
    with progress(None, "Teaching", len(views)) as bar:
        written = teacher.write(cases, folder / "journal.jsonl", on_progress=lambda done: bar.update(done - bar.n))
        bar.set_postfix(teacher.counts)
    for number, (case, view) in enumerate(views):
        if rationale := written.get(str(number)):
            yield case, view, rationale.bullets, rationale.reasoning, float(bool(case.label))
