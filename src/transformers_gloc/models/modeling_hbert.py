"""H-BERT (arXiv 2212.06040): graph attention embeds a hierarchy's nodes, and a transformer reads a visit's."""

import torch
from torch import nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers import initialization as init
from transformers.modeling_outputs import BaseModelOutputWithPooling, MaskedLMOutput, SequenceClassifierOutput

from .checked_loading import CheckedModel
from .configuration_hbert import HBertConfig
from .modeling_code_graph import CodeGraph, GraphAttention
from .modeling_ehr_layers import EhrBlock
from .processing_hbert import MASK_ID, PAD_ID
from .upload_guard import GuardedUpload

NOT_IMPLIED = -1e4


class HBertPreTrainedModel(GuardedUpload, CheckedModel, PreTrainedModel):
    config: HBertConfig
    config_class = HBertConfig
    base_model_prefix = "hbert"
    accepts_loss_kwargs = False
    _no_split_modules = ["CodeGraph", "EhrBlock"]
    _supports_sdpa = True

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, GraphAttention):
            module.init_weights()
        elif isinstance(module, HBertForPreTraining):
            init.zeros_(module.node_bias)
        elif isinstance(module, HBertForPhenotyping) and self.config.max_implied_classes:
            init.zeros_(module.implied_classes)
            init.constant_(module.implied_log_odds, NOT_IMPLIED)


class HBertModel(HBertPreTrainedModel):
    """H-BERT's encoder, which embeds a visit from its codes and their ancestors.

    A visit is a set: the model has no position embeddings, so the order of its nodes does not matter.

    Example:
        ```python
        processor = AutoProcessor.from_pretrained(path, trust_remote_code=True)
        model = AutoModel.from_pretrained(path, trust_remote_code=True)
        embeddings = model(**processor([["ICD10CM/I21.02", "ATC/C10AA05"]])).pooler_output
        ```
    """

    def __init__(self, config: HBertConfig):
        super().__init__(config)
        width = config.hidden_size
        self.graph = CodeGraph(
            config.vocab_size, config.num_edges, width, config.num_graph_layers, config.num_graph_heads
        )
        self.embedding_norm = nn.LayerNorm(width)
        self.layers = nn.ModuleList(
            EhrBlock(config, width, width, config.num_attention_heads, config.dropout)
            for _ in range(config.num_hidden_layers)
        )
        self.norm = nn.LayerNorm(width)
        self.post_init()

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None
    ) -> BaseModelOutputWithPooling:
        """Encode a batch of visits.

        Args:
            input_ids: `(batch_size, num_nodes)`, each visit's node ids from `HBertProcessor`.
            attention_mask: `(batch_size, num_nodes)`, 0 for padding. By default it is taken from `input_ids`.

        Returns:
            `last_hidden_state` of shape `(batch_size, num_nodes, hidden_size)`, and its mean over each visit's nodes as
            `pooler_output` of shape `(batch_size, hidden_size)`.
        """
        mask = input_ids != PAD_ID if attention_mask is None else attention_mask.bool()
        hidden_states = self.embedding_norm(self.graph(input_ids))
        for layer in self.layers:
            hidden_states = layer(hidden_states, mask)
        hidden_states = self.norm(hidden_states)
        pooled = (hidden_states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return BaseModelOutputWithPooling(last_hidden_state=hidden_states, pooler_output=pooled)


class HBertForPreTraining(HBertPreTrainedModel):
    """Predicts the nodes that were taken out of a visit.

    Without positions, all masks of a visit would get the same state. So a visit holds one, which stands for all.
    """

    def __init__(self, config: HBertConfig):
        super().__init__(config)
        self.hbert = HBertModel(config)
        self.transform = nn.Sequential(
            nn.Linear(config.hidden_size, config.hidden_size), nn.GELU(), nn.LayerNorm(config.hidden_size)
        )
        self.node_bias = nn.Parameter(torch.empty(config.vocab_size))
        self.post_init()

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, labels: torch.Tensor | None = None
    ) -> MaskedLMOutput:
        """Score every node as one that is missing from the visit.

        Args:
            input_ids: `(batch_size, num_nodes)`, each visit's node ids from `HBertProcessor`, with one mask token.
            attention_mask: `(batch_size, num_nodes)`, 0 for padding. By default it is taken from `input_ids`.
            labels: `(batch_size, num_hidden)`, the ids of the nodes that were taken out, padded with -100.

        Returns:
            `logits` of shape `(batch_size, vocab_size)` and, with `labels`, the cross-entropy as `loss`.
        """
        is_mask = input_ids == MASK_ID
        if not (is_mask.sum(1) == 1).all():
            raise ValueError("Each visit must hold exactly one mask token.")
        states = self.transform(self.hbert(input_ids, attention_mask).last_hidden_state[is_mask])
        logits = functional.linear(states, self.hbert.graph.embedding.weight, self.node_bias).float()
        if labels is None:
            return MaskedLMOutput(logits=logits)
        is_hidden = labels != -100
        losses = -logits.log_softmax(-1).gather(1, labels.clamp(min=0))[is_hidden]
        return MaskedLMOutput(loss=losses.sum() / is_hidden.sum().clamp(min=1), logits=logits)


