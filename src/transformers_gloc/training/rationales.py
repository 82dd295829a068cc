"""Stage `rationales`: a teacher writes the evidence, reasoning and answer that SFT learns from."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from accelerate import PartialState
from scipy.special import expit

from ..errors import InputError
from ..models import GlocEhrForCausalLM
from ..progress import progress
from .case_store import Case
from .loop import has_bf16, tune_attention
from .sampling import draw
from .settings import Thinning
from .teachers.attribution import Attribution, attribute, word_reasoning
from .workspace import Workspace

RATIONALES_FILE = "rationales.jsonl"
BATCH_SIZE = 128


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
    index_of = {case: index for index, case in enumerate(store.cases)}
    teach = _by_attribution if settings.teacher == "attribution" else _by_llm
    with (folder / RATIONALES_FILE).open("w") as file:
        for case, view, *response in teach(workspace, views, folder):
            file.write(json.dumps(asdict(Rationale(index_of[case], view, *response))) + "\n")


def read_rationales(workspace: Workspace) -> list[Rationale]:
    with (workspace.folder("rationales") / RATIONALES_FILE).open() as file:
        return [Rationale(**json.loads(line)) for line in file]


def attribute_views(
    workspace: Workspace, model: GlocEhrForCausalLM, views: Sequence[tuple[Case, int]], thinning: Thinning
) -> list[Attribution]:
    model, bf16 = model.to(PartialState().device).eval(), has_bf16()
    tune_attention(model, bf16)
    order = sorted(range(len(views)), key=lambda index: workspace.store.length(views[index][0]))
    found: dict[int, Attribution] = {}
    for start in progress(range(0, len(views), BATCH_SIZE), "Attributing"):
        batch = [views[index] for index in order[start : start + BATCH_SIZE]]
        positions = [workspace.positions(case, thinning, view) for case, view in batch]
        prompts, shortlist = [workspace.prompt(case) for case, _ in batch], workspace.recipe.rationales.shortlist
        with torch.autocast(model.device.type, torch.bfloat16, enabled=bf16):
            results = attribute(model, workspace.processor, positions, prompts, shortlist)
            found.update(zip(order[start : start + BATCH_SIZE], results, strict=True))
    return [found[index] for index in range(len(views))]


def _by_attribution(workspace: Workspace, views: list[tuple[Case, int]], _: Path) -> Iterator[tuple]:
    settings = workspace.recipe.rationales
    attributions = attribute_views(workspace, workspace.load_model("direct"), views, settings)
    for attribution, (case, view) in zip(attributions, views, strict=True):
        if cited := {name: attribution.effects[name] for name in list(attribution.weights())[: settings.bullets]}:
            yield case, view, list(cited), word_reasoning(cited), float(expit(attribution.log_odds))


def _by_llm(workspace: Workspace, views: list[tuple[Case, int]], folder: Path) -> Iterator[tuple]:
    from .teachers.llm import LlmTeacher, TeacherCase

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
