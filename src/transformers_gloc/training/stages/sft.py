"""Stage `sft`: learn the teacher's rationales, under soft and then hard selection."""

from pathlib import Path

from ...errors import InputError
from ...models.ehr_positions import Positions
from ..examples.sampling import Examples, by_length, count_steps, draw, examples_a_step
from ..runner.workspace import Workspace
from ..stage_loops import train_on_text
from ..trainers.sft import GlocEhrSFTCollator, TextExample
from .rationales import Rationale, read_rationales


def train_sft(workspace: Workspace, folder: Path) -> None:
    settings, text, cases = workspace.recipe.sft, workspace.processor.format, workspace.store.cases
    model, rationales = workspace.load_model(settings.start_from), read_rationales(workspace)
    train, tuning = ([r for r in rationales if cases[r.case].split == split] for split in ("train", "tuning"))
    if not train:
        raise InputError("The teacher wrote no usable rationale for a training case.")

    def example(rationale: Rationale, positions: Positions) -> TextExample:
        case, findings = cases[rationale.case], positions.findings(workspace.vocabulary)
        cited = [position for bullet in rationale.bullets for position in findings.get(bullet, [])]
        response = text.chain(rationale.bullets, rationale.reasoning)
        return TextExample(positions, workspace.prompt(case), response, cited, rationale.probability)

    def collate(pairs: list[tuple[Rationale, int]]) -> dict:
        batch = [rationale for rationale, _ in pairs]
        records = [workspace.events(cases[each.case], workspace.recipe.rationales, each.seed) for each in batch]
        positions = workspace.many_positions([cases[each.case] for each in batch], records)
        return GlocEhrSFTCollator(workspace.processor)(list(map(example, batch, positions)))

    def length(rationale: Rationale) -> int:
        return workspace.length(cases[rationale.case])

    total = count_steps(settings, len(train))
    soft_steps = round(settings.soft_share * total)
    for index, (phase, steps) in enumerate({"soft": soft_steps, "hard": total - soft_steps}.items()):
        is_soft = phase == "soft"
        objective = {
            "soft_selection": is_soft,
            "selector_weight": settings.citation_weight * is_soft,
            "answer_weight": settings.answer_weight,
            "replay_weight": settings.replay_weight,
        }
        if steps:
            drawn = draw(train, steps * examples_a_step(settings), workspace.recipe.seed + index)
            chosen_on = sorted(tuning, key=length) if not is_soft or steps == total else []
            examples = Examples(by_length(drawn, length, settings.batch_size), chosen_on, collate)
            train_on_text(
                workspace, model, settings, examples, folder / phase, steps, f"Rationales, {phase}", **objective
            )
    # Without replay, SFT does not keep up the direct answer.
    model.config.explains, model.config.answer_after_chain = True, not settings.replay_weight
    model.config.grounded_chains = settings.grounded_chains
    workspace.save_model(model, folder)
