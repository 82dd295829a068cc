"""Stage `global_alignment`: the global memory learns to carry what a hospital course says."""

from pathlib import Path

from ...distributed import processes
from ...errors import InputError
from ...models import GlocEhrForCausalLM
from ...models.ehr_positions import Positions
from ..examples.hospital_course import COURSE_PROMPT, compose_course
from ..examples.sampling import Examples, count_steps, draw
from ..examples.store import Case
from ..runner.workspace import Workspace
from ..settings import Alignment
from ..stage_loops import train_on_text
from ..standardization import standardize
from ..trainers.sft import GlocEhrSFTCollator, TextExample
from .warmup import load_classifier

MEASURED_STAYS = 16


def align_globally(workspace: Workspace, folder: Path) -> None:
    """Join the backbone and the encoder, and learn to write the hospital course from the global memory alone."""
    settings, text = workspace.recipe.global_alignment, workspace.processor.format
    encoder = load_classifier(workspace).ehr_encoder
    model = GlocEhrForCausalLM.from_backbone(workspace.backbone, **workspace.model_settings(), explains=False)
    if workspace.parent:
        workspace.parent.copy_into(model, workspace.vocabulary)
    model.model.ehr_encoder.load_state_dict(encoder.state_dict())
    model.model.selector.finding_text = workspace.processor.finding_text(model.config.local_text_tokens)
    model.generation_config.update(eos_token_id=text.tokenizer.eos_token_id, pad_token_id=text.tokenizer.pad_token_id)

    def collate(pairs: list[tuple[Case, int]]) -> dict:
        batch = [stay for stay, _ in pairs]
        records = zip(batch, workspace.many_positions(batch), strict=True)
        return GlocEhrSFTCollator(workspace.processor)([course_example(workspace, *each, settings) for each in records])

    stays = stays_with_courses(workspace, settings)
    if model.config.standardized and not workspace.parent:
        sample = draw(stays or workspace.store.stays("train"), MEASURED_STAYS, workspace.recipe.seed)
        standardize(model.to(processes().device), collate(sample))
    if steps := count_steps(settings, len(stays)):
        examples = Examples(workspace.schedule(stays, settings, steps), [], collate)
        # The local route is untrained, and would only add noise.
        with model.model.without_routes("local"):
            train_on_text(workspace, model, settings, examples, folder / "loop", steps, "Hospital course")
    workspace.save_model(model, folder)


def stays_with_courses(workspace: Workspace, settings: Alignment) -> list[Case]:
    stays = [stay for stay in workspace.store.stays("train") if stay.course or settings.compose_courses]
    if not stays and settings.runs:
        raise InputError(
            "No training stay has a discharge note with a hospital course. To compose courses from the events, set "
            "global_alignment.compose_courses=true and local_alignment.compose_courses=true."
        )
    return stays


def course_example(workspace: Workspace, stay: Case, positions: Positions, settings: Alignment) -> TextExample:
    text = workspace.processor.format
    course = text.encode(stay.course or compose_course(positions, workspace.vocabulary))
    response = [*course, text.tokenizer.eos_token_id][: settings.max_response_tokens]
    return TextExample(positions, text.prompt(COURSE_PROMPT), response)
