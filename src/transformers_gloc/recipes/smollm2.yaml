# A pretrained backbone that runs on a CPU. Its encoder is that of recipe `cpu`.
# All cross-attention lies in the last seven blocks, so most loops need no backward pass through the rest.
extends: cpu
backbone: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
interface: {global_layers: [23, 28], local_layers: [23, 26, 29], local_memory_size: 32}
global_alignment: {train: [resampler, global_attention], max_steps: 16, batch_size: 8, learning_rate: 3.0e-4, max_response_tokens: 40, checkpoints: 1}
local_alignment:
  {train: [selector, local_attention], local_memory_size: 32, max_steps: 40, batch_size: 8, learning_rate: 5.0e-4, max_response_tokens: 40, checkpoints: 1}
direct: {train: [resampler, global_attention, local_attention], max_steps: 160, batch_size: 16, learning_rate: 3.0e-4, checkpoints: 2}
rationales: {attributed: encoder, examples: 3200, tuning_examples: 16}
sft:
  {train: [selector, global_attention, local_attention], lora_rank: 16, frozen_blocks: 24, soft_share: 0.05, replay_weight: 4,
   max_steps: 400, batch_size: 8, learning_rate: 1.0e-3, checkpoints: 1}
grpo:
  {train: [local_attention], max_steps: 24, batch_size: 8, learning_rate: 5.0e-5, max_completion_tokens: 144, temperature: 1.2,
   unsupported_penalty: 4, beta: 0, answer_weight: 0, replay_weight: 0.25, sufficiency_weight: 0, checkpoints: 1}
calibration: {bf16: true}
evaluation: {chain_cases: 200, evidence_cases: 200, interventions: routes, bf16: true}
