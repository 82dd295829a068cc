"""H-BERT's configuration."""

from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig

from .checked_loading import FORMAT_VERSION, require_known_format

AUTO_MAP = {
    "AutoConfig": "configuration_hbert.HBertConfig",
    "AutoModel": "modeling_hbert.HBertModel",
    "AutoModelForSequenceClassification": "modeling_hbert.HBertForPhenotyping",
    "AutoProcessor": "processing_hbert.HBertProcessor",
}
#: The paper's four models, as what each changes in the default config.
VARIANTS: dict[str, dict[str, Any]] = {
    "hb": {},
    "berto": {"num_graph_layers": 0},
    "leafo": {"num_graph_layers": 0, "decompose": False},
    "leafo6": {"num_graph_layers": 0, "decompose": False, "num_hidden_layers": 6},
}


@strict
class HBertConfig(PreTrainedConfig):
    """A transformer over the codes of one visit and their ancestors (arXiv 2212.06040). The default is HB.

    Args:
        vocab_size: The hierarchy's nodes, and the special tokens before them.
        num_edges: Edges between those nodes that the graph attention follows.
        decompose: Whether a code brings its ancestors into the input. False reads the codes alone.
        num_graph_layers: Layers of graph attention. With 0, a node's vector is a plain embedding.
        max_implied_classes: The most classes that one node implies. With 0, the network alone gives the scores.
        trained_on: Name of the source that trained the checkpoint.
        data_terms: Whether that source is "simulated", "open", "credentialed" or of "unknown" terms.
        data_origins: Its title, terms and credit, for the model card.
        min_patients: Every code that the checkpoint lists from that source has this many training patients.
    """

    model_type = "hbert"

    vocab_size: int = 3
    num_edges: int = 0
    decompose: bool = True
    hidden_size: int = 256
    num_hidden_layers: int = 4
    num_attention_heads: int = 4
    num_graph_layers: int = 2
    num_graph_heads: int = 4
    max_implied_classes: int = 0
    dropout: float = 0.1
    initializer_range: float = 0.02

    format_version: int = FORMAT_VERSION
    trained_on: str | None = None
    data_terms: str = "unknown"
    data_origins: list[dict[str, str]] | None = None
    min_patients: int = 1

    def __post_init__(self, **kwargs: Any) -> None:
        require_known_format(self.format_version)
        for heads in ("num_attention_heads", "num_graph_heads"):
            if self.hidden_size % getattr(self, heads):
                raise ValueError(
                    f"hidden_size ({self.hidden_size}) is no multiple of {heads} ({getattr(self, heads)})."
                )
        if self.num_graph_layers and not self.decompose:
            raise ValueError("Graph attention needs a hierarchy: set decompose, or set num_graph_layers to 0.")
        super().__post_init__(**kwargs)

    def to_diff_dict(self) -> dict[str, Any]:
        """What `config.json` holds. On its own, saving names one auto class."""
        return {**super().to_diff_dict(), "auto_map": AUTO_MAP, "format_version": self.format_version}


HBertConfig.register_for_auto_class()