class HBertForPhenotyping(HBertPreTrainedModel):
    """For each class in `config.id2label`, the log-odds that the visit's patient belongs to it.

    Each node gives odds, and the visit's are their mean. One code then suffices for a class, whereas the mean of the
    states is too narrow to show which of hundreds of classes are present.

    A node may also imply classes: `implied_classes` and `implied_log_odds` are `(vocab_size, max_implied_classes)`, and
    a visit with that node has at least those log-odds.
    """

    implied_classes: torch.Tensor
    implied_log_odds: torch.Tensor

    def __init__(self, config: HBertConfig):
        super().__init__(config)
        self.hbert = HBertModel(config)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        if config.max_implied_classes:
            self._make_implied_classes()
        self.post_init()

    def _make_implied_classes(self) -> None:
        shape = self.config.vocab_size, self.config.max_implied_classes
        self.register_buffer("implied_classes", torch.zeros(shape, dtype=torch.long))
        self.register_buffer("implied_log_odds", torch.full(shape, NOT_IMPLIED))

    def set_implied_classes(self, nodes: torch.Tensor, classes: torch.Tensor, log_odds: torch.Tensor) -> None:
        """Replace the implied classes by these pairs of a node's id and a class, each with its log-odds."""
        nodes, order = nodes.long().sort(stable=True)
        places = torch.arange(len(nodes)) - torch.searchsorted(nodes, nodes)
        self.config.max_implied_classes = 1 + max(places.tolist(), default=0)
        self._make_implied_classes()
        self.implied_classes[nodes, places] = classes[order].long()
        self.implied_log_odds[nodes, places] = log_odds[order]
        self.to(self.classifier.weight.device)

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, labels: torch.Tensor | None = None
    ) -> SequenceClassifierOutput:
        """Score each visit for every class.

        Args:
            input_ids: `(batch_size, num_nodes)`, each visit's node ids from `HBertProcessor`.
            attention_mask: `(batch_size, num_nodes)`, 0 for padding. By default it is taken from `input_ids`.
            labels: `(batch_size, num_labels)`, 1 where the visit's patient belongs to the class.

        Returns:
            `logits` of shape `(batch_size, num_labels)` and, with `labels`, the binary cross-entropy as `loss`.
        """
        mask = input_ids != PAD_ID if attention_mask is None else attention_mask.bool()
        # The bias is added in float32: log-odds near -7 would be rounded to steps of 0.03 in bfloat16.
        evidence = functional.linear(self.hbert(input_ids, mask).last_hidden_state, self.classifier.weight).float()
        evidence = evidence.masked_fill(~mask[..., None], -torch.inf).logsumexp(1) - mask.sum(1, keepdim=True).log()
        logits = evidence + self.classifier.bias
        if self.config.max_implied_classes:
            floors = self.implied_log_odds[input_ids].float().masked_fill(~mask[..., None], NOT_IMPLIED)
            logits = logits.scatter_reduce(1, self.implied_classes[input_ids].flatten(1), floors.flatten(1), "amax")
        loss = None if labels is None else functional.binary_cross_entropy_with_logits(logits, labels.float())
        return SequenceClassifierOutput(loss=loss, logits=logits)


HBertModel.register_for_auto_class("AutoModel")
HBertForPreTraining.register_for_auto_class("AutoModelForPreTraining")
HBertForPhenotyping.register_for_auto_class("AutoModelForSequenceClassification")
