# The paper's sizes with this project's additions. The backbone learns through LoRA, so that one GPU of 24 GB will do.
extends: paper
data: {current_stay_only: false}
vocabulary: {pool_events: true, cases_a_stay: 0.5}
forecasting: {epochs: 8, moments: 1000000, max_steps: 20000, hidden_size: 128}
questions: {moments: 200000}
descriptions: {shrinkage: 0.1}
encoder: {keep_concept: 0.8, value_weight: 2, event_dropout: 0.4, batch_size: 16, trainer: {gradient_accumulation_steps: 2}}
warmup:
  {epochs: 3, batch_size: 16, learning_rate: 1.0e-4, event_dropout: 0.4, position_dropout: 0.1, statistic_dropout: 0.2,
   trainer: {gradient_accumulation_steps: 4}}
distillation:
  {epochs: 3, batch_size: 16, learning_rate: 1.0e-4, event_dropout: 0.3, position_dropout: 0.03, trainer: {gradient_accumulation_steps: 4}}
interface: {local_text_tokens: 16, use_mean_state: true, use_pointer: true, gate_init: -1}
global_alignment: {compose_courses: true, batch_size: 4, trainer: {gradient_accumulation_steps: 8}}
local_alignment: {compose_courses: true, batch_size: 4, learning_rate: 2.0e-4, trainer: {gradient_accumulation_steps: 8}}
direct:
  {train: [resampler, global_attention, local_attention], soft_targets: 1, early_stopping: false, event_dropout: 0.4, position_dropout: 0.1,
   epochs: 1, batch_size: 16, checkpoints: 20, patience: 0, trainer: {gradient_accumulation_steps: 2, activation_checkpointing: true}}
single_task: {enabled: false}
rationales: {teacher: attribution, attributed: encoder, model: null, bullets: 5, examples: 50000, epochs: 3, event_dropout: 0.4, position_dropout: 0.1}
sft: {start_from: direct, grounded_chains: true, lora_rank: 16, replay_weight: 1, citation_weight: 1, epochs: 2, learning_rate: 3.0e-4}
grpo:
  {lora_rank: 16, learning_rate: 2.0e-5, containment: false, replay_weight: 1, attribution_share: 0.5, soft_targets: 1,
   evidence_weight: 6, unsupported_penalty: 4, max_steps: 1000, max_completion_tokens: 384}
calibration: {enabled: true, bf16: true}
evaluation: {chains: 1}
