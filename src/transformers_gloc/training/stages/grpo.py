"""Stage `grpo`: reinforce right answers and evidence that the record supports."""

from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from scipy.special import expit

from ...models import GlocEhrForCausalLM
from ..examples.sampling import count_steps, draw, examples_a_step
from ..runner.workspace import Workspace
from ..settings import Reward
from ..trainers import GlocEhrGRPOCollator, GlocEhrGRPOConfig, GlocEhrGRPOTrainer, gloc_ehr_reward
from ..trainers.loop import fit, make_arguments, training_only
from .rationales import attribute_cases

#: The settings that the trainer's config takes under the same names.
PASSED_ON = {"temperature", "beta", "epsilon", "answer_weight", "sufficiency_weight", "replay_weight", "soft_targets"}


def train_grpo(workspace: Workspace, folder: Path) -> None:
    model, settings = workspace.load_model("sft"), workspace.recipe.grpo
    steps = count_steps(settings, len(workspace.asked("train")))
    with training_only(model, settings, but=["selector"]) as can_learn:
        if steps and can_learn:
            fit(make_trainer(workspace, model, folder / "loop", steps), "GRPO")
    workspace.save_model(model, folder)


def make_trainer(
    workspace: Workspace, model: GlocEhrForCausalLM, folder: Path, steps: int, trainer: type = GlocEhrGRPOTrainer
) -> GlocEhrGRPOTrainer:
    settings = workspace.recipe.grpo
    own: dict[str, Any] = {
        "rows": settings.completions,
        "num_generations": settings.completions,
        "max_completion_length": settings.max_completion_tokens,
        "shuffle_dataset": False,
        "trained_parts": None,
        **settings.model_dump(include=PASSED_ON),
    }
    arguments = make_arguments(GlocEhrGRPOConfig, settings, folder, steps, workspace.recipe.seed, None, **own)
    reward = partial(gloc_ehr_reward, **settings.model_dump(include=set(Reward.model_fields)))
    prompts = Prompts(workspace, model, steps * examples_a_step(settings))
    return trainer(model, reward, arguments, prompts, processing_class=workspace.processor)


class Prompts(Sequence):
    """The trainer's rows, balanced by task and label. Each record is read only when its turn comes."""

    def __init__(self, workspace: Workspace, model: GlocEhrForCausalLM, count: int):
        self.workspace, settings = workspace, workspace.recipe.grpo
        self.drawn = draw(workspace.asked("train"), count, workspace.recipe.seed, lambda case: (case.task, case.label))
        self.share = settings.attribution_share if settings.evidence_weight else 0
        is_needed = self.share or settings.soft_targets
        self.attributions = attribute_cases(workspace, model, self.drawn, settings) if is_needed else []
        self.row = lru_cache(maxsize=examples_a_step(settings))(self._row)

    def __len__(self) -> int:
        return len(self.drawn)

    def __getitem__(self, index: Any) -> Any:
        return self.row(index)

    def _row(self, index: int) -> dict[str, Any]:
        """A finding's credit is its rarity in training, mixed with its effect as a share of the record's largest."""
        workspace, (case, seed) = self.workspace, self.drawn[index]
        positions = workspace.positions(case, workspace.recipe.grpo, seed)
        row = {"question": workspace.question(case), "positions": positions, "label": bool(case.label)}
        if not self.attributions:
            return row
        effects = self.attributions[index].weights()
        largest = max(effects.values(), default=0) or 1
        credits = {
            finding: (1 - self.share) * rarity + self.share * effects.get(finding, 0) / largest
            for finding, rarity in GlocEhrGRPOCollator(workspace.processor).rarities(positions).items()
        }
        return row | {"findings": credits, "probability": float(expit(self.attributions[index].log_odds))}
