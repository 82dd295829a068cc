"""GLoC-EHR: a Qwen3 that reads a patient's record through a global and a local memory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, Cache, DynamicCache
from transformers import initialization as init
from transformers.dynamic_module_utils import custom_object_save
from transformers.masking_utils import create_causal_mask
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.models.qwen3.modeling_qwen3 import (
    Qwen3Attention,
    Qwen3DecoderLayer,
    Qwen3ForCausalLM,
    Qwen3Model,
    Qwen3PreTrainedModel,
    Qwen3RMSNorm,
    Qwen3RotaryEmbedding,
)

from .checked_loading import CheckedModel
from .configuration_gloc_ehr import GlocEhrConfig
from .description_backbone import KeepsDescriptionBackbone
from .modeling_code_graph import GraphAttention
from .modeling_ehr_encoder import EhrEncoder, EhrValueEmbedding
from .modeling_ehr_memory import EhrMemory, EhrPointer, EhrResampler, EhrSelector, GatedCrossAttention, Selection
from .modeling_ehr_summary import EhrSummary
from .modeling_forecaster import EhrForecaster, ForecastNetwork
from .pipeline_gloc_ehr import EhrQuestionAnsweringPipeline
from .upload_guard import GuardedUpload


def pop_ehr_inputs(inputs: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Take the record's tensors out of a batch."""
    return {name: inputs.pop(name) for name in list(inputs) if name.startswith("ehr_") and name != "ehr_memory"}


class GlocEhrDecoderLayer(Qwen3DecoderLayer):
    """A Qwen3 block, followed by the cross-attentions that the config places after it."""

    def __init__(self, config: GlocEhrConfig, layer_idx: int):
        super().__init__(config, layer_idx)
        if not config.use_qk_norm:
            self.self_attn.q_norm, self.self_attn.k_norm = nn.Identity(), nn.Identity()
        self.global_attn = GatedCrossAttention(config) if layer_idx in (config.global_layers or ()) else None
        self.local_attn = (
            GatedCrossAttention(config, config.local_text_tokens > 0)
            if layer_idx in (config.local_layers or ())
            else None
        )

    def forward(self, hidden_states: torch.Tensor, ehr_memory: EhrMemory | None = None, **kwargs: Any) -> torch.Tensor:
        hidden_states = super().forward(hidden_states, **kwargs)
        if ehr_memory is not None and self.global_attn is not None:
            hidden_states = self.global_attn(hidden_states, ehr_memory, ehr_memory.global_states)
        if ehr_memory is not None and self.local_attn is not None:
            hidden_states = self.local_attn(hidden_states, ehr_memory, ehr_memory.local_states, ehr_memory.local_mask)
        return hidden_states


class GlocEhrPreTrainedModel(KeepsDescriptionBackbone, GuardedUpload, CheckedModel, Qwen3PreTrainedModel):
    config: GlocEhrConfig
    config_class = GlocEhrConfig
    _no_split_modules = ["GlocEhrDecoderLayer", "EhrEncoder", "EhrResampler", "EhrSelector"]
    _can_record_outputs = {"hidden_states": GlocEhrDecoderLayer, "attentions": Qwen3Attention}
    # The inserted memory attends in both directions, which needs an explicit mask.
    _supports_flash_attn = False
    _supports_flex_attn = False
    _can_compile_fullgraph = False

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, GatedCrossAttention):
            init.constant_(module.gate, self.config.gate_init)
            if module.is_standardized:
                init.zeros_(module.centre)
                init.ones_(module.spread)
                init.ones_(module.scale)
            if module.starts_as_copier:
                # Attention starts as the identity, so it copies the words of the slot that is most like the query.
                attention, identity = module.attention, torch.eye(self.config.hidden_size)
                init.copy_(attention.q_proj.weight, identity)
                init.copy_(attention.kv_proj.weight, identity.repeat(2, 1))
                init.copy_(attention.o_proj.weight, identity)
            elif module.is_standardized:  # At the backbone's scale, a random output would drown what it knows.
                init.zeros_(module.attention.o_proj.weight)
        elif isinstance(module, EhrSelector):
            init.constant_(module.finding_text, -1)
            if hasattr(module, "word_whitening"):
                init.zeros_(module.token_centre)
                init.zeros_(module.word_centre)
                init.eye_(module.word_whitening)
        elif isinstance(module, GraphAttention | EhrSummary):
            module.init_weights()
        elif isinstance(module, ForecastNetwork):
            init.zeros_(module.usual_hazards)
        elif isinstance(module, EhrValueEmbedding):
            init.normal_(module.gates, mean=0.5, std=0.5)
        elif isinstance(module, EhrEncoder):
            # Stand-ins of unit length, until training fills the table from the backbone.
            init.normal_(module.descriptions, std=self.config.ehr_description_size**-0.5)
            init.zeros_(module.description_centre)
            init.zeros_(module.whitening)


