# A few minutes on two cores, offline.
extends: cpu
forecasting: {moments: 24000, max_steps: 400}
vocabulary: {max_positions: 64}
backbone: {hidden_size: 96, num_layers: 3, num_heads: 4, max_steps: 60}
encoder: {max_steps: 150}
warmup: {max_steps: 30}
distillation: {encoders: 0, folds: 3, max_steps: 500}
interface: {global_memory_size: 4, global_layers: [0], local_layers: [1, 2]}
global_alignment: {max_steps: 30, max_response_tokens: 32}
local_alignment: {max_steps: 50, max_response_tokens: 32}
direct: {max_steps: 250, learning_rate: 2.0e-3}
rationales: {examples: 5000, tuning_examples: 128}
sft: {epochs: 4, max_steps: 350, learning_rate: 3.0e-3}
grpo: {max_steps: 24, learning_rate: 2.0e-4}
baselines: {systems: [lightgbm_counts]}
evaluation: {evidence_cases: 250, interventions: false}
