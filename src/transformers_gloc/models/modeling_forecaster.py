"""The forecaster: a small network that gives the whole distribution of what a record will show next.

A forecast is read from the target's own history and a summary of the rest of the record, by weights that all targets
share. A test gets the distribution of its lowest and highest value up to each horizon, and any other event a hazard
between each two horizons. So one pass answers for every limit and horizon.
"""

from typing import cast

import torch
from torch import nn
from torch.nn import functional

from .configuration_gloc_ehr import GlocEhrConfig
from .forecast_inputs import NUM_FEATURES, NUM_STAY_FEATURES

#: An extreme value is a mixture of this many logistic distributions, each with a location, a scale and a weight.
COMPONENTS = 2
MIN_SCALE = 0.02


class ConceptModulation(nn.Embedding):
    """Scales and shifts each number of a vector by amounts that belong to a concept or a target."""

    def __init__(self, count: int, width: int):
        super().__init__(count, 2 * width)

    def forward(self, states: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        scale, shift = super().forward(ids).chunk(2, dim=-1)
        return torch.addcmul(shift, states, 1 + scale)


class ForecastNetwork(nn.Module):
    """Forecasts pairs of a record and a target, from the arrays of `ForecastInputs`.

    `usual_hazards` is `(events, horizons)`: the cohort's log hazards, from which the network learns the difference.
    """

    usual_hazards: torch.Tensor

    def __init__(self, config: GlocEhrConfig):
        super().__init__()
        concepts, self.num_tests, test_horizons, events, event_horizons = config.forecast_shape or []
        width, outputs = config.forecast_hidden_size, test_horizons * 2 * 3 * COMPONENTS
        self.features = nn.Linear(NUM_FEATURES, width)
        self.concept_in, self.concept_out = ConceptModulation(concepts, width), ConceptModulation(concepts, width)
        self.position = nn.Linear(width, width)
        self.stay = nn.Linear(NUM_STAY_FEATURES, width)
        self.dropout = nn.Dropout(config.forecast_dropout)
        self.context = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), self.dropout, nn.Linear(2 * width, width))
        self.own = nn.Linear(width, width, bias=False)
        self.target = ConceptModulation(self.num_tests + events, width)
        self.test_head, self.test_skip = nn.Linear(width, outputs), nn.Linear(NUM_FEATURES, outputs, bias=False)
        self.event_head = nn.Linear(width, event_horizons)
        self.event_scale = nn.Embedding(events, width)
        self.register_buffer("usual_hazards", torch.empty(events, event_horizons))

    def init_weights(self) -> None:
        """As for a small network trained from scratch. The backbone's own initialisation is too narrow for it."""
        for module in self.modules():
            if isinstance(module, nn.Linear):
                module.reset_parameters()
            elif isinstance(module, nn.Embedding):
                nn.init.normal_(module.weight, std=0.2)
        nn.init.zeros_(self.event_head.weight)
        nn.init.zeros_(self.event_head.bias)

    def encode(
        self, concepts: torch.Tensor, features: torch.Tensor, record_of: torch.Tensor, stays: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The states of the positions and of the records. A concept that was added after training is left out."""
        features, stays = features.to(self.stay.weight.dtype), stays.to(self.stay.weight.dtype)
        is_known = concepts < self.concept_in.num_embeddings
        concepts = concepts * is_known
        positions = functional.gelu(self.concept_in(self.features(features), concepts))
        terms = self.concept_out(self.position(positions), concepts) * is_known[:, None]
        # Whole findings are dropped in training, so that no forecast leans on one of them alone.
        terms = terms * self.dropout(terms.new_ones(len(terms), 1))
        pooled = self.stay(stays).index_add(0, record_of, terms, alpha=0.25)
        return positions, pooled + self.context(self.dropout(pooled))

    def forward(
        self,
        concepts: torch.Tensor,
        features: torch.Tensor,
        record_of: torch.Tensor,
        stays: torch.Tensor,
        tests: torch.Tensor,
        events: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The distributions of the asked pairs.

        Args:
            concepts, features, record_of, stays: As in `ForecastInputs`.
            tests, events: `(pairs, 3)`: a record, a target, and that target's own position or -1.

        Returns:
            `(test pairs, horizons, 2, 3, COMPONENTS)`, the parameters that `crossing` reads, and
            `(event pairs, horizons)`, the log of the cumulative hazard from the horizon before to each one.
        """
        features = features.to(self.stay.weight.dtype)
        positions, context = self.encode(concepts, features, record_of, stays)
        own = functional.pad(self.own(positions), (0, 0, 1, 0))

        def read(pairs: torch.Tensor) -> torch.Tensor:
            records, targets, position = pairs.T
            return functional.gelu(
                self.target(context.index_select(0, records), targets) + own.index_select(0, position + 1)
            )

        skip = self.test_skip(functional.pad(features, (0, 0, 1, 0)).index_select(0, tests[:, 2] + 1))
        extremes = (self.test_head(read(tests)) + skip).unflatten(-1, (-1, 2, 3, COMPONENTS))
        which = events[:, 1] - self.num_tests
        hazards = self.event_head(read(events) * (1 + self.event_scale(which))) + self.usual_hazards[which]
        return extremes.float(), hazards.float().clamp(max=4)


class EhrForecaster(nn.Module):
    """The mean of `forecast_members` networks that were trained apart. It takes and gives what one of them does."""

    def __init__(self, config: GlocEhrConfig):
        super().__init__()
        self.members = nn.ModuleList(ForecastNetwork(config) for _ in range(config.forecast_members))

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def forward(self, *args: torch.Tensor, **kwargs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The mixtures of the members are joined into one, and their hazards are averaged."""
        extremes, hazards = zip(*(member(*args, **kwargs) for member in self.members), strict=True)
        parts = [torch.cat([each[..., :2, :], each[..., 2:, :].log_softmax(-1)], dim=-2) for each in extremes]
        return torch.cat(parts, dim=-1), torch.stack(hazards).exp().mean(0).log()

    def summarize(self, *inputs: torch.Tensor) -> torch.Tensor:
        """`(records, forecast_hidden_size)`, the first member's state of each record."""
        return cast(ForecastNetwork, self.members[0]).encode(*inputs)[1]


def crossing(extremes: torch.Tensor, limits: torch.Tensor) -> torch.Tensor:
    """The probability that the lowest value lies under a limit, both as normal scores. The highest is mirrored.

    `extremes` is `(..., 3, components)`, and the last axes of `limits` match its leading ones.
    """
    # With the components last, each operation would run over two numbers at a time.
    location, scale, weight = extremes.movedim((-2, -1), (0, 1)).contiguous()
    scale, limits = functional.softplus(scale - 1) + MIN_SCALE, limits.unsqueeze(-location.dim())
    return (weight.softmax(0) * ((limits - location) / scale).sigmoid()).sum(-location.dim())
