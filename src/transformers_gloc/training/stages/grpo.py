"""Stage `grpo`: reinforce right answers and evidence that the record supports."""

from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from scipy.special import expit
from trl import GRPOConfig

from ...models import GlocEhrForCausalLM
from ...models.ehr_positions import Positions
from ..examples.sampling import count_steps, draw, examples_a_step
from ..runner.workspace import Workspace
from ..trainers.grpo import GlocGrpoTrainer, GrpoExample
from ..trainers.loop import fit, make_arguments, training_only
from .rationales import attribute_views


def train_grpo(workspace: Workspace, folder: Path) -> None:
    model, settings = workspace.load_model("sft"), workspace.recipe.grpo
    steps = count_steps(settings, len(workspace.asked("train")))
    with training_only(model, settings, but=["selector"]) as can_learn:
        if steps and can_learn:
            fit(make_trainer(workspace, model, folder / "loop", steps), "GRPO")
    workspace.save_model(model, folder)


def make_trainer(
    workspace: Workspace, model: GlocEhrForCausalLM, folder: Path, steps: int, trainer: type = GlocGrpoTrainer
) -> GlocGrpoTrainer:
    settings = workspace.recipe.grpo
    own: dict[str, Any] = {
        "rows": settings.completions,
        "num_generations": settings.completions,
        "max_completion_length": settings.max_completion_tokens,
        "temperature": settings.temperature,
        "beta": settings.beta,
        "epsilon": settings.epsilon,
        "loss_type": "grpo",
        "scale_rewards": "group",
        "num_iterations": 1,
        "shuffle_dataset": False,
        "log_multimodal": False,
    }
    arguments = make_arguments(GRPOConfig, settings, folder, steps, workspace.recipe.seed, None, **own)
    examples = _examples(workspace, model, steps * examples_a_step(settings))
    return trainer(model, arguments, examples, workspace.processor.format, settings)


def _examples(workspace: Workspace, model: GlocEhrForCausalLM, count: int) -> list[GrpoExample]:
    """Prompts balanced by task and label."""
    settings, vocabulary = workspace.recipe.grpo, workspace.vocabulary
    views = draw(workspace.asked("train"), count, workspace.recipe.seed, lambda case: (case.task, case.label))
    share = settings.attribution_share if settings.evidence_weight else 0
    found = attribute_views(workspace, model, views, settings) if share or settings.soft_targets else []
    effects = [attribution.weights() for attribution in found] or [{}] * count
    probabilities = [float(expit(attribution.log_odds)) for attribution in found] or [0.5] * count

    @lru_cache(maxsize=2 * examples_a_step(settings))
    def positions(index: int) -> Positions:
        case, view = views[index]
        return workspace.positions(case, settings, view)

    @lru_cache(maxsize=1)
    def credits(index: int) -> dict[str, float]:
        """A finding's rarity in training, mixed with its effect as a share of the record's largest."""
        record, largest = positions(index), max(effects[index].values(), default=0) or 1
        return {
            finding: (1 - share) * (1 - float(vocabulary.frequencies[record.token_ids[first]]))
            + share * effects[index].get(finding, 0) / largest
            for finding, (first, *_) in record.findings(vocabulary).items()
        }

    return [
        GrpoExample(
            workspace.question(case),
            bool(case.label),
            partial(positions, index),
            partial(credits, index),
            probabilities[index],
        )
        for index, (case, _) in enumerate(views)
    ]
