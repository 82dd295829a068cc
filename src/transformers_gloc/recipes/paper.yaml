# The settings of arXiv 2610.01076, with none of this project's additions to the model.
# The paper's summary gives no learning rates, batch sizes or lengths of training; those here are ours and untuned.
# It needs discharge notes, and a teacher: rationales.model here runs locally, or set rationales.url to a server.
data: {current_stay_only: true}
vocabulary: {pool_events: false, max_positions: 2048}
backbone: {name: Qwen/Qwen3-1.7B}
descriptions: {size: 2048, shrinkage: 0}
encoder: {hidden_size: 768, num_layers: 8, num_heads: 12, mask_share: 0.3, contrast_weight: 0.1, epochs: 20, batch_size: 32, learning_rate: 2.0e-4}
warmup: {epochs: 0}
interface: {global_memory_size: 64, resampler_num_layers: 4, resampler_num_heads: 16, local_memory_size: 64}
global_alignment:
  train: [resampler, global_attention]
  compose_courses: false
  batch_size: 8
  trainer: {gradient_accumulation_steps: 4, activation_checkpointing: true}
local_alignment:
  train: [selector, local_attention]
  compose_courses: false
  local_memory_size: 256
  batch_size: 8
  trainer: {gradient_accumulation_steps: 4, activation_checkpointing: true}
direct:
  {train: [global_attention, local_attention], epochs: 10, batch_size: 32, checkpoints: 40, early_stopping: true, patience: 5}
single_task: {enabled: true}
rationales: {teacher: llm, model: Qwen/Qwen3-8B, examples: 2500, bullets: 10, balance_labels: true}
sft:
  start_from: local_alignment
  grounded_chains: false
  replay_weight: 0
  checkpoints: 10
  epochs: 3
  batch_size: 4
  learning_rate: 1.0e-5
  trainer: {gradient_accumulation_steps: 4, activation_checkpointing: true}
grpo:
  containment: true
  replay_weight: 0
  max_steps: 3200
  batch_size: 2
  learning_rate: 1.0e-6
  trainer: {gradient_accumulation_steps: 8, activation_checkpointing: true}
calibration: {enabled: false}
evaluation: {chains: 5, bf16: true}