class GlocEhrModel(GlocEhrPreTrainedModel, Qwen3Model):
    """The decoder with all that reads the record. TRL calls this model directly and applies the head itself."""

    def __init__(self, config: GlocEhrConfig):
        # Qwen3Model's constructor would build and initialise a second stack of blocks.
        Qwen3PreTrainedModel.__init__(self, config)
        self.padding_idx = config.pad_token_id
        self.vocab_size = config.vocab_size
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, self.padding_idx)
        self.layers = nn.ModuleList(GlocEhrDecoderLayer(config, index) for index in range(config.num_hidden_layers))
        self.norm = Qwen3RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.rotary_emb = Qwen3RotaryEmbedding(config=config)
        self.gradient_checkpointing = False
        self.has_sliding_layers = False
        self.ehr_encoder = EhrEncoder(config)
        self.resampler = EhrResampler(config)
        self.selector = EhrSelector(config)
        self.pointer = EhrPointer(config) if config.use_pointer else None
        self.forecaster = EhrForecaster(config) if config.forecast_shape else None
        self.post_init()

    def encode_records(
        self,
        selection: Selection | None = None,
        /,
        ehr_record_ids: torch.Tensor | None = None,
        ehr_asked: torch.Tensor | None = None,
        ehr_states: torch.Tensor | None = None,
        **ehr_inputs: torch.Tensor,
    ) -> EhrMemory:
        """Both memories of a batch of records, from the processor's `ehr_*` tensors.

        With `ehr_record_ids`, the record of each row, rows that share a record share the work of encoding it.
        `ehr_asked` is `(rows, 2)`: the position of the test that the question names, and its direction or 0.
        `ehr_states` is the encoder's output for these records, where the caller has it already.
        """
        mask = ehr_inputs["ehr_attention_mask"]
        states = self.ehr_encoder(**ehr_inputs) if ehr_states is None else ehr_states
        slots, is_filled, positions, logits = self.selector(
            states, mask, ehr_inputs["ehr_input_ids"], self.embed_tokens, selection or Selection()
        )
        latents = self.resampler(states, mask)
        unasked = torch.arange(len(mask), device=mask.device), torch.zeros_like(latents[:, 0])
        memory = EhrMemory(latents, slots, is_filled, positions, logits, *unasked)
        memory = memory if ehr_record_ids is None else memory[ehr_record_ids]
        if ehr_asked is None and self.training:
            # FSDP2 gives an unused weight a gradient of zero, and one process must do the same.
            ehr_asked = memory.record_ids.new_zeros(len(memory.record_ids), 2)
        if ehr_asked is not None and self.pointer is not None:
            at, ranks = (memory.record_ids, ehr_asked[:, 0]), ehr_inputs.get("ehr_values")
            asked = self.pointer(states[at], None if ranks is None else ranks[at], ehr_asked[:, 1:])
            memory.asked_states = asked * (mask[at] * (ehr_asked[:, 1] != 0))[:, None].to(asked.dtype)
        return memory

    @contextmanager
    def without_routes(self, *routes: str) -> Iterator[None]:
        """Close the "global" or "local" cross-attentions. The memory that replaces the placeholder stays."""
        modules = [module for layer in self.layers for route in routes if (module := getattr(layer, f"{route}_attn"))]
        try:
            for module in modules:
                module.is_open = False
            yield
        finally:
            for module in modules:
                module.is_open = True

    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: torch.Tensor | None = None,
        use_cache: bool | None = None,
        ehr_memory: EhrMemory | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """The final hidden states, from the arguments of `GlocEhrForCausalLM.forward`."""
        if ehr_inputs := pop_ehr_inputs(kwargs):
            ehr_memory = self.encode_records(**ehr_inputs)
        is_start = cache is None or cache.get_seq_length() == 0
        placeholders = None if input_ids is None else input_ids == self.config.ehr_token_id
        if (is_start and ehr_memory is not None) or (placeholders is not None and placeholders.any()):
            inputs_embeds = self.embed_prompts(input_ids, ehr_memory)
            if cache is None and (self.config.use_cache if use_cache is None else use_cache) and not self.training:
                cache = DynamicCache(config=self.config)
            blocks = torch.where(placeholders, 0, -1)  # type: ignore[arg-type]
            mask = create_causal_mask(self.config, inputs_embeds, attention_mask, cache, block_sequence_ids=blocks)
            input_ids, attention_mask = None, {"full_attention": mask}  # type: ignore[assignment]
        return super().forward(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            ehr_memory=ehr_memory,
            **kwargs,
        )

    def embed_prompts(self, input_ids: torch.Tensor | None, memory: EhrMemory | None) -> torch.Tensor:
        """The tokens' embeddings, with the global memory in the place of the placeholders."""
        placeholders = None if input_ids is None else input_ids == self.config.ehr_token_id
        if memory is None:
            raise ValueError("The prompt holds the <EMR> placeholder, but no record came with it.")
        records, size, _ = memory.global_states.shape
        if placeholders is None or (placeholders.sum(dim=1) != size).any():
            raise ValueError(f"With a record, each row of `input_ids` needs {size} <EMR> tokens, in one forward pass.")
        if len(placeholders) % records:
            raise ValueError(f"{len(placeholders)} prompts cannot be shared evenly among {records} records.")
        embeddings, copies = self.embed_tokens(input_ids), len(placeholders) // records
        if self.pointer is not None:
            follows_memory = nn.functional.pad(placeholders[:, :-1] & ~placeholders[:, 1:], (1, 0))
            asked = memory.asked_states.repeat_interleave(copies, dim=0).to(embeddings.dtype)
            embeddings = embeddings + follows_memory[..., None] * asked[:, None]
        states = memory.global_states.repeat_interleave(copies, dim=0)
        return embeddings.masked_scatter(placeholders[..., None], states.to(embeddings.dtype))


