"""The forecaster's likelihood, with censoring."""

import torch
from torch import nn

from ...models.forecast_targets import HORIZONS, normal_score
from ...models.modeling_forecaster import EhrForecaster, crossing


def exposure(hours: torch.Tensor, happened: torch.Tensor, num_horizons: int) -> tuple[torch.Tensor, torch.Tensor]:
    """`(pairs, horizons)` twice: the share of each interval that passed with no event, and 1 where the event came."""
    edges = hours.new_tensor([0, *HORIZONS[:num_horizons]])
    passed = ((hours[:, None].clamp(min=1e-3) - edges[:-1]) / edges.diff()).clamp(min=0)
    came = happened[:, None] & (passed > 0) & (passed <= 1 + 1e-5)
    came &= came.cumsum(1) == 1
    return passed.clamp(max=1) * (came.cumsum(1) == 0), came.float()


class ForecasterForTraining(nn.Module):
    """The negative log-likelihood of all that followed each moment of a batch from `ForecastExamples.collate`."""

    accepts_loss_kwargs = False

    def __init__(self, forecaster: EhrForecaster):
        super().__init__()
        self.forecaster = forecaster

    def forward(
        self,
        bounds: torch.Tensor,
        hours: torch.Tensor,
        happened: torch.Tensor,
        weight: torch.Tensor,
        return_loss: bool = True,
        **inputs: torch.Tensor,
    ) -> dict[str, torch.Tensor]:
        extremes, hazards = self.forecaster(**inputs)
        labelled = (bounds[..., 0, 0] > 0).flatten().nonzero()[:, 0]
        extremes = extremes[:, : bounds.shape[1]].flatten(0, 1).index_select(0, labelled)
        below, within = (bounds.flatten(0, 1)[labelled].float() - 1).unbind(-1)
        # A value that equals no quantile lies on the border of two places, and gets half of each.
        margin = (below == within) / 2
        shares = crossing(extremes, normal_score(torch.stack([below - margin, within + margin])))
        tests = -(shares[1] - shares[0] + 1e-5).log().sum() / max(1, bounds.shape[1])

        survived, came = exposure(hours, happened, hazards.shape[1])
        expected = hazards.exp()
        events = (expected * survived - came * (1e-7 - torch.expm1(-expected)).log()).sum(1) @ weight
        return {"loss": (tests + events) / len(inputs["stays"])}
