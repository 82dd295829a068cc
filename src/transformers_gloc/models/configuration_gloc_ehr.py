"""GLoC-EHR's configuration."""

from copy import deepcopy
from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig, Qwen3Config
from transformers.pipelines import PIPELINE_REGISTRY

from .checked_loading import FORMAT_VERSION, require_known_format

PIPELINE_TASK = "ehr-question-answering"
REMOTE_CODE = {
    "auto_map": {
        "AutoConfig": "configuration_gloc_ehr.GlocEhrConfig",
        "AutoModel": "modeling_gloc_ehr.GlocEhrForCausalLM",
        "AutoModelForCausalLM": "modeling_gloc_ehr.GlocEhrForCausalLM",
        "AutoProcessor": "processing_gloc_ehr.GlocEhrProcessor",
    },
    "custom_pipelines": {
        PIPELINE_TASK: {"impl": "pipeline_gloc_ehr.EhrQuestionAnsweringPipeline", "pt": ["AutoModelForCausalLM"]}
    },
}

PAPER_DEPTH = 28
PAPER_GLOBAL_LAYERS = (12, 14, 16, 18, 20, 22)
PAPER_LOCAL_LAYERS = (23, 25, 27)


@strict
class GlocEhrConfig(Qwen3Config):
    """A Qwen3 backbone with an EHR encoder and two memories. The defaults are those of arXiv 2610.01076.

    Args:
        use_qk_norm: False turns the backbone into a Llama.
        ehr_token_id: The `<EMR>` placeholder, which the global memory replaces.
        ehr_vocab_size: Event tokens: padding, mask, the bare concepts, then concepts with a qualifier.
        ehr_num_concepts: How many of the first event tokens are padding, mask and bare concepts.
        ehr_description_size: Width of the frozen description embeddings.
        ehr_num_statistics: Ranked statistics that a pooled position carries. 0 for one position an event.
        ehr_value_size: Width of each concept's table for those ranks.
        ehr_id_dropout: Chance that a position's learned code-id embedding is dropped in training.
        ehr_summary_concepts: Concepts with layers of their own in the encoder's summary network. 0 for no such network.
        ehr_num_nodes, ehr_num_edges: Size of the code hierarchy that the event embedding reads. 0 for none.
        ehr_path_shape: The concepts that have a path in it, and the nodes of the longest path.
        global_memory_size: Learned queries of the resampler, and so copies of the placeholder in a prompt.
        local_memory_size: Positions that the selector keeps.
        local_text_tokens: A local slot also carries the backbone's embeddings of this many tokens of its finding,
            and the local cross-attention starts as the identity, so it copies them. The paper has none.
        global_layers, local_layers: Blocks, counted from 0, after which each route cross-attends. By default they
            lie at the paper's fractions of the depth. An empty list removes the route.
        use_mean_state: The resampler's queries start with a projection of the mean of the encoder's states.
        use_pointer: The token after the global memory also carries the test that the question names.
        standardized: Cross-attention works at the scale of a pretrained backbone, by fixed statistics.
        gate_init: Starting logit of every cross-attention gate.
        selector_temperature: Temperature of the softmax that weighs positions in soft selection.
        forecast_shape: The forecaster's concepts, tests, their horizons, other events and theirs. None without one.
        forecast_hidden_size, forecast_members, forecast_dropout: Its width, its networks, and their dropout.
        answer_after_chain: The pipeline gives the answer after a chain, as the paper does, and not the direct one.
        grounded_chains: By default a chain can cite only the findings of the record. The paper decodes freely.
        explains: False for a checkpoint from before SFT, which cannot give evidence.
        trained_on, site_fingerprint: The name of the source that trained the checkpoint, and that site's fingerprint.
        training_splits: For that site and each that trained a parent checkpoint, a digest of how it was split.
        fine_tuned_from: The titles of the sources of the parent checkpoint, if there was one.
        data_terms: Whether that source is "simulated", "open", "credentialed" or of "unknown" terms.
        data_origins: The title, terms and credit of that source, then of its parent's and any that it was adapted to.
        source_reading: How the columns of a wide or mapped source were read, so that new rows are read alike.
        description_backbone: The pretrained model that embedded the descriptions. With None, it was trained from
            scratch, and lies in the checkpoint's `description_backbone` folder.
    """

    model_type = "gloc_ehr"

    hidden_size: int = 2048
    intermediate_size: int = 6144
    num_hidden_layers: int = PAPER_DEPTH
    num_attention_heads: int = 16
    num_key_value_heads: int | None = 8
    tie_word_embeddings: bool = True
    use_qk_norm: bool = True

    ehr_token_id: int = 151669
    ehr_vocab_size: int = 20561
    ehr_num_concepts: int = 2
    ehr_num_types: int = 8
    ehr_max_date_rank: int = 512
    ehr_description_size: int = 2048
    ehr_num_statistics: int = 0
    ehr_value_size: int = 64
    ehr_hidden_size: int = 768
    ehr_num_hidden_layers: int = 8
    ehr_num_attention_heads: int = 12
    ehr_dropout: float = 0.1
    ehr_id_dropout: float = 0.3
    ehr_summary_concepts: int = 0
    ehr_num_nodes: int = 0
    ehr_num_edges: int = 0
    ehr_path_shape: list[int] | None = None

    global_memory_size: int = 64
    resampler_num_layers: int = 4
    resampler_num_heads: int = 16
    local_memory_size: int = 64
    local_text_tokens: int = 0
    global_layers: list[int] | None = None
    local_layers: list[int] | None = None
    use_mean_state: bool = False
    use_pointer: bool = False
    standardized: bool = False
    gate_init: float = -2.0
    selector_temperature: float = 1.0

    forecast_shape: list[int] | None = None
    forecast_hidden_size: int = 64
    forecast_members: int = 1
    forecast_dropout: float = 0.1
    answer_after_chain: bool = False
    grounded_chains: bool = True
    explains: bool = True

    format_version: int = FORMAT_VERSION
    trained_on: str | None = None
    site_fingerprint: str | None = None
    training_splits: dict[str, str] | None = None
    fine_tuned_from: list[str] | None = None
    data_terms: str = "unknown"
    data_origins: list[dict[str, str]] | None = None
    source_reading: dict | None = None
    description_backbone: str | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        require_known_format(self.format_version)
        self.site_fingerprint = kwargs.pop("trained_at", self.site_fingerprint)  # Its name in format 1.
        if self.global_layers is None:
            self.global_layers = self._at_paper_fractions(PAPER_GLOBAL_LAYERS)
        if self.local_layers is None:
            self.local_layers = self._at_paper_fractions(PAPER_LOCAL_LAYERS)
        for layer in self.global_layers + self.local_layers:
            if not 0 <= layer < self.num_hidden_layers:
                raise ValueError(f"Cross-attention after block {layer}: the backbone has {self.num_hidden_layers}.")
        for width, heads in (
            ("ehr_hidden_size", "ehr_num_attention_heads"),
            ("hidden_size", "resampler_num_heads"),
            ("hidden_size", "num_attention_heads"),
        ):
            if getattr(self, width) % getattr(self, heads):
                raise ValueError(
                    f"{width} ({getattr(self, width)}) is no multiple of {heads} ({getattr(self, heads)})."
                )
        if min(self.global_memory_size, self.local_memory_size) < 1:
            raise ValueError("global_memory_size and local_memory_size must be at least 1.")
        if self.use_sliding_window:
            raise ValueError("A sliding window would hide the global memory from later tokens.")
        super().__post_init__(**kwargs)
        # `pipeline` demands `trust_remote_code` for a task that the config names, even one that is registered.
        is_registered = PIPELINE_TASK in PIPELINE_REGISTRY.supported_tasks
        self.custom_pipelines = {} if is_registered else deepcopy(REMOTE_CODE["custom_pipelines"])

    def to_diff_dict(self) -> dict[str, Any]:
        """What `config.json` holds. On its own, saving names one auto class and no pipeline."""
        return {**super().to_diff_dict(), **REMOTE_CODE, "format_version": max(self.format_version, FORMAT_VERSION)}

    def _at_paper_fractions(self, layers: tuple[int, ...]) -> list[int]:
        return sorted({layer * self.num_hidden_layers // PAPER_DEPTH for layer in layers})

    @classmethod
    def from_backbone(cls, backbone: PreTrainedConfig, **settings: Any) -> "GlocEhrConfig":
        """The config that extends a Qwen3 or Llama config with the EHR `settings`."""
        if backbone.model_type not in ("qwen3", "llama") or getattr(backbone, "mlp_bias", False):
            raise ValueError(f"The backbone must be a Qwen3, or a Llama without MLP biases, not {backbone.model_type}.")
        inherited = {name: value for name, value in backbone.to_dict().items() if name in Qwen3Config.__annotations__}
        inherited.pop("layer_types", None)
        settings.setdefault("ehr_token_id", backbone.vocab_size)
        inherited["vocab_size"] = max(backbone.vocab_size, settings["ehr_token_id"] + 1)
        return cls(**{**inherited, "use_qk_norm": backbone.model_type == "qwen3", **settings})


GlocEhrConfig.register_for_auto_class()