class GlocEhrForCausalLM(GlocEhrPreTrainedModel, Qwen3ForCausalLM):
    """GLoC-EHR (arXiv 2610.01076): a Qwen3 language model that reads a patient's record.

    An encoder reads the record. A resampler turns its states into the global memory, which replaces the `<EMR>` tokens
    of the prompt, and a selector keeps some of them as the local memory. Gated cross-attention reads both.
    For a calibrated answer with evidence, use the `ehr-question-answering` pipeline.

    Args:
        config ([`GlocEhrConfig`]): The sizes of the backbone and of the EHR modules.
    """

    def __init__(self, config: GlocEhrConfig):
        Qwen3PreTrainedModel.__init__(self, config)
        self.model = GlocEhrModel(config)
        self.vocab_size = config.vocab_size
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.generation_config.suppress_tokens = [config.ehr_token_id]
        self.post_init()

    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | torch.Tensor = 0,
        ehr_memory: EhrMemory | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """`Qwen3ForCausalLM.forward`, with a record for each row. With no record, it is the plain backbone.

        [`GlocEhrProcessor`] makes all the inputs. The arguments from `input_ids` to `logits_to_keep` are Qwen3's. With
        a record, each row of `input_ids` holds `config.global_memory_size` copies of `<EMR>`.

        Args:
            ehr_input_ids (`torch.LongTensor` of shape `(records, positions)`):
                Each position's finding, which is a concept with its level.
            ehr_attention_mask (`torch.BoolTensor` of shape `(records, positions)`):
                False at padding.
            ehr_concept_ids, ehr_type_ids (`torch.LongTensor` of shape `(records, positions)`):
                The concept without its level, and the type of event.
            ehr_date_ranks (`torch.LongTensor` of shape `(records, positions)`):
                The rank of the date or, where events are pooled, of the stay. The latest is 0.
            ehr_ages (`torch.FloatTensor` of shape `(records, positions)`):
                The patient's age in centuries from 50 years, and 0 where it is unknown.
            ehr_values (`torch.FloatTensor` of shape `(records, positions, statistics)`, *optional*):
                Where events are pooled, the ranks of their statistics, from -1 to 1.
            ehr_asked (`torch.LongTensor` of shape `(rows, 2)`, *optional*):
                The position of the test that the question names, and -1 for low, 1 for high or 0 for no test.
            ehr_memory (`EhrMemory`, *optional*):
                The result of `model.base_model.encode_records`, in place of the tensors above. A memory of n records
                serves any multiple of n rows, in which each record's rows are consecutive.

        Returns:
            `CausalLMOutputWithPast`, with `logits` of shape `(rows, tokens, vocab_size)`, and a `loss` if there are
            `labels`.

        Example:

        ```python
        model, processor = GlocEhrForCausalLM.from_pretrained(path), GlocEhrProcessor.from_pretrained(path)
        inputs = processor(text=["Will this patient die in hospital?"], records=[record], prediction_time=time)
        logits = model(**inputs).logits
        ```
        """
        return super().forward(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=kwargs.pop("past_key_values", cache),
            inputs_embeds=inputs_embeds,
            labels=labels,
            use_cache=use_cache,
            logits_to_keep=logits_to_keep,
            ehr_memory=ehr_memory,
            **kwargs,
        )

    @classmethod
    def from_backbone(cls, name_or_path: str | os.PathLike, **settings: Any) -> "GlocEhrForCausalLM":
        """A pretrained Qwen3 or Llama with new EHR modules, in float32 so that the gates can learn.

        `settings` are fields of `GlocEhrConfig`; `GlocEhrProcessor.model_settings` gives those that follow from a
        vocabulary. Unless `ehr_token_id` is one of the backbone's rows, a row is added for it.
        """
        config = GlocEhrConfig.from_backbone(AutoConfig.from_pretrained(name_or_path), **settings)
        backbone = AutoModelForCausalLM.from_pretrained(name_or_path, dtype=torch.float32)
        backbone.resize_token_embeddings(config.vocab_size, mean_resizing=False)
        model = cls(config)
        model.load_state_dict(backbone.state_dict(), strict=False)
        return model.eval()

    @torch.no_grad()
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """`generate`, with each record encoded once before the first token."""
        if ehr_inputs := pop_ehr_inputs(kwargs):
            kwargs["ehr_memory"] = self.model.encode_records(**ehr_inputs)
        return super().generate(*args, **kwargs)

    def prepare_inputs_for_generation(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        inputs_embeds: torch.Tensor | None = None,
        ehr_memory: EhrMemory | None = None,
        is_first_iteration: bool = False,
        **kwargs: Any,
    ) -> dict[str, Any]:
        inputs = super().prepare_inputs_for_generation(
            input_ids,
            attention_mask=attention_mask,
            inputs_embeds=inputs_embeds,
            ehr_memory=ehr_memory,
            is_first_iteration=is_first_iteration,
            **kwargs,
        )
        if is_first_iteration:
            # For a static cache the parent has built a causal mask, which lacks the memory's two-way block.
            inputs["attention_mask"] = attention_mask
        return inputs

    def save_pretrained(self, save_directory: str | os.PathLike, *args: Any, **kwargs: Any) -> None:
        """Save the model, and the code of the pipeline that its config names."""
        super().save_pretrained(save_directory, *args, **kwargs)
        if kwargs.get("is_main_process", True):
            custom_object_save(EhrQuestionAnsweringPipeline, save_directory)


GlocEhrForCausalLM.register_for_auto_class("AutoModelForCausalLM")
