"""The forecaster's likelihood, with censoring."""

import torch
from torch import nn

from ...models.forecast_targets import HORIZONS, normal_score
from ...models.modeling_forecaster import ForecastNetwork, crossing


def exposure(hours: torch.Tensor, followed: torch.Tensor, num_horizons: int) -> tuple[torch.Tensor, torch.Tensor]:
    """`(pairs, horizons)` twice: the observed share of each interval up to the event's, and whether it came in it.

    `hours` run to the event, and are infinite for none. `followed` run to the end of observation.
    """
    edges = hours.new_tensor([0, *HORIZONS[:num_horizons]])
    hours = hours[:, None].clamp(min=1e-3) * (1 - 1e-6)
    observed = ((followed[:, None] - edges[:-1]) / edges.diff()).clamp(0, 1) * (hours > edges[:-1])
    return observed, (hours <= edges[1:]) & (observed > 0)


class ForecasterForTraining(nn.Module):
    """The negative log-likelihood of all that followed each moment of a batch from `ForecastExamples.collate`."""

    accepts_loss_kwargs = False

    def __init__(self, forecaster: ForecastNetwork):
        super().__init__()
        self.forecaster = forecaster

    def forward(
        self,
        bounds: torch.Tensor,
        hours: torch.Tensor,
        followed: torch.Tensor,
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

        observed, came = exposure(hours, followed, hazards.shape[1])
        expected = hazards.exp() * observed
        events = torch.where(came, -(1e-7 - torch.expm1(-expected)).log(), expected).sum(1) @ weight
        return {"loss": (tests + events) / len(inputs["stays"])}
